"""A loaded file's checksums, and which of them its bytes have passed."""

import time
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from typing import NamedTuple

from fbmodel.errors import ChecksumError, SerializationError
from fbmodel.storage.mapping import Bytes


class ChecksumTable(NamedTuple):
    """Ranges that ascend, and neither overlap nor are empty. `label(name, data, start)` names one."""

    starts: list[int]
    ends: list[int]
    values: list[int]
    digest: Callable[[memoryview], int]
    label: Callable[[str, Bytes, int], str]

    def covering(self, start: int, end: int) -> range:
        return range(bisect_right(self.ends, start), bisect_left(self.starts, end))

    def size(self, position: int) -> int:
        return self.ends[position] - self.starts[position]

    def matches(self, data: Bytes, position: int) -> bool:
        return self.digest(data.data[self.starts[position] : self.ends[position]]) == self.values[position]


ChecksumLister = Callable[[str, Bytes], ChecksumTable]


class ChecksumState:
    """`data` is always the file's bytes. Threads may race, and then only hash a range twice.

    `header` is first bytes that vouch for all the checksums, if the format has such. If the checksums are
    another file's, `digest` stands for them, and a check is remembered for those alone.
    """

    def __init__(self, name: str, list_checksums: ChecksumLister, header: bytes, digest: bytes = b"") -> None:
        self._name, self._list_checksums, self._header = name, list_checksums, header
        self.key = header + digest
        self._table: ChecksumTable | None = None
        self.began_ns = time.time_ns()
        # By position in the table, and what was hashed elsewhere by its start, end and digest.
        self.passed: set[int] = set()
        self.noted: set[tuple[int, int, int]] = set()
        self.is_complete = False
        # Whether another process has checked it. None until that is looked up.
        self.is_trusted: bool | None = None

    def table(self, data: Bytes) -> ChecksumTable:
        if self._table is None:
            self._table = self._list_checksums(self._name, data)
        return self._table

    def passes(self, data: Bytes, position: int) -> bool:
        if position not in self.passed:
            starts, ends, values, _, _ = table = self.table(data)
            is_noted = (starts[position], ends[position], values[position]) in self.noted
            if not is_noted and not table.matches(data, position):
                return False
            self.passed.add(position)
            if len(self.passed) == len(starts):
                self.is_complete = True
        return True

    def count_noted(self, data: Bytes) -> None:
        """The file is complete if all of it has been hashed elsewhere, as by verifying an overlay on it."""
        if not self.is_complete and self.noted:
            starts, ends, values, _, _ = self.table(data)
            self.is_complete = self.noted.issuperset(zip(starts, ends, values, strict=True))

    def mismatch(self, data: Bytes, position: int) -> ChecksumError:
        table = self.table(data)
        return mismatch(f"{self._name}: {table.label(self._name, data, table.starts[position])}")

    def still_holds(self, data: Bytes) -> bool:
        """Whether a file that may have changed is the same model, and sound wherever it was taken to be."""
        if data[: len(self._header)].tobytes() != self._header:
            return False
        try:
            table = self._list_checksums(self._name, data)
        except SerializationError:
            return False
        self.noted.clear()
        relied_on = range(len(table.starts)) if self.is_complete or self.is_trusted else list(self.passed)
        if not all(table.matches(data, position) for position in relied_on):
            return False
        self.passed = set(relied_on)
        return True


def mismatch(subject: str) -> ChecksumError:
    return ChecksumError(f"{subject} does not match its checksum; fetch or copy the file again")
