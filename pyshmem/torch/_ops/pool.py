"""Pooling of a split tensor: each rank fetches the rows that its outputs read, and PyTorch pools them."""

import math
import operator
from typing import SupportsIndex

import torch
from torch import Tensor
from torch.nn import functional

from pyshmem.ops._layout import Interval, replaced
from pyshmem.ops._window.geometry import Window
from pyshmem.torch._ops.rows import empty_result, parts_of, take_rows
from pyshmem.torch._ops.split import AnyTeam, Sizes, Split, check_alike, collective, split_of
from pyshmem.torch._ops.windows import Integers, output_sizes, rows_of, windows_of

_MAX_POOLS = functional.max_pool1d, functional.max_pool2d, functional.max_pool3d
_AVG_POOLS = functional.avg_pool1d, functional.avg_pool2d, functional.avg_pool3d


@collective
def max_pool(
    x: Tensor,
    kernel_size: Integers,
    stride: Integers | None = None,
    padding: Integers = 0,
    dilation: Integers = 1,
    ceil_mode: bool = False,
    *,
    dim: SupportsIndex = 2,
    team: AnyTeam = None,
    sizes: Sizes = None,
) -> Tensor:
    """The maximum of each window over 1, 2 or 3 axes of a tensor that is split along `dim`. Collective.

    The other arguments are those of `torch.nn.functional.max_pool2d`.
    """
    split = split_of(x, dim, team, sizes)
    return max_pool_of_split(x, kernel_size, stride, padding, dilation, ceil_mode, split=split)[0]


@collective
def avg_pool(
    x: Tensor,
    kernel_size: Integers,
    stride: Integers | None = None,
    padding: Integers = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: SupportsIndex | None = None,
    *,
    dim: SupportsIndex = 2,
    team: AnyTeam = None,
    sizes: Sizes = None,
) -> Tensor:
    """The mean of each window over 1, 2 or 3 axes of a tensor that is split along `dim`. Collective.

    The other arguments are those of `torch.nn.functional.avg_pool2d`.
    """
    split, options = split_of(x, dim, team, sizes), (ceil_mode, count_include_pad, divisor_override)
    return avg_pool_of_split(x, kernel_size, stride, padding, *options, split=split)[0]


def max_pool_of_split(
    x: Tensor,
    kernel_size: Integers,
    stride: Integers | None = None,
    padding: Integers = 0,
    dilation: Integers = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    split: Split,
) -> tuple[Tensor, list[int]]:
    """Also returns the lengths of the result's parts."""
    if return_indices:
        raise ValueError("a split max_pool returns no indices")
    pool = _Pool(x, split, kernel_size, stride, padding, dilation, ceil_mode)
    rows = pool.rows(x, -math.inf)
    if not math.prod(pool.shape):
        return empty_result(pool.shape, rows), pool.sizes
    dilations = [window.dilation for window in pool.windows]
    return _MAX_POOLS[x.ndim - 3](rows, *pool.attributes, dilations, ceil_mode), pool.sizes


def avg_pool_of_split(
    x: Tensor,
    kernel_size: Integers,
    stride: Integers | None = None,
    padding: Integers = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: SupportsIndex | None = None,
    *,
    split: Split,
) -> tuple[Tensor, list[int]]:
    """Also returns the lengths of the result's parts."""
    if divisor_override is not None and (x.ndim < 4 or not divisor_override):
        raise ValueError("divisor_override needs two or three spatial axes, and cannot be zero")
    pool = _Pool(x, split, kernel_size, stride, padding, 1, ceil_mode)
    rows = pool.rows(x, 0.0)
    if not math.prod(pool.shape):
        return empty_result(pool.shape, rows), pool.sizes
    if x.is_cuda and any(pool.attributes[2]):
        rows = rows.contiguous()  # With padding, PyTorch 2.11's gradient is wrong for channels last.
    override = [] if divisor_override is None else [operator.index(divisor_override)]
    y = _AVG_POOLS[x.ndim - 3](rows, *pool.attributes, ceil_mode, count_include_pad, *override)
    if pool.window is None or override:
        return y, pool.sizes
    # PyTorch has taken the zeros past the tensor's ends for values.
    margin = pool.window.before * count_include_pad
    counted = -margin, sum(split.sizes) + margin
    return _recounted(y, split.dim, pool.window, pool.outputs, counted), pool.sizes


class _Pool:
    def __init__(
        self,
        x: Tensor,
        split: Split,
        kernel: Integers,
        stride: Integers | None,
        padding: Integers,
        dilation: Integers,
        ceil_mode: bool,
    ) -> None:
        check_alike(x=x)
        whole = split.whole_shape(x)
        fields = windows_of(whole, kernel, stride or kernel, padding, dilation, bool(ceil_mode))
        self.windows = [Window(*each) for each in fields]
        if any(2 * w.before > w.taps for w in self.windows):
            raise ValueError(f"padding {padding} is more than half of the kernel, {kernel}")
        self._split, dim = split, split.dim
        self.sizes = output_sizes(self.windows[dim - 2], split.sizes) if dim > 1 else split.sizes
        self.window = self.windows[dim - 2] if dim > 1 and len(split.sizes) > 1 else None  # if it spans ranks
        self.outputs = parts_of(self.sizes)[split.rank]
        shape = (*whole[:2], *(w.outputs(n) for w, n in zip(self.windows, whole[2:], strict=True)))
        self.shape = replaced(shape, dim, self.sizes[split.rank])
        pads = [
            0 if self.window and axis == dim else w.before for axis, w in enumerate(self.windows, start=2)
        ]
        self.attributes = [w.taps for w in self.windows], [w.stride for w in self.windows], pads

    def rows(self, x: Tensor, fill: float) -> Tensor:
        if self.window is None:
            return x
        wanted = [rows_of(self.window, part) for part in parts_of(self.sizes)]
        return x if wanted == parts_of(self._split.sizes) else take_rows(x, self._split, wanted, fill=fill)


def _recounted(y: Tensor, dim: int, window: Window, outputs: Interval, counted: Interval) -> Tensor:
    """Corrects means whose windows reach outside the `counted` rows."""
    first, last = rows_of(window, outputs)
    if counted[0] <= first and last <= counted[1]:
        return y
    starts = torch.arange(first, last - window.taps + 1, window.stride, device=y.device)
    counts = (starts + window.taps).clamp(max=counted[1]) - starts.clamp(min=counted[0])
    scale = window.taps / counts.to(torch.promote_types(y.dtype, torch.float32))
    return (y * scale.view(-1, *[1] * (y.ndim - 1 - dim))).to(y.dtype)
