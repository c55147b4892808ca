"""The number of CPU cores that this process may use."""

import os
from contextlib import suppress
from math import ceil
from pathlib import Path


def get_usable_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Return the CPU affinity's core count, capped by the cgroup v2 or v1 CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):
            quota, period = (int(word) for name in files for word in (cgroup / name).read_text().split())
            if quota > 0:
                cores = min(cores, ceil(quota / period))
    return cores
