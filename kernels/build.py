"""Compile the kernel into the package, if a source is newer than it. An install does so through hook.py."""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

HERE = Path(__file__).resolve().parent
SOURCES = sorted([*HERE.glob("*.c"), *HERE.glob("vectors/*.c")])
# Each path selects its own instructions. -march=native would break other processors, -ffast-math answers.
FLAGS = ["-std=gnu11", "-O2", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing"]
STRICT = ["-Wall", "-Wextra", "-Werror"]

ZIG_REQUIREMENT = "ziglang==0.17.*"
# Unlike other compilers, zig by default targets this very processor and keeps debugging information.
ZIG = [sys.executable, "-m", "ziglang", "cc", "-mcpu=baseline", "-s"]


class BuildError(Exception):
    pass


def library_name(platform: str = sys.platform) -> str:
    """`platform` is as in `sys.platform`, or as in a wheel's tag."""
    if platform.startswith("win"):
        return "fbmodel_kernels.dll"
    return "libfbmodel_kernels" + (".dylib" if platform.startswith(("darwin", "macosx")) else ".so")


LIBRARY = HERE.parent / "fbmodel/runtime/kernels" / library_name()


def _run(command: Sequence[str | Path]) -> None:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise BuildError(f"{command[0]}: {error.strerror}") from None
    if done.returncode:
        raise BuildError(f"{command[0]} exited with {done.returncode}\n{done.stdout}{done.stderr}".strip())


def _compiled(command: Sequence[str], folder: Path) -> list[Path]:
    """The object files of SOURCES."""
    objects = [folder / f"{source.stem}.o" for source in SOURCES]
    commands = [[*command, "-c", source, "-o", made] for source, made in zip(SOURCES, objects, strict=True)]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(_run, commands))
    return objects


def compile_library(target: Path, compiler: str | Sequence[str], flags: Sequence[str] = ()) -> None:
    """Compile SOURCES with FLAGS and then `flags`. `compiler` is a program, or a command as a list."""
    command = [compiler] if isinstance(compiler, str) else compiler
    target.parent.mkdir(parents=True, exist_ok=True)
    # Writing over the old file would crash the processes that have it loaded.
    with tempfile.TemporaryDirectory(prefix=".building-", dir=target.parent) as folder:
        # Zig compiles its sources side by side, and other compilers one after another.
        parts = SOURCES if command == ZIG else _compiled([*command, *FLAGS, *flags], Path(folder))
        _run([*command, *FLAGS, "-shared", *flags, *parts, "-o", built := Path(folder, target.name)])
        if not built.exists():
            raise BuildError(f"{command[0]} wrote no library")
        built.replace(target)


def compilers() -> list[list[str]]:
    """The commands to try, in order."""
    windows = sys.platform == "win32"
    # On Windows `cc` is MinGW's GCC, which misaligns AVX vectors on the stack.
    system = shlex.split(os.environ.get("CC") or ("" if windows else "cc"), posix=not windows)
    return ([system] if system else []) + ([ZIG] if find_spec("ziglang") else [])


def build(target: Path, flags: Sequence[str] = ()) -> None:
    """Leave at `target` a library of today's sources that this Python can load, or else nothing."""
    failures = []
    for compiler in compilers():
        try:
            compile_library(target, compiler, flags)
            # $CC may be for another machine. A child loads it, since Windows cannot remove a loaded file.
            load = "import ctypes, sys; ctypes.CDLL(sys.argv[1]).RegisterCustomOps"
            _run([sys.executable, "-I", "-S", "-c", load, target.resolve()])
            return
        except BuildError as error:
            failures.append(str(error))
    target.unlink(missing_ok=True)
    remedy = f"The kernel needs GCC 9 or later or clang, as `cc` or $CC, or `pip install {ZIG_REQUIREMENT}`."
    raise BuildError("\n".join([*failures, remedy]))


def is_fresh(product: Path) -> bool:
    inputs = [Path(__file__), *HERE.rglob("*.[ch]")]
    return product.exists() and all(path.stat().st_mtime < product.stat().st_mtime for path in inputs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--strict", action="store_true", help="treat warnings as errors")
    strict = parser.parse_args().strict
    # A library may be fresh and yet have been built without warnings.
    checked = HERE.parent / "build/kernel-has-no-warnings"
    if is_fresh(LIBRARY) and (not strict or is_fresh(checked)):
        return
    try:
        build(LIBRARY, STRICT if strict else ())
    except BuildError as error:
        sys.exit(str(error))
    if strict:
        checked.parent.mkdir(exist_ok=True)
        checked.touch()


if __name__ == "__main__":
    main()
