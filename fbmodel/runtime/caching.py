"""Find a method's plan in the cache, or put it there."""

import contextlib
import os

from fbmodel.errors import require
from fbmodel.formats.origin import Origin
from fbmodel.ir.model import Model, top_graphs, was_modified
from fbmodel.runtime.entry_reader import Entry, open_entry, prepared_key, start_entry
from fbmodel.runtime.executable import Executable
from fbmodel.runtime.platform import has_convolutions
from fbmodel.runtime.request import CompileRequest
from fbmodel.runtime.working_memory import return_freed_memory
from fbmodel.storage import InputFile, cache
from fbmodel.storage.cache import CacheError, Key, remote_state
from fbmodel.storage.input import FileIdentity


def from_cache(
    model: Model, origin: Origin, request: CompileRequest, *, verify: bool, fill: bool
) -> Executable | None:
    """None, and a warning unless there simply is no entry, if the cache cannot help.

    `fill` is for a model that was verified, and only one with convolutions needs it.
    """
    key, verify = None, verify or origin.config.verify
    try:
        key = _key(model, origin, request)
        try:
            entry = open_entry(key, _bases(origin), verify=verify)
        except (CacheError, OSError):
            if not (fill := fill and has_convolutions(top_graphs(model))):
                raise
            entry = _found_or_built(model, origin, request, key, verify)[0]
        if origin.config.verify:
            origin.verify()  # The entry reads the file's bytes, and not its tensors.
        return start_entry(entry, request)
    except (CacheError, OSError) as error:
        if key and (fill or not isinstance(error, FileNotFoundError | NotADirectoryError)):
            warn_unprepared(origin, error)
        return None


def make_entry(model: Model, origin: Origin, request: CompileRequest) -> tuple[str, bool]:
    key = _key(model, origin, request)
    entry, is_new = _found_or_built(model, origin, request, key, verify=False)
    if is_new:
        start_entry(entry, request)  # Only an entry that the engine has accepted counts.
    return key.path, is_new


def warn_unprepared(origin: Origin, error: Exception) -> None:
    cache.logger().warning("%s: is not prepared, because %s", origin.source.name, str(error))


def warn_passed_over(origin: Origin, reason: str) -> None:
    advice = "prepare the file again to replace it"
    cache.logger().warning("%s: its plan is not used, because %s; %s", origin.source.name, reason, advice)


def _key(model: Model, origin: Origin, request: CompileRequest) -> Key:
    source = origin.source
    if source.mode == "cow" or was_modified(model):
        raise CacheError("a model that was changed, or opened with mode='cow', may differ from its file")
    if origin.config.key is not None:
        raise CacheError("a model that was loaded with a key runs only the bytes that were checked")
    hashes = origin.content_hashes()
    # Not the hash alone, since a stranger's file can claim any.
    states = [file.identity or remote_state(file, hashes.get(file)) for file in origin.files]
    if not all(states):
        raise CacheError(
            "only a model that was loaded by its path, or by a versioned URL, can be found again"
        )
    if not all(file.buffer is not None or getattr(file, "has_copy", False) for file in origin.files):
        raise CacheError("its download could not be kept")
    if source.path is None:
        return prepared_key(source.place, source.name, ascii(states), request)
    location = os.path.realpath(source.path)
    return prepared_key(location, location, ascii((hashes[source], states)), request)


def _bases(origin: Origin) -> list[InputFile]:
    """For a remote file, its download."""
    return [file.whole() if file.buffer is None else file for file in origin.files]


def _found_or_built(
    model: Model, origin: Origin, request: CompileRequest, key: Key, verify: bool
) -> tuple[Entry, bool]:
    bases = _bases(origin)
    with contextlib.suppress(CacheError, OSError):
        return open_entry(key, bases, verify=verify), False
    from fbmodel.storage.cache_space import writing  # A worker that finds its entry does without shutil.

    with writing(key.path) as scratch:
        try:
            return open_entry(key, bases, verify=verify), False  # Another worker was first.
        except FileNotFoundError:
            pass
        except (CacheError, OSError) as error:
            cache.logger().info("%s: making a new entry, because %s", key.description["source"], str(error))
        # A slow worker must not put an old version's entry in the place of the new one's.
        if any(file.path and FileIdentity.of(os.stat(file.place)) != file.identity for file in bases):
            raise CacheError("its file has changed since it was loaded")
        if not verify:
            origin.verify()  # Or a damaged weight would be given a fresh checksum.
        require("onnx", "onnx")
        from fbmodel.runtime.entry_writer import build_entry  # It imports onnx.

        build_entry(model, request, origin.config.limits, key, scratch, bases)
        entry = open_entry(key, bases, is_new=True)
    for file in bases:
        file.release_pages()
    return_freed_memory()
    return entry, True
