"""Which model a file is a part of. Only the file that names a part can tell."""

import os
import re

from fbmodel.errors import FbmodelError
from fbmodel.formats.fbm.foreign import part_names
from fbmodel.formats.part_names import MOST_FETCHED_BYTES, may_be_index, may_be_onnx
from fbmodel.identification.probing import identify
from fbmodel.options import DEFAULT_LIMITS, DEFAULT_LOAD, GraphDumpFormat
from fbmodel.serializer.opening import open_model
from fbmodel.storage import open_input
from fbmodel.storage.paths import is_same_place
from fbmodel.storage.remote.filesystems import list_files
from fbmodel.storage.urls import is_url

_NUMBER = r"-\d+(?=-of-\d+\.)"


def is_named_like_a_part(place: str) -> bool:
    return bool(re.search(rf"{_NUMBER}|[._]data", os.path.basename(place)))


def shards_of(place: str) -> list[str]:
    """What a shard index, or the first part of a GGUF model, names. Any other file names nothing."""
    try:
        return [_beside(place, name) for name in part_names(open_input(place), DEFAULT_LIMITS)]
    except (FbmodelError, OSError):
        return []


def owners_of(place: str) -> list[str]:
    """The models beside an existing file that have it as a shard or as external data."""
    try:
        format, own = identify(place).format, os.path.basename(place)
        if format is None:
            return [model for model in _onnx_files(place) if _refers_to(model, place)]
        if format is GraphDumpFormat.GGUF:
            heads = {re.sub(_NUMBER, "-00001", own)} - {own}
        elif format in (GraphDumpFormat.SAFETENSORS, GraphDumpFormat.PYTORCH):
            heads = set(filter(may_be_index, _neighbours(place)))
        else:
            return []
    except (FbmodelError, OSError):
        return []  # One may write where one may not look.
    return [
        head
        for head in sorted(_beside(place, name) for name in heads)
        if (is_url(head) or os.path.isfile(head)) and any(is_same_place(place, s) for s in shards_of(head))
    ]


def _beside(place: str, name: str) -> str:
    return place.removesuffix(os.path.basename(place)) + name


def _neighbours(place: str) -> dict[str, int]:
    """The other names in its folder, each with the bytes that reading it would fetch."""
    if is_url(place):
        names = list_files(_beside(place, ""), recursive=False)
    else:
        names = dict.fromkeys(os.listdir(os.path.dirname(place) or os.curdir), 0)
    names.pop(os.path.basename(place), None)
    return names


def _onnx_files(place: str) -> list[str]:
    models = {_beside(place, name): size for name, size in _neighbours(place).items() if may_be_onnx(name)}
    return sorted(m for m, size in models.items() if size <= MOST_FETCHED_BYTES or place.startswith(m))


def _refers_to(model: str, place: str) -> bool:
    try:
        is_file = is_url(model) or os.path.isfile(model)
        return is_file and open_model(model, None, DEFAULT_LOAD)[1].is_made_of(place)
    except (FbmodelError, OSError):
        return place.startswith(model)  # It cannot be read here, so its name has to do.
