"""Which file the outputs of a run may replace: only the outputs of an earlier one."""

from collections.abc import Sequence

from fbmodel.api import load
from fbmodel.errors import FbmodelError, SerializationError
from fbmodel.identification import identify
from fbmodel.ir.model import Model, top_graphs
from fbmodel.serializer.overwriting import check_not_external_data, has_content
from fbmodel.storage.places import is_same_place
from fbmodel.storage.urls import local_path


def check_replaceable(target: str, model: Model, outputs: Sequence[str], inputs: Sequence[str]) -> None:
    """`outputs` and `inputs` are what the command line names."""
    if not has_content(target):
        return
    check_not_external_data(target)
    is_input = any(is_same_place(target, path) for file in inputs for path in (file, file.partition("=")[2]))
    names = {*outputs, *(value.name for graph in top_graphs(model) for value in graph.outputs)}
    if is_input or not _holds_outputs(local_path(target), names):
        raise SerializationError(
            f"{target}: holds something other than this model's outputs, and saving would replace it; "
            "name another file, or remove it"
        )


def _holds_outputs(path: str, names: set[str]) -> bool:
    """Weights and outputs are stored alike, so only their names can tell them apart."""
    if identify(path).kind == "npy":
        return path.lower().endswith(".npy")
    try:
        with load(path) as old:
            parts = tuple(f"{name}." for name in names)
            is_bare = old.module is None and not old.assets and old._state()[1].contents.base is None
            # The parts of a sequence or a map have its name and a key. So have the weights of a layer.
            return is_bare and all(
                name in names or (name.startswith(parts) and not name.endswith((".weight", ".bias")))
                for name in old.tensors
            )
    except FbmodelError:
        return False
