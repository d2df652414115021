"""A checkpoint's files, from the hub or a folder, and what they say of where it came from."""

import contextlib
import json
import logging
import os
import re
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import transformers
from huggingface_hub.errors import CachedRepoTreeNotFoundError, HFValidationError
from huggingface_hub.utils import filter_repo_objects  # type: ignore[attr-defined]

from fbmodel.errors import FbmodelError, SerializationError, ValidationError
from fbmodel.formats.known_files import is_known, is_stray_link
from fbmodel.ir.tensors import AnyTensor
from fbmodel.storage.folders import Folder
from fbmodel.storage.provenance import Sources, statuses_of
from fbmodel.storage.urls import without_credentials

_KEPT_FILES = ("README.md", "LICEN[SC]E*", "NOTICE*", "preprocessor_config.json")
# Everything but weights, which a repository often has in five formats.
SETTINGS_FILES = ["*.json", "*.txt", "*.model", "*.spm", "*.jinja", "*.tiktoken", "*.codes"]
_EXPORTS = ["onnx/*", "openvino/*", "coreml/*", "runs/*", "checkpoint-*/*", "original/*"]
_WEIGHTS = ["model*.safetensors", "pytorch_model*.bin"]


class Checkpoint(NamedTuple):
    """`revision` is a commit of the hub, or None for a folder of the user's own.

    `weights` are taken in place of the network's files, if there are any. `amend` changes the loaded network,
    and is also given what makes a tensor's placeholder. `tokenizer` and `facts` stand in for files that the
    folder lacks. `files` are those that go into the model, which is no more readable than they are.
    """

    name: str
    folder: Path
    revision: str | None
    weights: Mapping[str, AnyTensor] | None = None
    amend: Callable[[Any, Callable[[AnyTensor], Any]], None] | None = None
    tokenizer: Any = None
    facts: Mapping[str, str] | None = None
    files: Sources | None = None

    @classmethod
    def fetch(cls, source: str | os.PathLike[str], revision: str | None) -> "Checkpoint":
        if (name := without_credentials(os.fspath(source))) != os.fspath(source):
            raise ValidationError(
                f"{name}: is neither a folder nor a name on the hub; put a token in HF_TOKEN"
            )
        folder = (checkpoint := cls._found(source, revision)).folder
        patterns = ("*.safetensors", "*model*.bin", "*config.json", "tokenizer*", "[0-9]*_*/*")
        files = [path for pattern in patterns for path in folder.glob(pattern)]
        kept_files = filter(checkpoint._is_kept, checkpoint._candidates_to_keep())
        return checkpoint._replace(files=statuses_of(map(str, [folder, *files, *kept_files])))

    @classmethod
    def _found(cls, source: str | os.PathLike[str], revision: str | None) -> "Checkpoint":
        if os.path.isdir(source):
            if revision is not None:
                raise ValidationError(f"{source}: is a folder, and only a name on the hub has revisions")
            _check_links(folder := Path(source).resolve())
            # A folder in the hub's cache is named after its commit, under one named after its repository.
            if folder.parent.name == "snapshots" and folder.parents[1].name.startswith("models--"):
                repository = folder.parents[1].name.removeprefix("models--").replace("--", "/")
                return cls(repository, folder, folder.name)
            return cls(folder.name, folder, None)
        if os.path.exists(source):
            raise ValidationError(
                f"{source}: is no GGUF or .fbm file; name the checkpoint's folder, which has config.json"
            )
        name, _, pinned = os.fspath(source).removeprefix("hf://").partition("@")
        patterns = [*SETTINGS_FILES, *_KEPT_FILES, *_with_stages(_WEIGHTS[0])]
        folder = _download(name, revision or pinned or None, patterns)
        if not any(folder.glob(_WEIGHTS[0])):
            _download(name, folder.name, _with_stages(_WEIGHTS[1]))
        for config in [path for place in _with_stages("adapter_config.json") for path in folder.glob(place)]:
            for weights in map(config.with_name, ("adapter_model.safetensors", "adapter_model.bin")):
                if not config.with_name("adapter_model.safetensors").exists():
                    _download(name, folder.name, [weights.relative_to(folder).as_posix()])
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
            path = self.folder / "README.md"
            text = "" if _is_stray(path, self.folder) else path.read_text("utf-8-sig")
            card = huggingface_hub.ModelCard(text, ignore_metadata_errors=True).data
            names = card.get("license_name") or card.get("license")
            facts["license"] = ", ".join(names) if isinstance(names, list) else names
        return {key: str(value) for key, value in {**facts, **(self.facts or {})}.items() if value}

    def kept_files(self) -> dict[str, bytes]:
        """The files that go into the model as they are."""
        kept_files = {}
        for path in self._candidates_to_keep():
            if self._is_kept(path):
                kept_files[path.name] = path.read_bytes()
            else:
                logging.getLogger("fbmodel").warning(
                    "%s: leaving out %r, which is no document of a model, or a link that leads elsewhere",
                    self.name,
                    path.name,
                )
        return kept_files

    def _candidates_to_keep(self) -> Iterator[Path]:
        return filter(Path.is_file, (path for kept in _KEPT_FILES for path in sorted(self.folder.glob(kept))))

    def _is_kept(self, path: Path) -> bool:
        return is_known(path.name) and not _is_stray(path, self.folder)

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


