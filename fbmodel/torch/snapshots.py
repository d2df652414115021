"""Record each module call while it is traced.

The exporter does not say what a submodule was given or what it returned. So hooks take snapshots of those
tensors, which the root returns after its own results. In the graph, a snapshot's input is then the tensor
that was seen, and its position is the moment at which a call began or ended.
"""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch

from fbmodel.torch.structure import Path, leaves, map_leaves, named_arguments

# Holds what the root returns while it is watched.
SNAPSHOTS = "fbmodel.snapshots"


class Event(NamedTuple):
    """The start or end of a call. `seen` nests as the arguments or results do, with output numbers as leaves.

    `marker` is the number of the event's last snapshot.
    """

    module: torch.nn.Module
    is_start: bool
    seen: Any
    marker: int


class CallRecorder:
    """`events` runs from the root's start to its end. `dropped` has the results that no graph can return."""

    def __init__(self, root: torch.nn.Module) -> None:
        self._modules = list(root.modules())
        self._depth = 0
        self._snapshots: list[torch.Tensor] = []
        self._by_version: dict[tuple[int, int], tuple[int, torch.Tensor]] = {}
        self.events: list[Event] = []
        self.dropped: list[tuple[Path, type]] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for index, module in enumerate(self._modules):
                # By index: one tracer passes hooks a stand-in for the module, and the other would take
                # a module that is bound here to be a child of its own hook.
                start, end = functools.partial(self._start, index), functools.partial(self._end, index)
                hooks.callback(module.register_forward_pre_hook(start, prepend=True, with_kwargs=True).remove)
                hooks.callback(module.register_forward_hook(end, always_call=True).remove)
            yield

    def _start(self, index: int, _: object, args: Any, kwargs: Any) -> None:
        if _in_nested_trace():
            return
        if not self._depth:
            self._snapshots, self._by_version, self.events = [], {}, []
        self._depth += 1
        module = self._modules[index]
        self._record(module, True, named_arguments(module, args, kwargs))

    def _end(self, index: int, _: object, args: Any, result: Any) -> Any:
        if _in_nested_trace():
            return None
        self._depth -= 1
        module = self._modules[index]
        if self._depth:
            self._record(module, False, result)
            return None
        result = map_leaves(result, _number_as_tensor)
        self.dropped = [
            (path, type(leaf))
            for path, leaf in leaves(result)
            if leaf is not None and not isinstance(leaf, torch.Tensor | torch.SymInt)
        ]
        self._record(module, False, result)
        snapshots, self._snapshots, self._by_version = self._snapshots, [], {}
        return {SNAPSHOTS: snapshots}

    def _record(self, module: torch.nn.Module, is_start: bool, value: Any) -> None:
        count = len(self._snapshots)
        seen = map_leaves(value, self._snapshot)
        if len(self._snapshots) == count:
            self._snapshots.append(torch.scalar_tensor(0))
        self.events.append(Event(module, is_start, seen, len(self._snapshots) - 1))

    def _snapshot(self, _: Path, leaf: Any) -> int | None:
        if isinstance(leaf, torch.Tensor):
            # A snapshot is slow to trace, so one serves until the tensor is changed in place.
            state = id(leaf), len(self._snapshots) if leaf.is_inference() else leaf._version
            if state in self._by_version:
                return self._by_version[state][0]
            self._by_version[state] = len(self._snapshots), leaf
            self._snapshots.append(leaf.clone(memory_format=torch.contiguous_format))
        elif isinstance(leaf, torch.SymInt):
            self._snapshots.append(torch.scalar_tensor(leaf, dtype=torch.int64))  # type: ignore[arg-type]
        else:
            return None
        return len(self._snapshots) - 1


def _number_as_tensor(_: Path, leaf: Any) -> Any:
    if isinstance(leaf, bool | torch.SymBool):
        return torch.scalar_tensor(leaf, dtype=torch.bool)  # type: ignore[arg-type]
    if isinstance(leaf, float | torch.SymFloat):
        return torch.scalar_tensor(leaf, dtype=torch.float32)  # type: ignore[arg-type]
    return torch.scalar_tensor(leaf, dtype=torch.int64) if isinstance(leaf, int) else leaf


def _in_nested_trace() -> bool:
    """Whether this is a branch of `torch.cond`, a `vmap` or the like, from which no tensor may escape."""
    return torch.compiler.is_dynamo_compiling() or torch._C._are_functorch_transforms_active()
