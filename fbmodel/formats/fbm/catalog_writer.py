"""Flatten a model into the columns of the index, and the list of tensors that they refer to."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fbmodel.errors import ValidationError
from fbmodel.formats.fbm import layout_generated as layout
from fbmodel.formats.fbm.borrowing import Borrower
from fbmodel.formats.fbm.graph_writer import GraphWriter, Rows
from fbmodel.formats.fbm.header import MAX_INLINE_LITERAL, NONE
from fbmodel.formats.fbm.layout_generated import BaseKind, SlotKind
from fbmodel.formats.fbm.name_table import name_hashes
from fbmodel.formats.fbm.plan_writer import add_plans
from fbmodel.formats.fbm.tensor_table import TensorTable
from fbmodel.formats.progress import ProgressMeter
from fbmodel.ir.graph import Function
from fbmodel.ir.literals import encode_literal
from fbmodel.ir.model import Model
from fbmodel.ir.module import EntityType, Method, Module, SlotContent, distinct_modules
from fbmodel.ir.plan import Plan
from fbmodel.ir.tensors import is_tensor
from fbmodel.options import GraphDumpConfig


class CatalogWriter:
    """After construction, `catalog` and `bodies` hold the fields of the two tables.

    `read_bytes` is the progress that borrowing has reported.
    """

    def __init__(
        self,
        model: Model,
        config: GraphDumpConfig,
        plans: Sequence[Plan] = (),
        borrower: Borrower | None = None,
    ) -> None:
        self._limits = limits = config.limits
        self.tensors = TensorTable(limits)
        self._rows = rows = Rows(limits)
        self._graphs = GraphWriter(rows, self.tensors, limits)
        fields = self._add_names(model)
        if model.module is not None:
            self._add_modules(model.module)
        for function in model.functions:
            self._add_function(function)
        rows.extend("opsets", self._opsets(model.opset_imports.items()))
        self._add_metadata_and_assets(model)
        fields |= self._add_info(model)
        model_tensors = len(self.tensors.tensors)
        add_plans(plans, rows, self._graphs, self.tensors)
        self.read_bytes = 0
        if borrower is not None:
            meter = ProgressMeter(config.progress, self.tensors.stored_bytes())
            borrower.borrow(self.tensors, model_tensors, meter)
            self.read_bytes = meter.done
            self._add_bases(borrower)
        rows.extend("blockings", [(tensor, *lanes) for tensor, lanes in self.tensors.interleaved().items()])
        fields |= {"tensors": self.tensors.records(), "dims": self.tensors.dims}
        self.catalog = fields | rows.columns()
        self.bodies = self._graphs.bodies.columns() if rows.vectors["graphs"] else None
        for field in ("graphs", "values"):
            limits.check("max_nodes", len(rows.vectors[field]), f"the number of {field}")
        for field in ("nodes", "initializers", "value_info"):
            count = len(self._graphs.bodies.vectors[field])
            limits.check("max_nodes", count, f"the number of {field}")
        limits.check("max_modules", len(model.functions), "the number of functions")

    def _add_bases(self, borrower: Borrower) -> None:
        rows, borrowed = self._rows, self.tensors.borrowed
        if borrowed:
            rows.extend("bases", [(rows.strings.add(path), borrower.kind) for path in borrower.paths])
            rows.extend("borrowed", [(tensor, borrowed[tensor].base) for tensor in sorted(borrowed)])
            rows.extend("base_headers", borrower.headers)
            if borrower.kind == BaseKind.FOREIGN:
                rows.extend(
                    "borrowed_names", rows.strings.add_all([borrowed[t].name for t in sorted(borrowed)])
                )

    def _add_names(self, model: Model) -> dict[str, Any]:
        named = dict(model.tensors.entries())
        self._limits.check("max_tensors", len(named), "the number of tensor names")
        names = np.empty(len(named), layout.NAME)
        names["name"] = self._rows.strings.add_all(named)
        names["tensor"] = self.tensors.add_named(named.values())
        hashes = name_hashes(map(str.encode, named))
        order = np.argsort(hashes, kind="stable")
        return {"names": names, "name_hashes": hashes[order], "name_order": order}

    def _add_modules(self, root: Module) -> None:
        rows = self._rows
        ids: dict[Module, int] = {}
        for module in distinct_modules(root):
            slots = []
            for name, content in module.contents.items():
                kind, target = self._slot_target(content, ids)
                slots.append((rows.strings.add(name), target, kind, content.persistent))
            row = (rows.strings.add(module.class_name), *rows.extend("slots", slots), module.optimize)
            ids[module] = rows.append("modules", row)

    def _slot_target(self, content: SlotContent, modules: dict[Module, int]) -> tuple[int, int]:
        entity_type, value = content.entity_type, content.value
        if entity_type is EntityType.MODULE:
            return SlotKind.MODULE, modules[value]
        if entity_type is EntityType.METHOD:
            return SlotKind.METHOD, self._add_method(value)
        if not is_tensor(value):
            return SlotKind.LITERAL, self._rows.append("literals", self._literal(value))
        kind = SlotKind.PARAMETER if entity_type is EntityType.PARAMETER else SlotKind.BUFFER
        return kind, self.tensors.add(value)

    def _add_method(self, method: Method) -> int:
        signature = NONE
        if (state := dict(method.state)) or method.defaults or method.output_structure is not None:
            literal = self._literal(
                [dict(method.defaults), method.output_structure, *([state] if state else ())]
            )
            signature = self._rows.append("literals", literal)
        return self._rows.append("methods", (self._graphs.add_graph(method.graph), signature))

    def _add_function(self, function: Function) -> None:
        rows = self._rows
        row = (
            *rows.strings.add_all((function.name, function.domain, function.overload)),
            self._graphs.add_graph(function.graph),
            *rows.extend("function_parameters", rows.strings.add_all(function.parameters)),
            *self._graphs.add_defaults(function.defaults),
            *rows.extend("function_opsets", self._opsets(function.opset_imports)),
        )
        rows.append("functions", row)

    def _opsets(self, imports: Any) -> list[tuple[int, int]]:
        return [(version, self._rows.strings.add(domain)) for domain, version in imports]

    def _add_metadata_and_assets(self, model: Model) -> None:
        rows = self._rows
        rows.extend("metadata_keys", rows.strings.add_all(model.metadata))
        for key in model.metadata:
            try:
                rows.append("metadata_values", self._literal(model.metadata[key]))
            except ValidationError as error:
                raise ValidationError(f"metadata {key!r}: {error}") from None
        for name in model.assets:
            try:
                rows.append("assets", (rows.strings.add(name), self.tensors.add_blob(model.assets[name])))
            except ValidationError as error:
                raise ValidationError(f"asset {name!r}: {error}") from None

    def _literal(self, value: Any) -> tuple[int, int]:
        text = encode_literal(value, self._limits)
        if len(text) <= MAX_INLINE_LITERAL:
            return self._rows.strings.add(text), NONE
        return 0, self.tensors.add_blob(text)

    def _add_info(self, model: Model) -> dict[str, Any]:
        fields = model.info._asdict()
        for field in ("producer_name", "producer_version", "domain", "doc_string"):
            fields[field] = self._rows.strings.add(fields[field])
        return fields | {
            "onnx_extra": [self.tensors.add_blob(extra)] if (extra := fields["onnx_extra"]) else []
        }
