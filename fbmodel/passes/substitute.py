"""Inline calls to methods and functions, so that one flat graph is left."""

from collections import ChainMap
from collections.abc import Callable, Mapping, MutableMapping
from typing import NamedTuple

from fbmodel.errors import LimitError, ValidationError
from fbmodel.ir.attributes import Attribute, Attributes
from fbmodel.ir.editor import all_nodes
from fbmodel.ir.graph import CALL_FUNCTION, Graph, Initializer, Node, Value
from fbmodel.ir.model import Model, find_method, with_method
from fbmodel.ir.module import Module, join_path, parent_path
from fbmodel.ir.names import NameSource, defined_names, renamed_edges
from fbmodel.ir.tensors import constant_tensor
from fbmodel.options import DEFAULT_LIMITS, Limits
from fbmodel.passes.bypass import identity
from fbmodel.passes.calls import Callee, find_callee, function_table, is_call, text_attribute
from fbmodel.passes.node_errors import node_error
from fbmodel.passes.resize import INTERPOLATE, interpolate_to_resize
from fbmodel.passes.scopes import class_label, join_scopes, pushes_scope, scope_label
from fbmodel.passes.validation import validate

# The name of an ONNX operator, or a function from the call (less its `function` attribute) to one node.
Substitution = str | Callable[[Node], Node]

_DEFAULT_SUBSTITUTIONS: Mapping[str, Substitution] = {INTERPOLATE: interpolate_to_resize}


def substitute_calls(
    model: Model,
    method: str = "forward",
    *,
    substitutions: Mapping[str, Substitution | None] | None = None,
    limits: Limits = DEFAULT_LIMITS,
) -> Model:
    """A model in which `method` has every CallMethod and CallFunction inlined, and its nodes have scopes.

    Each inlined call of a `forward` adds `Class::variable` to the scope, as in `Net::/Linear::first`.
    Recursion is refused, and so is growth beyond `limits`.

    `substitutions` maps a function's name to the name of an ONNX operator, or to a callable that turns the
    calling node into another. Such a function is replaced rather than inlined. None removes the one default
    entry, which turns `torch.nn.functional.interpolate` into Resize of opset 18. That call takes `(input,
    size, scale_factor)`, and the attributes `mode`, `align_corners`, `antialias` and `spatial_dims`. Resize
    differs from PyTorch when both `antialias` and `align_corners` are set. ONNX Runtime fails on a 2-D call
    whose input comes from a channels-last Transpose, unless that is flattened and reshaped, as in a capture.
    """
    validate(model, limits=limits)
    return with_method(model, method, inlined_graph(model, method, substitutions, limits))


def inlined_graph(
    model: Model,
    method: str,
    substitutions: Mapping[str, Substitution | None] | None = None,
    limits: Limits = DEFAULT_LIMITS,
) -> Graph:
    """The flat graph of a valid model's method. Its slot paths start at the method's module."""
    path, module, found = find_method(model, method)
    assert model.module is not None
    has_calls = any(map(is_call, all_nodes(found.graph)))
    pinned = not all(ancestor.optimize for ancestor in _lineage(model.module, path))
    if not has_calls and not pinned:
        return found.graph
    table = {
        name: s for name, s in {**_DEFAULT_SUBSTITUTIONS, **(substitutions or {})}.items() if s is not None
    }
    inliner = _Inliner(model, module, table, limits)
    name = method.removeprefix(path).removeprefix(".")
    inliner.measure(found.graph, module, (f"{class_label(module)}.{name}",), ())
    scope = scope_label(model.module, path) if has_calls and pushes_scope(name) else ""
    return inliner.top_graph(found.graph, _Frame(module, "", scope, pinned, {}, ""))


def _lineage(root: Module, path: str) -> list[Module]:
    """The module at `path` and those above it."""
    modules = [root]
    while path:
        modules.append(root[path])
        path = parent_path(path, root.slot(path).name)
    return modules


# What each value of an inlined graph is called. None is an absent argument.
_Names = MutableMapping[str, str | None]


class _Frame(NamedTuple):
    """What a call passes down. `attributes` are a function's, and `source_location` is the call's."""

    module: Module | None
    path: str
    scope: str
    pinned: bool
    attributes: Mapping[str, Attribute]
    source_location: str


