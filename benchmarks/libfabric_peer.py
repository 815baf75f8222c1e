"""Build libfabric_peer.cpp, and load it."""

import ctypes
import os
import shutil
import subprocess
from ctypes import c_char_p, c_int64, c_long, c_size_t, c_void_p
from pathlib import Path

from pyshmem._bench import cache

SOURCE = Path(__file__).resolve().with_suffix(".cpp")
OPTIONS = ["-std=c++20", "-O2", "-shared", "-fPIC", "-l:libfabric.so.1"]
BUILD_SECONDS = 120

SIGNATURES: dict[str, tuple[type | None, list[type]]] = {
    "peer_card_size": (c_size_t, []),
    "peer_open": (c_char_p, [c_void_p, c_void_p, c_size_t, c_char_p]),
    "peer_meet": (None, [c_char_p]),
    "peer_close": (None, []),
    "peer_put": (None, [c_size_t, c_long, c_long]),
    "peer_get": (None, [c_size_t, c_long]),
    "peer_fetch_add": (c_int64, [c_long]),
    "peer_barrier": (None, [c_long]),
}


def can_build() -> bool:
    if shutil.which("g++") is None:
        return False
    command = ["g++", "-E", "-include", "rdma/fabric.h", "-xc++", os.devnull]
    return subprocess.run(command, capture_output=True, timeout=BUILD_SECONDS).returncode == 0


def build() -> Path:
    """The path of the peer's library, which is compiled unless the cache has it."""
    return cache.library("g++", [SOURCE], OPTIONS)


def load(path: Path) -> ctypes.CDLL:
    """It shares whichever libfabric.so.1 the process has loaded."""
    library = ctypes.CDLL(str(path))
    for name, (result, arguments) in SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library
