"""Read an ONNX file. Its weights, inline or external, stay where they are and are mapped."""

import onnx
from google.protobuf.message import DecodeError

from fbmodel.errors import CorruptFileError, LimitError, UnsupportedFormatError, ValidationError
from fbmodel.formats.codec import Contents
from fbmodel.formats.onnx.wire import without_weights
from fbmodel.interop.from_onnx import model_from_proto
from fbmodel.interop.onnx_tensors import mark_external
from fbmodel.interop.onnx_types import dtype_from_onnx, text
from fbmodel.ir.dtypes import DType
from fbmodel.ir.stored import tensor_at
from fbmodel.ir.tensors import AnyTensor, checked_info
from fbmodel.options import GraphLoadConfig
from fbmodel.storage import InputFile
from fbmodel.storage.extents import Extent
from fbmodel.storage.links import open_part

# The location of data that lies in the model's own file. No real location holds a zero byte.
_OWN_FILE = "\0"


def read(source: InputFile, config: GraphLoadConfig) -> Contents:
    whole = source.whole()
    try:
        data = whole.read(0, whole.size).data
        serialized, spans = without_weights(data, config.limits)
        proto = onnx.ModelProto.FromString(serialized)
        if not proto.HasField("graph"):
            raise ValidationError("it has no graph")
        for initializer, span in zip(proto.graph.initializer, spans, strict=True):
            if span and initializer.data_location != onnx.TensorProto.EXTERNAL:
                mark_external(initializer, _OWN_FILE, *span)
        return Contents(model_from_proto(proto, _ExternalData(source, whole), config.limits))
    except (DecodeError, ValidationError) as error:
        raise CorruptFileError(f"{source.name}: is not a valid ONNX model: {error}") from error
    except (LimitError, UnsupportedFormatError) as error:
        raise type(error)(f"{source.name}: {error}") from error


class _ExternalData:
    def __init__(self, source: InputFile, whole: InputFile) -> None:
        self._source = source
        self._files = {_OWN_FILE: whole}

    def __call__(self, proto: onnx.TensorProto) -> AnyTensor:
        entries = {text(entry.key): text(entry.value) for entry in proto.external_data}
        dtype = dtype_from_onnx(proto.data_type)
        if dtype is DType.STRING:
            raise ValidationError("strings cannot be raw or external data")
        try:
            offset = int(entries.get("offset") or 0)
            length = int(entries["length"]) if entries.get("length") else None
        except ValueError as error:
            raise ValidationError(f"its external offset or length is not a number: {error}") from None
        info = checked_info(dtype, proto.dims, length)
        location = entries.get("location", "")
        if location not in self._files:
            self._files[location] = open_part(self._source, location)
        file = self._files[location]
        file.check_range(offset, info.nbytes)
        return tensor_at(info, Extent(file, offset, info.nbytes))
