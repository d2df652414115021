"""Errors that know which argument of a generation is at fault, so that a server can name its own."""

import contextlib
from collections.abc import Iterator
from typing import Self

from fbmodel.errors import ValidationError


class BadArgument(ValidationError):
    def __init__(self, message: str, argument: str = "prompt") -> None:
        super().__init__(message)
        self.argument = argument


class PromptTooLong(BadArgument):
    @classmethod
    def since(cls, reason: str) -> Self:
        """LangChain knows an overflow by these first words."""
        return cls(f"the prompt is too long: {reason}; shorten it")


@contextlib.contextmanager
def blaming(argument: str) -> Iterator[None]:
    """For the errors that name none yet."""
    try:
        yield
    except BadArgument:
        raise
    except ValidationError as error:
        raise BadArgument(str(error), argument) from None
