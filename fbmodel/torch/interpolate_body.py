"""A body for `interpolate`, which is inlined where its substitution has been removed."""

from collections.abc import Iterable, Mapping, Sequence

from fbmodel.ir.attributes import Attribute
from fbmodel.ir.builder import make_node
from fbmodel.ir.graph import CALL_FUNCTION, Function, Graph, Node, Value
from fbmodel.ir.names import NameSource
from fbmodel.passes.resize import INTERPOLATE, interpolate_to_resize

INTERPOLATE_INPUTS = ("input", "size", "scale_factor")
_OPTIONS = ("mode", "spatial_dims", "align_corners", "antialias")

_Options = Mapping[str, Attribute]


def interpolate_functions(methods: Iterable[Graph], opset: int) -> list[Function]:
    """The function, if any method calls it.

    A name has one body, and Resize's attributes cannot be computed from the call's. So the body branches
    between the sets of options that the methods use, and is a lone Resize if there is just one.
    """
    nodes = (node for method in methods for graph in method.walk() for node in graph.nodes)
    used = dict.fromkeys(
        tuple(node.attributes[name] for name in _OPTIONS) for node in nodes if node.op_type == CALL_FUNCTION
    )
    if not used:
        return []
    graph = _BodyWriter().body([dict(zip(_OPTIONS, options, strict=True)) for options in used])
    return [Function(INTERPOLATE, graph, parameters=_OPTIONS, opset_imports=(("", opset),))]


class _BodyWriter:
    """Not a GraphBuilder, whose nodes would have their own source location in place of the call's."""

    def __init__(self) -> None:
        self._names = NameSource(INTERPOLATE_INPUTS)

    def body(self, variants: Sequence[_Options]) -> Graph:
        nodes: list[Node] = []
        tensor = INTERPOLATE_INPUTS[0]
        if len({variant["spatial_dims"] for variant in variants}) > 1:
            # Shape inference checks the branches that are not taken too, so the rank is hidden from it.
            mixed = self._add(nodes, "SequenceConstruct", tensor, self._add(nodes, "Flatten", tensor))
            tensor = self._add(nodes, "SequenceAt", mixed, self._add(nodes, "Constant", value_int=0))
        choice = self._choice(tensor, variants)
        inputs = map(Value, INTERPOLATE_INPUTS)
        return Graph(inputs, [Value(choice.outputs[0].name)], [*nodes, *choice.nodes], name="interpolate")

    def _choice(self, tensor: str, variants: Sequence[_Options]) -> Graph:
        nodes: list[Node] = []
        first = variants[0]
        if len(variants) == 1:
            result = self._names.fresh("resize")
            call = Node(CALL_FUNCTION, (tensor, *INTERPOLATE_INPUTS[1:]), (result,), first)
            # The rule wants to know which argument is absent. Here both are passed on, and one will be.
            resize = interpolate_to_resize(call._replace(inputs=call.inputs[:2]))
            nodes.append(resize._replace(inputs=(tensor, None, call.inputs[2], call.inputs[1])))
        else:
            name = next(name for name in _OPTIONS if any(v[name] != first[name] for v in variants))
            result = self._add(
                nodes,
                "If",
                self._option_is(nodes, name, first[name]),
                then_branch=self._choice(tensor, [v for v in variants if v[name] == first[name]]),
                else_branch=self._choice(tensor, [v for v in variants if v[name] != first[name]]),
            )
        return Graph([], [Value(result)], nodes, name="branch")

    def _option_is(self, nodes: list[Node], name: str, wanted: Attribute) -> str:
        field, axes = f"value_{wanted.kind.name.lower()}", self._add(nodes, "Constant", value_ints=[0])
        given = Attribute(wanted.kind, None, reference=name)
        scalars = [self._add(nodes, "Constant", **{field: option}) for option in (given, wanted)]
        pair = self._add(nodes, "Concat", *(self._add(nodes, "Unsqueeze", s, axes) for s in scalars), axis=0)
        # Equal takes no strings in opset 18.
        distinct = self._add(nodes, "Size", self._add(nodes, "Unique", pair))
        return self._add(nodes, "Equal", distinct, self._add(nodes, "Constant", value_int=1))

    def _add(self, nodes: list[Node], op_type: str, /, *inputs: str, **attributes: object) -> str:
        result = self._names.fresh(op_type.lower())
        nodes.append(make_node(op_type, inputs, result, "", **attributes))
        return result
