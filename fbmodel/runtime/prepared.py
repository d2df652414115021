"""Compile from a cache entry: the engine maps weights that were packed ahead. Never imports onnx."""

import contextlib
import ctypes
import functools
import itertools
import os

from fbmodel.errors import ExecutionError
from fbmodel.interop.engine import CPU, engine
from fbmodel.runtime.executable import Executable
from fbmodel.runtime.request import CompileRequest
from fbmodel.runtime.session import create_session, session_options
from fbmodel.runtime.signature_json import from_json
from fbmodel.storage import cache
from fbmodel.storage.cache import CacheError
from fbmodel.storage.cache_entry import Key, reading
from fbmodel.version import __version__

_CPU_FIELDS = ("vendor_id", "model name", "flags", "Features", "CPU implementer", "CPU part")
_PROCESS = ctypes.CDLL(None)


def prepared_key(location: str, label: str, state: str, request: CompileRequest) -> Key:
    """The number of threads is no part of it, since that changes neither the graph nor the packing."""
    if request.provider_names != [CPU]:
        raise CacheError("only the CPU provider can run weights where they lie in a file")
    asked = request.method, request.outputs, request.providers
    path = cache.path_for(cache.PREPARED, location, asked, __version__, engine().__version__, _cpu())
    return Key(path, state, {"source": label, "method": request.method, "outputs": request.outputs})


def compile_prepared(key: Key, request: CompileRequest) -> Executable:
    """Raises `FileNotFoundError` if there is no entry, and `CacheError` if it cannot be used."""
    with reading(key) as entry, entry.checking_data():
        signature = from_json(entry.part("signature"))
        options = session_options(request, rewrite=False, folder=os.path.dirname(key.path))
        try:
            session = create_session(entry.part("graph"), options, request)
        except ExecutionError as error:
            # Its checksums may well be right, and it would then pass for sound for good.
            if cache.is_current(entry.descriptor, key.path):
                with contextlib.suppress(OSError):
                    os.unlink(key.path)
            raise CacheError(f"the engine refused the cache entry ({error})") from error
        # The engine opens the entry by its name, and so may have found another file than the one we check.
        if not cache.is_current(entry.descriptor, key.path):
            raise CacheError("the cache entry was replaced while it was being opened")
    _return_freed_memory()
    return Executable(session, signature, None)


@functools.cache
def _cpu() -> tuple[str, ...]:
    """An optimized graph's layout depends on the processor, and does not say so."""
    system = os.uname()
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as info:
        first_core = itertools.takewhile(str.strip, info)
        if features := [line for line in first_core if line.startswith(_CPU_FIELDS)]:
            return system.machine, *features
    return system.machine, system.nodename


def _return_freed_memory() -> None:
    """The engine packs each weight once more, and glibc would keep those buffers for good."""
    if trim := getattr(_PROCESS, "malloc_trim", None):
        trim(0)
