"""Stop a module whose weights are views of a file from answering once that file was written to."""

import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from fbmodel.storage import Bytes
from fbmodel.storage.watch import FileChangedError, buffer_behind


def watch_files(module: torch.nn.Module, files: Sequence[Bytes]) -> None:
    """Its parts get the hook too, for its other methods. One on every layer would turn off fused paths."""
    for part in (module, *_parts(module)) if files else ():
        hook = next((hook for hook in part._forward_pre_hooks.values() if isinstance(hook, _FileHook)), None)
        if hook is None:
            part.register_forward_pre_hook(hook := _FileHook())
        hook.files = [*(file for file in hook.files if file() is not None), *map(weakref.ref, files)]


def _parts(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    for child in module.children():
        if isinstance(child, torch.nn.ModuleList | torch.nn.ModuleDict):
            yield from _parts(child)
        elif not isinstance(child, torch.nn.TransformerEncoderLayer) and list(child.parameters()):
            yield child


def has_other_hooks(module: torch.nn.Module) -> bool:
    return any(not isinstance(hook, _FileHook) for hook in module._forward_pre_hooks.values())


class _FileHook:
    def __init__(self) -> None:
        self.files: list[weakref.ref[Bytes]] = []

    def __call__(self, module: torch.nn.Module, arguments: object) -> None:
        if not torch.compiler.is_compiling():
            self._confirm(module)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has weights of its own. Its hook gives the arguments back, and needs no fbmodel to load."""
        self._confirm(None)
        return getattr, ({}, "get")

    def _confirm(self, module: torch.nn.Module | None) -> None:
        for file in self.files:
            if found := buffer_behind(file()):
                try:
                    found[1].confirm_if_due()
                except FileChangedError:
                    if module is None or _has_view_of(module, found[0]):
                        raise


def _has_view_of(module: torch.nn.Module, buffer: Bytes) -> bool:
    tensors, address = itertools.chain(module.parameters(), module.buffers()), buffer.ctypes.data
    return any(tensor.is_cpu and 0 <= tensor.data_ptr() - address < buffer.size for tensor in tensors)
