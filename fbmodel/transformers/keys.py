"""Stop a build at a setting that might change the answer, and that the built file would not follow."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from fbmodel.errors import UnsupportedFormatError
from fbmodel.wording import listed


class KnownKeys(NamedTuple):
    """Of one settings file. `neutral` has, for each key that is not followed, the values that do nothing."""

    followed: Collection[str] = ()
    ignored: Collection[str] = ()
    neutral: Mapping[str, Collection[Any]] = {}

    def check(self, settings: Mapping[str, Any], checkpoint: str, file: str) -> None:
        """A null is as good as no key, for all the libraries that read these files."""
        others = {
            key: value
            for key, value in settings.items()
            if value is not None and key not in self.followed and key not in self.ignored
        }
        if unknown := sorted(repr(key) for key in others if key not in self.neutral):
            raise UnsupportedFormatError(
                f"{checkpoint}: {file} has {listed(unknown)}, which fbmodel does not know, and which may "
                "change the answer; if it does not, remove it from a copy of the checkpoint"
            )
        for key, value in others.items():
            if value not in list(self.neutral[key]):
                raise unfollowed(checkpoint, file, key, value)


def unfollowed(checkpoint: str, file: str, key: str, value: Any) -> UnsupportedFormatError:
    return UnsupportedFormatError(
        f"{checkpoint}: {file} sets {key!r} to {value!r:.80}, which a built file cannot follow; "
        "to build without it, remove it from a copy of the checkpoint"
    )
