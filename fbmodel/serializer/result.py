"""LoadResult: a loaded model, and the ways to use it."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fbmodel.errors import SerializationError, ValidationError
from fbmodel.formats.origin import Origin
from fbmodel.ir.graph import Graph, Value
from fbmodel.ir.lazy_dict import LazyDict
from fbmodel.ir.model import Model, was_modified
from fbmodel.ir.module import Module
from fbmodel.ir.tensor_map import TensorMap
from fbmodel.ir.tensors import PackedTensor
from fbmodel.options import GraphDumpFormat, GraphLoadConfig
from fbmodel.serializer.opening import open_model
from fbmodel.storage import mapping
from fbmodel.storage.keys import read_key
from fbmodel.storage.provenance import Provenance
from fbmodel.storage.urls import is_url

if TYPE_CHECKING:
    from fbmodel.runtime.executable import Executable

# The runtime and the notebook summary are imported on first use, to keep them out of `import fbmodel`.


class LoadResult:
    """A loaded model, and a context manager. Many threads may read it, and so may forked children.

    It pickles as its path and content hash. Pickling is refused if it was changed, was opened with "cow", or
    is not a local file.
    """

    def __init__(self, model: Model, origin: Origin) -> None:
        self._open: tuple[Model, Origin] | None = model, origin
        self._name = origin.folder or origin.source.name

    @property
    def model(self) -> Model:
        """The whole `Model`, which passes take."""
        self.provenance()
        return self._opened()[0]

    @property
    def origin(self) -> Origin:
        """The files that the model came from, for the layers above. It is no part of the public API."""
        return self._opened()[1]

    @property
    def format(self) -> GraphDumpFormat:
        """The file's format."""
        return self.origin.format

    @property
    def content_hash(self) -> str | None:
        """The `DumpResult.content_hash` of an fbmodel file. None for other formats."""
        return self.origin.content_hash()

    @property
    def tensors(self) -> TensorMap:
        """The tensors by name, as a read-only mapping. Each is a view that is made when it is asked for.

        Compressed, big-endian and interleaved tensors cannot be viewed, so reading one makes a new array.
        """
        model, origin = self._opened()
        origin.source.watch.confirm_if_due()
        return model.tensors

    @property
    def metadata(self) -> LazyDict[Any]:
        """The metadata, decoded on first use. Changing it changes the model, and not the file."""
        return self._opened()[0].metadata

    @property
    def assets(self) -> LazyDict[bytes]:
        """The named files that go with the model, as bytes. Changing them does not change the file."""
        return self._opened()[0].assets

    @property
    def module(self) -> Module | None:
        """The root module, or None for a file of only tensors."""
        return self.model.module

    @property
    def graph(self) -> Graph | None:
        """The graph of the root's `forward` method, or None."""
        return self.model.graph

    @property
    def output_var_list(self) -> list[Value]:
        """The outputs of `graph`, in order."""
        return list(graph.outputs) if (graph := self.graph) else []

    @property
    def output_var_map(self) -> dict[str, Value]:
        """The outputs of `graph`, by name."""
        return {value.name: value for value in self.output_var_list}

    @property
    def output_var_map_id(self) -> dict[int, Value]:
        """The outputs by the ids that they had when they were dumped."""
        return {value.id: value for value in self.output_var_list if value.id is not None}

    def prefetch(self, names: Iterable[str] | None = None) -> None:
        """Read the whole file, or the named tensors, into the page cache now rather than on first touch.

        A remote file is downloaded into the cache. Named tensors of one are fetched and kept in memory.
        """
        origin = self.origin
        if names is None:
            origin.download()
            arrays: list[Any] = [file.buffer for file in origin.files]
        else:
            wanted = [names] if isinstance(names, str) else list(names)
            with origin.keeping_ranges(), origin.reading_ahead(lambda: map(self.tensors.entry, wanted)):
                tensors = [self.tensors[name] for name in wanted]
            arrays = [tensor.data if isinstance(tensor, PackedTensor) else tensor for tensor in tensors]
        with origin.in_use():
            mapping.prefetch(array for array in arrays if isinstance(array, np.ndarray))

    def graph_compile(
        self,
        outputs: Sequence[str] | None = None,
        method: str = "forward",
        threads: int | None = None,
        providers: Sequence[Any] | None = None,
    ) -> "Executable":
        """Make `method` runnable on ONNX Runtime: from a saved plan if one fits, and else from its graph.

        `outputs` names the values to compute, `threads` limits the engine's threads, and `providers` lists
        ONNX Runtime's execution providers. Compile after forking, since those threads do not survive a fork.
        """
        from fbmodel.runtime.compiling import compile_model
        from fbmodel.runtime.request import CompileRequest

        return compile_model(*self._opened(), CompileRequest.of(outputs, method, threads, providers))

    def graph_compile_ahead(
        self,
        outputs: Sequence[str] | None = None,
        method: str = "forward",
        threads: int | None = None,
        providers: Sequence[Any] | None = None,
    ) -> bool:
        """Save a method's plan in the cache, unless the file has one that fits or that was done already.

        `graph_compile` then starts sooner with the same `method` and `outputs`. Raises if the model is
        damaged or cannot be compiled. Returns False, and logs why, if the cache cannot hold the plan. That
        includes a model that was changed, loaded from a buffer, or opened with "cow" or a `key`, and any
        provider but the CPU's.
        """
        from fbmodel.runtime.caching import warn_unprepared
        from fbmodel.runtime.compiling import compile_ahead
        from fbmodel.runtime.request import CompileRequest
        from fbmodel.storage.cache import CacheError

        model, origin = self._opened()
        try:
            compile_ahead(model, origin, CompileRequest.of(outputs, method, threads, providers))
        except (CacheError, OSError) as error:
            warn_unprepared(origin, error)
            return False
        return True

    def close(self) -> None:
        """Drop this object's references. The file is unmapped once no view of it is left."""
        self._open = None

    def __enter__(self) -> "LoadResult":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        model, origin = self._opened()
        if origin.source.path is None:
            raise SerializationError(f"{self._name}: only a model that was loaded by path can be pickled")
        if origin.source.mode == "cow" or was_modified(model):
            raise SerializationError(
                f"{self._name}: a model that was changed, or opened with mode='cow', may differ from its "
                "file and cannot be pickled; save it and load the result"
            )
        # The other process may have another working folder.
        config, base = origin.config, origin.contents.base
        if base and base.source.path is None and not is_url(base.source.name):
            raise SerializationError(f"{self._name}: its base was not given by path, so it cannot be pickled")
        key = None if config.key is None else read_key(config.key)
        config = dataclasses.replace(config, base=base and base.source.place, key=key)
        return _reopened, (origin.folder or origin.source.path, origin.format, config, self._version())

    def provenance(self) -> Provenance:
        """The model gets it when it is first handed out, which keeps this out of the time to open a file."""
        model, origin = self._opened()
        if model._provenance is None:
            model._provenance = origin.provenance()
        return model._provenance

    def _version(self) -> object:
        return self.content_hash or [file.identity for file in self.origin.files]

    def _opened(self) -> tuple[Model, Origin]:
        state = self._open
        if state is None:
            raise ValidationError(f"{self._name}: the model was closed; load it again")
        return state

    def __repr__(self) -> str:
        if self._open is None:
            return f"<LoadResult {self._name!r}, closed>"
        counts = f"{len(self.tensors):,} tensors, {len(self.metadata)} metadata, {len(self.assets)} assets"
        return f"<LoadResult {self._name!r}: {self.format.value}, {counts}>"

    def _repr_html_(self) -> str | None:
        from fbmodel.serializer.notebook import summary_html

        return None if self._open is None else summary_html(*self._open)


def _reopened(path: str, format: GraphDumpFormat, config: GraphLoadConfig, version: object) -> LoadResult:
    result = LoadResult(*open_model(path, format, config))
    if result._version() != version:
        raise SerializationError(f"{path}: the file changed after the model was pickled; load it anew")
    return result
