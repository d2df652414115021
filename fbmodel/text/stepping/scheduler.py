"""One model's generations, which advance in rounds: a token for each, and then a chunk of prefill."""

import collections
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from fbmodel.errors import ExecutionError
from fbmodel.text.stepping.batch import Batch
from fbmodel.text.stepping.decoder import PREFILL_CHUNK, Decoder
from fbmodel.text.stepping.jobs import BatchableJob, Job, StandaloneJob
from fbmodel.text.stepping.memory import CachedText, KeyValueMemory, MemoryInUse
from fbmodel.text.stepping.prompt_cache import PromptCache, common_length
from fbmodel.text.stepping.step_lock import StepLock

MOST_AT_ONCE = 16
# So much of the prompts is read between two tokens of the others.
_TOKENS_BETWEEN_STEPS = 64
# For fewer tokens in common, it is not worth waiting until another text has read them.
_WORTH_WAITING = 16


class StepScheduler:
    """It has no thread of its own: whoever waits in `run_until` does the work of all.

    Phi-3's keys and values change once a text has more than `restart_after` tokens.
    """

    def __init__(self, decoder: Decoder, memory: KeyValueMemory, longest: int, restart_after: int) -> None:
        self.most_at_once, self.most_read = MOST_AT_ONCE, PREFILL_CHUNK
        # A server's way to take a step for some jobs, which it stops once they are all cancelled.
        self.take_step: Callable[[Sequence[Job], Callable[[], Any]], Any] | None = None
        self._decoder, self._restart_after = decoder, restart_after
        self._cache = PromptCache(memory, decoder.layout, longest)
        self._batch = Batch(self._cache)
        self._waiting: collections.deque[Job] = collections.deque()
        self._running: list[Job] = []
        # Those that have run and not ended. An interrupt may leave one of them in both lists, or in neither.
        self._admitted: dict[Job, None] = {}
        self._lock, self._is_mid_round = StepLock(), False

    @property
    def is_idle(self) -> bool:
        return not (self._waiting or self._admitted)

    def submit(self, job: Job) -> None:
        """From any thread. To cancel it, set its `is_cancelled`."""
        self._waiting.append(job)

    def run_until(self, is_done: Callable[[], object]) -> None:
        while self._lock.take_turn(lambda: self._guarded(self._round), is_done, waits=True):
            pass

    def end_cancelled(self) -> None:
        """They hold memory until the next round, which may never come. It waits for no other's steps."""
        while self._lock.take_turn(
            lambda: self._guarded(self._end_cancelled), lambda: not self._cancelled(), waits=False
        ):
            pass

    def _guarded(self, work: Callable[[], None]) -> None:
        """An interrupt or a fork may break off `work`. Whoever has the next turn then clears up."""
        if self._is_mid_round:
            self._abandon(ExecutionError("the thread that took this generation's steps was interrupted"))
        self._is_mid_round = True
        try:
            work()
        except Exception as error:
            self._abandon(error)
        self._is_mid_round = False

    def _cancelled(self) -> list[Job]:
        return [job for job in self._admitted.copy() if job.is_cancelled]

    def _end_cancelled(self) -> None:
        for job in self._cancelled():
            self._end(job)

    def _round(self) -> None:
        """Prompts come last, so that a first token is not kept waiting for the second."""
        self._end_cancelled()
        self._admit()
        for job in self._running.copy():
            if isinstance(job, StandaloneJob):
                self._advance(job)
        self._decode()
        self._prefill()

    def _admit(self) -> None:
        for text in reversed(self._texts()):
            if text.waits_for and not self._is_reading(*text.waits_for):
                self._preempt(text)
        while self._waiting and len(self._running) < self.most_at_once:
            self._admitted[job := self._waiting[0]] = None
            self._running.append(self._waiting.popleft())
            if job.is_cancelled:
                self._end(job)
            elif not (self._allocate(job) if isinstance(job, BatchableJob) else self._reserve(job)):
                if isinstance(shortage := self._shortage(job), MemoryInUse) and len(self._running) > 1:
                    self._waiting.appendleft(self._running.pop())
                    return
                self._end(job, shortage)

    def _allocate(self, text: BatchableJob) -> bool:
        """Give it a slot with all that is cached of it, or a text to wait for. False for want of memory."""
        text.scope, tokens = self._scope_of(text), np.array(text.tokens[:-1], np.int64)
        running = []
        for other in self._texts():
            if other.slot and other.scope == text.scope:
                same = common_length(theirs := np.array(other.tokens, np.int64), tokens)
                if same > other.read and same >= min(other.read + _WORTH_WAITING, len(tokens)):
                    text.waits_for = other, same
                    return True
                running.append(CachedText(other.scope, theirs[: other.read], other.slot))
        if not (found := self._cache.lookup(text.scope, text.tokens, running)):
            return False
        text.slot, text.read = found
        if not text.has_begun:
            text.cached_tokens, text.has_begun = text.read, True
        return True

    def _decode(self) -> None:
        batch = self._batch
        texts = [t for t in self._texts() if t.read and t.unread == 1 and self._has_capacity(t)]
        sharing = [text for text in texts if text.may_share]
        if len(sharing) > 1 and self._interruptible(lambda: self._decoder.shares_steps):
            is_long = self._is_long((batch.texts or sharing)[0])
            for text in sharing:
                if text not in batch.texts and self._is_long(text) == is_long:
                    batch.add(text)
        alone = [[text] for text in texts if text not in batch.texts]
        for group in filter(None, [batch.texts.copy(), *alone]):
            self._feed(group, 1)

    def _prefill(self) -> None:
        """In turn, so that a short one need not wait for a long one."""
        readers = [text for text in self._texts() if text.slot and (text.unread > 1 or not text.read)]
        others = sum(not getattr(job, "waits_for", None) for job in self._running) - len(readers)
        left = min(_TOKENS_BETWEEN_STEPS, self.most_read) if others else self.most_read
        for position, text in enumerate(readers):
            # A small chunk would cost all the reading of the weights too.
            if position and text.unread > left:
                break
            self._running.remove(text)
            self._running.append(text)
            self._feed([text], count := min(text.unread, left))
            left -= count

    def _feed(self, texts: Sequence[BatchableJob], count: int) -> None:
        assert texts[0].slot
        ids = np.array([text.tokens[text.read : text.read + count] for text in texts], np.int64)
        whole = max(len(text.tokens) for text in texts)
        step = functools.partial(self._decoder.step, texts[0].slot.kv, ids, [t.read for t in texts], whole)
        try:
            logits = self._interruptible(lambda: self._step_for(texts, step))
        except Exception as error:
            self._after_failure(texts, error)
            return
        ended: list[tuple[BatchableJob, Exception | None]] = []
        for text, row in zip(texts, logits, strict=True):
            text.read += count
            try:
                if text.unread:
                    continue
                if (token := text.choose(row)) is None:
                    ended.append((text, None))
                else:
                    text.tokens.append(token)
            except Exception as error:
                ended.append((text, error))
        for text, outcome in ended:
            self._end(text, outcome)

    def _after_failure(self, texts: Sequence[BatchableJob], error: Exception) -> None:
        for text in reversed(texts):
            if text.is_cancelled:
                self._end(text)
            elif len(texts) == 1:
                self._end(text, error)
            else:
                # The fault may be another's, such as a token that the model lacks.
                text.may_share = False
                self._preempt(text)

    def _interruptible(self, step: Callable[[], Any]) -> Any:
        """A step does not touch what was read before, so one that is interrupted loses nothing."""
        try:
            return step()
        except KeyboardInterrupt:
            self._is_mid_round = False
            raise

    def _step_for(self, jobs: Sequence[Job], step: Callable[[], Any]) -> Any:
        return self.take_step(jobs, step) if self.take_step else step()

    def _has_capacity(self, text: BatchableJob) -> bool:
        """For its next token. If there is none to be had, it waits, and is later read again."""
        assert text.slot
        length, batch = len(text.tokens), self._batch
        if text.scope == self._scope_of(text):
            if length <= text.slot.kv.capacity or (
                text in batch.texts and batch.ensure_capacity(len(batch.texts), length)
            ):
                return True
            if slot := self._cache.new_slot(self._cache.capacity_for(length)):
                text.slot = slot.fill(text.slot, 0, text.read)
                if text in batch.texts:
                    batch.remove(text)
                return True
        self._preempt(text)
        return False

    def _preempt(self, text: BatchableJob) -> None:
        self._release(text, is_sound=True)
        self._waiting.appendleft(text)
        self._running.remove(text)

    def _advance(self, job: StandaloneJob) -> None:
        try:
            if not self._reserve(job):
                raise self._shortage(job)
            job.tokens_needed = self._step_for([job], lambda: next(job.steps))
        except StopIteration:
            self._end(job)
        except Exception as error:
            self._end(job, error)

    def _reserve(self, job: Job) -> bool:
        assert isinstance(job, StandaloneJob)
        if not job.reservation or job.reservation.nbytes < job.tokens_needed * self._cache.token_bytes:
            job.reservation = None
            job.reservation = self._cache.memory.reserve(job.tokens_needed * self._cache.token_bytes)
        return job.reservation is not None

    def _shortage(self, job: Job) -> Exception:
        tokens = len(job.tokens) if isinstance(job, BatchableJob) else getattr(job, "tokens_needed", 0)
        return self._cache.memory.shortage(tokens * self._cache.token_bytes)

    def _end(self, job: Job, error: Exception | None = None) -> None:
        if isinstance(job, BatchableJob):
            self._release(job, is_sound=error is None)
        elif isinstance(job, StandaloneJob):
            job.steps, job.reservation = iter(()), None
        for jobs in (self._running, self._waiting):
            if job in jobs:
                jobs.remove(job)
        job.end(error)
        del self._admitted[job]

    def _release(self, text: BatchableJob, *, is_sound: bool) -> None:
        if text.slot and is_sound:
            self._cache.insert(text.scope, text.tokens[: text.read], text.slot)
        if text in self._batch.texts:
            self._batch.remove(text)
        text.slot, text.read, text.waits_for = None, 0, None

    def _abandon(self, error: Exception) -> None:
        """After a round that was broken off, no text's state can be trusted."""
        self._batch = Batch(self._cache)
        for job in self._admitted.copy():
            self._end(job, error)

    def _texts(self) -> list[BatchableJob]:
        return [job for job in self._running if isinstance(job, BatchableJob)]

    def _is_reading(self, text: BatchableJob, until: int) -> bool:
        return text.slot is not None and text.read < until

    def _is_long(self, text: BatchableJob) -> bool:
        return 0 < self._restart_after < len(text.tokens)

    def _scope_of(self, text: BatchableJob) -> Hashable:
        return text.owner, self._is_long(text)
