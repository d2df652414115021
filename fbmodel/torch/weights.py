"""A file's tensors as torch tensors, alone or in a module."""

import os
from collections.abc import Iterator
from typing import NamedTuple

import torch

from fbmodel.api import load
from fbmodel.errors import SerializationError, ValidationError
from fbmodel.interop.torch_tensors import memory_of, to_torch
from fbmodel.ir.model import Model, was_modified
from fbmodel.ir.module import join_path
from fbmodel.ir.tensors import AnyTensor, identity_of, info_of, resolve
from fbmodel.serializer.result import LoadResult
from fbmodel.storage import Source

Device = torch.device | str | int | None
_SHOWN_PROBLEMS = 8


class IncompatibleKeys(NamedTuple):
    """The names that only the module has, and those that only the file has."""

    missing_keys: list[str]
    unexpected_keys: list[str]


def state_dict(file: Source | LoadResult | Model, *, device: Device = None) -> dict[str, torch.Tensor]:
    """The tensors of a file of any readable format, without non-persistent buffers. Ties are kept.

    On the CPU they are copy-on-write views: writing to one works, and never changes the file.
    """
    weights = _Weights(file)
    return {name: weights.tensor(name, device=device) for name in weights.persistent}


def load_into(
    module: torch.nn.Module, file: Source | LoadResult | Model, *, device: Device = None, strict: bool = True
) -> IncompatibleKeys:
    """Give `module`, which may be on the meta device, the file's tensors. On an error nothing changes.

    Each keeps the module's dtype and, without `device`, its device; meta becomes the CPU. With `strict`,
    a name that only one side has is an error.
    """
    if not isinstance(module, torch.nn.Module):
        raise ValidationError(f"load_into takes the nn.Module first, not {type(module).__name__}")
    if isinstance(module, torch._dynamo.OptimizedModule):
        module = module._orig_mod
    weights = _Weights(file)
    places = list(_places(module))
    ties: dict[object, list[_Place]] = {}
    for place in places:
        ties.setdefault(memory_of(place.tensor), []).append(place)

    # One name is enough for all that are tied to it: safetensors files hold only one.
    sources = [(tied, [place.path for place in tied if _can_fill(place, weights)]) for tied in ties.values()]
    missing = [place.path for tied, names in sources if not names for place in tied if place.is_required]
    known = {place.path for place in places}
    unexpected = [name for name in weights.persistent if name not in known]
    problems = [problem for tied, names in sources for problem in _conflicts(tied[0].tensor, names, weights)]
    if strict:
        problems += [f"the file lacks {name!r}" for name in missing]
        problems += [f"the module has no {name!r}" for name in unexpected]
    if problems:
        raise _mismatch(weights.name, module, problems, strict and bool(missing or unexpected))

    # Everything is read, converted and moved before the module is touched.
    changes = []
    for tied, names in sources:
        old = tied[0].tensor
        if names:
            target = device if device is not None or old.is_meta else old.device
            changes.append((tied, weights.tensor(names[0], device=target, dtype=old.dtype)))
        elif device is not None and not old.is_meta:
            changes.append((tied, old.detach().to(device)))
    for tied, tensor in changes:
        _install(tied, tensor)
    return IncompatibleKeys(missing, unexpected)


class _Weights:
    """A model's tensors, converted on demand. Tied names give one torch tensor."""

    def __init__(self, file: Source | LoadResult | Model) -> None:
        model, self._may_share = _writable_model(file)
        self.name = os.fspath(file) if isinstance(file, str | os.PathLike) else "the model"
        self.entries: dict[str, AnyTensor] = dict(model.tensors.entries())
        slots = model.module.named_slots() if model.module else ()
        transient = {path for path, slot in slots if not slot.persistent}
        self.persistent = [name for name in self.entries if name not in transient]
        self._read: dict[object, torch.Tensor] = {}
        self._converted: dict[object, torch.Tensor] = {}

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


def _writable_model(file: Source | LoadResult | Model) -> tuple[Model, bool]:
    """The model, and whether torch may write to those of its arrays that allow it."""
    if isinstance(file, Model):
        return file, False
    if not isinstance(file, LoadResult):
        return load(file, mode="cow").model, True
    model, origin = file._state()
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


class _Place(NamedTuple):
    """Where a module keeps a tensor. A non-persistent buffer or plain attribute is not `persistent`."""

    path: str
    owner: torch.nn.Module
    name: str
    tensor: torch.Tensor
    persistent: bool

    @property
    def is_required(self) -> bool:
        return self.persistent or (self.tensor.is_meta and self.name in self.owner._buffers)


def _places(root: torch.nn.Module) -> Iterator[_Place]:
    for prefix, module in root.named_modules(remove_duplicate=False):
        registered = module._parameters | module._buffers
        for name, tensor in (vars(module) | registered).items():
            if isinstance(tensor, torch.Tensor):
                persistent = name in registered and name not in module._non_persistent_buffers_set
                yield _Place(join_path(prefix, name), module, name, tensor, persistent)


def _can_fill(place: _Place, weights: _Weights) -> bool:
    if place.path not in weights.entries:
        return False
    # A module may have sized a cache of its own differently, and then keeps it.
    return place.is_required or info_of(weights.entries[place.path]).shape == place.tensor.shape


def _conflicts(old: torch.Tensor, names: list[str], weights: _Weights) -> Iterator[str]:
    if names and torch.nn.parameter.is_lazy(old):
        yield f"{names[0]!r} has no shape yet in the module, which must run once first"
        return
    for name in names:
        tensor = weights.tensor(name)
        if tensor.shape != old.shape:
            yield f"{name!r} is {list(tensor.shape)} in the file and {list(old.shape)} in the module"
        elif not _same_values(tensor, weights.tensor(names[0])):
            yield f"{names[0]!r} and {name!r} are tied in the module, but differ in the file"


def _same_values(first: torch.Tensor, second: torch.Tensor) -> bool:
    if first is second:
        return True
    # As bytes, since NaN differs from itself and some dtypes have no comparison.
    flat = [tensor.contiguous().reshape(-1).view(torch.uint8) for tensor in (first, second)]
    return first.dtype == second.dtype and torch.equal(*flat)


def _mismatch(file: str, module: torch.nn.Module, problems: list[str], names_differ: bool) -> ValidationError:
    shown = problems[:_SHOWN_PROBLEMS]
    if len(problems) > len(shown):
        shown.append(f"and {len(problems) - len(shown):,} more")
    remedy = "; strict=False loads the names that both have" if names_differ else ""
    return ValidationError(f"{file} does not fit this {type(module).__name__}: {'; '.join(shown)}{remedy}")


def _install(tied: list[_Place], tensor: torch.Tensor) -> None:
    replacements: dict[int, torch.Tensor] = {}
    for place in tied:
        old = place.tensor
        if not isinstance(old, torch.nn.Parameter):
            setattr(place.owner, place.name, tensor)
        elif old.device.type == tensor.device.type:
            # The same object, so that an optimizer that holds it sees the new values.
            old.data = tensor
        else:
            if id(old) not in replacements:
                replacements[id(old)] = torch.nn.Parameter(tensor, old.requires_grad)
                vars(replacements[id(old)]).update(vars(old))
            setattr(place.owner, place.name, replacements[id(old)])
