"""What a format's folder provides, and what it answers with."""

import enum
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

from fbmodel.errors import SerializationError, TruncatedFileError
from fbmodel.ir.model import Model
from fbmodel.options import GraphDumpConfig, GraphDumpFormat, GraphLoadConfig
from fbmodel.storage import InputFile, OutputFile, Written
from fbmodel.storage.extents import Extent
from fbmodel.storage.input import truncation

if TYPE_CHECKING:
    from fbmodel.ir.plan import Plan


class Fault(NamedTuple):
    """What is wrong with a file: the error that a load raises, and its words."""

    cause: type[SerializationError]
    text: str


def cut_short(source: InputFile, needed: int, *, exact: bool = True) -> Fault | None:
    """The fault of a file whose content calls for `needed` bytes, if it has fewer."""
    if source.size >= needed:
        return None
    return Fault(TruncatedFileError, truncation(source.size, needed, exact=exact))


class Finding(NamedTuple):
    """What a probe takes a file for. A `tentative` finding counts only if no other probe has one."""

    kind: str
    format: GraphDumpFormat | None = None
    version: str | None = None
    fault: Fault | None = None
    tentative: bool = False


class Evidence(enum.IntEnum):
    """What a probe goes by. The surest are asked first, since one format's bytes can pass for another's."""

    MAGIC = 0
    STRUCTURE = 1
    FIELD_NUMBERS = 2


class Checked(enum.Enum):
    """How many of a model's tensors had a checksum."""

    NONE = 0
    SOME = 1
    ALL = 2

    @classmethod
    def of(cls, parts: Sequence["Checked"]) -> "Checked":
        return cls.SOME if len(set(parts)) > 1 else parts[0] if parts else cls.NONE


class Borrowing(NamedTuple):
    """An overlay's base: the `path` that the overlay gives, and the file that was found.

    `extents` gives what is borrowed, in the overlay's order. `names` takes "names" or "assets".
    `verify_copy` checks a copy of the overlay over this same base. `further` is the base's own base.
    """

    path: str
    source: InputFile
    content_hash: Callable[[], str | None]
    extents: Callable[[], list[Extent]]
    names: Callable[[str], list[str]]
    verify_copy: Callable[[InputFile], None]
    further: "Borrowing | None"


class Contents(NamedTuple):
    """A file that has been opened. `verify` checks what loading did not, from the index that it opened.

    `plans` gives the plan of one method, if the file has it, or with None all that it has.
    `hazards` gives the classes and functions that it names, and that could run code in another reader.
    """

    model: Model
    verify: Callable[[], Checked] = lambda: Checked.NONE
    content_hash: Callable[[], str | None] = lambda: None
    alignment: Callable[[], int] = lambda: GraphDumpConfig.alignment
    plans: Callable[[str | None], Sequence["Plan"]] = lambda method: ()
    base: Borrowing | None = None
    hazards: Callable[[], Sequence[str]] = lambda: ()


class Part(NamedTuple):
    source: InputFile
    contents: Contents


class Split(NamedTuple):
    """A file whose model goes on in others beside it. The loader opens those, and `join` makes one model."""

    names: Sequence[str]
    formats: tuple[GraphDumpFormat, ...]
    join: Callable[[Sequence[Part]], Contents]


class Writer(Protocol):
    def losses(self, model: Model) -> list[str]:
        """The things that the format could not keep."""

    def dump(self, model: Model, target: OutputFile, config: GraphDumpConfig) -> Written: ...


class Codec(Protocol):
    """Each folder's `CODEC`. Every one is imported to probe a file, so it imports its reader on first use."""

    suffixes: tuple[str, ...]
    evidence: Evidence

    def probe(self, source: InputFile) -> Finding | None:
        """Whether a file that is not empty is of this format, from a few bytes. No content makes it raise."""

    def shortfall(self, source: InputFile) -> Fault | None:
        """Whether a probed file is cut short, for `identify`. A load leaves that to the reader."""
        return None

    def read(self, source: InputFile, config: GraphLoadConfig) -> Contents | Split: ...

    def has_base(self, source: InputFile) -> bool:
        """Whether it is an overlay, from a few bytes."""
        return False

    def is_named(self, name: str) -> bool:
        """Whether a target of this name asks for the format."""
        return os.path.splitext(name)[1].lower() in self.suffixes

    def other_form(self, path: str) -> str | None:
        """The name that the same model has in another form. A save to `path` removes what is there."""
        return None

    def writer(self, name: str) -> Writer | None:
        """For a target of this name. None for a format that is only read."""
        return None
