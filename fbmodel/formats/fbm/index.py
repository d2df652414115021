"""An opened file's index: header and catalog checked, and nothing decoded."""

from typing import Any

import xxhash

from fbmodel.errors import ChecksumError
from fbmodel.formats.fbm import layout_generated as layout
from fbmodel.formats.fbm.header import catalog_checksum, read_header
from fbmodel.formats.fbm.strings import EXPANDED, StringReader
from fbmodel.formats.fbm.table import Table
from fbmodel.options import MAX_ALIGNMENT, MIN_ALIGNMENT, Limits
from fbmodel.storage import InputFile
from fbmodel.storage.in_use import FilesInUse
from fbmodel.storage.input import FETCH_AGAIN


class Index(Table):
    """The root table. It cannot reach past the catalog, so all that it reads has been checksummed."""

    __slots__ = ("_bodies_are_sound", "_whole", "header", "limits", "source", "strings")

    def __init__(self, source: InputFile, limits: Limits) -> None:
        self.source, self.limits = source, limits
        self.header = header = read_header(source)
        self.name = source.name
        self.check_limit("max_index_bytes", header.index_size, "the size of the index")
        source.trust_ranges()
        self._bodies_are_sound = False
        self._whole = source.read(0, header.index_size).data
        if catalog_checksum(self._whole, header.catalog_size) != header.checksum:
            raise self._damaged()
        super().__init__(self._whole[: header.catalog_size], 0, layout.INDEX, source.name)
        # Given this object, it would form a cycle that keeps the file open until a garbage collection.
        self.strings = StringReader(self.detached())

    def in_use(self) -> FilesInUse:
        """For decoding a part of it, which may be long after the file was opened."""
        return FilesInUse([self.source.watch])

    def content_hash(self) -> str:
        with self.in_use():
            return xxhash.xxh3_128_hexdigest(self._whole)

    def alignment(self) -> int:
        alignment = self.scalar("alignment")
        if not MIN_ALIGNMENT <= alignment <= MAX_ALIGNMENT or alignment & (alignment - 1):
            raise self.corrupt(f"the tensors are not aligned to a power of two of at least {MIN_ALIGNMENT}")
        return alignment

    def check_bodies(self) -> None:
        if self._bodies_are_sound:
            return
        if xxhash.xxh3_64_intdigest(self._whole[self.header.catalog_size :]) != self.header.bodies_checksum:
            raise self._damaged()
        self._bodies_are_sound = True

    def bodies(self) -> Table:
        """Check the rest of the index, and give the table that lies there."""
        self.check_bodies()
        pointer = self.field_position("bodies")
        if not pointer:
            raise self.corrupt("has graphs, but no nodes for them")
        return Table(self._whole, pointer, layout.BODIES, self.name)

    def check_limit(self, limit: str, amount: int, subject: str) -> None:
        if amount > getattr(self.limits, limit):
            self.limits.check(limit, amount, f"{self.name}: {subject}")

    def _damaged(self) -> ChecksumError:
        return ChecksumError(f"{self.name}: the index does not match its checksum; {FETCH_AGAIN}")


class CatalogStrings:
    """Single strings from the catalog, counted so that repeats of a long one cannot exhaust memory."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self._total = 0

    def raw(self, string: int) -> bytes:
        return self._counted(self._index.strings.raw(string)) if string else b""

    def text(self, string: int) -> str:
        return self._counted(self._index.strings.text(string)) if string else ""

    def _counted(self, string: Any) -> Any:
        self._total += len(string)
        self._index.check_limit("max_index_bytes", self._total, EXPANDED)
        return string
