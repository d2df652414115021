"""Stop a module whose weights are views of a file from answering once that file was written to."""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from fbmodel.storage import Bytes
from fbmodel.storage.watch import FileChangedError, Watch


def watch_files(module: torch.nn.Module, files: Sequence[tuple[Bytes, Watch]]) -> None:
    """A module has one hook, however often it is loaded."""
    if not files:
        return
    hook = next((hook for hook in module._forward_pre_hooks.values() if isinstance(hook, _FileHook)), None)
    if hook is None:
        module.register_forward_pre_hook(hook := _FileHook())
    hook.files = [(buffer, watch) for buffer, watch in hook.files if buffer() is not None]
    hook.files += [(weakref.ref(buffer), watch) for buffer, watch in files]


def has_other_hooks(module: torch.nn.Module) -> bool:
    return any(not isinstance(hook, _FileHook) for hook in module._forward_pre_hooks.values())


class _FileHook:
    def __init__(self) -> None:
        self.files: list[tuple[weakref.ref[Bytes], Watch]] = []

    def __call__(self, module: torch.nn.Module, arguments: object) -> None:
        if torch.compiler.is_compiling():
            return
        for reference, watch in self.files:
            if (buffer := reference()) is not None:
                try:
                    watch.confirm()
                except FileChangedError:
                    if _has_view_of(module, buffer):
                        raise

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the module has weights of its own."""
        return _FileHook, ()


def _has_view_of(module: torch.nn.Module, buffer: Bytes) -> bool:
    tensors = itertools.chain(module.parameters(), module.buffers())
    return any(
        tensor.is_cpu and 0 <= tensor.data_ptr() - buffer.ctypes.data < buffer.size for tensor in tensors
    )
