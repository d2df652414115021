"""Decode the module tree, the functions and the model's description."""

from types import MappingProxyType
from typing import Any

import numpy as np

from fbmodel.formats.fbm.graph_reader import GraphReader
from fbmodel.formats.fbm.header import NONE
from fbmodel.formats.fbm.layout_generated import SlotKind
from fbmodel.formats.fbm.literal_reader import deferred_literals
from fbmodel.formats.fbm.name_table import NameTable
from fbmodel.formats.fbm.table import Cursor
from fbmodel.ir.attributes import NO_ATTRIBUTES, Attributes
from fbmodel.ir.graph import Function
from fbmodel.ir.model import ModelInfo, Program
from fbmodel.ir.module import EntityType, Method, Module, SlotContent, assembled_module
from fbmodel.ir.tensor_map import TensorDict, TensorMap
from fbmodel.ir.tree_limits import check_tree_size


class ProgramReader:
    def __init__(self, tensors: NameTable) -> None:
        self._tensors = tensors
        self._store = tensors.store
        self._index = index = tensors.store.index
        self._graphs = GraphReader(self._store)
        self._text = self._graphs.catalog.text
        self._methods = dict(enumerate(index.rows("methods")))
        self._literals = dict(enumerate(deferred_literals(self._store, "literals")))

    def program(self) -> Program:
        root = self._root()
        opsets = self._opsets(self._index.rows("opsets"))
        loose = self._tensors if root is None else self._loose_tensors(root)
        return Program(loose, root, tuple(self._functions()), MappingProxyType(dict(opsets)), self._info())

    def _root(self) -> Module | None:
        index = self._index
        index.check_limit("max_modules", index.span("modules")[1], "the number of modules")
        index.check_limit("max_tensors", index.span("slots")[1], "the number of slots")
        modules: list[Module] = []
        slots = Cursor(index, "slots")
        for class_name, start, count, optimize in index.rows("modules"):
            contents = {
                self._text(name): SlotContent(*self._content(kind, target, modules), bool(persistent))
                for name, target, kind, persistent in slots.take(start, count)
            }
            if len(contents) != count or "" in contents:
                raise index.corrupt("a slot's name is empty, or appears twice in its module")
            if any("." in name and c.entity_type is EntityType.MODULE for name, c in contents.items()):
                raise index.corrupt("a submodule's name holds a dot")
            modules.append(assembled_module(self._text(class_name), bool(optimize), contents))
        if not modules:
            return None
        check_tree_size(modules, index.limits, f"{index.name}: ")
        return modules[-1]

    def _content(self, kind: int, target: int, modules: list[Module]) -> tuple[EntityType, Any]:
        match kind:
            case SlotKind.MODULE:
                return EntityType.MODULE, self._index.item(modules, target, "module")
            case SlotKind.PARAMETER:
                return EntityType.PARAMETER, self._store.entry(target)
            case SlotKind.BUFFER:
                return EntityType.ATTRIBUTE, self._store.entry(target)
            case SlotKind.LITERAL:
                value = self._claim(self._literals, target, "value").load()
                if isinstance(value, np.ndarray):
                    raise self._index.corrupt("a slot's tensor is stored as a literal")
                return EntityType.ATTRIBUTE, value
            case SlotKind.METHOD:
                return EntityType.METHOD, self._method(target)
        raise self._index.corrupt(f"a slot is of the unknown kind {kind}")

    def _method(self, method: int) -> Method:
        graph_id, signature = self._claim(self._methods, method, "method")
        graph = self._graphs.top_graph(graph_id)
        if signature == NONE:
            return Method(graph)
        match self._claim(self._literals, signature, "value").load():
            case [dict(defaults), structure]:
                return Method(graph, Attributes(defaults), structure)
            case [dict(defaults), structure, dict(state), *_] if all(type(n) is str for n in state.values()):
                return Method(graph, Attributes(defaults), structure, Attributes(state))
        raise self._index.corrupt("a method's signature is malformed")

    def _claim(self, unclaimed: dict[int, Any], position: int, what: str) -> Any:
        if position not in unclaimed:
            raise self._index.corrupt(f"{what} {position:,} does not exist, or has two owners")
        return unclaimed.pop(position)

    def _loose_tensors(self, root: Module) -> TensorMap:
        """What the name table holds after the slots' paths, which it must list first."""
        entries = iter(self._tensors.entries() if len(self._tensors) else ())
        for path, slot in root.named_slots():
            if (tensor := slot.tensor) is not None:
                name, entry = next(entries, (None, None))
                if name != path or entry is not tensor:
                    raise self._index.corrupt(f"the names do not match the module tree at {path[:200]!r}")
        return TensorDict(dict(entries))

    def _functions(self) -> list[Function]:
        index = self._index
        if not index.span("functions")[1]:
            return []
        index.check_limit("max_modules", index.span("functions")[1], "the number of functions")
        parameters, opsets = Cursor(index, "function_parameters"), Cursor(index, "function_opsets")
        return [
            Function(
                self._text(name),
                self._graphs.top_graph(graph),
                self._text(domain),
                self._text(overload),
                tuple(map(self._text, parameters.take(*ranges[:2]))),
                self._graphs.function_defaults(*ranges[2:4]) if ranges[3] else NO_ATTRIBUTES,
                self._opsets(opsets.take(*ranges[4:])),
            )
            for name, domain, overload, graph, *ranges in index.rows("functions")
        ]

    def _opsets(self, rows: list[tuple[int, int]]) -> tuple[tuple[str, int], ...]:
        return tuple((self._text(domain), version) for version, domain in rows)

    def _info(self) -> ModelInfo:
        scalar = self._index.scalar
        extra = self._index.rows("onnx_extra")
        return ModelInfo(
            producer_name=self._text(scalar("producer_name")),
            producer_version=self._text(scalar("producer_version")),
            domain=self._text(scalar("domain")),
            model_version=scalar("model_version"),
            doc_string=self._text(scalar("doc_string")),
            ir_version=scalar("ir_version"),
            param_names_stripped=bool(scalar("param_names_stripped")),
            onnx_extra=self._store.blob(extra[0]) if extra else b"",
        )
