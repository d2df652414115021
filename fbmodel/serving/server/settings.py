"""How a server is set up."""

from typing import NamedTuple

# How long requests in flight may take once the server is told to stop.
GRACE_SECONDS = 30


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
