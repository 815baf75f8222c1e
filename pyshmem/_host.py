"""Facts about the machine that this PE runs on."""

import os
import resource
import socket
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")


def identity() -> tuple[str, str]:
    """The machine and the network namespace. PEs that share both can reach each other's abstract sockets."""
    boot = _read(Path("/proc/sys/kernel/random/boot_id")) or socket.gethostname()
    return boot, str(os.stat("/proc/self/ns/net").st_ino)


def address_budget() -> tuple[int, int]:
    """The addresses worth reserving for one PE's CPU heap, and those that there are for all.

    Memory can be added to a running machine.
    """
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    total = 2**45 if limit == resource.RLIM_INFINITY else limit // 2
    return max(physical, 2**38), total


def available_memory() -> int:
    """Bytes that can be taken without waking the kernel's out-of-memory killer."""
    fields = dict(line.split()[:2] for line in _read(Path("/proc/meminfo")).splitlines())
    available = 1024 * (int(fields["MemAvailable:"]) + int(fields.get("SwapFree:", 0)))
    return min([available, *_cgroup_headroom()])


def _cgroup_headroom() -> list[int]:
    """Under each version 2 control group that limits this process. File cache counts as free."""
    own = next((line[4:] for line in _read(Path("/proc/self/cgroup")).splitlines() if line[:4] == "0::/"), "")
    headroom = []
    for group in (Path(own), *Path(own).parents):
        limit = _read(_CGROUP / group / "memory.max")
        if limit.isdigit():
            used = dict(line.split() for line in _read(_CGROUP / group / "memory.stat").splitlines())
            headroom.append(int(limit) - int(used.get("anon", 0)) - int(used.get("shmem", 0)))
    return headroom


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
