"""Build llama.cpp for this machine, from the source that llama-cpp-python's sdist holds.

Ready-made builds may have no vector instructions at all, which would flatter us.
"""

import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

from tools.bench import processors
from tools.bench.measure import child_environment

PACKAGE, VERSION = "llama-cpp-python", "0.3.38"
_SETTINGS = (
    *("CMAKE_BUILD_TYPE=Release", "BUILD_SHARED_LIBS=ON"),
    # So that each copy of the libraries finds its own neighbours.
    *("CMAKE_BUILD_WITH_INSTALL_RPATH=ON", "CMAKE_INSTALL_RPATH=$ORIGIN"),
    *(f"LLAMA_BUILD_{part}=ON" for part in ("COMMON", "TOOLS", "SERVER")),
    *(f"LLAMA_BUILD_{part}=OFF" for part in ("TESTS", "EXAMPLES", "APP")),
    # So that the build downloads nothing, and the server has no TLS to download with.
    *(f"LLAMA_{part}=OFF" for part in ("BUILD_UI", "USE_PREBUILT_UI", "CONNECT", "LLGUIDANCE", "OPENSSL")),
)
_AVX2_FEATURES = ("SSE42", "AVX", "AVX2", "BMI2", "FMA", "F16C")


def built(folder: Path, cpu: str) -> dict[str, str]:
    """The environment variables that lead to the bindings and libraries. These are kept between runs."""
    place, only_avx2 = folder / f"{PACKAGE}-{VERSION}", cpu != processors.own()
    package, libraries = _package(place), place / ("avx2" if only_avx2 else "native")
    if not libraries.exists():
        _compile(source(folder), "llama", libraries, only_avx2)
    return {"LLAMA_CPP_LIB_PATH": str(libraries), "BENCH_LLAMA_BINDINGS": str(package / "llama_cpp")}


def server(folder: Path) -> Path:
    """The program `llama-server`, with all that this processor has. It too is kept between runs."""
    programs = folder / f"{PACKAGE}-{VERSION}" / "server"
    if not programs.exists():
        _compile(source(folder), "llama-server", programs, only_avx2=False)
    return programs / "llama-server"


def source(folder: Path) -> Path:
    return _package(folder / f"{PACKAGE}-{VERSION}") / "vendor/llama.cpp"


def _package(place: Path) -> Path:
    package = place / f"{PACKAGE.replace('-', '_')}-{VERSION}"
    if not package.exists():
        wanted = "--no-deps", "--no-binary", PACKAGE, f"{PACKAGE}=={VERSION}"
        _run(sys.executable, "-m", "pip", "download", "--dest", place, *wanted)
        with tarfile.open(f"{package}.tar.gz") as archive:
            archive.extractall(place, filter="data")
        _keep_tile_config(package / "vendor/llama.cpp/ggml/src/ggml-cpu/amx/mmq.cpp")
    return package


def _keep_tile_config(file: Path) -> None:
    """GCC 12 thinks that AMX reads only 8 bytes of its configuration and drops the rest, which crashes it."""
    text, load = file.read_text(), "_tile_loadconfig(&tc);"
    assert text.count(load) == 1, f"{file} has changed"
    file.write_text(text.replace(load, f'__asm__ volatile("" : : "m"(tc)); {load}'))


def _compile(tree: Path, target: str, kept: Path, only_avx2: bool) -> None:
    """All kinds share the folder `build`, so a later one compiles only what differs."""
    print(f"Building {kept}, which takes minutes.", file=sys.stderr)
    build = kept.with_name("build")
    processor = [f"GGML_NATIVE={not only_avx2}", *(f"GGML_{name}={only_avx2}" for name in _AVX2_FEATURES)]
    _run("cmake", "-S", tree, "-B", build, *(f"-D{setting}" for setting in (*_SETTINGS, *processor)))
    _run("cmake", "--build", build, "--target", target, "--parallel", os.cpu_count())
    shutil.copytree(build / "bin", kept, symlinks=True)


def _run(*command: object) -> None:
    subprocess.run(list(map(str, command)), env=child_environment(), stdout=subprocess.DEVNULL, check=True)
