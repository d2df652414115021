"""Find out which files cannot be served, without waiting for a request, and tell the metrics and the log."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any

from fbmodel.errors import FbmodelError
from fbmodel.serving import stats
from fbmodel.serving.served import Target
from fbmodel.serving.store import LoadFailure, ModelStore, log

# Most faults show at once, and a sound model may take minutes to load.
_REVIEW_WAIT_SECONDS = 1


class ModelHealth:
    """Use it from one event loop, but for `of`. Whoever loads a model calls `publish` afterwards."""

    def __init__(
        self, store: ModelStore, counts: stats.WorkerStats, load: Callable[[str, Target], Awaitable[Any]]
    ) -> None:
        self._store, self._stats, self._load = store, counts, load
        self._published: dict[str, tuple[int, str]] = {}
        self._reviews: dict[bool, asyncio.Task[None]] = {}

    def of(self, name: str) -> LoadFailure | None:
        try:
            return self._store._fault(name)
        except KeyError:
            return None
        except OSError as error:
            return LoadFailure(error)

    def review(self, *, again: bool = False) -> asyncio.Task[None]:
        """Try the replacements of the models in use, and `again` those whose fault may have passed."""
        if again not in self._reviews or self._reviews[again].done():
            self._reviews[again] = asyncio.create_task(self._review(again))
        return self._reviews[again]

    async def review_briefly(self) -> None:
        await asyncio.wait([self.review()], timeout=_REVIEW_WAIT_SECONDS)

    async def try_load(self, name: str) -> None:
        try:
            await self._load(name, await asyncio.to_thread(self._store._likeliest_target, name))
        except (FbmodelError, OSError, KeyError):
            pass  # The store remembers it.
        except Exception:
            log.exception("%s could not be loaded", name)

    def publish(self, name: str) -> None:
        before = self._published.pop(name, None)
        if before:
            self._stats.of(name)[before[0]] -= 1
        if fault := self.of(name):
            state = "stale" if fault.is_old else "partial" if fault.version else "unavailable"
            cause = next(cause for kind, cause in stats.CAUSES.items() if isinstance(fault.error, kind))
            self._published[name] = now = stats.FAULTS[state, cause], str(fault.error)
            self._stats.of(name)[now[0]] += 1
            # The store itself logs that it keeps an old version.
            if now != before and not fault.is_old:
                log.warning(
                    "%s cannot be served%s, because %s", name, " in full" * bool(fault.version), now[1]
                )

    async def _review(self, again: bool) -> None:
        names = [*self._store.resident(), *self._published]
        await asyncio.gather(*map(self.try_load, await asyncio.to_thread(self._untried, names, again)))
        for name in list(self._published):
            self.publish(name)

    def _untried(self, names: list[str], again: bool) -> list[str]:
        untried = []
        for name in dict.fromkeys(names):
            with contextlib.suppress(KeyError, OSError):
                # A fault is not declared over until the file that follows has been tried.
                was_replaced = name in self._published and not self.of(name)
                if self._store._untried(name, again=again) or was_replaced:
                    untried.append(name)
        return untried
