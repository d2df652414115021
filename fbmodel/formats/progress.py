"""Report a dump's progress in bytes."""

from collections.abc import Iterator

from fbmodel.ir.tensors import AnyTensor, stored_chunks
from fbmodel.options import Progress
from fbmodel.storage import Bytes


class ProgressMeter:
    """Calls `progress(done, total)` as tensor bytes go out."""

    def __init__(self, progress: Progress | None, total: int, done: int = 0) -> None:
        self._progress = progress
        self._total = total
        self.done = done

    def advance(self, count: int) -> None:
        self.done += count
        if self._progress is not None:
            self._progress(self.done, self._total)

    def chunks(self, tensor: AnyTensor) -> Iterator[Bytes]:
        """`stored_chunks(tensor)`, counted."""
        for chunk in stored_chunks(tensor):
            yield chunk
            self.advance(chunk.size)