def _is_stray(path: Path, folder: Path) -> bool:
    weights = (file for pattern in _WEIGHTS for file in sorted(folder.glob(pattern)))
    return is_stray_link(str(path), str(folder), str(next(weights, "")))


def _check_links(folder: Path) -> None:
    """What transformers reads goes into the model, and cannot be left out as a licence can."""
    for name in Folder(str(folder)).files(recursive=True):
        is_read = is_known(name) and not re.match(r"(?i)readme|licen|notice|.*\.py$", name)
        is_shard = re.fullmatch(r"[^/]*-\d+-of-\d+\.(safetensors|bin)", name)
        index = next(folder.glob("*.index.json"), "") if is_shard else None
        if (is_read and _is_stray(folder / name, folder)) or (
            is_shard and is_stray_link(str(folder / name), str(folder), str(index))
        ):
            raise ValidationError(
                f"{folder}: {name!r} is a link to {os.path.realpath(folder / name)!r}, which may be private; "
                "if that file is the model's, copy it into the folder"
            )


def _with_stages(pattern: str) -> list[str]:
    return [pattern, f"[0-9]*_*/{pattern}"]


def _download(name: str, revision: str | None, patterns: list[str]) -> Path:
    try:
        folder = huggingface_hub.snapshot_download(
            name, revision=revision, allow_patterns=patterns, ignore_patterns=_EXPORTS
        )
        _complete(name, Path(folder), patterns)
    except HFValidationError:
        raise FileNotFoundError(f"{name}: is neither a folder nor a name on the hub") from None
    except FbmodelError:
        raise
    except Exception as error:  # Its HTTP client's errors come through too.
        raise SerializationError(
            f"{name}: is no folder, and cannot be fetched from the hub: {error}"
        ) from error
    return Path(folder)


def _complete(name: str, folder: Path, patterns: list[str]) -> None:
    """Without a list of the repository's files, the client returns whatever part of them its cache has."""
    with contextlib.suppress(CachedRepoTreeNotFoundError):
        huggingface_hub.get_cached_repo_tree(name, revision=folder.name)
        return
    try:
        # Another request than the one that failed.
        if not (files := huggingface_hub.model_info(name, revision=folder.name).siblings):
            raise ValueError("it names no files")
    except Exception as error:
        raise SerializationError(
            f"{name}: the hub cannot list its files ({_cause(error)}), and the cached ones may lack "
            "its licence or settings; try again when the hub answers, or to build from those alone, "
            f"name the folder {folder}"
        ) from error
    names = [file.rfilename for file in files]
    for file in filter_repo_objects(names, allow_patterns=patterns, ignore_patterns=_EXPORTS):
        huggingface_hub.hf_hub_download(name, file, revision=folder.name)
