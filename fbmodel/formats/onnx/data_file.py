"""Which file holds an ONNX model's external data, and which one a save makes needless."""

import functools
import itertools
import os
import re
from collections.abc import Collection, Iterator
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from fbmodel.errors import ValidationError
from fbmodel.formats.onnx.wire import without_weights
from fbmodel.formats.part_names import MOST_FETCHED_BYTES, may_be_onnx
from fbmodel.interop.onnx_tensors import tensors_in
from fbmodel.interop.onnx_types import text
from fbmodel.options import Limits
from fbmodel.storage import InputFile, OutputFile
from fbmodel.storage.file_set import FileSet, Kind, lock_of
from fbmodel.storage.remote.filesystems import list_files
from fbmodel.storage.urls import is_url

SUFFIX = ".data"


def model_files(place: str, target: OutputFile, limits: Limits) -> FileSet:
    def other_models(names: Collection[str]) -> list[str]:
        models = list(filter(may_be_onnx, names))
        if not is_url(place):
            return models
        sizes = list_files(place.removesuffix(os.path.basename(place)), recursive=False) if models else {}
        return [name for name in models if sizes.get(name, 0) <= MOST_FETCHED_BYTES]

    # The onnx package refuses data that has a second hard link.
    kind = Kind(functools.partial(_locations, limits), other_models, takes_hard_links=False)
    return FileSet(place, kind, target.spared)


def may_have_data(place: str) -> bool:
    """A quick look, which spares most saves of a single file the reading of the old one."""
    return any(map(os.path.lexists, (place + SUFFIX, f"{place}.1{SUFFIX}", lock_of(place))))


def own_data(files: FileSet) -> list[str]:
    """What the old model refers to under a name that a save gives. Any other file may be shared."""
    pattern = re.compile(rf"{re.escape(files.name)}(\.\d+)?\.data")
    names = (name for name in files.old or () if pattern.fullmatch(files.proper(name)))
    return [name for name in names if not os.path.islink(files.place(name))]


def data_name(files: FileSet, target: OutputFile) -> str:
    """NAME.data, or NAME.1.data and so on where that file belongs to something else."""
    if files.listing is None:
        return f"{files.name}.{os.urandom(8).hex()}{SUFFIX}"
    own, link_folder = own_data(files), os.path.realpath(os.path.dirname(target.name))

    def is_free(name: str) -> bool:
        # Through a link to the model, a file beside that link would be found first.
        seen = os.path.join(link_folder, name)
        if not is_url(target.name) and os.path.lexists(seen) and os.path.realpath(seen) != files.place(name):
            return False
        return not files.has(name) or (name in own and not files.is_shared(name))

    names = (f"{files.name}.{number}{SUFFIX}" for number in itertools.count(1))
    return next(filter(is_free, itertools.chain([files.name + SUFFIX], names)))


def location_entries(message: Any) -> Iterator[onnx.StringStringEntryProto]:
    """The entries by which the tensors of a message, at any depth, name their files."""
    return (entry for t in tensors_in(message) for entry in t.external_data if entry.key == "location")


def _locations(limits: Limits, source: InputFile) -> set[str]:
    whole = source.whole()
    try:
        serialized = without_weights(whole.read(0, whole.size).data, limits)[0]
        if b"location" not in serialized:
            return set()
        return {text(entry.value) for entry in location_entries(onnx.ModelProto.FromString(serialized))}
    except (DecodeError, ValidationError):
        return set()
