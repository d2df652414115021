"""What differs by platform. On Linux, Windows and macOS are imitated."""

import os
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import fbmodel
from fbmodel.storage import locks, system
from tests.support import WINDOWS, optional

OLD = {name: np.full(600, 1, "f4") for name in "abc"}
NEW = {name: np.full(600, 2, "f4") for name in "abc"}


@pytest.fixture
def windows_rules(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if sys.platform == "linux":
        maps = Path("/proc/self/maps")
        monkeypatch.setattr(system, "is_held", lambda path: f" {path}\n" in maps.read_text())
    elif not WINDOWS:
        pytest.skip("needs /proc")


def contents():
    return {path.name: path.read_bytes() for path in Path().iterdir()}


@pytest.mark.usefixtures("windows_rules")
class TestAMappedFile:
    @pytest.mark.parametrize(
        "name", ["m.fbm", "m.gguf", "m.npz", "m.safetensors", "m.safetensors.index.json"]
    )
    def test_is_not_replaced_until_its_last_view_goes(self, name):
        for source, arrays in ((name, OLD), ("new.fbm", NEW)):
            fbmodel.save(arrays, source, max_shard_size=2400)
        view, before = fbmodel.load(name).tensors["b"], contents()
        for write in (fbmodel.save, fbmodel.convert):
            with pytest.raises(PermissionError, match=r"Windows cannot replace it.*mode='read'"):
                write(NEW if write is fbmodel.save else "new.fbm", name, max_shard_size=2400)
            assert (contents(), view[0]) == (before, 1)
        del view
        fbmodel.save(NEW, name, max_shard_size=2400)
        assert fbmodel.load(name).tensors["b"][0] == 2

    def test_keeps_its_external_data(self):
        optional("onnx")

        def model(arrays):
            g = fbmodel.GraphBuilder()
            g.output(g.Add(g.input("x", "float32", [600]), g.parameter("w", arrays["a"])), "y")
            return g.model()

        fbmodel.save(model(OLD), "m.onnx", external_data=True)
        view, before = fbmodel.load("m.onnx").tensors["w"], contents()
        with pytest.raises(PermissionError):
            fbmodel.save(model(NEW), "m.onnx", external_data=True)
        assert (contents(), view[0]) == (before, 1)

    @pytest.mark.parametrize("name", ["m.fbm", "m.gguf", "m.safetensors"])
    def test_is_edited_and_converted_in_place_when_no_one_else_has_it(self, name):
        fbmodel.save(OLD, name)
        fbmodel.edit(name, metadata={"k": "v"})
        fbmodel.convert(name, name, metadata={"l": "w"})
        loaded, before = fbmodel.load(name), contents()
        assert (loaded.metadata["k"], loaded.metadata["l"], list(before)) == ("v", "w", [name])
        with pytest.raises(PermissionError):
            fbmodel.edit(name, metadata={"k": "lost"})
        assert contents() == before

    def test_can_be_saved_over_from_a_private_copy(self):
        fbmodel.save(OLD, "m.fbm")
        loaded = fbmodel.load("m.fbm", mode="read")
        fbmodel.save(loaded, "m.fbm", metadata={"k": 1})
        assert fbmodel.load("m.fbm").metadata["k"] == 1


@pytest.mark.parametrize("name", ["NUL", "sub/con.txt", "ab:stream", "a.", "dir /a", "a?", "COM1"])
def test_a_name_that_windows_reads_otherwise_is_not_extracted(name, tmp_path, monkeypatch):
    fbmodel.save({}, tmp_path / "m.fbm", assets={"console.txt": b"", name: b""})
    with monkeypatch.context() as patch:
        patch.setattr(system.sys, "platform", "win32")
        assert (system.can_name("console.txt"), system.can_name(name)) == (True, False)
    monkeypatch.setattr(system, "can_name", lambda path: path != name)
    with pytest.raises(fbmodel.ValidationError, match="not allowed for a file on this system"):
        fbmodel.extract(tmp_path / "m.fbm", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_names_that_differ_only_in_case_do_not_overwrite_each_other(tmp_path, monkeypatch):
    monkeypatch.setattr(system, "IGNORES_CASE", True)
    fbmodel.save({}, tmp_path / "m.fbm", assets={"README": b"1", "readme": b"2"})
    with pytest.raises(fbmodel.ValidationError, match="same file as 'README'"):
        fbmodel.extract(tmp_path / "m.fbm", tmp_path / "out")


def test_a_file_url_and_bytes_that_text_mode_would_change(tmp_path):
    path, awkward = tmp_path / "é 1.npz", np.frombuffer(b"\r\n\x1a\n" * 3000, "u1")
    fbmodel.save({"w": awkward}, path.as_uri())
    assert fbmodel.identify(path)[::3] == ("npz", None)
    for mode in ("mmap", "read", "cow"):
        assert np.array_equal(fbmodel.load(path.as_uri(), mode=mode).tensors["w"], awkward)


def test_a_lock_has_one_holder_and_leaves_no_file(tmp_path):
    path, order = str(tmp_path / "lock"), []

    def second():
        with locks.locked(path, wait=True):
            order.append("second")

    with locks.locked(path, wait=True):
        with pytest.raises(BlockingIOError), locks.locked(path, wait=False):
            pass
        (waiting := threading.Thread(target=second)).start()
        waiting.join(0.2)
        order.append("first")
    waiting.join()
    assert (order, os.listdir(tmp_path)) == (["first", "second"], [])


@pytest.mark.skipif(sys.platform != "linux", reason="the other tests show it")
def test_the_core_needs_no_call_that_macos_lacks(python):
    script = """
        import ctypes, fcntl, mmap, os, sys, click.testing, numpy as np, rich.console, tempfile
        sys.platform, fcntl.F_FULLFSYNC = "darwin", 51
        del os.O_TMPFILE, os.getxattr, os.setxattr, os.sched_getaffinity, mmap.MADV_HUGEPAGE
        import fbmodel, fbmodel.cli
        fbmodel.save({"w": np.ones(1 << 20)}, "m.fbm", durable=True)
        print(*(fbmodel.load("m.fbm", mode=mode).tensors["w"][-1] for mode in ("mmap", "cow", "read")))
        commands = "edit m.fbm --set a=b", "convert m.fbm m.gguf", "verify m.fbm", "identify ."
        print(*(click.testing.CliRunner().invoke(fbmodel.cli.main, line).exit_code for line in commands))
    """
    assert python(script).split() == ["1.0"] * 3 + ["0"] * 4
