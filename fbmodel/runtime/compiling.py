"""Choose what to compile a model from: the ahead-of-time cache where it can help, and directly otherwise."""

import contextlib
import mmap
import os

from fbmodel.errors import require
from fbmodel.formats.origin import Origin
from fbmodel.ir.model import Model, was_modified
from fbmodel.options import Limits
from fbmodel.runtime.executable import Executable
from fbmodel.runtime.prepared import compile_prepared, prepared_key
from fbmodel.runtime.request import CompileRequest
from fbmodel.storage import cache
from fbmodel.storage.cache import CacheError
from fbmodel.storage.cache_entry import Key, is_sound
from fbmodel.storage.downloads import public_name, remote_state
from fbmodel.storage.input import FileIdentity


def compile_model(model: Model, origin: Origin, request: CompileRequest) -> Executable:
    """Use a cache entry if there is a sound one. Never makes one."""
    return _from_cache(model, origin, request) or _directly(model, origin, request)


def compile_in_memory(model: Model, request: CompileRequest, limits: Limits) -> Executable:
    require("onnx", "onnx")
    from fbmodel.runtime.direct import compile_direct

    return compile_direct(model, request, limits)


def compile_ahead(model: Model, origin: Origin, request: CompileRequest) -> tuple[str, bool]:
    """Returns the entry's path and whether it is new. Raises `CacheError` or `OSError` if there is none."""
    key = _key(model, origin, request)
    if is_sound(key) or not _build(model, origin, request, key):
        return key.path, False
    compile_prepared(key, request)  # Only an entry that the engine has accepted counts.
    return key.path, True


def compile_for_serving(
    model: Model, origin: Origin, request: CompileRequest, *, prepare: bool
) -> tuple[Executable, bool]:
    """An executable whose weights match their checksums, and whether it runs from the cache."""
    if prepare:
        try:
            key = _key(model, origin, request)
            with contextlib.suppress(CacheError, OSError):
                return compile_prepared(key, request), True
            _build(model, origin, request, key)
            return compile_prepared(key, request), True
        except (CacheError, OSError) as error:
            warn_unprepared(origin, error)
    elif executable := _from_cache(model, origin, request):
        return executable, True
    origin.verify()
    return _directly(model, origin, request), False


def warn_unprepared(origin: Origin, error: Exception) -> None:
    cache.logger().warning("%s: is not prepared, because %s", public_name(origin.source), str(error))


def _from_cache(model: Model, origin: Origin, request: CompileRequest) -> Executable | None:
    try:
        key = _key(model, origin, request)
    except CacheError:
        return None
    try:
        return compile_prepared(key, request)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (CacheError, OSError) as error:
        warn_unprepared(origin, error)
        return None


def _directly(model: Model, origin: Origin, request: CompileRequest) -> Executable:
    require("onnx", "onnx")  # Before a download, which may be long.
    origin.download()
    return compile_in_memory(model, request, origin.config.limits)


def _key(model: Model, origin: Origin, request: CompileRequest) -> Key:
    source = origin.source
    if source.mode == "cow" or was_modified(model):
        raise CacheError("a model that was changed, or opened with mode='cow', may differ from its file")
    content_hash = origin.content_hash()
    # Not the hash alone, since a stranger's file can claim any.
    states = [file.identity or remote_state(file, content_hash) for file in origin.files]
    if not all(states):
        raise CacheError(
            "only a model that was loaded by its path, or by a versioned URL, can be found again"
        )
    if source.path is None:
        return prepared_key(source.name, public_name(source), ascii(states), request)
    location = os.path.realpath(source.path)
    return prepared_key(location, location, ascii((content_hash, states)), request)


def _build(model: Model, origin: Origin, request: CompileRequest, key: Key) -> bool:
    """False if another worker made the entry first."""
    with cache.writing(key.path) as scratch:
        if is_sound(key, log=True):
            return False
        # A slow worker must not put an old version's entry in the place of the new one's.
        if any(file.path and FileIdentity.of(os.stat(file.path)) != file.identity for file in origin.files):
            raise CacheError("its file has changed since it was loaded")
        require("onnx", "onnx")
        from fbmodel.runtime.prepacking import build_entry

        copies = origin.download()
        if origin.source.buffer is not None:
            origin.verify()  # Or a damaged weight would be given a fresh checksum.
        build_entry(model, request, origin.config.limits, key, scratch)
    for file in (*origin.files, *copies):
        # This process will run from the entry, and the pages of the file would count against it.
        if (mapping := getattr(file.buffer, "_mmap", None)) and file.mode == "mmap":
            mapping.madvise(mmap.MADV_DONTNEED)
    return True
