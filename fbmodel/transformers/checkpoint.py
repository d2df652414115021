"""A checkpoint's files, from the hub or a folder, and what they say of where it came from."""

import contextlib
import json
import os
import re
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import transformers
from huggingface_hub.errors import HFValidationError

from fbmodel.errors import FbmodelError, SerializationError, ValidationError

_KEPT_FILES = ("README.md", "LICEN[SC]E*", "NOTICE*", "preprocessor_config.json")
# Everything but weights, which a repository often has in five formats.
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.spm", "*.jinja", "*.tiktoken", "*.codes", *_KEPT_FILES]
_EXPORTS = ["onnx/*", "openvino/*", "coreml/*", "runs/*", "checkpoint-*/*", "original/*"]
_WEIGHTS = ["model*.safetensors", "pytorch_model*.bin"]


class Checkpoint(NamedTuple):
    """`revision` is a commit of the hub, or None for a folder of the user's own."""

    name: str
    folder: Path
    revision: str | None

    @classmethod
    def fetch(cls, source: str | os.PathLike[str], revision: str | None) -> "Checkpoint":
        if os.path.isdir(source):
            if revision is not None:
                raise ValidationError(f"{source}: is a folder, and only a name on the hub has revisions")
            folder = Path(source).resolve()
            # A folder in the hub's cache is named after its commit, under one named after its repository.
            if folder.parent.name == "snapshots" and folder.parents[1].name.startswith("models--"):
                return cls(
                    folder.parents[1].name.removeprefix("models--").replace("--", "/"), folder, folder.name
                )
            return cls(folder.name, folder, None)
        if os.path.exists(source):
            raise ValidationError(f"{source}: is a file; name the checkpoint's folder, which has config.json")
        name, _, pinned = os.fspath(source).removeprefix("hf://").partition("@")
        folder = _download(name, revision or pinned or None, _SMALL_FILES + _with_stages(_WEIGHTS[0]))
        if not any(folder.glob(_WEIGHTS[0])):
            _download(name, folder.name, _with_stages(_WEIGHTS[1]))
        for stage in folder.glob("[0-9]*_Dense"):
            if not any(stage.glob(_WEIGHTS[0])):
                _download(name, folder.name, [f"{stage.name}/{_WEIGHTS[1]}"])
        return cls(name, folder, folder.name)

    def path(self, *parts: str) -> Path:
        """For names that the checkpoint's own files give."""
        if ".." in (relative := Path(*parts)).parts or relative.is_absolute():
            raise ValidationError(f"{self.name}: refers to {str(relative)!r}, which is outside it")
        return self.folder / relative

    def json(self, *parts: str) -> Any:
        """An empty dict if there is no such file."""
        if not (path := self.path(*parts)).is_file():
            return {}
        try:
            return json.loads(path.read_bytes())
        except ValueError as error:
            raise SerializationError(f"{path}: is not valid JSON ({error})") from None

    def provenance(self) -> dict[str, str]:
        facts = {"source": self.name, "revision": self.revision, "license": None}
        # A card is prose, and one that cannot be parsed is still stored.
        with contextlib.suppress(Exception):
            text = (self.folder / "README.md").read_text("utf-8-sig")
            card = huggingface_hub.ModelCard(text, ignore_metadata_errors=True).data
            names = card.get("license_name") or card.get("license")
            facts["license"] = ", ".join(names) if isinstance(names, list) else names
        return {key: str(value) for key, value in facts.items() if value}

    def papers(self) -> dict[str, bytes]:
        """The files that go into the model as they are."""
        paths = (path for pattern in _KEPT_FILES for path in sorted(self.folder.glob(pattern)))
        return {path.name: path.read_bytes() for path in paths if path.is_file()}

    @contextlib.contextmanager
    def failing_to(self, action: str) -> Iterator[None]:
        """The libraries raise errors of any type for a checkpoint that they cannot use."""
        try:
            yield
        except (FbmodelError, MemoryError):
            raise
        except Exception as error:
            raise SerializationError(f"{self.name}: cannot {action}: {_cause(error)}") from error


def place_in_transformers(stack: str) -> str:
    """The last of transformers' lines that a printed stack has, as the end of a message."""
    library = re.escape(os.path.dirname(transformers.__file__))
    places = re.findall(rf'File "{library}([\\/][^"]+)", line (\d+)', stack)
    return "".join(f" (at transformers{path}:{line})" for path, line in places[-1:])


def _cause(error: Exception) -> str:
    if "trust_remote_code" in str(error):
        return "it needs code from its repository, and none is ever run"
    text = str(error).strip().partition("\n\n")[0][:600]
    if text and isinstance(error, ValueError | OSError | ImportError | NotImplementedError):
        return text
    # Any other is an accident, whose text, such as "list index out of range", says nothing by itself.
    stack = "".join(traceback.format_tb(error.__traceback__))
    return type(error).__name__ + (text and f": {text}") + place_in_transformers(stack)


def _with_stages(pattern: str) -> list[str]:
    return [pattern, f"[0-9]*_*/{pattern}"]


def _download(name: str, revision: str | None, patterns: list[str]) -> Path:
    try:
        folder = huggingface_hub.snapshot_download(
            name, revision=revision, allow_patterns=patterns, ignore_patterns=_EXPORTS
        )
    except HFValidationError:
        raise FileNotFoundError(f"{name}: is neither a folder nor a name on the hub") from None
    except Exception as error:  # Its HTTP client's errors come through too.
        raise SerializationError(
            f"{name}: is no folder, and cannot be fetched from the hub: {error}"
        ) from error
    return Path(folder)
