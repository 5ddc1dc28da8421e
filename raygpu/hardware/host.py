"""The cores and memory that this process may really use."""

import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")


def usable_cores() -> int:
    """The least of CPU affinity, the cgroup's quota and Slurm's allotment."""
    affinity = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [float(affinity or 1), *_cpu_quotas()]
    limits += filter(None, map(_variable, ("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE")))
    return max(1, int(min(limits)))


def usable_memory() -> int:
    """Bytes that are free now, or the cgroup's limit or Slurm's allotment where that is less."""
    limits = [psutil.virtual_memory().available]
    # A site may enforce it with no cgroup. 0 stands for all of the node's.
    per_cpu = _variable("SLURM_MEM_PER_CPU") * _variable("SLURM_CPUS_ON_NODE")
    if megabytes := _variable("SLURM_MEM_PER_NODE") or per_cpu:
        limits.append(megabytes * 2**20)
    for folder in _cgroup_folders("memory"):
        limits += _numbers(folder / "memory.max") + _numbers(folder / "memory.limit_in_bytes")
    return min(limits)


def _variable(name: str) -> int:
    return int(text) if (text := os.environ.get(name, "")).isdigit() else 0


def _cpu_quotas() -> Iterator[float]:
    for folder in _cgroup_folders("cpu"):
        version_1 = _numbers(folder / "cpu.cfs_quota_us") + _numbers(folder / "cpu.cfs_period_us")
        for quota_and_period in (_numbers(folder / "cpu.max"), version_1):
            if len(quota_and_period) == 2:
                yield quota_and_period[0] / quota_and_period[1]


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """This process's cgroup and its ancestors, since a limit on any of them binds."""
    for line in _text(_OWN_CGROUPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (_CGROUP_ROOT / controllers / group for group in (own, *own.parents))


def _numbers(path: Path) -> list[int]:
    """The numbers in a cgroup file. "max" and -1 mean no limit, and are left out."""
    return [int(word) for word in _text(path).split() if word.isdigit()]


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
