"""What a job runs on."""

import collections
import contextlib
import os
import platform
import re
import socket
from importlib import metadata
from pathlib import Path
from typing import Any

from mpi4py import MPI

import pyshmem as shmem
from pyshmem._base.types import Device
from pyshmem._runtime.job import current_job
from pyshmem._system.cores import usable_cores
from pyshmem._tools.cli import mps
from pyshmem._version import __version__

from .world import PEER, WORLD

PACKAGES = (
    *("numpy", "mpi4py", "torch", "onnxruntime"),
    *(f"{name}{cuda}" for name in ("nvidia-nvshmem-cu", "nvidia-cudnn-cu") for cuda in (12, 13)),
    *("cupy", "cupy-cuda12x", "cupy-cuda13x"),
)


def one_host() -> bool:
    return not any(current_job().topology.machines)


def transport(device: Device) -> str:
    """Collective: the transport from the first PE to the last."""
    return str(WORLD.bcast(shmem.transport(PEER, device=device)))


def versions() -> dict[str, str]:
    vendor, version = MPI.get_vendor()
    found = {"pyshmem": __version__, "Python": platform.python_version(), vendor: ".".join(map(str, version))}
    for package in PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def hosts() -> dict[str, Any]:
    """Collective."""
    model = _search("/proc/cpuinfo", r"model name\s*: (.*)") or platform.machine()
    settings = sorted(name for name in os.environ if name.startswith("PYSHMEM_"))
    return {
        "pes": WORLD.size,
        "hosts": _distinct(socket.gethostname()),
        "transport": transport("cpu"),
        "cpu": _distinct(model),
        "cores": usable_cores(),
        "system": platform.platform(),
        "settings": [f"{name}={os.environ[name]}" for name in settings],
    }


class Gpus:
    """The job's GPUs. Making this is collective, and has each PE choose its own."""

    def __init__(self) -> None:
        import cupy

        shmem.device_ctx()
        runtime, device = cupy.cuda.runtime, cupy.cuda.Device()
        machine = current_job().topology.machines[WORLD.rank]
        users = collections.Counter(WORLD.allgather((machine, device.pci_bus_id)))
        self.pes_per_gpu = max(users.values())
        self.mps = all(WORLD.allgather(_under_mps()))
        self.share = (
            max(WORLD.allgather(float(os.environ.get(mps.SHARE_VARIABLE) or 100))) if self.mps else 100
        )
        cuda = runtime.driverGetVersion()
        self.facts = {
            "gpu": _distinct(runtime.getDeviceProperties(device.id)["name"].decode()),
            "gpus": len(users),
            "driver": _search("/proc/driver/nvidia/version", r"NVRM version:.*? (\d+\.[\d.]+)"),
            "cuda": f"{cuda // 1000}.{cuda % 1000 // 10}",
            "mps": self.mps,
        }

    @property
    def notes(self) -> list[str]:
        if self.pes_per_gpu == 1:
            return []
        how = f"under MPS, each with up to {self.share:g}% of it" if self.mps else "by turns, without MPS"
        return [f"{self.pes_per_gpu} PEs share a GPU {how}."]


def _under_mps() -> bool:
    try:
        return mps.already_running()
    except mps.UnavailableError:
        return False


def _distinct(name: str) -> list[str]:
    return list(dict.fromkeys(WORLD.allgather(name)))


def _search(path: str, pattern: str) -> str | None:
    try:
        match = re.search(pattern, Path(path).read_text())
    except OSError:
        return None
    return match[1] if match else None
