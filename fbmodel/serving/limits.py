"""The limits of one worker of `fbmodel serve`, or of one Ray replica, with the defaults of both."""

from typing import NamedTuple

from fbmodel.errors import LimitError
from fbmodel.runtime.cores import usable_memory

LEAST_RUNS = 8
_RESPONSE_SIZE = 256 << 20


class ServingLimits(NamedTuple):
    """`fbmodel serve --help` explains each field but `cores`, which is how many runs keep the cores busy."""

    max_queue: int = 1024
    max_queue_bytes: int = 1 << 30
    max_runs: int | None = None
    max_batch: int = 64
    batch: tuple[str, ...] = ()
    timeout: float | None = None
    max_run_tokens: int = 16384
    max_response_size: int | None = None
    working_memory: int | None = None
    max_request_size: int = 64 << 20
    max_transfer_size: int = 256 << 20
    max_texts: int = 16384
    max_characters: int = 1_000_000
    max_audio_seconds: float = 3600
    # Longer than the idle time of common load balancers, which would else reuse a closed connection.
    client_timeout: float = 75
    cores: int = 1

    def sized_for(self, processes: int) -> "ServingLimits":
        """With the defaults that go by the machine's memory. An answer is copied a few times as it leaves."""
        half = usable_memory() // processes // 2  # The other half is for weights, requests and answers.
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

    @property
    def max_decoded_size(self) -> int:
        """For the values of one request. JSON needs that much, for an int64 in every two bytes."""
        return 4 * max(self.max_request_size, 64 << 20)
