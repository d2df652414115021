"""What one request may ask of `fbmodel serve`, or of a Ray replica, with the defaults of both."""

from typing import NamedTuple


class RequestLimits(NamedTuple):
    max_request_size: int = 64 << 20
    max_transfer_size: int = 256 << 20
    max_texts: int = 16384
    max_characters: int = 1_000_000
    max_audio_seconds: float = 3600
    # Longer than the idle time of common load balancers, which would else reuse a closed connection.
    client_timeout: float = 75
