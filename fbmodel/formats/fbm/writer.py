"""Stream a model's data out, then go back and write its index."""

import contextlib
from collections.abc import Sequence
from typing import IO, Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from fbmodel.formats.fbm import layout_generated as layout
from fbmodel.formats.fbm.borrowing import Borrower
from fbmodel.formats.fbm.bulk import collector_paused
from fbmodel.formats.fbm.catalog_writer import CatalogWriter
from fbmodel.formats.fbm.hashing_thread import THREADED_BYTES, HashingThread
from fbmodel.formats.fbm.header import BASE, BLOCKED, FOREIGN, HEADER_SIZE, VERSION, Header, seal
from fbmodel.formats.fbm.index_writer import build_index
from fbmodel.formats.fbm.table import Table
from fbmodel.formats.progress import ProgressMeter
from fbmodel.ir.model import Model
from fbmodel.ir.plan import Plan
from fbmodel.ir.tensors import AnyTensor, copy_stored_bytes
from fbmodel.options import GraphDumpConfig
from fbmodel.storage import OutputFile, Written

# Up to this size a system call costs more than a copy, so tensors are gathered before they are written.
_SMALL_BYTES = 64 << 10
# The engine loads a cache line at a time.
_PLANNED_ALIGNMENT = 64


def losses(model: Model) -> list[str]:
    return []


def dump(model: Model, target: OutputFile, config: GraphDumpConfig) -> Written:
    return FileWriter(model, config).write(target)


class FileWriter:
    """A file that has been laid out. What `borrower` has is left where it is."""

    def __init__(
        self,
        model: Model,
        config: GraphDumpConfig,
        plans: Sequence[Plan] = (),
        borrower: Borrower | None = None,
    ) -> None:
        with collector_paused():
            flattened = CatalogWriter(model, config, plans, borrower)
        alignment = max(config.alignment, _PLANNED_ALIGNMENT) if plans else config.alignment
        catalog = flattened.catalog | {"alignment": alignment}
        self._config, self._tensors, self._read_bytes = config, flattened.tensors, flattened.read_bytes
        self._features = BLOCKED * bool(catalog.get("blockings")) | BASE * bool(catalog.get("bases"))
        self._features |= FOREIGN * bool(catalog.get("borrowed_names"))
        self._index, self._catalog_size = build_index(catalog, flattened.bodies)
        config.limits.check("max_index_bytes", len(self._index), "the size of the index")
        self._records = Table(self._index, 0, layout.INDEX, "the new file").vector("tensors")
        self._is_own = np.ones(len(self._records), bool)
        self._is_own[list(self._tensors.borrowed)] = False
        sizes = self._records["size"][self._is_own]
        self._records["offset"][self._is_own], self.size = _place(sizes, len(self._index), alignment)

    def write(self, target: OutputFile) -> Written:
        index, records, config, own = self._index, self._records, self._config, self._is_own
        data_bytes = int(records["size"][own].sum())
        blob_bytes = int(records["size"][list(self._tensors.blobs - self._tensors.borrowed.keys())].sum())
        with (
            target.seekable(durable=config.durable, size=self.size) as stream,
            contextlib.closing(HashingThread()) as hasher,
        ):
            start = stream.tell()
            stream.seek(start + len(index))
            meter = ProgressMeter(config.progress, self._read_bytes + data_bytes, self._read_bytes)
            data = _DataWriter(stream, len(index), meter, hasher)
            placed = self._tensors.as_stored(), records["offset"][own].tolist(), records["size"][own].tolist()
            records["checksum"][own] = list(map(data.write, *placed))
            data.flush()
            sizes = len(index), self.size, self._catalog_size
            seal(index, Header(HEADER_SIZE, VERSION, self._features, *sizes, 0))
            stream.seek(start)
            stream.write(index)
            stream.seek(start + self.size)
        return Written(self.size, data_bytes - blob_bytes, xxhash.xxh3_128_hexdigest(index))


def _place(sizes: NDArray[Any], index_size: int, alignment: int) -> tuple[NDArray[Any], int]:
    """The offsets of tensors of these sizes, and the size of the file."""
    if not len(sizes):
        return sizes, index_size
    offsets = (
        -(-np.concatenate([[index_size], sizes[:-1].astype(np.int64)]) // alignment) * alignment
    ).cumsum()
    return offsets, int(offsets[-1]) + int(sizes[-1])


class _DataWriter:
    def __init__(self, stream: IO[bytes], position: int, meter: ProgressMeter, hasher: HashingThread) -> None:
        self._hasher = hasher
        self._stream = stream
        self._position = position
        self._meter = meter
        self._gathered = bytearray()
        self._gathered_data = 0

    def write(self, tensor: AnyTensor, offset: int, size: int) -> int:
        """Write padding up to `offset`, then the tensor. Returns its checksum."""
        gathered = self._gathered
        if offset != self._position:
            gathered += bytes(offset - self._position)
        self._position = offset + size
        if size > _SMALL_BYTES:
            return self._write_large(tensor)
        # A copy, since a lazy tensor's memory may be reused before the next flush.
        data = copy_stored_bytes(tensor)
        gathered += data
        self._gathered_data += size
        if len(gathered) >= THREADED_BYTES:
            self.flush()
        return xxhash.xxh3_64_intdigest(data)

    def flush(self) -> None:
        self._stream.write(self._gathered)
        self._meter.advance(self._gathered_data)
        self._gathered.clear()
        self._gathered_data = 0

    def _write_large(self, tensor: AnyTensor) -> int:
        """A large chunk is hashed on another core while it is written."""
        self.flush()
        digest = xxhash.xxh3_64()
        for chunk in self._meter.chunks(tensor):
            hashing = self._hasher.start(chunk.size, digest.update, chunk.data)
            self._stream.write(chunk.data)
            if hashing is not None:
                hashing.result()
        return digest.intdigest()
