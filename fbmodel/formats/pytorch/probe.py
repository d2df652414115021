"""PyTorch's four zip archives differ in the names of their members. The form before them has a magic."""

import re

from fbmodel.formats.codec import Finding
from fbmodel.formats.zip_directory import Sample, find_directory, first_name, is_zip, missing_directory
from fbmodel.options import GraphDumpFormat
from fbmodel.storage import InputFile

# A pickle of one large number. From protocol 4 on a frame's header comes first, and before 2 it is text.
_LEGACY = re.compile(
    rb"\x80(?:[\x02\x03]|[\x04\x05].{9})\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"
    rb"|L119547037146038801333356L\n",
    re.DOTALL,
)
_FORMATS = {"pytorch": GraphDumpFormat.PYTORCH}
_KINDS_BY_FIRST_MEMBER = {
    "pytorch": re.compile(rb"[^/]*/data\.pkl"),
    "torchscript": re.compile(rb"[^/]*/data/\d+"),
    "torch-export": re.compile(rb"[^/]*/(?:archive_format|data/(?:weights|constants|aotinductor)/.*)"),
    "torch-package": re.compile(rb"[^/]*/\.data/.*"),
}


def probe(source: InputFile) -> Finding | None:
    if not is_zip(source):
        return Finding("pytorch", GraphDumpFormat.PYTORCH, "legacy") if _LEGACY.match(source.head) else None
    if (directory := find_directory(source)) is not None:
        return _archive(Sample(directory))
    # Only the first member tells what the archive was going to be.
    name = first_name(source)
    kind = next((kind for kind, first in _KINDS_BY_FIRST_MEMBER.items() if first.fullmatch(name)), None)
    return None if kind is None else Finding(kind, _FORMATS.get(kind), fault=missing_directory(source))


def _archive(members: Sample) -> Finding | None:
    folder = next(members.names(), b"").partition(b"/")[0] + b"/"
    version_names = [b"version", b".data/version"]
    if members.text(folder + b"archive_format") == b"pt2":
        kind, version_names = "torch-export", [b"archive_version"]
    elif folder + b".data/extern_modules" in members:
        kind = "torch-package"
    elif folder + b"constants.pkl" in members:
        kind = "torchscript"
    elif folder + b"data.pkl" in members:
        kind = "pytorch"
    else:
        return None
    versions = (members.text(folder + name) for name in version_names)
    return Finding(kind, _FORMATS.get(kind), next((v.decode() for v in versions if v.isdigit()), None))
