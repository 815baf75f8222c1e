"""The geometry of ONNX Conv, and who computes and needs which rows of it."""

import operator
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from pyshmem.ops._exchange_plan import Needs
from pyshmem.ops._layout import Layout, Shape

_AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


class Window(NamedTuple):
    """Along one spatial axis, tap ``t`` of output ``i`` reads ``i * stride - before + t * dilation``."""

    taps: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def extent(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def outputs(self, inputs: int) -> int:
        return (self.before + inputs + self.after - self.extent) // self.stride + 1


class ConvPlan(NamedTuple):
    layout: Layout  # of the result
    needs: Needs  # rows of the input
    windows: tuple[Window, ...]  # over the rows that this PE has fetched


def check_shapes(x: Shape, weight: Shape, bias: Shape | None, group: int) -> None:
    if not 3 <= len(x) <= 5:
        raise ValueError(f"x must be [batch, channels] and 1 to 3 spatial axes, but has shape {x}")
    if len(weight) != len(x) or 0 in weight:
        raise ValueError(f"weight of shape {weight} does not fit x of shape {x}")
    if group < 1 or weight[0] % group:
        raise ValueError(f"group={group} does not divide the {weight[0]} filters of weight")
    if (taken := weight[1] * group) != x[1]:
        raise ValueError(
            f"x has {x[1]} channels, but weight of shape {weight} with group={group} takes {taken}"
        )
    if bias not in (None, weight[:1]):
        raise ValueError(f"bias has shape {bias}, but weight has {weight[0]} filters")


def resolve_windows(
    size: Shape,
    kernel: Shape,
    *,
    strides: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    auto_pad: str = "NOTSET",
    kernel_shape: Sequence[int] | None = None,
) -> tuple[Window, ...]:
    """Check ONNX Conv's attributes against the spatial shapes, and settle the padding."""
    rank = len(size)
    if auto_pad not in _AUTO_PADS:
        raise ValueError(f"auto_pad must be one of {', '.join(_AUTO_PADS)}, not {auto_pad!r}")
    if pads is not None and auto_pad != "NOTSET":
        raise ValueError(f"pads={pads} cannot be combined with auto_pad={auto_pad!r}")
    if kernel_shape is not None and _integers("kernel_shape", kernel_shape, rank, least=1) != kernel:
        raise ValueError(f"kernel_shape is {kernel_shape}, but weight has a kernel of shape {kernel}")
    strides = _integers("strides", strides, rank, least=1)
    dilations = _integers("dilations", dilations, rank, least=1)
    pads = _integers("pads", pads, 2 * rank, least=0)

    windows = []
    for axis, inputs in enumerate(size):
        window = Window(kernel[axis], strides[axis], dilations[axis], pads[axis], pads[rank + axis])
        if auto_pad.startswith("SAME"):
            total = max((inputs - 1) // window.stride * window.stride + window.extent - inputs, 0)
            before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
            window = window._replace(before=before, after=total - before)
        if window.outputs(inputs) < 1:
            raise ValueError(
                f"the kernel spans {window.extent} on axis {axis + 2}, "
                f"but the padded input only {window.before + inputs + window.after}"
            )
        windows.append(window)
    return tuple(windows)


@lru_cache(maxsize=256)
def plan_conv(x: Layout, filters: int, windows: tuple[Window, ...], me: int) -> ConvPlan:
    shape = (x.shape[0], filters, *(w.outputs(size) for w, size in zip(windows, x.shape[2:], strict=True)))
    if x.axis == 0:
        return ConvPlan(x._replace(shape=shape), tuple((part,) for part in x.parts), windows)
    if x.axis == 1:
        raise ValueError("x is split by channel (axis 1), but must be split by batch or a spatial axis")

    window, rows = windows[x.axis - 2], x.shape[x.axis]
    inner = (_first_output(window, bound, rows) for bound in x.bounds[1:-1])
    layout = Layout(shape, x.axis, (0, *inner, shape[x.axis]))
    needs = []
    for first, last in layout.parts:
        start = max(first * window.stride - window.before, 0)
        stop = min((last - 1) * window.stride - window.before + window.extent, rows)
        needs.append((start, stop) if first < last and start < stop else (0, 0))

    # Local arithmetic is given its output's shape and reads zeros outside its input, so `after` is moot.
    local = window._replace(before=window.before + needs[me][0] - layout.bounds[me] * window.stride)
    local_windows = tuple(local if axis == x.axis else w for axis, w in enumerate(windows, start=2))
    return ConvPlan(layout, tuple((need,) for need in needs), local_windows)


def _first_output(window: Window, bound: int, rows: int) -> int:
    """The first output of the PE whose input begins at row ``bound``.

    An output goes to the PE that holds the middle of its window, which keeps halos short. Padding that
    preserves the length also preserves the bounds, however lopsided it is.
    """
    outputs = window.outputs(rows)
    if bound in (0, rows):
        return outputs if bound else 0
    preserving = window.before + window.after == window.extent - 1
    shift = 0 if preserving else window.before - (window.extent - 1) // 2
    return min(max(-(-(bound + shift) // window.stride), 0), outputs)


def _integers(name: str, values: Sequence[int] | None, count: int, least: int) -> tuple[int, ...]:
    if values is None:
        return (least,) * count
    try:
        integers = tuple(map(operator.index, values))
    except TypeError:
        raise TypeError(f"{name} must be a sequence of {count} integers, not {values!r}") from None
    if len(integers) != count or min(integers) < least:
        raise ValueError(f"{name} must be {count} integers of at least {least}, not {integers}")
    return integers
