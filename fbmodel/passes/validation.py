"""Check that a model is well formed."""

from collections import ChainMap, Counter
from collections.abc import Mapping

from fbmodel.errors import ValidationError
from fbmodel.interop import onnx_fields as messages
from fbmodel.interop.onnx_extras import check_extra
from fbmodel.ir.attributes import Attribute, AttributeKind
from fbmodel.ir.graph import OWN_DOMAIN, SET_GRAD, Function, Graph, Node
from fbmodel.ir.model import Model, loose_tensors
from fbmodel.ir.module import Method, Module, distinct_modules
from fbmodel.ir.names import used_names
from fbmodel.ir.tensors import SparseTensor
from fbmodel.ir.tree_limits import check_tree_size
from fbmodel.options import DEFAULT_LIMITS, Limits
from fbmodel.passes.calls import check_arity, find_callee, function_table, is_call
from fbmodel.passes.node_errors import node_error


def validate(model: Model, *, limits: Limits = DEFAULT_LIMITS) -> None:
    """Raise `ValidationError` for an undefined or doubly defined value, a cycle, a bad slot or call.

    Also for an `onnx_extra` that holds more than notes. What an ONNX operator makes of its inputs is
    the engine's to check.
    """
    if not isinstance(model, Model):
        raise ValidationError(f"a pass takes a Model, such as load(file).model, not {type(model).__name__}")
    functions = function_table(model.functions)
    check_extra(model.info.onnx_extra, messages.MODEL)
    if model.module is not None:
        modules = distinct_modules(model.module)
        check_tree_size(modules, limits)
        paths = [path for path, _ in model.module.named_slots()] + list(loose_tensors(model))
        _refuse_repeats(paths, "two slots or tensors have the path")
        for module in modules:
            for name, method in module.methods.items():
                where = f"{module.class_name}.{name}".lstrip(".")
                if unknown := method.defaults.keys() - {argument.name for argument in method.arguments}:
                    raise ValidationError(
                        f"{where} has defaults for {sorted(unknown)}, which it does not take"
                    )
                _check_state(where, method)
                _GraphChecker(where, module, functions, limits).check(method.graph, ChainMap(), 1)
    _refuse_repeats([(f.domain, f.name, f.overload) for f in model.functions], "two functions are named")
    for function in model.functions:
        checker = _GraphChecker(f"function {function.name}", None, functions, limits)
        checker.check(function.graph, ChainMap(), 1, messages.FUNCTION)
        checker.check_defaults(function)


def _check_state(where: str, method: Method) -> None:
    if state := method.state:
        inputs, outputs = (
            {v.name: v.type for v in ends} for ends in (method.arguments, method.graph.outputs)
        )
        for taken, given in state.items():
            if taken not in inputs or given not in outputs:
                raise ValidationError(
                    f"{where} has the state {{{taken!r}: {given!r}}}, which must map one of its inputs "
                    f"{list(inputs)[:8]} to one of its outputs {list(outputs)[:8]}"
                )
            dtypes = {getattr(of, "dtype", None) for of in (inputs[taken], outputs[given])} - {None}
            if len(dtypes) > 1:
                raise ValidationError(
                    f"{where}: the state {taken!r} is {inputs[taken]}, and is fed {outputs[given]}"
                )


def _refuse_repeats(items: list[str] | list[tuple[str, str, str]], problem: str) -> None:
    if len(set(items)) != len(items):
        raise ValidationError(f"{problem} {Counter(items).most_common(1)[0][0]!r}")


def _check_extras(graph: Graph, of: messages.Message) -> None:
    check_extra(graph.onnx_extra, of)
    for value in (*graph.inputs, *graph.outputs, *graph.value_info):
        if value.onnx_extra:
            check_extra(value.onnx_extra, messages.VALUE)
    for bound in graph.initializers:
        if bound.onnx_extra:
            is_sparse = isinstance(bound.tensor, SparseTensor)
            check_extra(bound.onnx_extra, messages.SPARSE_TENSOR if is_sparse else messages.INITIALIZER)


def _check_attributes(attributes: Mapping[str, Attribute]) -> None:
    for name, attribute in attributes.items():
        if not isinstance(attribute, Attribute) or not isinstance(attribute.kind, AttributeKind):
            raise ValidationError(f"its attribute {name!r} is not an Attribute with an AttributeKind")
        if attribute.onnx_extra:
            check_extra(attribute.onnx_extra, messages.ATTRIBUTE)


