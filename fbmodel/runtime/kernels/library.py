"""Load the kernel's library, choose its path for this processor, and give it to a session."""

import _thread
import ctypes
import functools
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from fbmodel.errors import ExecutionError

if TYPE_CHECKING:
    from onnxruntime import SessionOptions

VARIABLE = "FBMODEL_KERNELS"
_NAMES = {"win32": "fbmodel_kernels.dll", "darwin": "libfbmodel_kernels.dylib"}
LIBRARY = os.path.join(os.path.dirname(__file__), _NAMES.get(sys.platform, "libfbmodel_kernels.so"))

_registering = _thread.allocate_lock()


class _Loaded(NamedTuple):
    """The paths that this processor can run, the quickest first, or else why there are none."""

    paths: list[str]
    fault: str = ""
    populate: Callable[..., object] | None = None


@functools.cache
def _loaded(file: str) -> _Loaded:
    if not os.path.exists(file):
        return _Loaded([], "it was not built; install fbmodel again where there is a C compiler")
    try:
        names = (library := ctypes.CDLL(file)).fbmodel_paths  # ctypes never unloads a library.
    except (OSError, AttributeError) as error:
        return _Loaded([], f"it cannot be loaded ({error}); install fbmodel again")
    names.restype = ctypes.c_char_p
    return _Loaded(names().decode().split(), populate=getattr(library, "fbmodel_populate", None))


def usable_paths() -> list[str]:
    return _loaded(LIBRARY).paths


def prefaulter() -> Callable[..., object] | None:
    """The function of kernels/pages.c, which only Linux has."""
    return _loaded(LIBRARY).populate


def chosen_path() -> str | None:
    """None if the engine's own operators have to do, and `why_absent` then says why."""
    wanted = os.environ.get(VARIABLE, "").strip().lower()
    if wanted == "none":
        return None
    paths, fault, _ = _loaded(LIBRARY)
    if not wanted:
        return next(iter(paths), None)
    for name in (wanted, "avx512bw") if wanted == "avx512" else (wanted,):
        if name in paths:
            return name
    choices = (
        f"there is no kernel, because {fault}" if fault else f"here it can be {', '.join(paths)} or none"
    )
    raise ExecutionError(f"{VARIABLE} is {wanted[:40]!r}, and {choices}")


def why_absent() -> str:
    return _loaded(LIBRARY).fault or f"{VARIABLE} is none"


def add_operators(options: "SessionOptions", threads: int) -> None:
    """`threads` is how many the session has. It decides only how a product is divided."""
    if path := chosen_path():
        options.add_session_config_entry("fbmodel.path", path)
        options.add_session_config_entry("fbmodel.threads", str(threads))
        with _registering:
            options.register_custom_ops_library(LIBRARY)
