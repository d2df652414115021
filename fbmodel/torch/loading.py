"""Give a module the tensors of a file."""

import copy
import logging
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from fbmodel.errors import ValidationError
from fbmodel.interop.torch_tensors import memory_of
from fbmodel.ir.model import Model
from fbmodel.ir.module import join_path
from fbmodel.ir.tensors import info_of
from fbmodel.serializer.dumpable import as_model
from fbmodel.serializer.result import LoadResult
from fbmodel.storage import Source
from fbmodel.torch.extra_state import is_guess, is_part_of, modules_with_extra_state, rebuilt
from fbmodel.torch.file_hook import has_other_hooks, watch_files
from fbmodel.torch.prefixes import module_names
from fbmodel.torch.weights import Device, TorchWeights

log = logging.getLogger("fbmodel")

_SHOWN_PROBLEMS = 8


class IncompatibleKeys(NamedTuple):
    """The names that only the module has, and those that only the file has."""

    missing_keys: list[str]
    unexpected_keys: list[str]


def load_into(
    module: torch.nn.Module, file: Source | LoadResult | Model, *, device: Device = None, strict: bool = True
) -> IncompatibleKeys:
    """Give `module` what `state_dict` reads from `file`, and return `(missing_keys, unexpected_keys)`.

    The module may be on the meta device. Each tensor keeps the module's dtype and ties. Without `device` it
    also keeps its device, and meta becomes the CPU. With `strict`, a name that only one side has is an error.
    The file's names may share a prefix, such as "state_dict." or "module.". On an error nothing changes.

    Extra state is restored, and so are non-persistent buffers that the file has. The module's own
    `load_state_dict` hooks run only if a strict load would otherwise fail on its names. The module gets a
    forward hook, which raises an error once the file has been written to.
    """
    if not isinstance(module, torch.nn.Module):
        raise ValidationError(f"load_into takes the nn.Module first, not {type(module).__name__}")
    if isinstance(module, torch._dynamo.OptimizedModule):
        module = module._orig_mod
    weights, ties = TorchWeights(file), _ties(module)
    wanted = [[place.path for place in tied] for tied in ties if any(place.persistent for place in tied)]
    if (names := module_names(weights.name, {*weights.entries, *weights.metadata}, wanted)) is not None:
        weights.rename(names)
    with weights.reading():
        keys = _load(module, ties, weights, device, strict)
    watch_files(module, weights.viewed_files())
    return keys


def _load(
    module: torch.nn.Module,
    ties: "list[list[_HeldTensor]]",
    weights: TorchWeights,
    device: Device,
    strict: bool,
) -> IncompatibleKeys:
    extra, lacking = _extra_states(module, weights)
    match = _matched(ties, weights)
    if strict and (match.missing or match.unexpected or lacking):
        state = {name: weights.tensor(name) for name in weights.persistent} | extra
        # No hook can supply a buffer that is not part of a state dict.
        transient = {place.path for tied in ties for place in tied if not place.persistent}
        may_help = transient.isdisjoint(match.missing)
        if not may_help or (hooked := _through_hooks(module, state, weights.name)) is None:
            names_that_differ = [f"the file lacks {name!r}" for name in match.missing + lacking]
            names_that_differ += [f"the module has no {name!r}" for name in match.unexpected]
            raise _mismatch(weights.name, module, [*_conflicts(match, weights), *names_that_differ], True)
        _assign(module, _matched(ties, hooked), hooked, device)
        # Once more on the module itself, for whatever else its hooks do.
        module.load_state_dict(state)
        result = IncompatibleKeys([], [])
    else:
        _assign(module, match, weights, device)
        for name, owner in modules_with_extra_state(module):
            if name in extra:
                owner.set_extra_state(extra[name])
        result = IncompatibleKeys(match.missing + lacking, match.unexpected)
    if not strict:
        _warn_of_gaps(module, weights.name, lacking)
    return result


class _HeldTensor(NamedTuple):
    """Where a module keeps a tensor. A non-persistent buffer or plain attribute is not `persistent`."""

    path: str
    owner: torch.nn.Module
    name: str
    tensor: torch.Tensor
    persistent: bool

    def is_required(self, weights: TorchWeights) -> bool:
        if self.persistent or not self.tensor.is_meta:
            return self.persistent
        # A trace kept each attribute that it read. Weight norm and pruning compute theirs anew in a hook.
        return self.name in self.owner._buffers or not (weights.is_traced or has_other_hooks(self.owner))


def _held_tensors(root: torch.nn.Module) -> Iterator[_HeldTensor]:
    for prefix, module in root.named_modules(remove_duplicate=False):
        registered = module._parameters | module._buffers
        for name, tensor in (vars(module) | registered).items():
            if isinstance(tensor, torch.Tensor):
                persistent = name in registered and name not in module._non_persistent_buffers_set
                yield _HeldTensor(join_path(prefix, name), module, name, tensor, persistent)


