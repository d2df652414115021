"""What tests in several folders need."""

import contextlib
import importlib
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
WINDOWS = sys.platform == "win32"


def unavailable(reason):
    """Skip on a user's machine. In CI everything must be there, so fail."""
    if os.environ.get("CI") == "true":
        pytest.fail(reason)
    pytest.skip(reason, allow_module_level=True)


def optional(package):
    try:
        return importlib.import_module(package)
    except ImportError as error:
        return unavailable(f"{package} is not installed: {error}")


def program(name):
    search = os.pathsep.join([str(ROOT / ".flatc/bin"), str(ROOT / ".venv/bin"), os.environ["PATH"]])
    return shutil.which(name, path=search) or unavailable(f"{name} is not installed")


# A mirror of the hub may name an older commit as this one's main branch, and then fail to list its files.
REVISIONS = {"HuggingFaceTB/SmolLM2-135M-Instruct": "12fd25f77366fa6b3b4b768ec3050bf629380bac"}


def hub_folder(repo, *patterns):
    """The local folder of a hub model's files that match `patterns`."""
    hub = optional("huggingface_hub")
    try:
        return Path(hub.snapshot_download(repo, revision=REVISIONS.get(repo), allow_patterns=list(patterns)))
    except Exception as error:
        return unavailable(f"cannot download {repo}: {error}")


def private_bytes():
    """This process's anonymous memory, which no other process shares."""
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["RssAnon"].split()[0]) * 1024


def shell(script, folder, *prefix, package=ROOT):
    """What it printed, with fbmodel taken from `package`. A server gets a free port, and ends with it."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        script = re.sub(r"\b8000\b", str(probe.getsockname()[1]), script)
    path = os.pathsep.join([str(package / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, "PYTHONPATH": str(package), "no_proxy": "127.0.0.1"}
    with open(log := folder / "printed.txt", "w") as printed:
        options = {"cwd": folder, "env": environment, "stdout": printed, "stderr": printed}
        with subprocess.Popen([*prefix, "bash", "-ec", script], start_new_session=True, **options) as running:
            try:
                assert running.wait(600) == 0, log.read_text()
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(running.pid, signal.SIGKILL)
    return log.read_text()
