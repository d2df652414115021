"""The old file survives or the new one is whole, whatever happens during a save."""

import errno
import os
import signal
import stat
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fbmodel
from fbmodel.storage import system
from tests.models import full_model, plain, saved
from tests.support import WINDOWS, program, unavailable

OLD, NEW = {"w": np.zeros(10)}, {"w": np.ones(400_000)}


@pytest.fixture(params=["unnamed", "named"])
def path(tmp_path, request, monkeypatch):
    """An existing file, with each of the two kinds of temporary file."""
    if request.param == "named":
        monkeypatch.setattr(system, "open_unnamed", lambda folder: None)
    fbmodel.save(OLD, tmp_path / "m.fbm")
    return tmp_path / "m.fbm"


def in_child(work):
    """The exit status of `work()` in a forked process."""
    child = os.fork()
    if not child:
        try:
            os._exit(0 if work() else 1)
        finally:
            os._exit(2)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def outcomes_of_kills(path):
    """After a kill at each line in turn: 0 if the old file is there, and 1 if the new one is."""

    def save_until(last_line):
        lines = iter(range(last_line))

        def trace(frame, event, _):
            if event == "line" and next(lines, None) is None:
                os.kill(os.getpid(), signal.SIGKILL)
            is_writing = frame.f_code.co_filename.endswith(
                (
                    "atomic.py",
                    "scratch.py",
                    "output.py",
                    "/system.py",
                    "locks.py",
                    "permissions.py",
                    "/writer.py",
                )
            )
            return trace if is_writing else None

        sys.settrace(trace)
        return fbmodel.save(NEW, path)

    old, new, outcomes = saved(OLD), saved(NEW), []
    while in_child(lambda: save_until(len(outcomes))) == -signal.SIGKILL:
        outcomes.append([old, new].index(path.read_bytes()))
        path.write_bytes(old)
    return outcomes


@pytest.mark.heavy
@pytest.mark.parametrize("kind", ["unnamed", "named"])
def test_a_kill_at_any_line_of_the_writing_code(python, kind):
    # In a process of its own, since forking one that has loaded PyTorch is slow.
    script = """
        import pathlib, sys
        from tests.storage.test_faults import OLD, fbmodel, outcomes_of_kills, system
        if sys.argv[1] == "named":
            system.open_unnamed = lambda folder: None
        fbmodel.save(OLD, path := pathlib.Path("m.fbm"))
        print(*outcomes_of_kills(path))
    """
    outcomes = list(map(int, python(script, kind).split()))
    assert len(outcomes) > 50
    assert outcomes == sorted(outcomes)
    assert (outcomes[0], outcomes[-1]) == (0, 1)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_kill_in_the_middle_leaves_no_temporary_file_on_linux(tmp_path):
    def kill(*_):
        os.kill(os.getpid(), signal.SIGKILL)

    assert in_child(lambda: fbmodel.save(NEW, tmp_path / "m.fbm", progress=kill)) == -signal.SIGKILL
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_an_exception_from_a_lazy_tensor(path, error):
    def fail():
        raise error

    with pytest.raises(error):
        fbmodel.save(NEW | {"lazy": fbmodel.LazyTensor("int8", [1], fail)}, path)
    assert (os.listdir(path.parent), path.read_bytes()) == (["m.fbm"], saved(OLD))


def test_a_full_disk(python, tmp_path):
    printed = python(
        """
        import os, subprocess, sys
        script = '''
        import os, numpy as np, fbmodel
        os.chdir("disk")
        fbmodel.save({"w": np.zeros(10)}, "m.fbm")
        try:
            fbmodel.save({"w": np.ones(400_000)}, "m.fbm")
        except OSError as error:
            fbmodel.verify("m.fbm")
            print(error.errno, os.listdir(), fbmodel.load("m.fbm").tensors["w"].size)
        '''
        os.mkdir("disk")
        mounted = 'mount -t tmpfs -o size=1m none disk || { echo refused; exit; }; "$0" -c "$1"'
        if subprocess.run([sys.argv[1], "-rm", "sh", "-c", mounted, sys.executable, script]).returncode:
            print("refused")
        """,
        program("unshare"),
    )
    if printed == "refused":
        unavailable("cannot mount a small file system in a namespace")
    assert printed == f"{errno.ENOSPC} ['m.fbm'] 10"


def test_two_writers_and_a_reader_at_once(path):
    versions = [{"a": np.full(100_000, n), "b": np.full(100_000, n)} for n in (1, 2)]
    fbmodel.save(versions[0], path)

    def read():
        tensors = fbmodel.load(path, verify=True).tensors
        return int(tensors["a"][0]), int(tensors["b"][-1])

    with ThreadPoolExecutor(3) as pool:
        writers = [pool.submit(lambda v=v: [fbmodel.save(v, path) for _ in range(15)]) for v in versions]
        seen = {read()}
        while not all(writer.done() for writer in writers):
            seen.add(read())
    assert all(len(writer.result()) == 15 for writer in writers)
    assert seen <= {(1, 1), (2, 2)}
    assert os.listdir(path.parent) == ["m.fbm"]


