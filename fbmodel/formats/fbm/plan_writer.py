"""Flatten plans into the rows of the index: their weights go into blocks, or stay in a base."""

from collections.abc import Sequence

import numpy as np
import xxhash

from fbmodel.errors import ValidationError
from fbmodel.formats.fbm.graph_writer import GraphWriter, Rows
from fbmodel.formats.fbm.tensor_table import TensorTable
from fbmodel.ir.plan import Plan, PlanWeight
from fbmodel.ir.stored import StoredTensor
from fbmodel.ir.tensors import PackedTensor, copy_stored_bytes, identity_of, info_of
from fbmodel.storage import InputFile
from fbmodel.storage.extents import Extent, Layout


def add_plans(
    plans: Sequence[Plan], bases: Sequence[InputFile], rows: Rows, graphs: GraphWriter, tensors: TensorTable
) -> None:
    """The last thing to add, since borrowed tensors are numbered after all others."""
    graph_ids = [tensors.add_blob(copy_stored_bytes(plan.graph)) for plan in plans]
    weights = {identity_of(weight.tensor): weight for plan in plans for weight in plan.weights}
    if any(weights[identity_of(w.tensor)].blocking != w.blocking for plan in plans for w in plan.weights):
        raise ValidationError("plans ask for one weight in two layouts, and a file holds it in one")
    lent = {key: extent for key, weight in weights.items() if (extent := _place_among(bases, weight))}
    ids = {key: tensors.add(weight.tensor) for key, weight in weights.items() if key not in lent}
    for base in bases if lent else ():
        start = len(rows.vectors["borrowed"])
        for key, extent in lent.items():
            if extent.source is base:
                ids[key] = len(tensors.tensors) + rows.append(
                    "borrowed", _record(weights[key], extent, tensors)
                )
        rows.append("bases", (rows.strings.add(base.place), start, len(rows.vectors["borrowed"]) - start))
    for tensor, blocking in sorted((ids[key], w.blocking) for key, w in weights.items() if w.blocking):
        rows.append("blockings", (tensor, *blocking))
        if tensor < len(tensors.tensors):
            tensors.blockings[tensor] = blocking
    for plan, graph in zip(plans, graph_ids, strict=True):
        groups = plan.inputs, plan.optional, plan.ignored, plan.outputs
        row = (
            *rows.strings.add_all((plan.method, plan.platform.engine_version, plan.platform.machine)),
            plan.platform.block,
            graph,
            *rows.extend("plan_weights", [(ids[identity_of(w.tensor)], w.use) for w in plan.weights]),
            graphs.add_values([value for group in groups for value in group]),
            *map(len, groups),
            plan.finished,
        )
        rows.append("plans", row)


def _place_among(bases: Sequence[InputFile], weight: PlanWeight) -> Extent | None:
    """Where a base has the weight just as the engine reads it."""
    tensor, found = weight.tensor, None
    data = tensor.data if isinstance(tensor, PackedTensor) else tensor
    if isinstance(tensor, StoredTensor):
        if tensor.extent.source in bases and tensor.extent.layout == Layout(blocking=weight.blocking):
            found = tensor.extent
    elif isinstance(data, np.ndarray) and data.flags.c_contiguous and not weight.blocking:
        for base in bases:
            offset = data.ctypes.data - base.read(0, 0).ctypes.data
            if 0 <= offset <= base.size - data.nbytes:
                found = Extent(base, offset, data.nbytes)
    return found if found and not found.offset % info_of(tensor).dtype._word_bytes else None


def _record(weight: PlanWeight, extent: Extent, tensors: TensorTable) -> tuple[int, ...]:
    dtype, shape, _ = info_of(weight.tensor)
    checksum = xxhash.xxh3_64_intdigest(extent.read(verify=False).data)
    return extent.offset, extent.size, checksum, tensors.add_shape(shape), len(shape), dtype.value
