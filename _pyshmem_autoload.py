"""The entry points that PyTorch calls as it is imported, and Numba before it first compiles.

They lie outside the package because importing that claims the launcher's rank for the process, and a program
that never uses pyshmem must not notice it.
"""

import importlib
import sys
from typing import Any


def register() -> None:
    """Tells PyTorch of the backend "pyshmem"."""
    import torch.distributed as dist

    if dist.is_available():
        dist.Backend.register_backend("pyshmem", _create_group, extended_api=True, devices=["cpu", "cuda"])


def _create_group(*arguments: Any) -> Any:
    from pyshmem.torch._group import create_group

    return create_group(*arguments)


def watch_numba() -> None:
    """Imports pyshmem.numba once the program uses pyshmem.

    A function that makes none of our calls may still read a symmetric array, and must see it change.
    """
    import numba
    from numba.core import event

    class Listener(event.Listener):  # type: ignore[misc]
        def on_start(self, _: object) -> None:
            if "pyshmem._public" in sys.modules and "pyshmem.numba" not in sys.modules:
                importlib.import_module("pyshmem.numba")

        def on_end(self, _: object) -> None:
            pass

    if numba.version_info.short >= (0, 68):
        event.register("numba:compiler_lock", listener := Listener())
        listener.on_start(None)
