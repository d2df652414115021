"""One generation, from the time that it is asked for until its last text."""

import collections
import math
import time
from collections.abc import Callable, Hashable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fbmodel.text.beams import BeamSearch, Hypotheses
from fbmodel.text.detokenizer import Detokenizer
from fbmodel.text.stepping.jobs import BatchableJob, Job, StandaloneJob
from fbmodel.text.stepping.scheduler import StepScheduler
from fbmodel.text.token_selector import Logprobs, TokenSelector

if TYPE_CHECKING:
    from fbmodel.text.tool_call_parser import ToolCallParser


class TokenOutput(NamedTuple):
    """A token, and the text that became certain with it, which may be none. The last may have no token."""

    text: str
    token: int | None = None
    logprobs: Logprobs | None = None


class GenerationSpec(NamedTuple):
    """The decoder begins with `start`, and adds at most `most_tokens`.

    A generation that cannot share steps has `hypotheses` of its own.
    """

    prompt: list[int]
    start: list[int]
    most_tokens: int
    most_seconds: float | None
    owner: Hashable
    search: BeamSearch
    hypotheses: Callable[[], Hypotheses] | None


class Generation:
    """Iterate once: over it for the text, or over `stream` or `tokens`. That takes the steps too.

    A server calls `begin` instead, has another thread take the steps, and empties `outputs`.
    The counts are final once it `is_over`. With a schema or tools, its text must go through its `parser`.
    """

    parser: "ToolCallParser | None" = None

    def __init__(
        self, spec: GenerationSpec, selector: TokenSelector, detokenizer: Detokenizer, steps: StepScheduler
    ) -> None:
        self._spec, self._selector, self._detokenizer, self._scheduler = spec, selector, detokenizer, steps
        self.prompt_tokens, self.cached_tokens, self.new_tokens = len(spec.prompt), 0, 0
        self.was_cut_short, self.is_over = True, False
        self.error: Exception | None = None
        self.outputs: collections.deque[TokenOutput] = collections.deque()
        self._row, self._deadline = spec.start.copy(), math.inf
        self._job: Job | None = None
        self._on_output: Callable[[], object] | None = None

    def __iter__(self) -> Iterator[str]:
        return (output.text for output in self.stream() if output.text)

    def tokens(self) -> Iterator[int]:
        """Without the end token."""
        return (output.token for output in self.stream() if output.token is not None)

    def stream(self) -> Iterator[TokenOutput]:
        try:
            self.begin()
            while not self.is_over or self.outputs:
                self._scheduler.run_until(lambda: self.outputs or self.is_over)
                while self.outputs:
                    yield self.outputs.popleft()
        finally:
            self.cancel()
            self._scheduler.end_cancelled()
        if self.error:
            try:
                raise self.error
            finally:
                self.error = None  # Its traceback holds this.

    def begin(self, on_output: Callable[[], object] | None = None) -> None:
        """`on_output` is called on the thread that steps, after each token and at the end."""
        spec, self._on_output = self._spec, on_output
        self._deadline = time.monotonic() + (spec.most_seconds or math.inf)
        if not spec.most_tokens:
            self._end(None)
            return
        alone = spec.hypotheses and StandaloneJob(self._standalone_steps(spec.hypotheses), self._end)
        self._job = job = alone or BatchableJob(spec.prompt, spec.owner, self._choose, self._end)
        self._scheduler.submit(job)

    def cancel(self) -> None:
        """From any thread. It ends with the next round of steps."""
        if job := self._job:
            job.is_cancelled = True

    def _choose(self, logits: NDArray[np.float32]) -> int | None:
        token, logprobs = self._selector.choose(logits, self._row)
        return token if self._add(token, logprobs) and time.monotonic() <= self._deadline else None

    def _add(self, token: int, logprobs: Logprobs | None = None) -> bool:
        """Whether the text goes on."""
        processor, most = self._selector.processor, self._spec.most_tokens
        if token in processor.eos_token_id:
            self.was_cut_short = self.new_tokens + 1 == most and token in processor.forced_eos_token_id
            return False
        self.new_tokens += 1
        self._row.append(token)
        self.outputs.append(TokenOutput(self._detokenizer.add(token), token, logprobs))
        if self._on_output:
            self._on_output()
        return self.new_tokens < most and not self._detokenizer.has_stopped

    def _standalone_steps(self, hypotheses: Callable[[], Hypotheses]) -> Iterator[int]:
        spec, selector = self._spec, self._selector

        def needs(made: int) -> int:
            """Each beam has room to double in, and a copy of what an encoder gave."""
            source = 0 if spec.start is spec.prompt else len(spec.prompt)
            return spec.search.num_beams * (2 * (len(spec.start) + made) + source)

        def ends(new: list[int]) -> bool:
            is_end = new[-1] in selector.processor.eos_token_id
            return is_end or self._detokenizer.has_stop(new) or time.monotonic() > self._deadline

        yield needs(0)
        texts, best = hypotheses(), list[int]()
        if spec.search.num_beams == 1:
            while (token := self._choose(texts.logits()[0])) is not None:
                texts.extend([0], [token])
                yield needs(texts.made)
            return
        for best in spec.search.steps(texts, spec.most_tokens, selector.adjust, selector.sampler, ends):  # noqa: B007
            yield needs(texts.made)
        for token in best:
            if not self._add(token):
                break

    def _end(self, error: Exception | None) -> None:
        if self.is_over:
            return
        if error is None:
            try:
                if rest := self._detokenizer.finish():
                    self.outputs.append(TokenOutput(rest))
            except Exception as failure:  # It is no reason to end the others.
                error = failure
        self.was_cut_short &= not self._detokenizer.has_stopped
        self.cached_tokens = self._job.cached_tokens if self._job else 0
        on_output, self._on_output, self._job = self._on_output, None, None
        self.error, self.is_over = error, True
        if on_output:
            on_output()
