"""Zip archives, told apart by the names of their members: PyTorch's four, Keras and numpy."""

import re

from fbmodel.identification.result import FETCH_AGAIN, Identification
from fbmodel.identification.window import Window
from fbmodel.identification.zip_directory import Directory, find_directory, first_name, member_start
from fbmodel.options import GraphDumpFormat

_FORMATS = {"pytorch": GraphDumpFormat.PYTORCH, "npz": GraphDumpFormat.NPZ}
_KINDS_BY_FIRST_MEMBER = {
    "npz": re.compile(rb".*\.npy", re.DOTALL),
    "pytorch": re.compile(rb"[^/]*/data\.pkl"),
    "torchscript": re.compile(rb"[^/]*/data/\d+"),
    "torch-export": re.compile(rb"[^/]*/(?:archive_format|data/(?:weights|constants|aotinductor)/.*)"),
    "torch-package": re.compile(rb"[^/]*/\.data/.*"),
}
_KERAS_VERSION = re.compile(rb'"keras_version"\s*:\s*"([\w.+-]*)"')


def check(window: Window) -> Identification | None:
    if window.head[:4] not in (b"PK\x03\x04", b"PK\x05\x06"):
        return None
    directory = find_directory(window)
    if directory is None:
        return _cut_archive(window)
    first = next(directory.sampled_names(), b"")
    if directory.empty or (first and all(name.endswith(b".npy") for name in directory.sampled_names())):
        return Identification("npz", GraphDumpFormat.NPZ)
    if b"config.json" in directory and (keras := _KERAS_VERSION.search(directory.text(b"metadata.json"))):
        return Identification("keras", version=keras[1].decode() or None)
    return _torch_archive(directory, first.partition(b"/")[0] + b"/")


def _torch_archive(directory: Directory, folder: bytes) -> Identification | None:
    version_names = [b"version", b".data/version"]
    if directory.text(folder + b"archive_format") == b"pt2":
        kind, version_names = "torch-export", [b"archive_version"]
    elif folder + b".data/extern_modules" in directory:
        kind = "torch-package"
    elif folder + b"constants.pkl" in directory:
        kind = "torchscript"
    elif folder + b"data.pkl" in directory:
        kind = "pytorch"
    else:
        return None
    versions = (directory.text(folder + name) for name in version_names)
    return Identification(kind, _FORMATS.get(kind), next((v.decode() for v in versions if v.isdigit()), None))


def _cut_archive(window: Window) -> Identification:
    """Without the directory, only the first member tells what the archive was going to be."""
    name = first_name(window)
    kind = next((kind for kind, first in _KINDS_BY_FIRST_MEMBER.items() if first.fullmatch(name)), "unknown")
    if name == b"metadata.json" and _KERAS_VERSION.search(member_start(window, 0)):
        kind = "keras"
    problem = (
        f"truncated, the zip archive stops at {window.size:,} bytes without its directory; {FETCH_AGAIN}"
    )
    return Identification(kind, _FORMATS.get(kind), problem=problem)
