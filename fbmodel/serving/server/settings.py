"""How a server is set up."""

from typing import NamedTuple

from fbmodel.serving.scheduling import Scheduling
from fbmodel.serving.server.access import ApiKeys, Certificate
from fbmodel.serving.server.origins import Origins


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Settings(NamedTuple):
    """The fields are flags of `fbmodel serve`. The limits are for each worker."""

    http: Address
    grpc: Address | None
    workers: int
    scheduling: Scheduling
    keys: ApiKeys
    certificate: Certificate | None
    origins: Origins
    max_request_size: int
    max_transfer_size: int
    max_connections: int
    max_texts: int
    max_characters: int
    max_audio_seconds: float
    client_timeout: float
    grace: float

    @property
    def decoding_room(self) -> int:
        """For the values of one request. JSON needs that much, for an int64 in every two bytes."""
        return 4 * max(self.max_request_size, 64 << 20)
