"""The model: everything that one file holds."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from fbmodel.errors import ValidationError
from fbmodel.ir.graph import Function, Graph
from fbmodel.ir.lazy_dict import LazyDict
from fbmodel.ir.module import (
    EntityType,
    Method,
    Module,
    copy_tree,
    distinct_modules,
    is_modified,
    parent_path,
)
from fbmodel.ir.stored import check_views
from fbmodel.ir.tensor_map import TensorDict, TensorMap
from fbmodel.ir.tensors import AnyTensor
from fbmodel.storage.provenance import Provenance

DEFAULT_OPSET = 21


class ModelInfo(NamedTuple):
    """Where a model came from.

    `producer_name`, `producer_version`, `domain`, `model_version` and `doc_string` are as in ONNX. So is
    `ir_version`, where 0 lets an export choose. `param_names_stripped` says that the weights were renamed to
    numbers when it was saved. `onnx_extra` holds the fields of its ONNX message that inference does not need.
    """

    producer_name: str = ""
    producer_version: str = ""
    domain: str = ""
    model_version: int = 0
    doc_string: str = ""
    ir_version: int = 0
    param_names_stripped: bool = False
    onnx_extra: bytes = b""


class Program(NamedTuple):
    """The parts of a model that a file decodes together. `loose` holds the tensors that are in no slot."""

    loose: TensorMap
    module: Module | None
    functions: tuple[Function, ...]
    opset_imports: Mapping[str, int]
    info: ModelInfo


class Model:
    """A module tree with its methods, tensors by name, functions, metadata and assets.

    `tensors` given here belong to no module. The `tensors` property adds those in slots, by their paths.
    """

    # The files that it, or the model that it was derived from, was read from.
    _provenance: Provenance | None = None

    def __init__(
        self,
        tensors: Mapping[str, Any] | None = None,
        *,
        module: Module | None = None,
        functions: Iterable[Function] = (),
        opset_imports: Mapping[str, int] | None = None,
        metadata: Mapping[str, Any] | None = None,
        assets: Mapping[str, bytes] | None = None,
        info: ModelInfo | None = None,
    ) -> None:
        if opset_imports is None:
            opset_imports = {} if module is None else {"": DEFAULT_OPSET}
        loose = tensors if isinstance(tensors, TensorMap) and module is None else TensorDict(tensors or {})
        self._program = Program(
            loose, module, tuple(functions), MappingProxyType(dict(opset_imports)), info or ModelInfo()
        )
        self._metadata: LazyDict[Any] = LazyDict(metadata)
        self._assets: LazyDict[bytes] = LazyDict(assets)

    @property
    def tensors(self) -> TensorMap:
        """All tensors by name: those in slots under their dotted paths, and then the others."""
        return self._program.loose if self._program.module is None else ModelTensors(self)

    @property
    def module(self) -> Module | None:
        """The root of the module tree. None in a model that is only tensors."""
        return self._program.module

    @property
    def graph(self) -> Graph | None:
        """The root's `forward`, if it has one."""
        content = self.module.contents.get("forward") if self.module else None
        return content.value.graph if content and content.entity_type is EntityType.METHOD else None

    @property
    def functions(self) -> tuple[Function, ...]:
        """The functions that its graphs can call."""
        return self._program.functions

    @property
    def opset_imports(self) -> Mapping[str, int]:
        """The version of each domain of operators. The standard domain is ""."""
        return self._program.opset_imports

    @property
    def info(self) -> ModelInfo:
        """Where the model came from."""
        return self._program.info

    @property
    def metadata(self) -> LazyDict[Any]:
        """A dict of strings, bytes, numbers, None and arrays, and of lists, tuples and dicts of those.

        Each keeps its type in an .fbm file, except that numpy's text and bytes come back as `StringDType`.
        """
        return self._metadata

    @property
    def assets(self) -> LazyDict[bytes]:
        """A dict of files as bytes, such as a tokenizer. Each is read when it is first used."""
        return self._assets

    def replace(self, **changes: Any) -> "Model":
        """An independent model over the same tensors, with the given constructor arguments changed."""
        if "module" not in changes:
            changes["module"] = self.module and copy_tree(self.module)
        kept = ("functions", "opset_imports", "metadata", "assets", "info")
        arguments: dict[str, Any] = {name: getattr(self, name) for name in kept}
        arguments["tensors"] = self._program.loose
        changed = Model(**arguments | changes)
        changed._provenance = self._provenance
        return changed

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle or deep copy holds all the data. It is a `LoadResult` that pickles as a path."""
        loose, module, functions, opsets, info = self._program
        tensors = dict(loose.entries())
        check_views(tensors.values())  # A copy has no checksums.
        fields = tensors, module, functions, dict(opsets), info
        return _rebuilt, (*fields, dict(self.metadata), dict(self.assets))

    def _decoded_program(self) -> Program | None:
        """None while a file's program is still undecoded, and so cannot have been changed."""
        return vars(self).get("_program")

    def _named_tensors(self) -> TensorMap | None:
        """A quicker table of all tensors, where one is known to be current."""
        return None

    def __repr__(self) -> str:
        root = f"{self.module!r}, " if self.module else ""
        counts = f"{len(self.tensors):,} tensors, {len(self.metadata)} metadata, {len(self.assets)} assets"
        return f"<Model: {root}{counts}>"


