"""Builds the fake device: a kernel driver and a ConnectX-7 for the installed libibverbs and libmlx5.

It is a preloaded library, and needs no root. Each process gets NICs of its own, which reach those of the same
user's other processes. report.h lists the switches. To try it:

    python -m tests.network.fake_device.build roce,counts ibv_devinfo -v
"""

import ctypes.util
import functools
import os
import sys
import tempfile
from pathlib import Path

from tests.native.build import build, find_sources, require_header
from tests.support import ROOT, missing

FOLDER = ROOT / "build/fake_device"
# Only calls of the C library are exported, so what it borrows cannot be confused with the core's own copy.
FLAGS = ["-O1", "-g1", "-fPIC", "-fvisibility=hidden"]
# These are for the copies to and from a GPU.
BORROWED = [
    "csrc/engine/copy_stream.cpp",
    "csrc/engine/copy_order.cpp",
    "csrc/engine/gpu_copier.cpp",
    "csrc/engine/host_requests.cpp",
    "csrc/engine/index_list.cpp",
    "csrc/engine/scatter.cpp",
    "csrc/engine/slab.cpp",
    "csrc/cuda/driver.cpp",
    "csrc/failure/wait_context.cpp",
    "csrc/failure/health.cpp",
    "csrc/common/signature.cpp",
]
CONNECTX_7 = "pci:v000015B3d00001021sv000015B3sd00000041bc02sc07i00"
# MPI would try the device too, and ask for much that it does not serve.
WITHOUT_MPI = {
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "^openib,ofi,uct,usnic",
    "OMPI_MCA_osc": "^ucx",
    "UCX_MODULES": "^ib,rdmacm",
}


@functools.cache
def library():
    require_header("rdma/mlx5-abi.h", "linux-libc-dev or kernel-headers")
    if not ctypes.util.find_library("mlx5"):
        missing("libmlx5 is not installed (ibverbs-providers has it)")
    FOLDER.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=FOLDER) as folder:
        units = [find_sources("tests/network/fake_device/*.cpp"), BORROWED]
        built = build(Path(folder, "device.so"), units, *FLAGS, link=["-shared", "-Wl,-z,defs", "-ldl"])
        # The file is replaced in one step, because another worker's jobs may be loading it.
        return built.replace(FOLDER / built.name)


@functools.cache
def sysfs(names):
    """What libibverbs reads of these devices. A name such as rxe0 makes it take one for Soft-RoCE."""
    files = {"infiniband_verbs/abi_version": 6}
    for number, name in enumerate(names):
        files |= {
            f"infiniband_verbs/uverbs{number}/abi_version": 1,
            f"infiniband_verbs/uverbs{number}/dev": "1:3",  # /dev/null, which preload.cpp opens instead
            f"infiniband_verbs/uverbs{number}/ibdev": name,
            f"infiniband/{name}/node_type": "1: CA",
            f"infiniband/{name}/device/modalias": CONNECTX_7 if name.startswith("mlx5") else "",
            f"infiniband/{name}/ports/1/pkeys/0": "0xffff",
            f"infiniband/{name}/ports/1/pkeys/1": "0x0001",
            f"infiniband/{name}/ports/1/pkeys/2": "0x8001",
        }
    root = FOLDER / "-".join(("sys", *names))
    for name, text in files.items():
        path = root / "class" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        # Another worker's jobs may be reading it, so it is written in place and never emptied.
        with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o644), "w") as file:
            print(text, file=file)
    return root


def nic(*switches, names=("mlx5_0",)):
    """The environment that gives a job these NICs."""
    device = {"LD_PRELOAD": library(), "SYSFS_PATH": sysfs(names), "FAKE_DEVICE": ",".join(switches)}
    return device | WITHOUT_MPI


if __name__ == "__main__":
    _, switches, *command = sys.argv
    os.execvpe(command[0], command, os.environ | {name: str(value) for name, value in nic(switches).items()})