class _GraphChecker:
    def __init__(
        self, where: str, module: Module | None, functions: Mapping[str, Function], limits: Limits
    ) -> None:
        self._where, self._module, self._functions, self._limits = where, module, functions, limits

    def check(
        self, graph: Graph, outer: ChainMap[str, int], depth: int, of: messages.Message = messages.GRAPH
    ) -> None:
        self._limits.check("max_depth", depth, "the nesting of graphs")
        try:
            _check_extras(graph, of)
        except ValidationError as error:
            raise ValidationError(f"{self._where}: {error}") from None
        producers = self._definitions(graph)
        visible = outer.new_child(producers)
        in_order = True
        for position, node in enumerate(graph.nodes):
            for name in node.inputs:
                if name is None:
                    continue
                producer = producers.get(name)
                if producer is None and name not in outer:
                    raise node_error(f"reads {name!r}, which nothing defines", graph, position, self._where)
                in_order = in_order and (producer is None or producer < position)
            if node.attributes or node.onnx_extra or node.domain == OWN_DOMAIN:
                try:
                    self._check_node(node)
                except ValidationError as error:
                    raise node_error(str(error), graph, position, self._where) from None
                for nested in node.subgraphs():
                    self.check(nested, visible, depth + 1)
                    in_order = False
        for value in graph.outputs:
            if value.name not in visible:
                raise ValidationError(f"{self._where} returns {value.name!r}, which nothing defines")
        if not in_order:
            self._refuse_cycles(graph, producers)

    def check_defaults(self, function: Function) -> None:
        """A default's graph reads the values around whichever node refers to it, so only its extras count."""
        try:
            _check_attributes(function.defaults)
            for top in Node("", (), (), function.defaults).subgraphs():
                for graph in top.walk():
                    _check_extras(graph, messages.GRAPH)
                    for node in graph.nodes:
                        check_extra(node.onnx_extra, messages.NODE)
                        _check_attributes(node.attributes)
        except ValidationError as error:
            raise ValidationError(f"{self._where}: {error}") from None

    def _definitions(self, graph: Graph) -> dict[str, int]:
        """For each name, the position of the node that defines it, or -1."""
        inputs, bound = [v.name for v in graph.inputs], [i.name for i in graph.initializers]
        # An initializer may share an input's name: it is then that input's default.
        _refuse_repeats(inputs, f"{self._where} has two inputs named")
        _refuse_repeats(bound, f"{self._where} has two initializers named")
        if len({value.id for value in graph.outputs}) < len({value.name for value in graph.outputs}):
            raise ValidationError(f"{self._where} has two outputs with one id")
        for initializer in graph.initializers:
            slot = initializer.slot
            if (slot is None) == (initializer.tensor is None):
                raise ValidationError(f"{self._where}: {initializer.name!r} needs one of a tensor and a slot")
            if slot is not None and not (
                self._module and slot in self._module and self._module.slot(slot).tensor is not None
            ):
                raise ValidationError(f"{self._where} reads the slot {slot!r}, which holds no tensor")
        producers = dict.fromkeys(inputs + bound, -1)
        for position, node in enumerate(graph.nodes):
            for name in node.outputs:
                if name in producers:
                    raise node_error(f"defines {name!r} a second time", graph, position, self._where)
                if name is not None:
                    producers[name] = position
        if "" in producers:
            raise ValidationError(f"{self._where} has a value with an empty name; an absent one is None")
        return producers

    def _check_node(self, node: Node) -> None:
        if node.onnx_extra:
            check_extra(node.onnx_extra, messages.NODE)
        _check_attributes(node.attributes)
        if is_call(node):
            if callee := find_callee(node, self._module, self._functions):
                check_arity(node, callee)
        elif node.domain == OWN_DOMAIN:
            if node.op_type != SET_GRAD:
                raise ValidationError("is not one of fbmodel's operators")
            if not node.inputs or node.inputs[0] is None or len(node.outputs) != 1:
                raise ValidationError("needs a first input and one output")

    def _refuse_cycles(self, graph: Graph, producers: dict[str, int]) -> None:
        """Nodes that are merely out of order pass, as they do in ONNX Runtime."""
        import graphlib  # Most graphs are in order, and never get here.

        needs = {
            position: [producers[name] for name in used_names(node) if name in producers]
            for position, node in enumerate(graph.nodes)
        }
        try:
            graphlib.TopologicalSorter(needs).prepare()
        except graphlib.CycleError as error:
            cycle = error.args[1]
            problem = f"depends on its own result, through a cycle of {len(cycle) - 1} nodes"
            raise node_error(problem, graph, cycle[0], self._where) from None
