"""Check what loading never looks at: every checksum, the name index, padding and trailing bytes."""

import itertools
import math

import numpy as np

from fbmodel.formats.codec import Checked
from fbmodel.formats.fbm.body_reader import BodyReader
from fbmodel.formats.fbm.foreign_reader import check_names
from fbmodel.formats.fbm.header import FOREIGN
from fbmodel.formats.fbm.layout_generated import SlotKind
from fbmodel.formats.fbm.name_table import NameTable, name_hashes
from fbmodel.formats.fbm.plan_reader import read_plans
from fbmodel.formats.fbm.tensor_store import TensorStore, label
from fbmodel.ir.dtypes import DType
from fbmodel.ir.interleaving import padded_shape
from fbmodel.ir.packing import string_offsets
from fbmodel.storage.extents import SequentialReader

_OF_FOREIGN_BASES = "borrowed_names", "base_headers"


def verify_file(tensors: NameTable) -> Checked:
    store, index = tensors.store, tensors.store.index
    if extra := index.source.size - index.header.file_size:
        raise index.corrupt(f"{extra:,} bytes follow the end of the model")
    if not store.borrowed and (index.span("bases")[1] or index.span("borrowed")[1]):
        raise index.corrupt("its borrowed tensors do not match its feature bits")
    if index.header.required_features & FOREIGN and store.borrowed:
        check_names(store)
    elif index.header.required_features & FOREIGN or any(index.span(f)[1] for f in _OF_FOREIGN_BASES):
        raise index.corrupt("the kind of its base does not match its feature bits")
    store.check_placement()
    index.check_bodies()
    if index.field_position("bodies"):
        BodyReader(store)
    _check_name_index(tensors)
    _check_data(store)
    _check_borrowed(store)
    records = index.vector("tensors")
    store.check_shapes()
    _check_lane_padding(store)
    _check_plans(store)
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


def _check_lane_padding(store: TensorStore) -> None:
    """The engine multiplies by it, so a NaN there would reach the answer without showing in any tensor."""
    for tensor, (_, _, interleaving) in store.interleaved_layouts().items():
        if interleaving is None:
            continue
        shape, (output_lanes, input_lanes, axis) = store.info(tensor).shape, interleaving
        outputs, inputs = padded_shape(shape, interleaving)[:2]
        spare_outputs, spare_inputs = outputs - shape[axis], inputs - shape[1 - axis]
        if spare_outputs or spare_inputs:
            words = store.extent(tensor).read(verify=False).view("<u4")
            tiles = words.reshape(
                outputs // output_lanes, inputs // input_lanes, -1, input_lanes, output_lanes
            )
            if (
                tiles[-1, ..., output_lanes - spare_outputs :].any()
                or tiles[:, -1, :, input_lanes - spare_inputs :].any()
            ):
                raise store.index.corrupt(f"the padding in {label(store.index, tensor)} is not all zero")


def _check_plans(store: TensorStore) -> None:
    index, plans = store.index, read_plans(store, None)
    # A cache entry has no modules: its plan is of a method in another file.
    if plans and len(modules := index.vector("modules")):
        slots = index.vector("slots")[int(modules["slots_start"][-1]) :][: int(modules["slots_count"][-1])]
        methods = set(index.strings.texts(slots["name"][slots["kind"] == SlotKind.METHOD]))
        for plan in plans:
            if plan.method not in methods:
                raise index.corrupt(f"has a plan for {plan.method[:200]!r}, which is no method of the root")


def _check_borrowed(store: TensorStore) -> None:
    """In the order of their places, so that a remote base is not asked for each on its own."""
    extents = [store.extent(tensor) for tensor in sorted(store.borrowed, key=store.borrowed.__getitem__)]
    for base, group in itertools.groupby(extents, lambda extent: extent.source):
        data = SequentialReader(base)
        for extent in group:
            _, offset, size, checksum, _ = extent
            if checksum and data.xxh3(offset, offset + size) != checksum.value:
                raise checksum.mismatch()
            extent.note_match()


def _check_data(store: TensorStore) -> None:
    index = store.index
    records, alignment = store.own_records(), index.alignment()
    if (records["offset"] % alignment).any():
        raise index.corrupt(f"the tensors are not aligned to {alignment} bytes")
    data = SequentialReader(index.source)
    position = index.header.index_size
    placed = zip(*(records[field].tolist() for field in ("offset", "size", "checksum")), strict=True)
    tensors = itertools.filterfalse(store.borrowed.__contains__, range(store.count))
    for tensor, (offset, size, checksum) in zip(tensors, placed, strict=True):
        if offset > position and not data.is_zero(position, offset):
            raise index.corrupt(f"the padding before byte {offset:,} is not all zero")
        position = offset + size
        if data.xxh3(offset, position) != checksum:
            raise store.checksum(tensor, checksum).mismatch()
    if not data.is_zero(position, index.header.file_size):
        raise index.corrupt("the padding at the end is not all zero")
