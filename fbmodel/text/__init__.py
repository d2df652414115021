"""From text to an answer, with a file that `fbmodel build` made. Needs neither torch nor transformers."""

from typing import TYPE_CHECKING, Any

from fbmodel.text.model import TextModel

if TYPE_CHECKING:
    from fbmodel.text.comparing import compare

__all__ = ["TextModel", "compare"]


def __getattr__(name: str) -> Any:
    """A process that only answers starts sooner without `compare`."""
    if name != "compare":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from fbmodel.text.comparing import compare

    return compare
