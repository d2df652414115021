"""The memory that runs work in, and giving it back.

A session's own arena keeps the most that it ever needed, and without an arena a large run takes 1.4x as long.
So a server's sessions share one arena, which has a limit and can be shrunk while they are idle.
Elsewhere the models with adapters share one, since those come by the dozen.
"""

import re
import weakref
from typing import TYPE_CHECKING

import numpy as np

from fbmodel.interop.engine import CPU, confined_options, engine, open_session
from fbmodel.interop.tiny_model import tiny_model, tiny_node
from fbmodel.storage.system import after_fork, c_function

if TYPE_CHECKING:
    from onnxruntime import SessionOptions

# The arena's limit, the system's refusal of the arena, C++'s own, and that of our kernel.
_LACK = re.compile("smaller than requested bytes|Failed to allocate memory|bad.alloc|out of memory")

_NO_LIMIT = 0

_arena: "SharedArena | None" = None
_common: "SharedArena | None" = None


class SharedArena:
    """Sessions that are made later with `use_shared_arena` work in it."""

    def __init__(self, limit: int) -> None:
        ort = engine()
        place = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
        ort.create_and_register_allocator(place, ort.OrtArenaCfg({"max_mem": limit}))
        use_shared_arena(options := confined_options(rewrite=False, threads=1))
        self._session = open_session(
            tiny_model([tiny_node("Neg", "x", "y")], "x", "y", {"": 13}), options, [CPU]
        )
        self._shrinking = ort.RunOptions()
        self._shrinking.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
        # The arena never frees its first region, so a tiny run must be the one that makes it.
        self.shrink()

    def shrink(self) -> None:
        """The engine does that only at the end of a run."""
        try:
            self._session.run(None, {"x": np.zeros(1, np.float32)}, self._shrinking)
        except Exception as error:  # Other runs may have left no room even for this one.
            if not is_lack_of_memory(error):
                raise
        return_freed_memory()


def shared_arena(limit: int) -> SharedArena:
    """A process can have only one, so the first `limit` holds."""
    global _arena
    _arena = _arena or SharedArena(limit)
    return _arena


def use_common_arena(options: "SessionOptions") -> None:
    """That is the server's, or else one without a limit. A server's replaces it for later sessions."""
    global _common
    _common = _common or _arena or SharedArena(_NO_LIMIT)
    use_shared_arena(options)


def shrink_common_arena_after(session: object) -> None:
    """Its own arena would have gone with it."""
    if not _arena:
        weakref.finalize(session, _shrink_common_arena).atexit = False


def _shrink_common_arena() -> None:
    if _common:
        _common.shrink()


def _forget_common_arena() -> None:
    """Another of the parent's threads may have held its lock."""
    global _common
    _common = None


def is_lack_of_memory(error: BaseException) -> bool:
    """The engine tells it from a fault of the inputs only in words."""
    cause = error.__cause__ or error
    is_engines = type(cause).__module__.startswith("onnxruntime") or type(cause) is RuntimeError
    return isinstance(cause, MemoryError) or (is_engines and bool(_LACK.search(str(cause))))


def use_shared_arena(options: "SessionOptions") -> None:
    """In a process that has none, the session keeps its own."""
    options.add_session_config_entry("session.use_env_allocators", "1")


def return_freed_memory() -> None:
    """glibc would keep what the engine frees for good, such as the buffers in which it rearranges weights."""
    if trim := c_function("malloc_trim"):
        trim(0)


after_fork(_forget_common_arena)
