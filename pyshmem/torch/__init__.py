"""pyshmem for PyTorch: the `torch.distributed` backend "pyshmem", symmetric tensors, and split operations.

Importing this registers the backend. `init_process_group("pyshmem")` then starts pyshmem, with ranks as PE
numbers.
"""

import importlib as _importlib
import typing as _typing

from pyshmem.torch import _group, _transformers
from pyshmem.torch._tensors import empty, full, ones, zeros

if _typing.TYPE_CHECKING:
    from pyshmem.torch._ops.attention import attention
    from pyshmem.torch._ops.conv import conv
    from pyshmem.torch._ops.linear import linear
    from pyshmem.torch._ops.model import split_model
    from pyshmem.torch._ops.norm import batch_norm, group_norm, layer_norm, rms_norm
    from pyshmem.torch._ops.pool import avg_pool, max_pool
    from pyshmem.torch._ops.rows import halo_exchange

_MODULES = {
    **{name: name for name in ("attention", "conv", "linear")},
    **dict.fromkeys(["batch_norm", "group_norm", "layer_norm", "rms_norm"], "norm"),
    **dict.fromkeys(["avg_pool", "max_pool"], "pool"),
    "halo_exchange": "rows",
    "split_model": "model",
}

__all__ = [
    "attention",
    "avg_pool",
    "batch_norm",
    "conv",
    "empty",
    "full",
    "group_norm",
    "halo_exchange",
    "layer_norm",
    "linear",
    "max_pool",
    "ones",
    "rms_norm",
    "split_model",
    "zeros",
]


def __getattr__(name: str) -> object:
    """The operations load PyTorch's compiler, which takes seconds, so they wait for their first use."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = _importlib.import_module(f"pyshmem.torch._ops.{_MODULES[name]}")
    return globals().setdefault(name, getattr(module, name))


_group.register()
_transformers.register()