class _Body(NamedTuple):
    nodes: list[Node]
    initializers: list[Initializer]
    value_info: list[Value]
    slot_names: dict[str, str]


class _Inliner:
    def __init__(self, model: Model, top: Module, table: Mapping[str, Substitution], limits: Limits) -> None:
        self._functions = function_table(model.functions)
        self._top, self._table, self._limits = top, table, limits
        self._sizes: dict[tuple[Graph, Module | None], tuple[int, int]] = {}
        # By the id of a call's attributes, which the entry holds to keep that id taken.
        self._callees: dict[tuple[str, int, Module | None], tuple[Callee | None, object]] = {}
        self._values, self._node_names = NameSource(), NameSource()

    def measure(
        self, graph: Graph, module: Module | None, chain: tuple[str, ...], active: tuple[object, ...]
    ) -> tuple[int, int]:
        """The size and depth after inlining, found without doing it. Refuses recursion and runaways."""
        key = graph, module
        if key in active:
            raise ValidationError(f"recursion cannot be inlined: {' -> '.join(chain)}")
        if key not in self._sizes:
            self._check("max_depth", len(active), "the nesting of calls and graphs", chain)
            size, depth = len(graph.nodes) + len(graph.initializers) + len(graph.value_info) + 1, 0
            for node in graph.nodes:
                if not node.attributes and not is_call(node):
                    continue
                parts = [(nested, module, chain) for nested in node.subgraphs()]
                if callee := self._callee(node, module):
                    owner = f"{class_label(callee.module)}." if callee.module else ""
                    parts.append((callee.graph, callee.module, (*chain, owner + callee.name)))
                for part in parts:
                    part_size, part_depth = self.measure(*part, (*active, key))
                    size, depth = size + part_size, max(depth, part_depth + 1)
            self._check("max_nodes", size, "the size of the graph once inlined", chain)
            self._check("max_depth", depth, "the nesting of calls and graphs", chain)
            self._sizes[key] = size, depth
        return self._sizes[key]

    def _check(self, limit: str, amount: int, subject: str, chain: tuple[str, ...]) -> None:
        try:
            self._limits.check(limit, amount, subject)
        except LimitError as error:
            raise LimitError(f"{' -> '.join(chain)}: {error}") from None

    def _callee(self, node: Node, module: Module | None) -> Callee | None:
        if not is_call(node):
            return None
        key = node.op_type, id(node.attributes), module
        if key not in self._callees:
            is_substituted = node.op_type == CALL_FUNCTION and text_attribute(node, "function") in self._table
            callee = None if is_substituted else find_callee(node, module, self._functions)
            self._callees[key] = callee, node.attributes
        return self._callees[key][0]

    def top_graph(self, graph: Graph, frame: _Frame) -> Graph:
        names: _Names = {name: self._values.fresh(name) for name in defined_names(graph)}
        return self._graph(graph, frame, names)

    def _graph(self, graph: Graph, frame: _Frame, names: _Names) -> Graph:
        body = _Body([], [], [], {})
        self._emit(graph, frame, names, body)
        inputs, outputs = (
            [v._replace(name=names[v.name] or v.name) for v in vs] for vs in (graph.inputs, graph.outputs)
        )
        return graph.replace(
            inputs=inputs,
            outputs=outputs,
            nodes=body.nodes,
            initializers=body.initializers,
            value_info={value.name: value for value in body.value_info}.values(),
        )

    def _emit(self, graph: Graph, frame: _Frame, names: _Names, body: _Body) -> None:
        """Append a graph's contents to `body`. `names` may fix what some of its values are called."""
        defaulted = {value.name for value in graph.inputs}
        for bound in graph.initializers:
            slot = None if bound.slot is None else join_path(frame.path, bound.slot)
            if bound.name not in names and slot in body.slot_names:
                names[bound.name] = body.slot_names[slot]
                continue
            name = names.get(bound.name) or self._values.fresh(slot or join_path(frame.path, bound.name))
            names[bound.name] = name
            body.initializers.append(Initializer(name, bound.tensor, slot, bound.onnx_extra))
            if slot is not None and bound.name not in defaulted:
                body.slot_names.setdefault(slot, name)
        for name in defined_names(graph):
            if name not in names:
                names[name] = self._values.fresh(f"{frame.path}/{name}" if frame.path else name)
        body.value_info.extend([Value(new, *v[1:]) for v in graph.value_info if (new := names.get(v.name))])

        for position, original in enumerate(graph.nodes):
            node = self._placed(original, frame, names)
            if not is_call(node):
                body.nodes.append(node)
            elif callee := self._callee(node, frame.module):
                self._emit_call(node, callee, frame, body)
            else:
                try:
                    body.nodes.append(self._substituted(node))
                except ValidationError as error:
                    raise node_error(str(error), graph, position, frame.scope) from None

    def _placed(self, node: Node, frame: _Frame, names: _Names) -> Node:
        def nested_graph(nested: Graph) -> Graph:
            own: _Names = {name: self._values.fresh(name) for name in defined_names(nested)}
            return self._graph(nested, frame, ChainMap(own, names))

        attributes = node.attributes
        if attributes:
            attributes = node.map_subgraphs(nested_graph).attributes
            if any(attribute.reference for attribute in attributes.values()):
                attributes = Attributes(
                    (name, frame.attributes[own.reference] if own.reference else own)
                    for name, own in attributes.items()
                    if not own.reference or own.reference in frame.attributes
                )
        # Several times quicker than `_replace`.
        return Node(
            node.op_type,
            renamed_edges(node.inputs, names),
            renamed_edges(node.outputs, names),
            attributes,
            node.domain,
            node.name and self._node_names.fresh(node.name),
            node.doc_string,
            join_scopes(frame.scope, node.scope),
            node.source_location or frame.source_location,
            node.overload,
            node.pinned or frame.pinned,
            node.onnx_extra,
        )

    def _emit_call(self, call: Node, callee: Callee, caller: _Frame, body: _Body) -> None:
        graph = callee.graph
        path, scope, pinned, attributes = caller.path, call.scope, call.pinned, {}
        if callee.function:
            attributes = {**callee.function.defaults, **call.attributes}
        else:
            assert caller.module is not None
            path = join_path(path, callee.module_path)
            if pushes_scope(callee.name):
                scope = join_scopes(scope, scope_label(self._top, path))
            pinned = pinned or not all(m.optimize for m in _lineage(caller.module, callee.module_path))
        frame = _Frame(callee.module, path, scope, pinned, attributes, call.source_location)

        names: _Names = {}
        for position, argument in enumerate(graph.inputs):
            given = call.inputs[position] if position < len(call.inputs) else None
            names[argument.name] = given or self._default(argument, callee, body)
        # An initializer under an argument's name is a default that a call has overridden.
        if any(bound.name in names for bound in graph.initializers):
            graph = graph.replace(initializers=[b for b in graph.initializers if b.name not in names])
        produced = {name for node in graph.nodes for name in node.outputs}
        copies = []
        for result, target in zip(graph.outputs, call.outputs, strict=True):
            if target is not None and result.name in produced and result.name not in names:
                names[result.name] = target
            elif target is not None:
                copies.append((result.name, target))
        self._emit(graph, frame, names, body)
        for name, target in copies:
            if (source := names[name]) is None:
                raise ValidationError(f"{callee.name} returns its argument {name!r}, which is absent: {call}")
            body.nodes.append(identity(source, target, call))

    def _default(self, argument: Value, callee: Callee, body: _Body) -> str | None:
        default = callee.defaults.get(argument.name)
        if default is None:
            return None
        tensor = constant_tensor(default, getattr(argument.type, "dtype", None))
        body.initializers.append(Initializer(name := self._values.fresh(argument.name), tensor))
        return name

    def _substituted(self, call: Node) -> Node:
        name = text_attribute(call, "function")
        if name not in self._table:
            raise ValidationError(f"calls {name!r}, which is neither a function of the model nor substituted")
        arguments = Attributes((key, value) for key, value in call.attributes.items() if key != "function")
        call, substitution = call._replace(attributes=arguments, domain=""), self._table[name]
        return call._replace(op_type=substitution) if isinstance(substitution, str) else substitution(call)
