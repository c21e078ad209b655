"""The cores and memory that this process may use, which in a container are not the host's."""

import os
from pathlib import Path

CGROUP = Path("/sys/fs/cgroup")


def usable_cores(cgroup: Path = CGROUP) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quota = _numbers(cgroup / "cpu.max") or (
        _numbers(cgroup / "cpu/cpu.cfs_quota_us") + _numbers(cgroup / "cpu/cpu.cfs_period_us")
    )
    limit = quota[0] // quota[1] if len(quota) == 2 else cores
    return max(min(cores or 1, limit or 1), 1)


def usable_memory_bytes(cgroup: Path = CGROUP) -> int:
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limits = _numbers(cgroup / "memory.max") + _numbers(cgroup / "memory/memory.limit_in_bytes")
    return min([physical, *limits])


def _numbers(path: Path) -> list[int]:
    """A cgroup file's numbers. "max" and -1, which mean no limit, are not among them."""
    try:
        return [int(word) for word in path.read_text().split() if word.isdigit()]
    except OSError:
        return []
