"""Two functional collectives that PyTorch's C++ cannot pass to a group that is written in Python.

torch.compile emits them for outputs that it has allocated. Other backends' calls go to PyTorch's kernels.
"""

import functools
from typing import Any

import torch
from torch._C import _distributed_c10d as c10d


def _all_gather(group: Any, source: torch.Tensor, out: torch.Tensor, _size: int) -> Any:
    return group.all_gather_single(out, source)


def _reduce_scatter(group: Any, source: torch.Tensor, out: torch.Tensor, op: str, _size: int) -> Any:
    options = c10d.ReduceScatterOptions()
    options.reduceOp = getattr(c10d.ReduceOp, op.upper())
    return group.reduce_scatter_single(out, source, options)


_OPERATORS = {"all_gather_into_tensor_out": _all_gather, "reduce_scatter_tensor_out": _reduce_scatter}


@functools.cache  # The kernels stay for as long as the library does.
def route_to(group_type: type) -> torch.library.Library:
    def kernel(
        call: Any, original: Any, keys: Any, source: torch.Tensor, *rest: Any, out: torch.Tensor
    ) -> Any:
        *options, name = rest
        group = c10d._resolve_process_group(name) if isinstance(name, str) else name
        if not isinstance(group, group_type):
            return original.call_boxed(keys, source, *rest, out=out)
        c10d._register_work(out, call(group, source, out, *options))
        return out

    library = torch.library.Library("_c10d_functional", "IMPL")
    for name, call in _OPERATORS.items():
        for device in ("CPU", "CUDA") if hasattr(torch.ops._c10d_functional, name) else ():
            original = torch.library.get_kernel(f"_c10d_functional::{name}", device)
            library.impl(name, functools.partial(kernel, call, original), device, with_keyset=True)
    return library
