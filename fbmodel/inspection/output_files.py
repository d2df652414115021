"""Which file the outputs of a run may replace: only the outputs of an earlier one."""

from collections.abc import Sequence

from fbmodel.api import load
from fbmodel.errors import FbmodelError, SerializationError
from fbmodel.formats.registry import format_for_name
from fbmodel.identification import identify
from fbmodel.ir.model import Model, top_graphs
from fbmodel.serializer.overwriting import check_no_part, has_content, replaced_places
from fbmodel.storage.paths import is_same_place
from fbmodel.storage.urls import local_path, without_credentials


def check_replaceable(target: str, model: Model, outputs: Sequence[str], inputs: Sequence[str]) -> None:
    """`outputs` and `inputs` are what the command line names."""
    names = {*outputs, *(value.name for graph in top_graphs(model) for value in graph.outputs)}
    read = [path for file in inputs for path in (file, file.partition("=")[2])]
    for place in filter(has_content, replaced_places(local_path(target), format_for_name(target))):
        if any(is_same_place(place, path) for path in read) or not _holds_outputs(place, names):
            check_no_part(place)
            raise SerializationError(
                f"{without_credentials(place)}: holds something other than this model's outputs, and saving "
                "would replace it; name another file, or remove it"
            )


def _holds_outputs(path: str, names: set[str]) -> bool:
    """Weights and outputs are stored alike, so only their names can tell them apart."""
    if identify(path).kind == "npy":
        return path.lower().endswith(".npy")
    try:
        with load(path) as old:
            parts = tuple(f"{name}." for name in names)
            is_bare = old.module is None and not old.assets and old.origin.contents.base is None
            # The parts of a sequence or a map have its name and a key. So have the weights of a layer.
            return is_bare and all(
                name in names or (name.startswith(parts) and not name.endswith((".weight", ".bias")))
                for name in old.tensors
            )
    except FbmodelError:
        return False
