"""Find a file's borrowed tensors in its bases."""

import functools
import sys
from collections.abc import Sequence

import numpy as np

from fbmodel.errors import CorruptFileError, SerializationError, UnsupportedFormatError
from fbmodel.formats.codec import Borrowing
from fbmodel.formats.fbm.checksums import watch_checksums
from fbmodel.formats.fbm.header import BASE, FOREIGN, has_magic
from fbmodel.formats.fbm.index import Index
from fbmodel.formats.fbm.layout_generated import BaseKind
from fbmodel.formats.fbm.name_table import NameTable
from fbmodel.formats.fbm.other_layouts import OtherLayouts
from fbmodel.formats.fbm.tensor_content import contents_of, ids_by_content
from fbmodel.formats.fbm.tensor_store import SALVAGE, TensorStore, label
from fbmodel.options import GraphLoadConfig, Limits
from fbmodel.storage import InputFile
from fbmodel.storage.input import MissingSiblingError
from fbmodel.storage.sharing import share_memory
from fbmodel.storage.urls import is_url, without_credentials

# Other formats and the verifier are imported on first use, to keep them out of opening an overlay.


def attach_nothing(store: TensorStore) -> None:
    """For an overlay whose base is gone. What it borrows can then be described, and must not be read."""
    gone = InputFile(b"")
    gone.size = sys.maxsize
    store.bases, store.borrowed = [gone], {tensor: (0, 0) for tensor, _ in _borrowed(store)}


def attach_files(store: TensorStore, files: Sequence[InputFile]) -> None:
    """For a cache entry, whose opener knows the bases. Its paths are never followed."""
    borrowed, offsets = _borrowed(store), store.index.vector("tensors")["offset"]
    store.bases = store.base_files = files
    store.borrowed = {tensor: (base, int(offsets[tensor])) for tensor, base in borrowed}


def attach_base(store: TensorStore, config: GraphLoadConfig) -> Borrowing:
    """For an overlay. Only the base's index is read."""
    index, tensors = store.index, [tensor for tensor, _ in _borrowed(store)]
    path, is_foreign = base_path(index), index.header.required_features & FOREIGN
    if not is_foreign and index.vector("tensors")["offset"][tensors].any():
        raise index.corrupt("a tensor that is borrowed by its content has an offset")
    file = _base_file(index, path, tensors[0], config)
    base = further = None
    if is_foreign:
        from fbmodel.formats.fbm.foreign_reader import attach_foreign

        attach_foreign(store, tensors, file)
    else:
        # A snapshot is shared already, and what the caller opened is the caller's.
        if type(file) is InputFile and not isinstance(config.base, InputFile):
            share_memory(file)
        try:
            base, further = open_base(file, config.limits, index.name)
        except CorruptFileError as error:
            raise type(error)(f"{index.name}: borrows {label(index, tensors[0])} from {error}") from None
        _attach_by_content(store, tensors, base)
    return Borrowing(
        path,
        file,
        base.index.content_hash if base else lambda: None,
        lambda: list(map(store.extent, tensors)),
        functools.partial(_borrowed_names, store),
        functools.partial(_verify_copy, store),
        further,
    )


def _attach_by_content(store: TensorStore, tensors: list[int], base: TensorStore) -> None:
    ids, offsets = ids_by_content(base), base.index.vector("tensors")["offset"].tolist()
    store.base_files = base.index.source, *base.bases
    bases, other_layouts = list(store.base_files), None
    for tensor, content in zip(tensors, contents_of(store, tensors), strict=True):
        if ids.get(content):
            further, offset = base.borrowed.get(found := ids[content].pop(), (-1, offsets[found]))
            store.borrowed[tensor] = further + 1, offset
            continue
        other_layouts = other_layouts or OtherLayouts(base, ids)
        if (copy := other_layouts.take(content)) is None:
            raise store.lacking(tensor, base.index.name)
        store.borrowed[tensor] = len(bases), 0
        bases.append(copy)
    store.bases = bases


def base_path(index: Index) -> str:
    """What an overlay says of where its base is."""
    bases = index.rows("bases") if index.span("bases")[1] == 1 else []
    if not bases or bases[0][1] not in (BaseKind.MODEL, BaseKind.FOREIGN):
        raise UnsupportedFormatError(
            f"{index.name}: borrows from plain files, as a cache entry does, and cannot be loaded"
        )
    if (bases[0][1] == BaseKind.FOREIGN) != bool(index.header.required_features & FOREIGN):
        raise index.corrupt("the kind of its base does not match its feature bits")
    return index.strings.text(bases[0][0])


def open_base(source: InputFile, limits: Limits, overlay: str) -> tuple[TensorStore, Borrowing | None]:
    """An .fbm file, and the base of another format that it may have in turn. So no chain is a cycle."""
    if not has_magic(source):
        raise UnsupportedFormatError(f"{overlay}: its base {source.name} is not an .fbm file")
    index = Index(source, limits)
    if (features := index.header.required_features) & BASE and not features & FOREIGN:
        raise SerializationError(
            f"{overlay}: its base {source.name} is an overlay itself, on another .fbm file; "
            "name that one as the base, or make this one whole"
        )
    watch_checksums(source)
    store = TensorStore(index, verify=False)
    return store, attach_base(store, GraphLoadConfig(limits=limits)) if features & BASE else None


def _base_file(index: Index, path: str, tensor: int, config: GraphLoadConfig) -> InputFile:
    source = index.source
    if config.base is None and source.path is None and not is_url(source.name):
        raise SerializationError(
            f"{index.name}: is an overlay on {path[:200]!r}; load it by path, or give base="
        )
    try:
        if config.base is None:
            return source.sibling(path)
        from fbmodel.formats.fbm.foreign import base_input

        return source.with_sibling(base_input(config.base, source.mode))
    except (MissingSiblingError, FileNotFoundError) as error:
        if config.base is not None:
            problem = f"and there is no file {without_credentials(str(config.base))}"
        else:
            problem = f"which is not beside it; put it or a link to it there, {SALVAGE}"
        raise CorruptFileError(
            f"{index.name}: borrows {label(index, tensor)} from its base {path[:200]!r}, {problem}"
        ) from error


def _verify_copy(store: TensorStore, copy: InputFile) -> None:
    from fbmodel.formats.fbm.verifier import verify_file

    same = NameTable(index := Index(copy, store.index.limits), verify=False)
    if index.content_hash() != store.index.content_hash():
        raise SerializationError(f"{copy.name}: changed while it was being read; load it again")
    same.store.bases, same.store.borrowed = store.bases, store.borrowed
    verify_file(same)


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
