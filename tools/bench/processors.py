"""The classes of processor that this machine can stand for."""

import sys
from pathlib import Path

from tools import avx2

AVX512, AVX2, OTHER = CLASSES = ("AVX-512", "AVX2", "this CPU")
# Both sides may use all that the processor has beyond AVX-512.
_PATHS = {AVX512: ("amx", "avx512", "avx512bw"), AVX2: ("avx2",)}


def own() -> str:
    flags = avx2.cpu_flags()
    return AVX512 if "avx512f" in flags else AVX2 if "avx2" in flags else OTHER


def available(scratch: Path) -> dict[str, dict[str, str]]:
    """Each class, with the environment variables that make a process one of it."""
    if own() != AVX512:
        return {own(): {}}
    if hidden := avx2.environment(scratch):
        return {AVX512: {}, AVX2: hidden}
    print("AVX-512 cannot be hidden here, so there are no rows for AVX2.", file=sys.stderr)
    return {AVX512: {}}


def check_kernel(cpu: str) -> None:
    """Call it in a process of that class. Without our kernel, we would time the engine's in its name."""
    from fbmodel.runtime.kernels.library import chosen_path

    path = chosen_path()
    assert path, "our kernel is not built, or cannot be loaded"
    assert cpu == OTHER or path in _PATHS[cpu], f"our kernel chose {path} for {cpu}"
