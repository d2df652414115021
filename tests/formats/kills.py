"""Kill a writer before each of its steps in the file system. For a fresh interpreter, which forks quickly."""

import functools
import itertools
import os
import shutil
import signal
import sys
import traceback

_STEPS = {"os.rename", "os.link", "os.remove", "os.mkdir", "os.rmdir", "fcntl.flock"}


def start(work, steps=None):
    """Fork a process that does `work`, and is killed after that many steps. Returns how to wait for it."""
    if child := os.fork():
        return lambda: os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    count = itertools.count()

    def hook(event, args):
        is_step = event in _STEPS or (event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR))
        if is_step and next(count) == steps:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)
    try:
        work()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def after_each_kill(prepare, work):
    """Copy what `prepare` makes to the folders `0`, `1` and so on, and kill `work` a step later in each."""
    os.fsync = lambda descriptor: None  # A kill loses nothing that was written.
    os.mkdir("old")
    prepare("old")
    steps, status = 0, -signal.SIGKILL
    while status == -signal.SIGKILL:
        shutil.copytree("old", str(steps))
        status = start(functools.partial(work, str(steps)), steps)()
        steps += 1
    assert status == 0
    return steps
