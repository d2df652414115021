"""A file that is written to while it is open gives an error that says so, and never a wrong answer."""

import copy
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import time
from contextvars import copy_context

import numpy as np
import pytest

import fbmodel
from fbmodel.storage import leases
from fbmodel.storage.in_use import FilesInUse
from tests.serving.models import X, factor_of, save_scaling, scaling
from tests.support import WINDOWS, optional

optional("onnxruntime")
pytestmark = pytest.mark.skipif(WINDOWS, reason="Windows lets nobody truncate or replace a mapped file")
needs_leases = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has leases")
WRITTEN = pytest.raises(fbmodel.SerializationError, match="was written to while it was open")


def cp(*arguments):
    time.sleep(0.02)  # Older kernels give two writes within one tick the same time.
    subprocess.run(["cp", *arguments], check=True)


@pytest.fixture(params=["fbm", "onnx"])
def path(tmp_path, request):
    fbmodel.save(scaling(2), path := tmp_path / f"m.{request.param}")
    return path


def other(path, factor=3, width=64):
    fbmodel.save(scaling(factor, width), new := path.with_stem("new"))
    return new


@pytest.mark.parametrize("width", [16, 64, 128])
def test_cp_over_an_executables_file(path, width):
    executable = fbmodel.compile(path)
    assert factor_of(executable.run(X)) == 2
    cp(other(path, width=width), path)
    for _ in range(2):
        with WRITTEN:
            executable.run(X)


@needs_leases
@pytest.mark.parametrize("mode", [0o644, 0o600])
def test_cp_that_keeps_the_size_and_the_modification_time(path, mode):
    executable, old = fbmodel.compile(path), os.stat(path)
    os.utime(new := other(path), ns=(old.st_atime_ns, old.st_mtime_ns))
    new.chmod(mode)
    cp("-p", new, path)
    with WRITTEN:
        executable.run(X)


def test_a_file_is_watched_under_a_new_name_too(path):
    executable = fbmodel.compile(path)
    os.rename(path, moved := path.with_stem("moved"))
    assert factor_of(executable.run(X)) == 2
    cp(other(path), moved)
    with WRITTEN:
        executable.run(X)


@pytest.mark.parametrize("change", ["replace", "remove", "link", "chmod", "the same mode", "move back"])
def test_what_is_no_write_disturbs_nothing(path, change):
    executable = fbmodel.compile(path)
    time.sleep(0.02)
    {
        "replace": lambda: os.replace(other(path), path),
        "remove": path.unlink,
        "link": lambda: os.link(path, path.with_stem("link")),
        "chmod": lambda: path.chmod(0o400),
        "the same mode": lambda: path.chmod(path.stat().st_mode),
        "move back": lambda: path.rename(path.with_stem("away")).rename(path),
    }[change]()
    assert factor_of(executable.run(X)) == 2


def test_checksums_show_that_a_touched_or_rewritten_file_is_the_same(tmp_path):
    save_scaling(path := tmp_path / "m.fbm", 2)
    executable = fbmodel.compile(path)
    os.utime(path, (1, 1))
    assert factor_of(executable.run(X)) == 2
    cp(other(path, factor=2), path)
    assert factor_of(executable.run(X)) == 2
    with open(path, "r+b") as file:
        file.seek(-1, os.SEEK_END)
        file.write(b"\x55")
    os.utime(path, (2, 2))
    with WRITTEN:
        executable.run(X)


def test_a_write_to_a_base_or_a_cached_models_file(tmp_path):
    save_scaling(base := tmp_path / "base.fbm", 2)
    fbmodel.save(fbmodel.load(base), tuned := tmp_path / "tuned.fbm", base=base)
    assert fbmodel.load(base).graph_compile_ahead()
    executables = [fbmodel.compile(tuned), fbmodel.compile(base)]
    cp(other(base), base)
    for executable in executables:
        with WRITTEN:
            executable.run(X)


