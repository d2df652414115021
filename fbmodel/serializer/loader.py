"""GraphLoader: from a file of any readable format to a `LoadResult`."""

from collections.abc import Mapping

from fbmodel.errors import SerializationError
from fbmodel.formats.origin import Origin
from fbmodel.formats.registry import as_format
from fbmodel.identification import identify
from fbmodel.ir.model import Model
from fbmodel.ir.tensors import AnyTensor, Tensor, identity_of, resolve
from fbmodel.options import DEFAULT_LOAD, GraphDumpFormat, GraphLoadConfig
from fbmodel.serializer.opening import open_model
from fbmodel.serializer.result import LoadResult
from fbmodel.storage import Source


class GraphLoader:
    """Loads one file, any number of times. Make one with `GraphLoader.make`."""

    def __init__(self, file: Source, format: GraphDumpFormat | None) -> None:
        self._file = file
        self._format = format
        self._loaded: tuple[Model, Origin] | None = None

    @classmethod
    def make(cls, file: Source, format: GraphDumpFormat | str | None = None) -> "GraphLoader":
        """A loader for `file`. Without `format`, the file's content decides."""
        return cls(file, None if format is None else as_format(format))

    @staticmethod
    def identify_graph_dump_format(file: Source) -> GraphDumpFormat | None:
        """The file's format, or None if fbmodel cannot load it. A stream keeps its position."""
        return identify(file).format

    def load(self, config: GraphLoadConfig | None = None) -> LoadResult:
        """Repeated calls with one `config` give independent models over the same tensors."""
        config, loaded = config or DEFAULT_LOAD, self._loaded
        if loaded is None or loaded[1].config != config:
            loaded = self._loaded = open_model(self._file, self._format, config)
        model, origin = loaded
        return LoadResult(model.replace(), origin)

    def shared_tensor_id_map(self) -> dict[int, Tensor]:
        """The tensors that all loads share, numbered in order. Tied names count once."""
        distinct: dict[object, AnyTensor] = {}
        for _, tensor in self._shared_model().tensors.entries():
            distinct.setdefault(identity_of(tensor), tensor)
        return dict(enumerate(map(resolve, distinct.values())))

    def shared_tensor_name_map(self) -> Mapping[str, Tensor]:
        """The tensors that all loads share, by name."""
        model = self._shared_model()
        if model.info.param_names_stripped:
            raise SerializationError(
                "the file was dumped with keep_param_name=False, so its tensors have no names; "
                "use shared_tensor_id_map()"
            )
        return model.tensors

    def _shared_model(self) -> Model:
        self._loaded = self._loaded or open_model(self._file, self._format, DEFAULT_LOAD)
        return self._loaded[0]
