"""Find the overlays that would stop loading if a file were replaced."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fbmodel.errors import FbmodelError
from fbmodel.formats.codec import Borrowing
from fbmodel.formats.fbm.bases import attach_base, base_path
from fbmodel.formats.fbm.foreign import checksum_of, is_foreign
from fbmodel.formats.fbm.header import BASE, FOREIGN, HEADER_END, MAGIC, Header, has_magic
from fbmodel.formats.fbm.index import Index
from fbmodel.formats.fbm.tensor_store import TensorStore
from fbmodel.options import GraphLoadConfig, Limits
from fbmodel.storage import InputFile, system
from fbmodel.storage.input import family_of
from fbmodel.storage.paths import is_inside_folder, is_same_place, link_chain, paths_beside

# In a folder of more entries than this, only the files named *.fbm are looked into.
_FEW = 256


def broken_overlays(path: str, new: InputFile | None, limits: Limits) -> list[str]:
    """Those that load with the file at `path`, and would not with `new`. None is for one that serves none."""
    if (features := _features(path)) is None:
        return _broken_on_foreign(path, new, limits)
    if features & (BASE | FOREIGN) == BASE or not (overlays := list(_overlays_on(path, limits))):
        return []
    old = InputFile(path)
    if new is not None and _has_same_tensors(old, new, limits):
        return []
    return [
        overlay
        for overlay in overlays
        if (new is None or not _attached(overlay, new, limits)) and _attached(overlay, old, limits)
    ]


def _broken_on_foreign(path: str, new: InputFile | None, limits: Limits) -> list[str]:
    """The file may be their base, or a shard of it."""
    broken = []
    for overlay in sorted(set(_nearby_files(path))) if _may_be_foreign(path) else ():
        if (_features(overlay) or 0) & FOREIGN and (base := _attached(overlay, None, limits)):
            files = family_of(base.source)
            if any(is_same_place(file.place, path) for file in files) and not (
                new is not None and len(files) == 1 and _has_same_bytes(overlay, new, limits)
            ):
                broken.append(overlay)
    return broken


def _may_be_foreign(path: str) -> bool:
    try:
        return os.path.isfile(path) and is_foreign(InputFile(path))
    except (FbmodelError, OSError):
        return False


def _has_same_bytes(overlay: str, new: InputFile, limits: Limits) -> bool:
    """Another format records no checksums, so only its bytes can tell."""
    base = _attached(overlay, new, limits)
    return base is not None and all(e.checksum and checksum_of(e) == e.checksum.value for e in base.extents())


def _has_same_tensors(old: InputFile, new: InputFile, limits: Limits) -> bool:
    """As after an edit of the metadata, which then need not try each overlay."""
    with contextlib.suppress(FbmodelError):
        if has_magic(new):
            first, second = Index(old, limits), Index(new, limits)
            fields = ["size", "checksum", "dims_start", "rank", "dtype"]
            return (
                first.header.required_features == second.header.required_features
                and np.array_equal(first.vector("tensors")[fields], second.vector("tensors")[fields])
                and all(np.array_equal(first.vector(v), second.vector(v)) for v in ("dims", "blockings"))
            )
    return False


def _attached(overlay: str, base: InputFile | None, limits: Limits) -> Borrowing | None:
    """None if it does not load with that base, or without one, with its own."""
    try:
        store = TensorStore(Index(InputFile(overlay), limits), verify=False)
        return attach_base(store, GraphLoadConfig(limits=limits, base=base))
    except (FbmodelError, OSError):
        return None


def _overlays_on(path: str, limits: Limits) -> Iterator[str]:
    for file in sorted(set(_nearby_files(path))):
        if (_features(file) or 0) & BASE:
            with contextlib.suppress(FbmodelError, OSError):
                location = base_path(Index(InputFile(file), limits))
                found = filter(os.path.isfile, paths_beside(file, location))
                if is_inside_folder(location) and is_same_place(next(found, ""), path):
                    yield file


def _nearby_files(path: str) -> Iterator[str]:
    """An overlay's base, or a link to it, lies in its folder or below."""
    links = [Path(link) for link in link_chain(path)]
    own = {link.parent for link in links}
    above = {parent for link in (*links, Path(os.path.abspath(path))) for parent in link.parents}
    listed = {folder: _names(folder) for folder in {Path(os.path.realpath(folder)) for folder in above}}
    # A folder below or next to this one may hold a link to the file, which has its name.
    for folder in own | {folder.parent for folder in own}:
        for name in listed[folder] if len(listed[folder]) <= _FEW else ():
            if os.path.islink(os.path.join(folder, name, links[-1].name)):
                listed.setdefault(folder / name, _names(folder / name))
    for folder, names in listed.items():
        looks_at_all = folder in own and len(names) <= _FEW
        for name in names:
            if (looks_at_all or name.lower().endswith(".fbm")) and not name.endswith(".tmp"):
                yield os.path.join(folder, name)


def _names(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def _features(path: str) -> int | None:
    """What an .fbm file requires, from its header alone. None for anything else."""
    if not os.path.isfile(path):
        return None
    try:
        head = system.read_from_file(path, HEADER_END)
    except OSError:
        return None
    is_ours = len(head) == HEADER_END and head.startswith(MAGIC, 4)
    return Header.from_bytes(head).required_features if is_ours else None
