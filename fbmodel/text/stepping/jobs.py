"""The work of one generation, as the steps see it."""

from collections.abc import Callable, Hashable, Iterator

from fbmodel.text.stepping.decoder import Logits
from fbmodel.text.stepping.kv_cache import KVSlot, Reservation


class Job:
    """`end` is called on the thread that steps, with the error if there was one, and again if it raises."""

    def __init__(self, end: Callable[[Exception | None], None]) -> None:
        self.end, self.is_cancelled, self.cached_tokens = end, False, 0


class BatchableJob(Job):
    """One that can share steps, and keys and values with those of the same `owner`.

    `choose` gives the next token, or None at the end. The first `read` tokens are at `slot`.
    """

    def __init__(
        self,
        prompt: list[int],
        owner: Hashable,
        choose: Callable[[Logits], int | None],
        end: Callable[[Exception | None], None],
    ) -> None:
        super().__init__(end)
        self.tokens, self.owner, self.choose = prompt.copy(), owner, choose
        self.slot: KVSlot | None = None
        self.read, self.has_begun, self.may_share = 0, False, True
        self.scope: Hashable = None
        # Another text that is reading the start of this one, and how many tokens the two have in common.
        self.waits_for: tuple[BatchableJob, int] | None = None

    @property
    def unread(self) -> int:
        return len(self.tokens) - self.read


class StandaloneJob(Job):
    """One that keeps its own state, such as a beam search.

    `steps` takes a step each time, after it has said for how many tokens that step needs memory.
    """

    def __init__(self, steps: Iterator[int], end: Callable[[Exception | None], None]) -> None:
        super().__init__(end)
        self.steps, self.tokens_needed = steps, next(steps)
        self.reservation: Reservation | None = None
