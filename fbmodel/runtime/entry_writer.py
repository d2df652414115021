"""Write a cache entry: a prepared file that holds one plan, and borrows what it can from the user's file."""

import contextlib
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx

from fbmodel.formats.fbm.lending import FileLender
from fbmodel.formats.fbm.writer import Draft
from fbmodel.ir.dtypes import DType
from fbmodel.ir.model import Model
from fbmodel.ir.plan import Plan, PlanWeight, Use
from fbmodel.options import NO_LIMITS, GraphDumpConfig, Limits
from fbmodel.runtime.planning.planner import PlanningError, plan_methods
from fbmodel.runtime.planning.saving import PACKED_NOTE, Saved, notes_of
from fbmodel.runtime.request import CompileRequest
from fbmodel.storage import Bytes, InputFile, OutputFile
from fbmodel.storage.cache import CacheError, Key, check_room

# The engine silently copies a packed weight that is not aligned to 256 bytes.
_PACKED_ALIGNMENT = 256
_SHAREABLE_BITS = (8, 16, 32, 64)


def build_entry(
    model: Model, request: CompileRequest, limits: Limits, key: Key, scratch: str, bases: Sequence[InputFile]
) -> None:
    try:
        [(plan, packing)] = plan_methods(model, [request], limits, scratch, for_cache=True)
    except PlanningError as error:
        raise CacheError(str(error)) from error
    config = GraphDumpConfig(alignment=_PACKED_ALIGNMENT, durable=True, limits=NO_LIMITS)

    def laid_out(plan: Plan, shared: Sequence[Any] | None) -> Draft:
        metadata = {"state": key.state, "description": key.description, "shared": shared}
        return Draft(Model(metadata=metadata), config, [plan], FileLender(bases))

    if packing is None:
        draft = laid_out(plan, None)
    else:
        # The graph names offsets in the file that it is part of. They have a fixed width, so twice is enough.
        packer = _Packer(plan, packing, os.path.basename(key.path))
        draft = laid_out(*packer.by_path(lambda span: 0))
        draft = laid_out(*packer.by_path(draft.offset_of))
    check_room(draft.size)
    with contextlib.suppress(FileNotFoundError):
        os.unlink(key.path)  # It may be anything by now, and must not pass on its permissions.
    draft.write(OutputFile(key.path))


class _Packer:
    """The engine takes packed weights only from a file that it opens, and then borrows no buffer by location.

    So the other weights are shared with it by name.
    """

    def __init__(self, plan: Plan, packing: Saved, location: str) -> None:
        self._plan, self._packing, self._location = plan, packing, location
        self._spans: dict[tuple[int, int], Bytes] = {}

    def by_path(self, offset_of: Callable[[Bytes], int]) -> tuple[Plan, list[Any]]:
        """The plan, and the name, element type and shape of each of its first weights."""

        def moved(offset: str, length: str) -> str:
            start, size = int(offset), int(length)
            if start + size > self._packing.data.size:
                raise CacheError("the engine could not write all of the weights; is the disk full?")
            span = self._spans.setdefault((start, size), self._packing.data[start:][:size])
            return f"{offset_of(span):020}"

        proto = onnx.ModelProto.FromString(np.asarray(self._plan.graph).tobytes())
        weights, shared = [], []
        for tensor in (tensor for tensor in proto.graph.initializer if tensor.external_data):
            notes = notes_of(tensor)
            if (
                self._packing.is_packed(tensor.name)
                or DType(tensor.data_type).block_bits not in _SHAREABLE_BITS
            ):
                # The original stays too: the engine packs it at each start, to learn the packed form's key.
                notes = self._packing.notes[tensor.name].copy()
                notes["offset"] = moved(notes["offset"], notes["length"])
                for note in [note for note in notes if note.startswith(PACKED_NOTE)]:
                    # Written as "operator+hash|offset;length;checksum|...".
                    name, *blobs = notes[note].split("|")
                    spans = (blob.split(";") for blob in blobs)
                    notes[note] = "|".join([name, *(";".join([moved(*s[:2]), *s[1:]]) for s in spans)])
            else:
                weights.append(self._plan.weights[int(notes["location"])])
                shared.append([tensor.name, tensor.data_type, list(tensor.dims)])
            del tensor.external_data[:]
            for note, value in (notes | {"location": self._location}).items():
                tensor.external_data.add(key=note, value=value)
        weights += [PlanWeight(span, None, Use.PACKED) for span in self._spans.values()]
        graph = np.frombuffer(proto.SerializeToString(), np.uint8)
        return self._plan._replace(graph=graph, weights=tuple(weights)), shared