def _rebuilt(tensors: Mapping[str, Any], *values: Any) -> Model:
    names = ("module", "functions", "opset_imports", "info", "metadata", "assets")
    return Model(tensors, **dict(zip(names, values, strict=True)))


class ModelTensors(TensorMap):
    """A live view of a model's tensors: those in slots, by path, then the loose ones."""

    __slots__ = ("_model",)

    def __init__(self, model: Model) -> None:
        self._model = model

    def entry(self, name: str) -> AnyTensor:
        if (table := self._model._named_tensors()) is not None:
            return table.entry(name)
        loose, module = self._model._program[:2]
        tensor = module.slot(name).tensor if module and name in module else None
        return loose.entry(name) if tensor is None else tensor

    def entries(self) -> Iterable[tuple[str, AnyTensor]]:
        if (table := self._model._named_tensors()) is not None:
            return table.entries()
        loose, module = self._model._program[:2]
        slots = module.named_slots() if module else ()
        return [*((path, t) for path, slot in slots if (t := slot.tensor) is not None), *loose.entries()]

    def __iter__(self) -> Iterator[str]:
        table = self._model._named_tensors()
        return (name for name, _ in self.entries()) if table is None else iter(table)

    def __len__(self) -> int:
        table = self._model._named_tensors()
        return sum(1 for _ in self.entries()) if table is None else len(table)


def loose_tensors(model: Model) -> TensorMap:
    return model._program.loose


def was_modified(model: Model) -> bool:
    """Whether a slot, flag, metadata value or asset was changed since the model was loaded."""
    return tree_was_modified(model) or model.metadata.modified or model.assets.modified


def tree_was_modified(model: Model) -> bool:
    program = model._decoded_program()
    return program is not None and program.module is not None and is_modified(program.module)


def find_method(model: Model, path: str) -> tuple[str, Module, Method]:
    """For a path such as "encoder.layer.0.forward": the module's path, the module and the method."""
    if model.module is None:
        raise ValidationError("the model holds only tensors, and no graph")
    if path not in model.module or model.module.slot(path).entity_type is not EntityType.METHOD:
        known = [name for name, slot in model.module.named_slots() if slot.entity_type is EntityType.METHOD]
        import difflib  # Only this error needs it, and every start would wait for it.

        nearest = difflib.get_close_matches(path, known, n=5, cutoff=0)
        own = "".join(
            f", and it has {name!r}" for name in list(model.module.methods)[:3] if name not in nearest
        )
        raise ValidationError(f"the model has no method {path!r}; the nearest are {nearest}{own}")
    slot = model.module.slot(path)
    return parent_path(path, slot.name), slot._module, slot.value


def top_graphs(model: Model) -> list[Graph]:
    """The graph of every method and function, each once. `Graph.walk` reaches the nested ones."""
    return [graph for graph, _ in graphs_with_modules(model)]


def node_count(model: Model) -> int:
    return sum(len(nested.nodes) for top in top_graphs(model) for nested in top.walk())


def graphs_with_modules(model: Model) -> list[tuple[Graph, Module | None]]:
    """A function has no module."""
    modules = distinct_modules(model.module) if model.module else []
    methods = [(method.graph, module) for module in modules for method in module.methods.values()]
    return [*methods, *((function.graph, None) for function in model.functions)]


def map_graphs(model: Model, change: Callable[[Graph, Module | None], Graph]) -> Model:
    """A model in which `change(graph, its module or None)` replaced each method's and function's graph."""

    def changed_contents(module: Module) -> dict[str, Any]:
        return dict(module.contents) | {
            name: module.contents[name]._replace(value=method._replace(graph=change(method.graph, module)))
            for name, method in module.methods.items()
        }

    return model.replace(
        module=model.module and copy_tree(model.module, changed_contents),
        functions=[function._replace(graph=change(function.graph, None)) for function in model.functions],
    )


def with_method(model: Model, path: str, graph: Graph) -> Model:
    """A model in which the method at `path` has another graph."""
    changed = model.replace()
    _, _, method = find_method(changed, path)
    assert changed.module is not None
    names = {value.name for value in graph.inputs}
    same_outputs = [value.name for value in graph.outputs] == [value.name for value in method.graph.outputs]
    defaults = {name: value for name, value in method.defaults.items() if name in names}
    outputs = {value.name for value in graph.outputs}
    state = {taken: given for taken, given in method.state.items() if taken in names and given in outputs}
    changed.module[path] = Method(graph, defaults, method.output_structure if same_outputs else None, state)
    return changed
