"""Turn each call into a method of its module."""

from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from fbmodel.interop.from_onnx import model_from_proto
from fbmodel.ir.graph import CALL_FUNCTION, CALL_METHOD, OWN_DOMAIN, Graph, Initializer, Node
from fbmodel.ir.module import Method, Module
from fbmodel.ir.names import NameSource
from fbmodel.torch.calls import Call, reads
from fbmodel.torch.exporting import FlatExport
from fbmodel.torch.guards import with_guards
from fbmodel.torch.interpolate_body import INTERPOLATE_INPUTS
from fbmodel.torch.layout_barrier import needs_barriers, with_barriers
from fbmodel.torch.simplify import simplify
from fbmodel.torch.structure import Path, map_leaves, result_name
from fbmodel.torch.tree import ModuleTree


class MethodWriter:
    """The root's methods share those of the submodules wherever they call them alike."""

    def __init__(self, modules: ModuleTree) -> None:
        self._modules = modules
        self._written: dict[Module, dict[object, str]] = {}

    def add_methods(self, root: Call, flat: FlatExport, name: str, state: Mapping[str, str]) -> None:
        """This uses up the flat graph, whose nested graphs move into the methods."""
        self._flat, self._needs_barriers = flat, needs_barriers(flat.model)
        self._write(root, name)
        root.module[name] = root.module[name]._replace(state=state)

    def _write(self, call: Call, name: str | None = None) -> str:
        """Add the call's method, unless a submodule has that very one, and return its name."""
        builder = _MethodBuilder(call, self._modules)
        for item in call.body:
            if not isinstance(item, Call):
                builder.add_node(item)
            elif item.returned or item.extra_outputs:
                method = self._write(item)
                if item.is_needed:
                    builder.add_call(item, method)
        graph, structure = builder.finish()
        results = len(graph.outputs)
        checked = {value: builder.exposed(value) for value in call.checked}
        graph.opset_imports.update(self._flat.model.opset_imports | {OWN_DOMAIN: 1})
        proto = simplify(ir.Model(graph, ir_version=self._flat.model.ir_version))

        written = self._written.setdefault(call.module, {})
        key = (
            proto.SerializeToString(deterministic=True),
            repr((builder.slots, structure, [rule.text for rule in call.rules])),
        )
        if name or key not in written:
            written[key] = name or (f"forward@{len(written)}" if written else "forward")
            method_graph = _imported(proto, builder.slots).replace(name=written[key])
            # Only now, as simplifying would remove these.
            if call.rules:
                method_graph = with_guards(method_graph, call.rules, checked, results)
            if self._needs_barriers:
                method_graph = with_barriers(method_graph)
            call.module.add_method(written[key], Method(method_graph, output_structure=structure))
        return written[key]


class _MethodBuilder:
    """A method's graph. Weights are inputs for now, which keeps them from being folded into constants."""

    def __init__(self, call: Call, modules: ModuleTree) -> None:
        self._call = call
        self._modules = modules
        self._graph = ir.Graph([], [], nodes=[], name="method")
        self._names = NameSource()
        self._local: dict[ir.Value, ir.Value] = {}
        self._weights: list[ir.Value] = []
        self._location: str | None = None
        self.slots: dict[str, str] = {}
        for value in call.inputs:
            self._local[value] = _like(value, self._names.fresh(call.arguments.get(value, "input")))
            self._graph.inputs.append(self._local[value])

    def add_node(self, node: ir.Node) -> None:
        """Add a copy: other methods still know their values by the original's outputs."""
        inputs = [value and self._read(value) for value in node.inputs]
        for user, index, value in list(reads(node)):
            if user is not node:
                user.replace_input_with(index, self._read(value))
        outputs = [_like(value, "" if value.name == "" else None) for value in node.outputs]
        self._local.update(zip(node.outputs, outputs, strict=True))
        copy = ir.Node(node.domain, node.op_type, inputs, node.attributes.values(), outputs=outputs)
        self._location = copy.doc_string = node.doc_string
        self._graph.append(copy)

    def add_call(self, callee: Call, method: str) -> None:
        inputs = [self._read(value) for value in callee.inputs]
        results = callee.returned + callee.extra_outputs
        outputs = [_like(value) for value in results]
        for value, output in zip(results, outputs, strict=True):
            self._local.setdefault(value, output)
        path = self._modules.module_path(self._call.module, callee.module)
        attributes = {"module": path or "", "method": method}
        self._graph.append(ir.node(CALL_METHOD, inputs, attributes, domain=OWN_DOMAIN, outputs=outputs))

    def finish(self) -> tuple[ir.Graph, Any]:
        """The graph, and how the Python function arranged its outputs."""

        def add_result(path: Path, value: ir.Value | None) -> str | None:
            return None if value is None else self._add_output(value, result_name(path))

        structure = map_leaves(self._call.results, add_result)
        for value in self._call.extra_outputs:
            self._add_output(value, "output" if structure is None else "extra_output")
        for weight in self._weights:
            path = str(weight.name)
            weight.name = self._names.fresh(path)
            self.slots[weight.name] = path
        self._graph.inputs.extend(self._weights)
        return self._graph, structure

    def exposed(self, value: ir.Value) -> str:
        """A name for the value that simplifying keeps: that of an input, or of a new output."""
        return str(self._local[value].name) if value in self._call.inputs else self._add_output(value, "size")

    def _add_output(self, value: ir.Value, name: str) -> str:
        output = _like(value, self._names.fresh(name))
        self._graph.append(
            ir.node("Identity", [self._read(value)], outputs=[output], doc_string=self._location)
        )
        self._graph.outputs.append(output)
        return str(output.name)

    def _read(self, value: ir.Value) -> ir.Value:
        if value not in self._local:
            path = self._modules.weight_path(self._call.module, value)
            local = self._local[value] = _like(value, path or f"constant.{len(self._local)}")
            if path is None:
                local.const_value = ir.tensor(value.const_value.numpy())  # type: ignore[union-attr]
                self._graph.register_initializer(local)
            else:
                self._weights.append(local)
        return self._local[value]


def _like(value: ir.Value, name: str | None = None) -> ir.Value:
    return ir.Value(name=name, type=value.type, shape=None if value.shape is None else value.shape.copy())


def _imported(proto: Any, slots: dict[str, str]) -> Graph:
    """Our graph for a method: its weights are read from slots again, and its constants are its own."""
    model = model_from_proto(proto)
    assert model.graph is not None
    graph = model.graph
    constants = [Initializer(bound.name, model.tensors[bound.name]) for bound in graph.initializers]
    used = {name for nested in graph.walk() for node in nested.nodes for name in node.inputs}
    return _restored(graph).replace(
        inputs=[value._replace(id=None) for value in graph.inputs if value.name not in slots],
        outputs=[value._replace(id=None) for value in graph.outputs],
        initializers=[Initializer(name, slot=path) for name, path in slots.items() if name in used]
        + constants,
    )


def _restored(graph: Graph) -> Graph:
    """Put back what ONNX has no place for: source locations, and absent inputs at the end of a call."""
    nodes = (node._replace(source_location=node.doc_string, doc_string="") for node in graph.nodes)
    return graph.replace(nodes=[_with_all_arguments(node).map_subgraphs(_restored) for node in nodes])


def _with_all_arguments(node: Node) -> Node:
    if node.op_type != CALL_FUNCTION:
        return node
    return node._replace(inputs=node.inputs + (None,) * (len(INTERPOLATE_INPUTS) - len(node.inputs)))
