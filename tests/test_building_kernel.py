"""What a build does with each state of the compiler and the sources.

The project is copied with one line of C, to be quick. tools/check-packages installs the real one.
"""

import ctypes
import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from kernels.build import LIBRARY, ZIG_REQUIREMENT
from tests.support import ROOT, optional, program

pytestmark = pytest.mark.heavy
INSTALLED = LIBRARY.relative_to(ROOT).as_posix()
COPIED = "pyproject.toml README.md schema/fbmodel.fbs fbmodel/version.py kernels/build.py kernels/hook.py"


@pytest.fixture
def project(tmp_path, monkeypatch):
    optional("hatchling"), optional("editables")
    monkeypatch.setenv("CC", program("cc"))
    monkeypatch.delenv("FBMODEL_KERNELS", raising=False)
    for name in COPIED.split():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    (tmp_path / "kernels/answer.h").write_text("#define ANSWER 1\n")
    (tmp_path / "kernels/operator.c").write_text(
        '#include "answer.h"\n'
        '__attribute__((visibility("default"))) int RegisterCustomOps(void) { return ANSWER; }\n'
    )
    (tmp_path / INSTALLED).parent.mkdir(parents=True)
    (tmp_path / INSTALLED).write_text("left from an earlier build")
    os.utime(tmp_path / INSTALLED, (0, 0))
    # Where ziglang is installed it would make up for every compiler that these tests break.
    (tmp_path / "hidden").mkdir()
    (tmp_path / "hidden/sitecustomize.py").write_text("import sys; sys.modules['ziglang'] = None")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "hidden"))
    return tmp_path


def run(project, *arguments):
    return subprocess.run([sys.executable, *arguments], cwd=project, capture_output=True, text=True)


def backend(project, call):
    """What a call of the build backend returned, and what it told the user."""
    done = run(project, "-c", f"import hatchling.build as b; print(b.{call})")
    assert done.returncode == 0, done.stderr
    return done.stdout.strip(), done.stderr


def libraries(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist() if "fbmodel_kernels" in name}


def answer(library, folder):
    """What the library's one function returns. A new name keeps the loader from using an earlier one."""
    (copy := folder / f"{hash(library)}{LIBRARY.suffix}").write_bytes(library)
    return ctypes.CDLL(str(copy)).RegisterCustomOps()


def test_a_wheel_holds_a_new_library_and_serves_every_python(project):
    assert backend(project, "get_requires_for_build_wheel()")[0] == "[]"
    name, _ = backend(project, "build_wheel('.')")
    assert "-py3-none-" in name
    assert not name.endswith("-any.whl")
    assert "manylinux" not in name
    assert list(held := libraries(project / name)) == [INSTALLED]
    assert answer(held[INSTALLED], project) == 1


@pytest.mark.slow
def test_the_real_sources_need_no_zig_beside_a_compiler(project):
    assert backend(ROOT, "get_requires_for_build_wheel()")[0] == "[]"


def test_an_sdist_holds_the_sources_and_no_library(project):
    name, _ = backend(project, "build_sdist('.')")
    listed = run(project, "-m", "tarfile", "--list", name).stdout
    assert "kernels/answer.h" in listed
    assert "kernels/hook.py" in listed
    assert "fbmodel_kernels" not in listed


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["no-such-compiler", "false", "true", "aarch64-linux-gnu-gcc"])
def test_without_a_compiler_for_this_machine_zig_is_asked_for_and_no_library_is_shipped(
    project, monkeypatch, compiler
):
    if compiler.startswith("aarch64") and program(compiler) and os.uname().machine == "aarch64":
        pytest.skip("that compiler is for this machine")
    monkeypatch.setenv("CC", compiler)
    assert ZIG_REQUIREMENT in backend(project, "get_requires_for_build_wheel()")[0]
    name, told = backend(project, "build_wheel('.')")
    assert "without its kernel" in told
    assert name.endswith("-py3-none-any.whl")
    assert libraries(project / name) == {}


def test_the_kernel_can_be_declined_where_zig_cannot_be_fetched(project, monkeypatch):
    monkeypatch.setenv("FBMODEL_KERNELS", "none")
    assert libraries(project / backend(project, "build_wheel('.')")[0]) == {}
    monkeypatch.setenv("CC", "false")
    assert backend(project, "get_requires_for_build_wheel()")[0] == "[]"


def test_a_wheel_for_others_is_not_made_without_its_library(project, monkeypatch):
    monkeypatch.setenv("FBMODEL_WHEEL", "win_amd64 x86_64-windows-gnu")
    done = run(project, "-m", "hatchling", "build", "--target", "wheel", "--directory", ".")
    assert "ziglang" in done.stderr
    assert done.returncode != 0
    assert list(project.glob("*.whl")) == []


def test_an_editable_install_builds_in_place_or_removes_what_is_stale(project, monkeypatch):
    assert libraries(project / backend(project, "build_editable('.')")[0]) == {}
    assert answer((project / INSTALLED).read_bytes(), project) == 1
    monkeypatch.setenv("CC", "false")
    assert "without its kernel" in backend(project, "build_editable('.')")[1]
    assert not (project / INSTALLED).exists()


def test_the_script_builds_only_after_a_change(project):
    def built():
        assert run(project, "kernels/build.py").returncode == 0
        return (project / INSTALLED).stat().st_mtime_ns

    assert built() == built()
    (project / "kernels/answer.h").write_text("#define ANSWER 2\n")
    built()
    assert answer((project / INSTALLED).read_bytes(), project) == 2


def test_a_warning_fails_only_a_strict_build_even_of_a_fresh_library(project):
    assert run(project, "kernels/build.py", "--strict").returncode == 0
    (project / "kernels/answer.h").write_text("#define ANSWER 1\nstatic int unused;\n")
    assert run(project, "kernels/build.py").returncode == 0
    done = run(project, "kernels/build.py", "--strict")
    assert done.returncode == 1
    assert "unused" in done.stderr
