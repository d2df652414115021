"""The limits within which requests are queued and run."""

from typing import NamedTuple

from fbmodel.errors import LimitError
from fbmodel.runtime.cores import usable_memory

LEAST_RUNS = 8
_RESPONSE_SIZE = 256 << 20


class Scheduling(NamedTuple):
    """The limits are for each model. `cores` is how many runs at once keep this process's cores busy.

    `batch` has patterns of the names whose requests may be stacked. `working_memory` is for all models
    together, and by default leaves half of this process's share for weights, requests and answers.
    """

    max_queue: int = 1024
    max_queue_bytes: int = 1 << 30
    max_runs: int | None = None
    max_batch: int = 64
    batch: tuple[str, ...] = ()
    timeout: float | None = None
    max_run_tokens: int = 16384
    max_response_size: int | None = None
    working_memory: int | None = None
    cores: int = 1

    def sized_for(self, processes: int) -> "Scheduling":
        """With the defaults that go by the machine's memory. An answer is copied a few times as it leaves."""
        half = usable_memory() // processes // 2
        return self._replace(
            working_memory=self.working_memory or half,
            max_response_size=self.max_response_size or min(_RESPONSE_SIZE, half // 4),
        )

    def check_response(self, nbytes: int) -> None:
        if self.max_response_size and nbytes > self.max_response_size:
            raise LimitError(
                f"the answer would be larger than the limit of {self.max_response_size:,} bytes; "
                "ask for less at a time, or raise the server's --max-response-size"
            )

    @property
    def runs_at_once(self) -> int:
        return self.max_runs or max(self.cores, LEAST_RUNS)
