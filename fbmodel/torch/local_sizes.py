"""Let each call work out the sizes that it needs from its own tensors.

PyTorch computes a size such as `x.shape[0]` once, from the root's inputs, however many modules ask for it.
Left so, it would become an input of each of them.
"""

import onnx_ir as ir
import torch

from fbmodel.torch.calls import Call, reads
from fbmodel.torch.exporting import FlatExport
from fbmodel.torch.structure import map_leaves


def recompute_sizes(root: Call, flat: FlatExport) -> None:
    _Scope(root, None, flat.sizes).rewrite()


class _Scope:
    """A call's body, being rebuilt in order, and the values that are at hand so far."""

    def __init__(self, call: Call, caller: "_Scope | None", sizes: dict[ir.Value, str]) -> None:
        self._call = call
        self._caller = caller
        self._sizes = sizes
        self._local: dict[ir.Value, ir.Value] = {}
        self._axes: dict[str, tuple[ir.Value, int]] = {}
        self._location: str | None = None

    def rewrite(self) -> None:
        call = self._call
        body, call.body = call.body, []
        for value in call.arguments or _free_tensors(body):
            # A size that was passed is an input only if no tensor has it.
            if value not in self._sizes or self._caller is None:
                self._learn(value)
        for item in body:
            if isinstance(item, Call):
                _Scope(item, self, self._sizes).rewrite()
                # A size that the callee still takes is this scope's copy, under the argument's name.
                copies = {value: self._nearest(value) for value in item.arguments}
                item.arguments = {copies[value]: name for value, name in item.arguments.items()}
                item.rules = [rule.reading(copies) for rule in item.rules]
                made = item.returned
            else:
                made = self._rewrite_node(item)
            call.body.append(item)
            for value in made:
                self._learn(value)
        call.results = map_leaves(call.results, lambda _, value: value and self._nearest(value))

    def _rewrite_node(self, node: ir.Node) -> list[ir.Value]:
        if _is_scalar_arithmetic(node):
            # Kept for whoever cannot do without it. Its users get a local copy where they can.
            return []
        self._location = node.doc_string
        for user, index, value in list(reads(node)):
            user.replace_input_with(index, self._nearest(value))
        return list(node.outputs)

    def _learn(self, value: ir.Value) -> None:
        self._local.setdefault(value, value)
        for axis, dim in enumerate(value.shape or ()):
            if isinstance(dim, ir.SymbolicDim) and dim.value is not None:
                self._axes.setdefault(dim.value, (value, axis))

    def _nearest(self, value: ir.Value) -> ir.Value:
        """A size as computed by this call, or else by the closest caller that can. Other values stay."""
        if not (value in self._sizes or _is_scalar_arithmetic(value.producer())):
            return value
        local = self._compute(value)
        if local is not None:
            return local
        if self._caller is None:
            return value
        self._caller._location = self._location
        return self._caller._nearest(value)

    def _compute(self, value: ir.Value) -> ir.Value | None:
        if value in self._local or value.is_initializer():
            return self._local.get(value, value)
        node = value.producer()
        if (found := self._axes.get(self._sizes.get(value, ""))) is not None:
            tensor, axis = found
            shape = self._add(ir.node("Shape", [tensor], {"start": axis, "end": axis + 1}))
            copy = self._add(ir.node("Squeeze", [shape]))
        elif node is not None and _is_scalar_arithmetic(node) and len(node.outputs) == 1:
            inputs = [self._compute(source) for source in node.inputs if source is not None]
            if None in inputs or len(inputs) < len(node.inputs):
                return None
            copy = self._add(ir.Node(node.domain, node.op_type, inputs, node.attributes.values()))
        else:
            return None
        copy.type, copy.shape = value.type, value.shape
        self._local[value] = copy
        return copy

    def _add(self, node: ir.Node) -> ir.Value:
        node.doc_string = self._location
        self._call.body.append(node)
        return node.outputs[0]


def _is_scalar_arithmetic(node: ir.Node | None) -> bool:
    """Whether the node stands for Python's work on sizes, rather than for a tensor operation."""
    origin = node.meta.get("node") if node else None
    return origin is not None and isinstance(origin.meta.get("val"), torch.types.py_sym_types)


def _free_tensors(body: list[ir.Node | Call]) -> list[ir.Value]:
    """Stands in for the arguments where they are unknown."""
    nodes = [node for item in body for node in (item.nodes() if isinstance(item, Call) else [item])]
    inside = set(nodes)
    read = [value for node in nodes if not _is_scalar_arithmetic(node) for _, _, value in reads(node)]
    return [v for v in read if v.producer() not in inside and not _is_scalar_arithmetic(v.producer())]
