"""Find a file's borrowed tensors in its bases."""

import functools
import sys
from collections.abc import Sequence

import numpy as np

from fbmodel.errors import ChecksumError, CorruptFileError, SerializationError, UnsupportedFormatError
from fbmodel.formats.codec import Borrowing
from fbmodel.formats.fbm.checksums import watch_checksums
from fbmodel.formats.fbm.header import BASE, has_magic
from fbmodel.formats.fbm.holdings import contents_of, ids_by_content
from fbmodel.formats.fbm.index import Index
from fbmodel.formats.fbm.layout_generated import BaseKind
from fbmodel.formats.fbm.relaying import Relaid
from fbmodel.formats.fbm.tensor_store import TensorStore, label
from fbmodel.options import GraphLoadConfig, Limits
from fbmodel.storage import InputFile, open_input
from fbmodel.storage.input import MissingSiblingError
from fbmodel.storage.sharing import share_memory
from fbmodel.storage.urls import is_url, without_credentials

_SALVAGE = "or save what the overlay holds by itself with `fbmodel convert --allow-loss`"


def attach_nothing(store: TensorStore) -> None:
    """For an overlay whose base is gone. What it borrows can then be described, and must not be read."""
    gone = InputFile(b"")
    gone.size = sys.maxsize
    store.bases, store.borrowed = [gone], {tensor: (0, 0) for tensor, _ in _borrowed(store)}


def attach_files(store: TensorStore, files: Sequence[InputFile]) -> None:
    """For a cache entry, whose opener knows the bases. Its paths are never followed."""
    borrowed, offsets = _borrowed(store), store.index.vector("tensors")["offset"]
    store.bases = files
    store.borrowed = {tensor: (base, int(offsets[tensor])) for tensor, base in borrowed}


def attach_base(store: TensorStore, config: GraphLoadConfig) -> Borrowing:
    """For an overlay. Only the base's index is read."""
    index, tensors = store.index, [tensor for tensor, _ in _borrowed(store)]
    path = base_path(index)
    if index.vector("tensors")["offset"][tensors].any():
        raise index.corrupt("a tensor that is borrowed by its content has an offset")
    file = _base_file(index, path, tensors[0], config)
    try:
        base = open_base(file, config.limits, index.name)
    except CorruptFileError as error:
        raise type(error)(f"{index.name}: borrows {label(index, tensors[0])} from {error}") from None
    ids, offsets = ids_by_content(base), base.own_records()["offset"].tolist()
    bases, relaid = [base.index.source], None
    for tensor, content in zip(tensors, contents_of(store, tensors), strict=True):
        if ids.get(content):
            store.borrowed[tensor] = 0, offsets[ids[content].pop()]
            continue
        relaid = relaid or Relaid(base, ids)
        if (copy := relaid.take(content)) is None:
            raise ChecksumError(
                f"{index.name}: borrows {label(index, tensor)} from {base.index.name}, which does not have "
                f"it: that base has changed, or is another model; put the original back, {_SALVAGE}"
            )
        store.borrowed[tensor] = len(bases), 0
        bases.append(copy)
    store.bases = bases
    return Borrowing(
        path,
        base.index.source,
        base.index.content_hash,
        lambda: list(map(store.extent, tensors)),
        functools.partial(_borrowed_names, store),
    )


def base_path(index: Index) -> str:
    """What an overlay says of where its base is."""
    bases = index.rows("bases") if index.span("bases")[1] == 1 else []
    if not bases or bases[0][1] != BaseKind.MODEL:
        raise UnsupportedFormatError(
            f"{index.name}: borrows from plain files, as a cache entry does, and cannot be loaded"
        )
    return index.strings.text(bases[0][0])


def open_base(source: InputFile, limits: Limits, overlay: str) -> TensorStore:
    if not has_magic(source):
        raise UnsupportedFormatError(f"{overlay}: its base {source.name} is not an .fbm file")
    index = Index(source, limits)
    if index.header.required_features & BASE:
        raise SerializationError(
            f"{overlay}: its base {source.name} is an overlay itself, and a base must be a whole file"
        )
    watch_checksums(source)
    return TensorStore(index, verify=False)


def _base_file(index: Index, path: str, tensor: int, config: GraphLoadConfig) -> InputFile:
    source = index.source
    if config.base is None and source.path is None and not is_url(source.name):
        raise SerializationError(
            f"{index.name}: is an overlay on {path[:200]!r}; load it by path, or give base="
        )
    try:
        if config.base is None:
            file = source.sibling(path)
        else:
            file = source.with_sibling(open_input(config.base, source.mode))
    except (MissingSiblingError, FileNotFoundError) as error:
        if config.base is not None:
            problem = f"and there is no file {without_credentials(str(config.base))}"
        else:
            problem = f"which is not beside it; put it or a link to it there, {_SALVAGE}"
        raise CorruptFileError(
            f"{index.name}: borrows {label(index, tensor)} from its base {path[:200]!r}, {problem}"
        ) from error
    # A snapshot is shared already, and what the caller opened is the caller's.
    return share_memory(file) if type(file) is InputFile and file is not config.base else file


def _borrowed(store: TensorStore) -> list[tuple[int, int]]:
    index = store.index
    borrowed, base_count = index.vector("borrowed"), index.span("bases")[1]
    tensors = borrowed["tensor"]
    if not len(borrowed):
        raise index.corrupt("its borrowed tensors do not match its feature bits")
    if tensors[-1] >= store.count or (tensors[1:] <= tensors[:-1]).any():
        raise index.corrupt("the borrowed tensors do not ascend, or do not exist")
    if borrowed["base"].max() >= base_count or not index.vector("tensors")["size"][tensors].all():
        raise index.corrupt("a borrowed tensor is empty, or is in no base")
    return index.rows("borrowed")


def _borrowed_names(store: TensorStore, field: str) -> list[str]:
    entries = store.index.vector(field)
    return store.index.strings.texts(entries["name"][np.isin(entries["tensor"], list(store.borrowed))])
