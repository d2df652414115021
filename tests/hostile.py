"""Damage a file while keeping its checksums valid, and walk whatever it then loads as."""

import contextlib
import io
import struct

import numpy as np
import xxhash

import fbmodel
from fbmodel.formats.fbm import layout_generated as layout
from fbmodel.formats.fbm.header import HEADER_END, Header, seal
from fbmodel.formats.fbm.table import Table
from fbmodel.inspection.summary import summarize
from fbmodel.ir.model import top_graphs
from fbmodel.ir.tensors import to_array
from tests.formats.fbm.planned import opened_with
from tests.models import saved

EDGE_VALUES = (
    0,
    1,
    2,
    3,
    0x7F,
    0x80,
    0xFF,
    0x7FFF,
    0xFFFF,
    2**31 - 1,
    2**31,
    2**32 - 1,
    2**62,
    2**63,
    2**64 - 1,
)


class Crafted:
    """A file whose vectors are writable numpy arrays: `crafted["tensors"]["offset"][0] = 1`."""

    def __init__(self, data):
        self.data = bytearray(data)
        self.index = Table(memoryview(self.data), 0, layout.INDEX, "crafted")

    def __getitem__(self, field):
        if field in layout.INDEX:
            return self.index.vector(field)
        return self.body(field)

    def body(self, field):
        return Table(memoryview(self.data), self.index.field_position("bodies"), layout.BODIES, "").vector(
            field
        )

    def hide(self, *fields):
        """Make fields of the index absent. This object's own view of them stays."""
        table = struct.unpack_from("<I", self.data)[0]
        vtable = table - struct.unpack_from("<i", self.data, table)[0]
        for field in filter(self.index.field_position, fields):
            struct.pack_into("<H", self.data, vtable + 4 + 2 * layout.INDEX[field][0], 0)

    def sealed(self, **header_changes):
        return resealed(self.data, **header_changes)


def assign(vector, field, position, value):
    def change(crafted):
        column = crafted[vector][field] if field else crafted[vector]
        column[position] = value(column) if callable(value) else value

    return change


def resealed(data, **header_changes):
    """The same bytes with the index's checksums made right, and the tensors' too where that is possible."""
    data = bytearray(data)
    if len(data) < HEADER_END:
        return bytes(data)
    memory = memoryview(data)
    with contextlib.suppress(fbmodel.FbmodelError):
        index = Table(memory, 0, layout.INDEX, "crafted")
        records, borrowed = index.vector("tensors")[:200], set(index.vector("borrowed")["tensor"].tolist())
        for tensor, (start, size) in enumerate(records[["offset", "size"]].tolist()):
            if tensor not in borrowed:
                records["checksum"][tensor] = xxhash.xxh3_64_intdigest(memory[start : start + size])
    seal(memory, Header.from_bytes(data)._replace(**header_changes))
    return bytes(data)


def mutated(data, random, fields=None):
    """One to three changes, mostly to whole `fields` of the index, where they reach the decoders."""
    crafted = Crafted(data)
    vectors = (
        [crafted.body(field) for field in layout.BODIES] if crafted.index.field_position("bodies") else []
    )
    vectors += [crafted[field] for field in layout.INDEX if _is_vector(field)]
    vectors = [crafted[field] for field in fields] if fields else vectors
    vectors = [vector for vector in vectors if len(vector)]
    for _ in range(random.choice((1, 1, 2, 3))):
        if random.random() < 0.7:
            vector = random.choice(vectors)
            column = vector[random.choice(vector.dtype.names)] if vector.dtype.names else vector
            position = random.randrange(len(column))
            near = int(column[position]) + random.choice((-2, -1, 1, 2, 8, 64))
            value = random.choice(
                (near, int(random.choice(column)), random.randrange(40), random.choice(EDGE_VALUES))
            )
            column[position] = np.array(value % 2**64, np.uint64).astype(column.dtype)
        else:
            position = random.randrange(len(data) - 8)
            size = random.choice((1, 1, 2, 4, 8))
            value = random.choice((random.getrandbits(64), random.choice(EDGE_VALUES)))
            crafted.data[position : position + size] = struct.pack("<Q", value)[:size]
    return crafted.sealed()


def _is_vector(field):
    scalars = ("alignment", "bodies", "producer_name", "producer_version", "domain", "doc_string")
    return field not in (*scalars, "model_version", "ir_version", "param_names_stripped")


def walk(data):
    """Use a file in every way. Returns how many of the steps raised an FbmodelError."""
    fbmodel.identify(data)
    steps = [fbmodel.verify] + [lambda d, step=step: step(fbmodel.load(d)) for step in _STEPS]
    refusals = 0
    for step in steps:
        try:
            step(data)
        except fbmodel.FbmodelError:
            refusals += 1
    return refusals


def walk_with_bases(data, bases):
    """Use a file as the cache uses an entry. Raises at the first fault."""
    contents = opened_with(data, bases)
    contents.verify()
    for plan in contents.plans(None):
        for tensor in (plan.graph, *(weight.tensor for weight in plan.weights)):
            with contextlib.suppress(fbmodel.MissingDependencyError):
                to_array(tensor).tobytes()


def inspected(loaded):
    return summarize(loaded.model, loaded.origin, (), whole_values=True)


def _tensors(loaded):
    loaded.tensors.get("scale")
    repr(loaded)
    for name, tensor in loaded.tensors.items():
        assert loaded.tensors.info(name).shape == loaded.tensors[name].shape
        with contextlib.suppress(fbmodel.MissingDependencyError):  # Blocks need the gguf package.
            to_array(tensor).tobytes()
        if tensor.shape and not loaded.tensors.info(name).dtype.is_packed:
            loaded.tensors.slice(name)[1:].tobytes()


def _labels(loaded):
    return dict(loaded.metadata), dict(loaded.assets), repr(loaded.metadata), loaded.content_hash


def _program(loaded):
    for path, slot in loaded.module.named_slots() if loaded.module else ():
        assert path in loaded.module
        repr((slot, slot.value))
    for graph in top_graphs(loaded.model):
        str(graph)
    return loaded.output_var_map_id, list(loaded.tensors.items())


def _rewrite(loaded):
    fbmodel.verify(saved(loaded))
    if loaded.graph:
        fbmodel.passes.prune(loaded.model)


def _plans(loaded):
    origin = loaded.origin
    if origin.contents.plans(None):
        inspected(loaded)
        assert not fbmodel.diff(loaded, loaded).plans
        fbmodel.edit(origin.source.path or origin.source.buffer.tobytes(), output=io.BytesIO())


_STEPS = (_tensors, _labels, _program, _rewrite, _plans)