@pytest.mark.parametrize("suffix", ["fbm", "onnx", "safetensors", "gguf", "npz"])
def test_every_use_of_a_truncated_file_is_an_error_and_no_crash(tmp_path, python, suffix):
    fbmodel.save(scaling(2), tmp_path / f"m.{suffix}", allow_loss=True, assets={"a": bytes(9000)})
    script = """
        import os, sys, time, fbmodel
        loaded = fbmodel.load(path := sys.argv[1])
        model, tensors = loaded.model, loaded.tensors
        views = dict(fbmodel.load(path).tensors)
        os.truncate(path, 0)
        time.sleep(0.001)
        uses = [lambda: loaded.tensors, lambda: fbmodel.save(views, "out.fbm"), loaded.graph_compile]
        uses += [loaded.prefetch]
        uses += [lambda: fbmodel.save(model, "out.fbm")]
        if not path.endswith("onnx"):
            uses += [lambda: tensors["first"], lambda: list(tensors.values())]
        if path.endswith("fbm"):
            uses += [lambda: loaded.graph.nodes, lambda: loaded.assets["a"], lambda: loaded.content_hash]
        for use in uses:
            try:
                use()
            except fbmodel.SerializationError as error:
                assert "was written to while it was open" in str(error), error
            else:
                sys.exit(f"use {uses.index(use)} gave a result")
    """
    python(script, f"m.{suffix}")
    assert not (tmp_path / "out.fbm").exists()


def test_a_write_during_a_save_without_a_lease_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(leases, "take", lambda descriptor, status: None)
    fbmodel.save({"w": np.ones(1000)}, path := tmp_path / "m.safetensors")

    def write(done, total):
        with open(path, "ab") as file:
            file.write(b" ")

    with WRITTEN:
        fbmodel.save(fbmodel.load(path), tmp_path / "out.fbm", progress=write)
    assert not (tmp_path / "out.fbm").exists()


@needs_leases
def test_cp_in_the_middle_of_runs_kills_no_process(tmp_path, python):
    for factor in (2, 3):
        save_scaling(tmp_path / f"{factor}.fbm", factor, 1024)
    script = """
        import shutil, subprocess, numpy as np, fbmodel
        from concurrent.futures import ThreadPoolExecutor

        def answers(executable):
            found = set()
            try:
                while True:
                    found |= set(executable.run({"x": np.ones((16, 1024), "f4")})["y"].flat)
            except fbmodel.SerializationError as error:
                assert "written to" in str(error), error
                return found

        for _ in range(8):
            shutil.copy("2.fbm", "m.fbm")
            executable = fbmodel.compile("m.fbm", threads=1)
            with ThreadPoolExecutor() as pool:
                running = [pool.submit(answers, executable) for _ in range(3)]
                subprocess.run("sleep 0.03; cp 3.fbm m.fbm", shell=True, check=True, timeout=30)
            assert set().union(*(thread.result() for thread in running)) <= {2}
    """
    python(script)


@needs_leases
def test_a_new_model_does_not_run_beside_a_writer_that_another_holds_back(path):
    loaded = fbmodel.load(path)
    with FilesInUse(fbmodel.compile(path)._check.watches):
        copying = subprocess.Popen(["cp", other(path), path])
        while not leases.has_waiting_writer(os.stat(path)):
            assert copying.poll() is None
        with pytest.raises(fbmodel.SerializationError, match="open for writing"):
            loaded.graph_compile()
    assert copying.wait(30) == 0


def test_a_file_that_another_program_keeps_open_for_writing_runs(path):
    with open(path, "r+b") as file:
        holder = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=file)
    with holder:
        assert factor_of(fbmodel.compile(path).run(X)) == 2


@needs_leases
def test_a_copy_of_a_finished_saves_context_keeps_no_lease(path):
    contexts, executable = [], fbmodel.compile(path)
    fbmodel.save(scaling(1), path.with_stem("out"), progress=lambda *_: contexts.append(copy_context()))
    contexts[0].run(executable.run, X)
    os.close(os.open(path, os.O_WRONLY | os.O_NONBLOCK))


