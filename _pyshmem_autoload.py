"""Tells PyTorch of the backend "pyshmem". Every `import torch` calls this, through an entry point.

It lies outside the package because importing that claims the launcher's rank for the process, and a program
that never asks for the backend must not notice it.
"""

from typing import Any


def register() -> None:
    import torch.distributed as dist

    if dist.is_available():
        dist.Backend.register_backend("pyshmem", _create_group, extended_api=True, devices=["cpu", "cuda"])


def _create_group(*arguments: Any) -> Any:
    from pyshmem.torch._group import create_group

    return create_group(*arguments)
