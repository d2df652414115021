"""Find out which files cannot be served, without waiting for a request, and tell the meters and the log."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any

from fbmodel.errors import FbmodelError
from fbmodel.serving import meters
from fbmodel.serving.served import Part
from fbmodel.serving.store import Fault, ModelStore, log

# Most faults show at once, and a sound model may take minutes to load.
_BRIEF_SECONDS = 1


class Faults:
    """Use it from one event loop, but for `of`. Whoever loads a model calls `publish` afterwards."""

    def __init__(
        self, store: ModelStore, counts: meters.Meters, load: Callable[[str, Part], Awaitable[Any]]
    ) -> None:
        self._store, self._meters, self._load = store, counts, load
        self._published: dict[str, tuple[int, str]] = {}
        self._reviews: dict[bool, asyncio.Task[None]] = {}

    def of(self, name: str) -> Fault | None:
        try:
            return self._store._fault(name)
        except KeyError:
            return None
        except OSError as error:
            return Fault(error)

    def review(self, *, again: bool = False) -> asyncio.Task[None]:
        """Try the replacements of the models in use, and `again` those whose fault may have passed."""
        if again not in self._reviews or self._reviews[again].done():
            self._reviews[again] = asyncio.create_task(self._review(again))
        return self._reviews[again]

    async def review_briefly(self) -> None:
        await asyncio.wait([self.review()], timeout=_BRIEF_SECONDS)

    async def try_out(self, name: str) -> None:
        try:
            await self._load(name, await asyncio.to_thread(self._store._likeliest_part, name))
        except (FbmodelError, OSError, KeyError):
            pass  # The store remembers it.
        except Exception:
            log.exception("%s could not be loaded", name)

    def publish(self, name: str) -> None:
        before = self._published.pop(name, None)
        if before:
            self._meters.of(name)[before[0]] -= 1
        if fault := self.of(name):
            state = "stale" if fault.is_old else "partial" if fault.version else "unavailable"
            cause = next(cause for kind, cause in meters.CAUSES.items() if isinstance(fault.error, kind))
            self._published[name] = now = meters.FAULTS[state, cause], str(fault.error)
            self._meters.of(name)[now[0]] += 1
            # The store itself logs that it keeps an old version.
            if now != before and not fault.is_old:
                log.warning(
                    "%s cannot be served%s, because %s", name, " in full" * bool(fault.version), now[1]
                )

    async def _review(self, again: bool) -> None:
        names = [*self._store.resident(), *self._published]
        await asyncio.gather(*map(self.try_out, await asyncio.to_thread(self._untried, names, again)))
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
