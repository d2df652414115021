"""A file's tensors as torch tensors."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from fbmodel.api import load
from fbmodel.errors import SerializationError, ValidationError
from fbmodel.interop.torch_tensors import to_torch
from fbmodel.ir.model import Model, was_modified
from fbmodel.ir.stored import check_views
from fbmodel.ir.tensors import AnyTensor, identity_of, resolve
from fbmodel.options import GraphDumpFormat
from fbmodel.serializer.result import LoadResult
from fbmodel.storage import Bytes, Source
from fbmodel.storage.in_use import FilesInUse
from fbmodel.storage.urls import without_credentials

Device = torch.device | str | int | None


def state_dict(file: Source | LoadResult | Model, *, device: Device = None) -> dict[str, torch.Tensor]:
    """Read a file's tensors into a dict of torch tensors on `device`. Non-persistent buffers are left out.

    `file` is anything that `fbmodel.load` reads, a `LoadResult` or a `Model`. Tied tensors stay tied. On the
    CPU they are copy-on-write views, so writing to one never changes the file. Those of a PyTorch checkpoint,
    a `Model` or a changed `LoadResult` are copies. A dtype that torch lacks raises `ValidationError`.
    """
    return TorchWeights(file).state_dict(device)


class TorchWeights:
    """A model's tensors, converted on demand. Tied names give one torch tensor."""

    def __init__(self, file: Source | LoadResult | Model) -> None:
        loaded = file if isinstance(file, LoadResult | Model) else load(file, mode="cow")
        model, self._may_share = _writable_model(loaded)
        self._origin = loaded.origin if isinstance(loaded, LoadResult) else None
        self.name = (
            without_credentials(os.fspath(file)) if isinstance(file, str | os.PathLike) else "the model"
        )
        self.entries: dict[str, AnyTensor] = dict(model.tensors.entries())
        # torch.save truncates its target, so saving over a checkpoint would destroy the views being saved.
        self._may_share &= not (self._origin and self._origin.format is GraphDumpFormat.PYTORCH)
        slots = model.module.named_slots() if model.module else ()
        transient = {path for path, slot in slots if not slot.persistent}
        self.persistent = [name for name in self.entries if name not in transient]
        self.is_traced = bool(model.module and model.module.methods)
        self.metadata: Mapping[str, Any] = model.metadata
        self._read: dict[object, torch.Tensor] = {}
        self._converted: dict[object, torch.Tensor] = {}

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Checks all of the entries first."""
        origin = self._origin
        with (
            FilesInUse(trusting=not (origin and origin.config.verify)),
            origin.reading_ahead(self.entries.values) if origin else contextlib.nullcontext(),
        ):
            check_views(self.entries.values())
            yield

    def state_dict(self, device: Device = None) -> dict[str, torch.Tensor]:
        with self.reading():
            return {name: self.tensor(name, device=device) for name in self.persistent}

    def viewed_files(self) -> list[Bytes]:
        """The mapped files that the torch tensors may be views of."""
        files = self._origin.files if self._origin and self._may_share else ()
        return [file.buffer for file in files if file.buffer is not None and file.watch.status]

    def rename(self, names: Mapping[str, str]) -> None:
        """Whatever has no new name is left out."""
        self.entries = {names[name]: entry for name, entry in self.entries.items() if name in names}
        self.persistent = [names[name] for name in self.persistent if name in names]
        self.metadata = {names[key]: self.metadata[key] for key in self.metadata if key in names}

    def tensor(self, name: str, device: Device = None, dtype: torch.dtype | None = None) -> torch.Tensor:
        identity = identity_of(self.entries[name])
        if identity not in self._read:
            try:
                self._read[identity] = to_torch(resolve(self.entries[name]), copy=not self._may_share)
            except ValidationError as error:
                raise ValidationError(f"{self.name}: tensor {name!r}: {error}") from None
        tensor = self._read[identity]
        if dtype is not None and not torch.can_cast(tensor.dtype, dtype):
            raise ValidationError(
                f"{self.name}: tensor {name!r} is {tensor.dtype}, which the module's {dtype} cannot hold"
            )
        if (key := (identity, device, dtype)) not in self._converted:
            self._converted[key] = tensor.to(device=device, dtype=dtype)
        return self._converted[key]


def _writable_model(file: LoadResult | Model) -> tuple[Model, bool]:
    """The model, and whether torch may write to those of its arrays that allow it."""
    if isinstance(file, Model):
        return file, False
    model, origin = file.model, file.origin
    config, path = origin.config, origin.source.path
    # A second, private mapping spares a copy, provided that the file is still the same one. But its bytes
    # would not be those that a key has vouched for.
    if origin.source.mode == "mmap" and path and config.key is None and not was_modified(model):
        try:
            again = load(
                origin.folder or path,
                mode="cow",
                verify=config.verify,
                limits=config.limits,
                base=config.base,
            )
        except (OSError, SerializationError):
            return model, False
        if again._version() == file._version():
            return again.model, True
    return model, origin.source.mode == "cow"
