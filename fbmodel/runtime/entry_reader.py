"""Compile from a cache entry, which is a prepared file whose base is the user's. Never imports onnx."""

import contextlib
import functools
import itertools
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fbmodel.errors import ExecutionError, SerializationError
from fbmodel.formats import fbm
from fbmodel.interop.engine import CPU, engine, share
from fbmodel.ir.plan import Plan
from fbmodel.ir.stored import StoredTensor, aligned_bytes
from fbmodel.ir.tensors import copy_stored_bytes
from fbmodel.options import NO_LIMITS, GraphLoadConfig
from fbmodel.runtime.executable import Executable
from fbmodel.runtime.in_place import compile_plan, read_ahead, signature_of
from fbmodel.runtime.platform import this_platform
from fbmodel.runtime.request import CompileRequest
from fbmodel.runtime.session import create_session, session_options
from fbmodel.runtime.working_memory import return_freed_memory
from fbmodel.storage import InputFile, cache
from fbmodel.storage.cache import CacheError, Key
from fbmodel.storage.input import FileIdentity
from fbmodel.storage.system import machine
from fbmodel.version import __version__

_CPU_FIELDS = ("vendor_id", "model name", "flags", "Features", "CPU implementer", "CPU part")


def prepared_key(location: str, label: str, state: str, request: CompileRequest) -> Key:
    """The number of threads is no part of it, since that changes neither the graph nor the packing."""
    if request.provider_names != [CPU]:
        raise CacheError("only the CPU provider can run weights where they lie in a file")
    asked = request.method, request.outputs, request.providers
    path = cache.path_for(cache.PREPARED, location, asked, __version__, engine().__version__, _cpu())
    return Key(path, state, {"source": label, "method": request.method, "outputs": request.outputs})


class Entry(NamedTuple):
    """`shared` is set if the engine has to open the entry itself, for its packed weights."""

    key: Key
    inode: tuple[int, int]
    plan: Plan
    shared: list[Any] | None


def open_entry(key: Key, bases: Sequence[InputFile], *, verify: bool = False, is_new: bool = False) -> Entry:
    """Raises `FileNotFoundError` if there is none, and `CacheError` if it cannot be used.

    All of it is hashed if it is new or was written to since. With `verify`, so is every weight of its plan.
    """
    with open(key.path, "rb", buffering=0) as stream:
        is_changed = is_new or not cache.is_marked(stream.fileno())
        source = InputFile(stream)
        identity = FileIdentity.of(os.fstat(stream.fileno()))
        try:
            contents = fbm.read(source, GraphLoadConfig(verify=verify, limits=NO_LIMITS), bases)
            metadata = contents.model.metadata
            if metadata.get("state") != key.state:
                raise CacheError("the cache entry is stale: the model's file has changed")
            if is_changed:
                contents.verify()
                source.release_pages()
            [plan] = contents.plans(None)
            graph = np.frombuffer(copy_stored_bytes(plan.graph), np.uint8)
            for weight in plan.weights if verify else ():
                if isinstance(weight.tensor, StoredTensor):
                    weight.tensor.stored_data()
        except SerializationError as error:
            raise CacheError(f"the cache entry is damaged: {error}") from error
        if plan.platform != this_platform():
            raise CacheError(f"the cache entry is for {plan.platform}")
        cache.mark_used(key.path, stream.fileno())
    if verify:
        source.release_pages()
    return Entry(key, identity[:2], plan._replace(graph=graph), metadata["shared"])


def compile_entry(entry: Entry, request: CompileRequest) -> Executable:
    """Raises `CacheError` if the entry cannot be used."""
    read_ahead(entry.plan)
    try:
        executable = compile_plan(entry.plan, request) if entry.shared is None else _by_path(entry, request)
    except ExecutionError as error:
        # Its checksums may well be right, and it would then pass for sound for good.
        if _is_current(entry):
            with contextlib.suppress(OSError):
                os.unlink(entry.key.path)
        raise CacheError(f"the engine refused the cache entry ({error})") from error
    # The engine may have found another file under the name than the one that was checked.
    if entry.shared is not None and not _is_current(entry):
        raise CacheError("the cache entry was replaced while it was being opened")
    return executable


def describe(path: str) -> dict[str, Any]:
    """What an entry was made from. Empty if it cannot be read."""
    try:
        return dict(fbm.read(InputFile(path), GraphLoadConfig(), []).model.metadata.get("description", {}))
    except (SerializationError, OSError):
        return {}


def _by_path(entry: Entry, request: CompileRequest) -> Executable:
    plan = entry.plan
    options = session_options(request, rewrite=False, folder=os.path.dirname(entry.key.path))
    values = [
        share(options, name, element_type, shape, aligned_bytes(weight.tensor, weight.blocking))
        for (name, element_type, shape), weight in zip(entry.shared or (), plan.weights, strict=False)
    ]
    session = create_session(copy_stored_bytes(plan.graph), options, request)
    return_freed_memory()
    return Executable(session, signature_of(plan), values)


def _is_current(entry: Entry) -> bool:
    try:
        return FileIdentity.of(os.stat(entry.key.path))[:2] == entry.inode
    except FileNotFoundError:
        return False


@functools.cache
def _cpu() -> tuple[str, ...]:
    """An optimized graph's layout depends on the processor, and does not say so."""
    kind, host = machine()
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as info:
        first_core = itertools.takewhile(str.strip, info)
        if features := [line for line in first_core if line.startswith(_CPU_FIELDS)]:
            return kind, *features
    return kind, host
