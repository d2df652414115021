"""Read a cache entry, which is a prepared file whose base is the user's. Never imports onnx."""

import contextlib
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fbmodel.errors import ExecutionError, SerializationError
from fbmodel.formats import fbm
from fbmodel.interop.engine import CPU
from fbmodel.ir.plan import Plan
from fbmodel.ir.stored import StoredTensor, tensor_at
from fbmodel.ir.tensors import AnyTensor, copy_stored_bytes
from fbmodel.options import NO_LIMITS, GraphLoadConfig
from fbmodel.runtime.executable import Executable
from fbmodel.runtime.platform import platform_misfit, this_platform
from fbmodel.runtime.request import CompileRequest
from fbmodel.runtime.starting import start
from fbmodel.storage import InputFile, cache
from fbmodel.storage.cache import CacheError, Key
from fbmodel.storage.in_use import FilesInUse
from fbmodel.storage.input import FileIdentity
from fbmodel.version import __version__


def prepared_key(location: str, label: str, state: str, request: CompileRequest) -> Key:
    """The number of threads is no part of it, since that does not change a plan."""
    if request.provider_names != [CPU]:
        raise CacheError("only the CPU provider's graphs have plans")
    asked = request.method, request.outputs, request.providers
    path = cache.path_for(cache.PREPARED, location, asked, __version__, this_platform(interleaved=False))
    return Key(path, state, {"source": label, "method": request.method, "outputs": request.outputs})


class Entry(NamedTuple):
    key: Key
    inode: tuple[int, int]
    plan: Plan


def open_entry(key: Key, bases: Sequence[InputFile], *, verify: bool = False, is_new: bool = False) -> Entry:
    """Raises `FileNotFoundError` if there is none, and `CacheError` if it cannot be used.

    All of it is hashed if it is new or was written to since. With `verify`, so is what it does not borrow.
    """
    with open(key.path, "rb", buffering=0) as stream, FilesInUse() as use:
        is_changed = is_new or not cache.is_marked(os.fstat(stream.fileno()))
        source = InputFile(stream)
        identity = FileIdentity.of(os.fstat(stream.fileno()))
        try:
            contents = fbm.read(source, GraphLoadConfig(verify=verify, limits=NO_LIMITS), bases)
            if contents.model.metadata.get("state") != key.state:
                raise CacheError("the cache entry is stale: the model's file has changed")
            if is_changed:
                contents.verify()
            [plan] = contents.plans(None)
            graph = np.frombuffer(copy_stored_bytes(plan.graph), np.uint8)
            weights = tuple(
                weight._replace(tensor=_checked(weight.tensor, source)) for weight in plan.weights
            )
        except SerializationError as error:
            raise CacheError(f"the cache entry is damaged: {error}") from error
        finally:
            use.let_go(source.watch)  # It may be replaced now. If it is run, that holds it again.
        if reason := platform_misfit(plan.platform):
            raise CacheError(f"the cache entry does not fit: {reason}")
        cache.mark_used(key.path, stream.fileno())
        source.watch.trust(cache.is_marked)
    return Entry(key, identity[:2], plan._replace(graph=graph, weights=weights))


def _checked(tensor: AnyTensor, entry: InputFile) -> AnyTensor:
    """What is borrowed is checked with the user's file, if at all."""
    if not isinstance(tensor, StoredTensor):
        return tensor
    if tensor.extent.source is not entry:
        return tensor_at(tensor.info, tensor.extent)
    tensor.stored_data()
    return tensor


def start_entry(entry: Entry, request: CompileRequest) -> Executable:
    """Raises `CacheError` if the entry cannot be used."""
    try:
        return start(entry.plan, request)
    except ExecutionError as error:
        # Its checksums may well be right, and it would then pass for sound for good.
        with contextlib.suppress(OSError):
            if FileIdentity.of(os.stat(entry.key.path))[:2] == entry.inode:
                os.unlink(entry.key.path)
        raise CacheError(f"the engine refused the cache entry ({error})") from error


def describe(path: str) -> dict[str, Any]:
    """What an entry was made from. Empty if it cannot be read."""
    try:
        return dict(fbm.read(InputFile(path), GraphLoadConfig(), []).model.metadata.get("description", {}))
    except (SerializationError, OSError, TypeError, ValueError):
        return {}
