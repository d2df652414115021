"""What a caller asks of a compilation."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from fbmodel.errors import ExecutionError
from fbmodel.interop.engine import CPU, Provider


class CompileRequest(NamedTuple):
    """A provider is a name, or a name and a dict of its options, as in ONNX Runtime.

    With `rounds`, the input of a product with GGUF's blocks is rounded to int8.
    """

    outputs: tuple[str, ...] | None
    method: str
    threads: int | None
    providers: tuple[Provider, ...]
    is_served: bool = False
    rounds: bool = True
    is_tuned: bool = False

    @property
    def provider_names(self) -> list[str]:
        return [provider if isinstance(provider, str) else provider[0] for provider in self.providers]

    @classmethod
    def of(
        cls,
        outputs: Sequence[str] | None = None,
        method: str = "forward",
        threads: int | None = None,
        providers: Sequence[Any] | None = None,
    ) -> "CompileRequest":
        if threads is not None and threads < 1:
            raise ExecutionError(f"threads must be at least 1, or None for all cores, not {threads}")
        return cls(
            None if outputs is None else _as_tuple(outputs),
            method,
            threads,
            _as_tuple(providers or CPU),
        )


def _as_tuple(items: Sequence[Any]) -> tuple[Any, ...]:
    return (items,) if isinstance(items, str) else tuple(items)
