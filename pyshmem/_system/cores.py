"""How many cores this process has to work with."""

import math
import os
from functools import cache
from pathlib import Path

CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def usable_cores() -> int:
    """The cores that this process may run on, or its container's quota if that is less."""
    cores = len(os.sched_getaffinity(0))
    try:
        quota, period = CPU_QUOTA.read_text().split()
    except OSError:
        return cores
    return cores if quota == "max" else min(cores, math.ceil(int(quota) / int(period)))


@cache
def compute_threads() -> int:
    """As many as NumPy's BLAS starts. The variable may list a number for each level of nesting."""
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(int(asked), usable_cores()) if asked.isdecimal() and int(asked) else usable_cores()