@needs_leases
def test_a_file_is_still_leased_once_the_descriptor_that_led_to_it_is_anothers(path):
    with open(path, "rb") as stream, open(os.devnull) as _:  # The mapping's descriptor is then not the next.
        (executable := fbmodel.compile(stream)).run(X)
    with open(other(path), "rb"), FilesInUse(executable._check.watches), pytest.raises(BlockingIOError):
        os.open(path, os.O_WRONLY | os.O_NONBLOCK)


@needs_leases
def test_no_lease_or_descriptor_outlasts_a_use(path):
    descriptors = len(os.listdir("/proc/self/fd"))
    executable = fbmodel.compile(path)
    executable.run(X)
    assert len(os.listdir("/proc/self/fd")) <= descriptors + 1
    os.close(os.open(path, os.O_WRONLY | os.O_NONBLOCK))


def test_a_file_that_its_own_writer_keeps_open_runs():
    with tempfile.NamedTemporaryFile() as file:
        fbmodel.save(scaling(2), file)
        executable = fbmodel.compile(file.name)
        assert factor_of(executable.run(X)) == 2
        fbmodel.save(scaling(3), file)  # A second model, after the first.
        assert factor_of(executable.run(X)) == 2


@pytest.mark.parametrize("mode", ["mmap", "cow", "read"])
def test_views_keep_their_files_privacy(path, mode):
    path.chmod(0o600)
    fbmodel.save(dict(fbmodel.load(path, mode=mode).tensors), saved := path.with_name("out.fbm"))
    assert saved.stat().st_mode & 0o077 == 0


def test_a_private_copy_is_not_affected(path):
    executable = fbmodel.load(path, mode="read").graph_compile()
    cp(other(path), path)
    assert factor_of(executable.run(X)) == 2


def test_a_torch_module_stops_for_as_long_as_it_views_the_file(tmp_path):
    torch = optional("torch")
    module, x = torch.nn.Linear(8, 8), torch.ones(8)
    fbmodel.save(module.state_dict(), path := tmp_path / "m.fbm")
    fbmodel.save(torch.nn.Linear(8, 8).state_dict(), new := tmp_path / "new.fbm")
    expected = module(x)
    fbmodel.torch.load_into(module, path)
    copies = [copy.deepcopy(module), pickle.loads(pickle.dumps(module))]
    copies.append(torch.export.export(copy.deepcopy(module), (x,)).module())
    assert torch.equal(module(x), expected)
    cp(new, path)
    with WRITTEN:
        module(x)
    assert all(torch.equal(each(x), expected) for each in copies)
    shutil.copy(new, again := tmp_path / "again.fbm")
    fbmodel.torch.load_into(module, again)
    assert not torch.equal(module(x), expected)


@needs_leases
def test_a_torch_modules_parts_copies_and_saves_stop_too_but_not_for_a_touch(tmp_path):
    torch = optional("torch")
    module, x = torch.nn.Sequential(torch.nn.Linear(8, 8)), torch.ones(8)
    fbmodel.save(module.state_dict(), path := tmp_path / "m.fbm")
    fbmodel.torch.load_into(module, path)
    assert b"fbmodel" not in pickle.dumps(module)
    module[0].weight.data += 1
    expected = module(x)
    os.utime(path, (1, 1))
    time.sleep(0.001)
    assert torch.equal(module(x), expected)
    fbmodel.save(module.state_dict(), tmp_path / "trained.fbm")
    # The very same bytes, which undo the training.
    cp(shutil.copy(path, tmp_path / "same.fbm"), path)
    for use in (
        module[0],
        lambda _: copy.deepcopy(module),
        lambda _: fbmodel.save(module.state_dict(), path),
    ):
        with WRITTEN:
            use(x)


def test_torch_may_save_over_the_checkpoint_that_a_module_was_loaded_from(python):
    optional("torch")
    script = """
        import torch, fbmodel
        torch.save((first := torch.nn.Linear(256, 256)).state_dict(), "m.pt")
        fbmodel.torch.load_into(second := torch.nn.Linear(256, 256), "m.pt")
        torch.save(second.state_dict(), "m.pt")
        assert torch.equal(torch.load("m.pt")["weight"], first.weight)
    """
    python(script)
