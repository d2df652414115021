"""Have a file's plans derived again, so that none can compute something other than its graph.

The engine computes a graph's constant parts as it optimizes, and a stranger's graph could make it crash, hang
or take all memory. So that happens in a child process, which runs `plan_deriving.py`.
"""

import contextlib
import importlib.util
import json
import os
import pickle
import subprocess
import sys
from collections.abc import Sequence

from fbmodel import errors
from fbmodel.errors import CorruptFileError, ExecutionError, LimitError
from fbmodel.formats.origin import Origin
from fbmodel.ir.plan import Plan
from fbmodel.options import GraphLoadConfig
from fbmodel.runtime.platform import misfit
from fbmodel.storage import InputFile
from fbmodel.storage.input import FileIdentity
from fbmodel.storage.paths import location_from
from fbmodel.storage.scratch import scratch_folder
from fbmodel.storage.urls import file_name

# What the child may take, and how much more for each byte of the model.
_SECONDS, _SECONDS_PER_BYTE = 120, 1e-6
_MEMORY, _MEMORY_PER_BYTE = 4 << 30, 16


def check_plans(origin: Origin, plans: Sequence[Plan]) -> dict[str, str]:
    """Raises if one differs. Returns, by method, why a plan could not be derived here."""
    if not all(map(_is_installed, ("onnxruntime", "onnx"))):
        return dict.fromkeys((plan.method for plan in plans), "the extra [onnx] is not installed")
    unchecked = {plan.method: reason for plan in plans if (reason := misfit(plan))}
    if methods := [plan.method for plan in plans if plan.method not in unchecked]:
        try:
            with scratch_folder() as scratch:
                _compare_in_child(origin, methods, scratch)
        except OSError as error:
            reason = f"deriving it needs a temporary folder and a Python process ({error})"
            unchecked |= dict.fromkeys(methods, reason)
    return unchecked


def _is_installed(package: str) -> bool:
    return bool(sys.modules[package] if package in sys.modules else importlib.util.find_spec(package))


def _compare_in_child(origin: Origin, methods: list[str], scratch: str) -> None:
    name, nbytes = origin.source.name, sum(file.size for file in origin.files)
    base = origin.contents.base
    config = GraphLoadConfig(limits=origin.config.limits, base=base and _path_of_base(base.source, scratch))
    job = _path_of(origin.source, scratch, "model"), config, origin.content_hash(), methods, scratch
    seconds, memory = _SECONDS + _SECONDS_PER_BYTE * nbytes, _MEMORY + _MEMORY_PER_BYTE * nbytes
    # It has to find the very packages that this process has. numpy's threads would count as its memory.
    variables = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-m", "fbmodel.serializer.plan_deriving", str(memory)],
            input=pickle.dumps(job),
            capture_output=True,
            timeout=seconds,
            env=os.environ | variables,
        )
    except subprocess.TimeoutExpired:
        raise LimitError(f"{name}: its plans could not be derived within {seconds:.0f} s") from None
    if child.returncode:
        last_words = child.stderr.decode(errors="replace").strip().rpartition("\n")[2][:300]
        raise ExecutionError(
            f"{name}: its plans cannot be checked, because the process that derives them ended with "
            f"{child.returncode}" + (last_words and f" ({last_words})")
        )
    if fault := json.loads(child.stdout.splitlines()[-1]):
        raise getattr(errors, fault["kind"], CorruptFileError)(f"{name}: {fault['message']}")


def _path_of(file: InputFile, scratch: str, name: str) -> str:
    """A name such as /dev/stdin would be another file in the child."""
    with contextlib.suppress(OSError):
        if file.path and FileIdentity.of(os.stat(real := os.path.realpath(file.path))) == file.identity:
            return real
    return _copied(file, os.path.join(scratch, name))


def _path_of_base(file: InputFile, scratch: str) -> str:
    """Its shards, or its own base, have to be beside it."""
    if not file.siblings:
        return _path_of(file, scratch, "base")
    return file.path or _copied_with_siblings(file, os.path.join(scratch, "base", _base_name(file)))


def _copied_with_siblings(file: InputFile, path: str) -> str:
    os.makedirs(folder := os.path.dirname(path), exist_ok=True)
    for sibling in file.siblings:
        location = location_from(file.name, sibling.name) or _base_name(sibling)
        _copied_with_siblings(sibling, os.path.join(folder, location))
    return _copied(file, path)


def _base_name(file: InputFile) -> str:
    """An escape in a URL may stand for a slash."""
    return os.path.basename(file_name(file.name))


def _copied(file: InputFile, path: str) -> str:
    with open(path, "wb") as copy:
        copy.writelines(chunk.data for chunk in file.chunks(0, file.size))
    return path