def test_a_replaced_file_keeps_its_permissions_and_its_symlink(path):
    path.chmod(0o640)
    link = path.with_name("link.fbm")
    link.symlink_to(path.name)
    fbmodel.save(NEW, link)
    assert (link.is_symlink(), stat.S_IMODE(path.stat().st_mode)) == (True, 0o640)
    assert path.read_bytes() == saved(NEW)


def test_a_save_syncs_when_it_replaces_or_is_told_to(tmp_path, monkeypatch):
    synced, fsync = [], os.fsync
    monkeypatch.setattr(
        os, "fsync", lambda fd: (synced.append(stat.S_ISDIR(os.fstat(fd).st_mode)), fsync(fd))
    )
    for name, durable, expected in (("a", False, []), ("a", False, [False]), ("b", True, [False, True])):
        synced.clear()
        fbmodel.save(OLD, tmp_path / name, durable=durable)
        assert synced == [is_folder for is_folder in expected if not (WINDOWS and is_folder)]


def test_a_bad_target_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"missing[/\\]+m\.fbm"):
        fbmodel.save(OLD, tmp_path / "missing/m.fbm")
    for folder in (tmp_path, ""):
        with pytest.raises(IsADirectoryError):
            fbmodel.save(OLD, folder)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("verify", [False, True])
def test_readers_in_threads_and_forked_children_agree(tmp_path, verify):
    fbmodel.save(full_model(), tmp_path / "m.fbm")
    expected, interval = plain(full_model()), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        for _ in range(10):
            loaded = fbmodel.load(tmp_path / "m.fbm", verify=verify)
            with ThreadPoolExecutor(4) as pool:
                assert list(pool.map(plain, [loaded.model] * 4)) == [expected] * 4
    finally:
        sys.setswitchinterval(interval)
    loaded = fbmodel.load(tmp_path / "m.fbm", verify=verify)
    assert in_child(lambda: plain(loaded.model) == expected) == 0


@pytest.mark.parametrize(("mode", "status"), [("mmap", -getattr(signal, "SIGBUS", 0)), ("read", 0)])
def test_truncating_in_place_kills_only_a_reader_that_mapped(python, mode, status):
    script = """
        import os, resource, sys, numpy as np, fbmodel
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        fbmodel.save({"w": np.ones(100_000)}, "m.fbm")
        weights = fbmodel.load("m.fbm", mode=sys.argv[1]).tensors["w"]
        os.truncate("m.fbm", 0)
        if not os.fork():
            os._exit(int(weights.sum() != 100_000))
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert int(python(script, mode)) == status


def test_a_save_works_while_the_interpreter_exits(python, tmp_path):
    python("""
        import atexit, threading, numpy as np, fbmodel
        atexit.register(lambda: fbmodel.save({"w": np.ones(400_000)}, "m.fbm"))
    """)
    assert (tmp_path / "m.fbm").read_bytes() == saved(NEW)


def test_a_thread_that_fails_to_start_once_changes_no_checksum(monkeypatch):
    def refuse_once(thread):
        patch.undo()
        raise RuntimeError("can't start new thread")

    weights = {"w": np.arange(5_000_000, dtype="f4")}
    expected = saved(weights)
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse_once)
        assert saved(weights) == expected


@pytest.mark.skipif(WINDOWS or os.geteuid() != 0, reason="only root can give a file away")
def test_a_replaced_file_keeps_its_owner_and_group(path):
    os.chown(path, 1234, 5678)
    path.chmod(0o600)
    fbmodel.edit(path, metadata={"a": 1})
    status = path.stat()
    assert (status.st_uid, status.st_gid, stat.S_IMODE(status.st_mode)) == (1234, 5678, 0o600)


@pytest.mark.skipif(WINDOWS or os.geteuid() != 0, reason="only root can become another user")
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(("groups", "expected"), [([5678], (5678, 0o664)), ([], (99, 0o644))])
def test_a_group_that_cannot_be_kept_passes_no_rights_on(path, caplog, groups, expected):
    os.chown(path, 1234, 5678)
    path.chmod(0o664)
    path.parent.chmod(0o777)

    def save_as_another_user():
        os.chroot(path.parent)
        os.setgroups(groups)
        os.setgid(99)
        os.setuid(99)
        fbmodel.save(NEW, "/m.fbm")
        return "you may not keep its owner" in caplog.text

    assert in_child(save_as_another_user) == 0
    assert (path.stat().st_gid, stat.S_IMODE(path.stat().st_mode)) == expected
