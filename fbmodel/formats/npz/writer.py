"""Write an uncompressed `.npz` whose arrays are aligned, so that they can be mapped."""

import functools
import io
import struct
import zipfile
from collections.abc import Iterable
from typing import IO, Any, cast

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from fbmodel.formats.lossy import common_losses, fitted_tensors, loss
from fbmodel.formats.npz.probe import SUFFIX
from fbmodel.formats.progress import ProgressMeter
from fbmodel.formats.zip_directory import LOCAL_HEADER
from fbmodel.ir.dtypes import DType
from fbmodel.ir.model import Model
from fbmodel.ir.names import NameSource
from fbmodel.ir.tensors import AnyTensor, TensorInfo, as_bytes, to_array
from fbmodel.options import GraphDumpConfig
from fbmodel.storage import Bytes, OutputFile, Written

_ALIGNMENT = 64
_MAX_NAME_BYTES = 65_000
_ZIP64_FIELD_BYTES = 20
_PADDING_FIELD = struct.Struct("<2sH")


def losses(model: Model) -> list[str]:
    tensors = model.tensors
    texts = (name for name in tensors if tensors.info(name).dtype is DType.STRING)
    padded = (name for name in texts if _ends_in_nul(tensors[name]))
    return [
        *common_losses(model, _fits),
        *loss("the metadata", model.metadata),
        *loss("tensor names that a zip cannot hold", (name for name in tensors if _zip_name(name) != name)),
        *loss("the NUL characters that end strings", padded),
    ]


def dump(model: Model, target: OutputFile, config: GraphDumpConfig) -> Written:
    entries = fitted_tensors(model, _fits)
    names = NameSource(entry.name for entry in entries)
    meter = ProgressMeter(config.progress, sum(entry.info.nbytes for entry in entries))
    tensor_bytes = 0
    with target.sequential(durable=config.durable) as stream:
        with zipfile.ZipFile(cast(IO[bytes], stream), "w") as archive:
            for name, tensor, info in entries:
                if (allowed := _zip_name(name)) != name:
                    name = names.fresh(allowed)
                header, chunks = _encoded(tensor, info, meter)
                with archive.open(_aligned(name + SUFFIX, stream.tell()), "w", force_zip64=True) as member:
                    member.write(header)
                    tensor_bytes += sum(member.write(chunk.data) for chunk in chunks)
        return stream.written(tensor_bytes)


def _fits(info: TensorInfo) -> bool:
    return info.dtype.is_native


def _zip_name(name: str) -> str:
    if len(name) > _MAX_NAME_BYTES // 4:
        name = name.encode(errors="replace")[:_MAX_NAME_BYTES].decode(errors="ignore")
    return name.replace("\0", "_")


def _aligned(filename: str, position: int) -> zipfile.ZipInfo:
    """An entry, without a date, whose data starts aligned if its header is written at `position`."""
    entry = zipfile.ZipInfo(filename)
    header_bytes = LOCAL_HEADER.size + len(filename.encode()) + _PADDING_FIELD.size + _ZIP64_FIELD_BYTES
    padding = -(position + header_bytes) % _ALIGNMENT
    entry.extra = _PADDING_FIELD.pack(b"FB", padding) + bytes(padding)
    return entry


def _encoded(tensor: AnyTensor, info: TensorInfo, meter: ProgressMeter) -> tuple[bytes, Iterable[Bytes]]:
    if info.dtype is not DType.STRING:
        return _header(info.dtype.numpy, info.shape), meter.chunks(tensor)
    array = _fixed_width(tensor)
    meter.advance(info.nbytes)
    return _header(array.dtype, info.shape), [as_bytes(array)]


@functools.lru_cache(maxsize=256)
def _header(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    stream = io.BytesIO()
    npy.write_array_header_1_0(stream, {"descr": dtype.str, "fortran_order": False, "shape": shape})
    return stream.getvalue()


def _fixed_width(tensor: AnyTensor) -> NDArray[Any]:
    strings = to_array(tensor)
    return np.array(strings.reshape(-1).tolist(), "S" if strings.dtype == object else "U")


def _ends_in_nul(tensor: AnyTensor) -> bool:
    return bool(_fixed_width(tensor).tolist() != to_array(tensor).reshape(-1).tolist())
