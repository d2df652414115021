"""Decide which codec reads a file, or say why none does."""

from fbmodel.errors import CorruptFileError, SerializationError, TruncatedFileError, UnsupportedFormatError
from fbmodel.identification import Identification, identify
from fbmodel.options import GraphDumpFormat
from fbmodel.storage import InputFile

_OWN = GraphDumpFormat.FLATBUFFERS
_CAPTURE = "capture the original module with fbmodel.torch.capture, or save its state_dict() with torch.save"
_UNREADABLE = {
    "torchscript": f"a TorchScript archive, which holds code; {_CAPTURE}",
    "torch-export": f"a torch.export (.pt2) archive, which fbmodel does not read; {_CAPTURE}",
    "torch-package": f"a torch.package archive, which holds code; {_CAPTURE}",
    "pickle": "a pickle, which could run code and is never loaded; save its arrays with fbmodel.save",
}


def checked_format(source: InputFile, wanted: GraphDumpFormat | None = None) -> GraphDumpFormat:
    """The format of `source`, which must be `wanted` if that is given."""
    # Our own codec checks its header itself, and says more exactly what is wrong.
    if wanted in (None, _OWN) and source.read(0, min(source.size, 8)).tobytes()[4:] == b"FBM1":
        return _OWN
    found = identify(source)
    if found.problem:
        raise _problem_error(found)(f"{source.name}: {found.problem}")
    if wanted is not None and found.kind == "unknown":
        return wanted
    if found.format is None:
        raise UnsupportedFormatError(f"{source.name}: is {_unreadable(found.kind)}")
    if wanted not in (None, found.format):
        raise UnsupportedFormatError(f"{source.name}: is a {found.kind} file, not {wanted.value}")
    return found.format


def _unreadable(kind: str) -> str:
    what = "not a model file of any known kind" if kind == "unknown" else f"a {kind} file"
    readable = ", ".join(format.value for format in GraphDumpFormat)
    return _UNREADABLE.get(kind, f"{what}; fbmodel reads {readable}")


def _problem_error(found: Identification) -> type[SerializationError]:
    if found.problem and found.problem.startswith("truncated"):
        return TruncatedFileError
    return UnsupportedFormatError if found.format is None else CorruptFileError