class _Match(NamedTuple):
    """`sources` has, for each group of tied places, the names in the file that could be assigned to it."""

    sources: list[tuple[list[_HeldTensor], list[str]]]
    missing: list[str]
    unexpected: list[str]


def _ties(module: torch.nn.Module) -> list[list[_HeldTensor]]:
    ties: dict[object, list[_HeldTensor]] = {}
    for place in _held_tensors(module):
        ties.setdefault(memory_of(place.tensor), []).append(place)
    return list(ties.values())


def _matched(ties: list[list[_HeldTensor]], weights: TorchWeights) -> _Match:
    # One name is enough for all that are tied to it: safetensors files hold only one.
    sources = [(tied, [place.path for place in tied if _can_assign(place, weights)]) for tied in ties]
    missing = [
        place.path for tied, names in sources if not names for place in tied if place.is_required(weights)
    ]
    known = {place.path for tied in ties for place in tied}
    return _Match(sources, missing, [name for name in weights.persistent if name not in known])


def _assign(module: torch.nn.Module, match: _Match, weights: TorchWeights, device: Device) -> None:
    if problems := list(_conflicts(match, weights)):
        raise _mismatch(weights.name, module, problems, False)
    # Everything is read, converted and moved before the module is touched.
    changes = []
    for tied, names in match.sources:
        old = tied[0].tensor
        if names:
            target = device if device is not None or old.is_meta else old.device
            changes.append((tied, weights.tensor(names[0], device=target, dtype=old.dtype)))
        elif device is not None and not old.is_meta:
            changes.append((tied, old.detach().to(device)))
    for tied, tensor in changes:
        _install(tied, tensor)


def _extra_states(module: torch.nn.Module, weights: TorchWeights) -> tuple[dict[str, Any], list[str]]:
    """Those that the file has, whose tensors then do not count as weights, and the names of the rest."""
    found, lacking = {}, []
    for state, owner in modules_with_extra_state(module):
        leaves = {name: weights.tensor(name) for name in weights.persistent if is_part_of(name, state)}
        weights.persistent = [name for name in weights.persistent if name not in leaves]
        leaves |= {key: weights.metadata[key] for key in weights.metadata if is_part_of(key, state)}
        if leaves:
            like = None if state in leaves else owner.get_extra_state()
            found[state] = rebuilt(state, leaves, like)
            if is_guess(state, leaves, like):
                log.warning(
                    "%s: %s was put together from dotted names, and the module's own is no pattern for it, "
                    "so a key that was a number or held a dot may differ",
                    weights.name,
                    state,
                )
        else:
            lacking.append(state)
    return found, lacking


def _through_hooks(module: torch.nn.Module, state: dict[str, Any], file: str) -> TorchWeights | None:
    """The tensors as the module's own loading names them, tried on a copy that holds no data."""
    own_way = torch.nn.Module._load_from_state_dict
    if not any(
        part._load_state_dict_pre_hooks
        or part._load_state_dict_post_hooks
        or type(part)._load_from_state_dict is not own_way
        for part in module.modules()
    ):
        return None
    try:
        stand_ins = {id(place.tensor): _on_meta(place.tensor) for place in _held_tensors(module)}
        (trial := copy.deepcopy(module, stand_ins)).load_state_dict(dict(state), assign=True)
    except Exception:  # A hook is the user's code. The names that differ say more than its error would.
        return None
    loaded = {p.path: p.tensor for p in _held_tensors(trial) if p.persistent and not p.tensor.is_meta}
    hooked = TorchWeights(as_model(loaded))
    hooked.name = file
    return hooked


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    empty = torch.empty_like(tensor, device="meta")
    is_parameter = isinstance(tensor, torch.nn.Parameter)
    return torch.nn.Parameter(empty, tensor.requires_grad) if is_parameter else empty


def _warn_of_gaps(module: torch.nn.Module, file: str, lacking: list[str]) -> None:
    if lacking:
        log.warning("%s lacks %s, so the module keeps the extra state that it had", file, ", ".join(lacking))
    if on_meta := [place.path for place in _held_tensors(module) if place.tensor.is_meta]:
        log.warning(
            "%s leaves these on the meta device, with no values, so the module will answer wrongly: %s. "
            "For a transformers model, use fbmodel.transformers.from_pretrained, which computes them",
            file,
            ", ".join(on_meta),
        )


def _can_assign(place: _HeldTensor, weights: TorchWeights) -> bool:
    if place.path not in weights.entries:
        return False
    # A module may have sized a cache of its own differently, and then keeps it.
    return place.is_required(weights) or info_of(weights.entries[place.path]).shape == place.tensor.shape


def _conflicts(match: _Match, weights: TorchWeights) -> Iterator[str]:
    for (place, *_), names in match.sources:
        old = place.tensor
        if names and torch.nn.parameter.is_lazy(old):
            yield f"{names[0]!r} has no shape yet in the module, which must run once first"
            continue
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


def _install(tied: list[_HeldTensor], tensor: torch.Tensor) -> None:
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
