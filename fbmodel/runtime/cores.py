"""The cores and memory that this process may use. The engine looks only at what the machine has.

No library will do. psutil knows nothing of cgroups, and loky reads only the quota of cores, and takes
100 ms to import, which is longer than a prepared model takes to start.
"""

import contextlib
import math
import os
from collections.abc import Iterator

from fbmodel.storage.system import allowed_cores

_CGROUPS = "/sys/fs/cgroup"
_MEMBERSHIP = "/proc/self/cgroup"
_TOPOLOGY = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"


def usable_cores() -> int:
    """Within both the process's affinity and its cgroups' quotas."""
    return max(min([allowed_cores(), *map(math.floor, _quotas())]), 1)


def usable_memory() -> int:
    """In bytes, within its cgroups' limits. Windows does not say, and so has no bound."""
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 1 << 62
    return min([total, *map(min, _limits("memory", ("memory.limit_in_bytes",), "memory.max"))])


def default_threads() -> int | None:
    """None where the engine's own choice is right: one thread pinned to each of the machine's cores."""
    usable = usable_cores()
    return None if usable == os.cpu_count() else min(usable, _physical_cores() or usable)


def _physical_cores() -> int | None:
    """The two hardware threads of a core share its arithmetic units."""
    try:
        return len({_read(_TOPOLOGY.format(cpu)) for cpu in os.sched_getaffinity(0)})
    except OSError:
        return None


def _quotas() -> Iterator[float]:
    """In cores."""
    for quota, period in _limits("cpu", ("cpu.cfs_quota_us", "cpu.cfs_period_us"), "cpu.max"):
        if quota > 0:
            yield quota / period


def _limits(controller: str, old_files: tuple[str, ...], new_file: str) -> Iterator[list[int]]:
    """What those files hold for this process's cgroup and each above it, in either version of cgroups."""
    try:
        memberships = [line.split(":", 2) for line in _read(_MEMBERSHIP).splitlines()]
    except OSError:
        return
    for _, controllers, path in memberships:
        if controllers and controller not in controllers.split(","):
            continue
        files = old_files if controllers else (new_file,)
        # A container may be told its path on the host, and see only its own group, as the root.
        steps = path.strip("/").split("/")
        for depth in range(len(steps) + 1):
            with contextlib.suppress(OSError, ValueError):
                text = " ".join(_read(_CGROUPS, controllers, *steps[:depth], name) for name in files)
                yield list(map(int, text.split()))


def _read(*path: str) -> str:
    with open(os.path.join(*path)) as file:  # Importing pathlib would take a tenth of a small model's start.
        return file.read()
