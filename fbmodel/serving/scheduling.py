"""The limits within which requests are queued and run."""

from typing import NamedTuple

LEAST_RUNS = 8


class Scheduling(NamedTuple):
    """The limits are for each model. `cores` is how many runs at once keep this process's cores busy.

    `batch` has patterns of the names whose requests may be stacked.
    """

    max_queue: int = 1024
    max_queue_bytes: int = 1 << 30
    max_runs: int | None = None
    max_batch: int = 64
    batch: tuple[str, ...] = ()
    timeout: float | None = None
    cores: int = 1

    @property
    def runs_at_once(self) -> int:
        return self.max_runs or max(self.cores, LEAST_RUNS)
