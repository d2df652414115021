"""An `.npy` file has a magic number, and an `.npz` file is a zip of nothing else."""

from fbmodel.formats.codec import Finding
from fbmodel.formats.zip_directory import Sample, find_directory, first_name, is_zip, missing_directory
from fbmodel.options import GraphDumpFormat
from fbmodel.storage import InputFile

SUFFIX = ".npy"

_MAGIC = b"\x93NUMPY"
_NPZ = Finding("npz", GraphDumpFormat.NPZ)
_SUFFIX_BYTES = SUFFIX.encode()


def probe(source: InputFile) -> Finding | None:
    if source.head.startswith(_MAGIC):
        version = source.head[len(_MAGIC) : len(_MAGIC) + 2]
        return Finding("npy", GraphDumpFormat.NPZ, "{}.{}".format(*version) if len(version) == 2 else None)
    if not is_zip(source) or ((first := first_name(source)) and not first.endswith(_SUFFIX_BYTES)):
        return None
    if (directory := find_directory(source)) is None:
        return _NPZ._replace(fault=missing_directory(source)) if first else None
    is_array = {name.endswith(_SUFFIX_BYTES) for name in Sample(directory).names()}
    return _NPZ if is_array == {True} or not directory.size else None
