"""Check what loading never looks at: every checksum, the name index, padding and trailing bytes."""

import math

import numpy as np

from fbmodel.formats.codec import Checked
from fbmodel.formats.fbm.body_reader import BodyReader
from fbmodel.formats.fbm.name_table import NameTable, name_hashes
from fbmodel.formats.fbm.plan_reader import read_plans
from fbmodel.formats.fbm.tensor_store import TensorStore, label
from fbmodel.ir.dtypes import DType
from fbmodel.ir.packing import string_offsets
from fbmodel.storage.extents import Sweep


def verify_file(tensors: NameTable) -> Checked:
    store, index = tensors.store, tensors.store.index
    if extra := index.source.size - index.header.file_size:
        raise index.corrupt(f"{extra:,} bytes follow the end of the model")
    store.check_placement()
    index.check_bodies()
    if index.field_position("bodies"):
        BodyReader(store)
    _check_name_index(tensors)
    _check_data(store)
    records = index.vector("tensors")
    store.check_shapes()
    read_plans(store, None)
    for tensor in np.flatnonzero(records["dtype"] == DType.STRING.value).tolist():
        data = store.extent(tensor).read(verify=False)
        if string_offsets(data, math.prod(store.info(tensor).shape)) is None:
            raise index.corrupt(f"the offsets in {label(index, tensor)} do not match its text")
    return Checked.ALL


def _check_name_index(tensors: NameTable) -> None:
    index = tensors.store.index
    expected = name_hashes(map(str.encode, tensors))
    hashes, order = index.vector("name_hashes"), index.vector("name_order")
    if not (
        np.array_equal(np.sort(order), np.arange(len(expected)))
        and np.array_equal(expected[order], hashes)
        and (hashes[1:] >= hashes[:-1]).all()
    ):
        raise index.corrupt("the name index does not match the names")


def _check_data(store: TensorStore) -> None:
    index = store.index
    records, alignment = index.vector("tensors"), index.alignment()
    if (records["offset"] % alignment).any():
        raise index.corrupt(f"the tensors are not aligned to {alignment} bytes")
    data = Sweep(index.source)
    position = index.header.index_size
    placed = zip(*(records[field].tolist() for field in ("offset", "size", "checksum")), strict=True)
    for tensor, (offset, size, checksum) in enumerate(placed):
        if offset > position and not data.is_zero(position, offset):
            raise index.corrupt(f"the padding before byte {offset:,} is not all zero")
        position = offset + size
        if data.xxh3(offset, position) != checksum:
            raise store.checksum(tensor, checksum).mismatch()
    if not data.is_zero(position, index.header.file_size):
        raise index.corrupt("the padding at the end is not all zero")
