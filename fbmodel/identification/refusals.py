"""Decide which codec reads a file, or say why none does."""

from fbmodel.errors import UnsupportedFormatError
from fbmodel.formats.codec import Finding
from fbmodel.identification.probing import UNKNOWN
from fbmodel.options import GraphDumpFormat
from fbmodel.storage import InputFile

_CAPTURE = "capture the original module with fbmodel.torch.capture, or save its state_dict() with torch.save"
_BINARY = "make it binary with onnx.save(onnx.load(path, format=...), 'model.onnx')"
_UNREADABLE = {
    "torchscript": f"a TorchScript archive, which holds code; {_CAPTURE}",
    "torch-export": f"a torch.export (.pt2) archive, which fbmodel does not read; {_CAPTURE}",
    "torch-package": f"a torch.package archive, which holds code; {_CAPTURE}",
    "onnx-text": f"an ONNX model as text; {_BINARY}",
    "onnx-json": f"an ONNX model as JSON; {_BINARY}",
    "dduf": "a DDUF archive; unzip it, and load the folder",
    "pickle": "a pickle, which could run code and is never loaded; save its arrays with fbmodel.save",
}


def readable_format(source: InputFile, found: Finding, wanted: GraphDumpFormat | None) -> GraphDumpFormat:
    """The format to read `source` in, which must be `wanted` if that is given."""
    if found.fault is not None:
        raise found.fault.cause(f"{source.name}: {found.fault.text}")
    if wanted is not None and found is UNKNOWN:
        return wanted
    if found.format is None:
        what = "not a model file of any known kind" if found is UNKNOWN else f"a {found.kind} file"
        readable = ", ".join(format.value for format in GraphDumpFormat)
        reason = _UNREADABLE.get(found.kind, f"{what}; fbmodel reads {readable}")
        raise UnsupportedFormatError(f"{source.name}: is {reason}")
    if wanted not in (None, found.format):
        raise UnsupportedFormatError(f"{source.name}: is a {found.kind} file, not {wanted.value}")
    return found.format
