"""Run a child process as if this machine had AVX2 but not AVX-512. /proc/cpuinfo still lists both."""

import os
import shutil
import subprocess
from pathlib import Path

SOURCE = Path(__file__).with_name("hide_avx512.c")


def cpu_flags() -> set[str]:
    """What Linux says that the processor has. Empty on other systems."""
    listing = Path("/proc/cpuinfo")
    lines = listing.read_text().splitlines() if listing.exists() else []
    return next((set(line.partition(":")[2].split()) for line in lines if line.startswith("flags")), set())


def environment(folder: Path) -> dict[str, str] | None:
    """The variables to add to a child's environment, or None if there is no AVX-512 or it cannot be hidden.

    They name a library that is compiled into `folder`.
    """
    compiler = shutil.which("cc")
    if compiler is None or not {"avx512f", "cpuid_fault"} <= cpu_flags():
        return None
    library = folder.resolve() / "hide_avx512.so"
    if {" ", ":"} & set(str(library)):
        # The loader would split the path there, and run the child without the library.
        raise ValueError(f"{library} cannot be preloaded, as its path has a space or a colon")
    folder.mkdir(parents=True, exist_ok=True)
    subprocess.run([compiler, "-O2", "-Wall", "-shared", "-fPIC", "-o", library, SOURCE, "-ldl"], check=True)
    return {"LD_PRELOAD": f"{library} {os.environ.get('LD_PRELOAD', '')}".strip()}
