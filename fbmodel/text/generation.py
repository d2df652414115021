"""One generation, from the time that it is asked for until its last piece of text."""

import collections
import math
import time
from collections.abc import Callable, Hashable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fbmodel.text.beams import BeamSearch, Continuations
from fbmodel.text.choosing import Chances, Chooser
from fbmodel.text.pieces import Detokenizer
from fbmodel.text.stepping.jobs import Job, Solo, Text
from fbmodel.text.stepping.steps import Steps

if TYPE_CHECKING:
    from fbmodel.text.tool_calls import CallReader


class Piece(NamedTuple):
    """A token, and the text that became certain with it, which may be none. The last may have no token."""

    text: str
    token: int | None = None
    chances: Chances | None = None


class Order(NamedTuple):
    """The decoder begins with `start`, and adds at most `most_tokens`.

    A generation that cannot share steps has `continuations` of its own.
    """

    prompt: list[int]
    start: list[int]
    most_tokens: int
    most_seconds: float
    owner: Hashable
    search: BeamSearch
    continuations: Callable[[], Continuations] | None


class Generation:
    """Iterate once: over it for the text, or over `pieces` or `tokens`. That takes the steps too.

    A server calls `begin` instead, has another thread take the steps, and empties `news`.
    The counts are final once it `is_over`. With a schema or tools, its text must go through its `reader`.
    """

    reader: "CallReader | None" = None

    def __init__(self, order: Order, chooser: Chooser, text: Detokenizer, steps: Steps) -> None:
        self._order, self._chooser, self._text, self._steps = order, chooser, text, steps
        self.prompt_tokens, self.cached_tokens, self.new_tokens = len(order.prompt), 0, 0
        self.was_cut_short, self.is_over = True, False
        self.error: Exception | None = None
        self.news: collections.deque[Piece] = collections.deque()
        self._row, self._deadline = order.start.copy(), math.inf
        self._job: Job | None = None
        self._tell: Callable[[], object] | None = None

    def __iter__(self) -> Iterator[str]:
        return (piece.text for piece in self.pieces() if piece.text)

    def tokens(self) -> Iterator[int]:
        """Without the end token."""
        return (piece.token for piece in self.pieces() if piece.token is not None)

    def pieces(self) -> Iterator[Piece]:
        try:
            self.begin()
            while not self.is_over or self.news:
                self._steps.run_until(lambda: self.news or self.is_over)
                while self.news:
                    yield self.news.popleft()
        finally:
            self.cancel()
            self._steps.end_cancelled()
        if self.error:
            try:
                raise self.error
            finally:
                self.error = None  # Its traceback holds this.

    def begin(self, tell: Callable[[], object] | None = None) -> None:
        """`tell` is called on the thread that steps, after each piece and at the end."""
        order, self._tell = self._order, tell
        self._deadline = time.monotonic() + order.most_seconds
        if not order.most_tokens:
            self._end(None)
            return
        alone = order.continuations and Solo(self._alone(order.continuations), self._end)
        self._job = job = alone or Text(order.prompt, order.owner, self._choose, self._end)
        self._steps.submit(job)

    def cancel(self) -> None:
        """From any thread. It ends with the next round of steps."""
        if job := self._job:
            job.is_cancelled = True

    def _choose(self, logits: NDArray[np.float32]) -> int | None:
        token, chances = self._chooser.choose(logits, self._row)
        return token if self._add(token, chances) and time.monotonic() <= self._deadline else None

    def _add(self, token: int, chances: Chances | None = None) -> bool:
        """Whether the text goes on."""
        rules, most = self._chooser.rules, self._order.most_tokens
        if token in rules.eos_token_id:
            self.was_cut_short = self.new_tokens + 1 == most and token in rules.forced_eos_token_id
            return False
        self.new_tokens += 1
        self._row.append(token)
        self.news.append(Piece(self._text.add(token), token, chances))
        if self._tell:
            self._tell()
        return self.new_tokens < most and not self._text.has_stopped

    def _alone(self, continuations: Callable[[], Continuations]) -> Iterator[int]:
        order, chooser = self._order, self._chooser

        def needs(made: int) -> int:
            """Each beam has room to double in, and a copy of what an encoder gave."""
            source = 0 if order.start is order.prompt else len(order.prompt)
            return order.search.num_beams * (2 * (len(order.start) + made) + source)

        def ends(new: list[int]) -> bool:
            is_end = new[-1] in chooser.rules.eos_token_id
            return is_end or self._text.has_stop(new) or time.monotonic() > self._deadline

        yield needs(0)
        texts, best = continuations(), list[int]()
        if order.search.num_beams == 1:
            while (token := self._choose(texts.logits()[0])) is not None:
                texts.extend([0], [token])
                yield needs(texts.made)
            return
        for best in order.search.steps(texts, order.most_tokens, chooser.adjust, chooser.sampler, ends):  # noqa: B007
            yield needs(texts.made)
        for token in best:
            if not self._add(token):
                break

    def _end(self, error: Exception | None) -> None:
        if self.is_over:
            return
        if error is None:
            try:
                if rest := self._text.finish():
                    self.news.append(Piece(rest))
            except Exception as failure:  # It is no reason to end the others.
                error = failure
        self.was_cut_short &= not self._text.has_stopped
        self.cached_tokens = self._job.cached_tokens if self._job else 0
        tell, self._tell, self._job = self._tell, None, None
        self.error, self.is_over = error, True
        if tell:
            tell()
