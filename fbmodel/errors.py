"""Every exception that fbmodel raises for a bad file, model or environment, and its warnings."""

import importlib
from types import ModuleType


class FbmodelError(Exception):
    """Base of all fbmodel errors."""


class SerializationError(FbmodelError):
    """A model could not be written to a file or read from one."""


class UnsupportedFormatError(SerializationError):
    """The file is of a format, version or feature set that this release cannot handle."""


class CorruptFileError(SerializationError):
    """The file breaks the rules of its format."""


class TruncatedFileError(CorruptFileError):
    """The file ends before its contents do."""


class ChecksumError(CorruptFileError):
    """Stored bytes do not match their checksum."""


class LimitError(SerializationError):
    """The model exceeds one of the `Limits`."""


class SignatureError(SerializationError):
    """A file is unsigned, changed or signed with another key, or the key itself cannot be used."""


class ValidationError(FbmodelError):
    """A model, or a value meant for one, is not well formed."""


class ExecutionError(FbmodelError):
    """A graph could not be compiled, or run on the given inputs."""


class MissingDependencyError(FbmodelError, ImportError):
    """The feature needs an extra that is not installed."""


def require(package: str, extra: str) -> ModuleType:
    """Import an optional package, or say which extra brings it."""
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise MissingDependencyError(
            f"this needs the package {package!r} ({error}); install fbmodel with the extra [{extra}]"
        ) from error


def warn(message: str, *arguments: object) -> None:
    import logging  # It takes 4 ms to import, and most processes have nothing to warn of.

    logging.getLogger("fbmodel").warning(message, *arguments, stacklevel=2)
