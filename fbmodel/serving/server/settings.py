"""How a server is set up."""

from typing import NamedTuple

from fbmodel.serving.limits import ServingLimits
from fbmodel.serving.server.access import ApiKeys, Certificate
from fbmodel.serving.server.origins import Origins


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Settings(NamedTuple):
    """The options of `fbmodel serve`."""

    http: Address
    grpc: Address | None
    workers: int
    limits: ServingLimits
    keys: ApiKeys
    certificate: Certificate | None
    origins: Origins
    max_connections: int
    grace: float
