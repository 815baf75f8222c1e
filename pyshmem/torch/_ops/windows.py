"""What convolution and pooling share: PyTorch's arguments as windows, and the rows that outputs read."""

from collections.abc import Sequence
from typing import SupportsIndex, TypeAlias

from pyshmem.ops._layout import Interval, Shape
from pyshmem.ops._window.geometry import Window, check_rank, integers, resolve_windows
from pyshmem.ops._window.stencil_plan import first_output
from pyshmem.torch._ops.split import bounds_of, constant

Integers: TypeAlias = SupportsIndex | Sequence[SupportsIndex]


def for_each_axis(name: str, value: Integers, axes: int, minimum: int) -> tuple[int, ...]:
    values = value if isinstance(value, Sequence) else [value]
    return integers(name, [*values] * axes if len(values) == 1 else values, axes, minimum)


@constant
def windows_of(
    shape: Shape,
    kernel: Integers,
    stride: Integers,
    padding: Integers | str,
    dilation: Integers,
    ceil_mode: bool,
) -> tuple[tuple[int, ...], ...]:
    """The fields of a Window for each spatial axis of the whole tensor."""
    check_rank(shape)
    axes = len(shape) - 2
    kernel, stride = for_each_axis("kernel_size", kernel, axes, 1), for_each_axis("stride", stride, axes, 1)
    if isinstance(padding, str) and (
        padding not in ("same", "valid") or (padding == "same" and max(stride) > 1)
    ):
        raise ValueError(f"padding must be numbers, 'valid' or, with a stride of 1, 'same', not {padding!r}")
    windows = resolve_windows(
        shape[2:],
        kernel,
        strides=stride,
        pads=None if isinstance(padding, str) else for_each_axis("padding", padding, axes, 0) * 2,
        dilations=for_each_axis("dilation", dilation, axes, 1),
        auto_pad="SAME_UPPER" if padding == "same" else "NOTSET",
        ceil_mode=ceil_mode,
    )
    return tuple(tuple(window) for window in windows)


def output_sizes(window: Window, sizes: Sequence[int]) -> list[int]:
    """An output goes to the rank that holds the middle of its window."""
    bounds = bounds_of(sizes)
    firsts = [
        0,
        *(first_output(window, bound, bounds[-1]) for bound in bounds[1:-1]),
        window.outputs(bounds[-1]),
    ]
    return [firsts[rank + 1] - firsts[rank] for rank in range(len(sizes))]


def rows_of(window: Window, outputs: Interval) -> Interval:
    """The rows that these outputs read, the padding included."""
    start = outputs[0] * window.stride - window.before
    return (
        (start, start + (outputs[1] - outputs[0] - 1) * window.stride + window.extent)
        if outputs[0] < outputs[1]
        else (0, 0)
    )
