"""The geometry of ONNX Conv and pooling."""

import operator
from typing import Literal, NamedTuple, TypeAlias, get_args

from pyshmem._base.types import Integers
from pyshmem.ops._cache import plan_cache
from pyshmem.ops._layout import Shape

AutoPad: TypeAlias = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]

_AUTO_PADS = get_args(AutoPad)
_MAX_ATTRIBUTE = 2**31 - 1  # so that its products with indices fit the kernels' 64 bits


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


def check_rank(x: Shape) -> None:
    if not 3 <= len(x) <= 5:
        raise ValueError(f"x must be [batch, channels] and 1 to 3 spatial axes, but has shape {x}")


def check_shapes(x: Shape, weight: Shape, bias: Shape | None, group: int) -> None:
    check_rank(x)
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
    strides: Integers | None = None,
    pads: Integers | None = None,
    dilations: Integers | None = None,
    auto_pad: str = "NOTSET",
    kernel_shape: Integers | None = None,
    ceil_mode: bool = False,
) -> tuple[Window, ...]:
    """Check ONNX Conv's attributes against the spatial shapes, and resolve the padding.

    With `ceil_mode`, a last window may reach past the padding, and `after` grows to cover it.
    """
    rank = len(size)
    if auto_pad not in _AUTO_PADS:
        raise ValueError(f"auto_pad must be one of {', '.join(_AUTO_PADS)}, not {auto_pad!r}")
    if pads is not None and auto_pad != "NOTSET":
        raise ValueError(f"pads={pads} cannot be combined with auto_pad={auto_pad!r}")
    if kernel_shape is not None and integers("kernel_shape", kernel_shape, rank, minimum=1) != kernel:
        raise ValueError(f"kernel_shape is {kernel_shape}, but weight has a kernel of shape {kernel}")
    strides = integers("strides", strides, rank, minimum=1)
    dilations = integers("dilations", dilations, rank, minimum=1)
    pads = integers("pads", pads, 2 * rank, minimum=0)
    return _windows(size, kernel, strides, dilations, pads, auto_pad, ceil_mode)


@plan_cache
def _windows(
    size: Shape, kernel: Shape, strides: Shape, dilations: Shape, pads: Shape, auto_pad: str, ceil_mode: bool
) -> tuple[Window, ...]:
    rank, windows = len(size), []
    for axis, inputs in enumerate(size):
        window = Window(kernel[axis], strides[axis], dilations[axis], pads[axis], pads[rank + axis])
        if auto_pad.startswith("SAME"):
            total = max((inputs - 1) // window.stride * window.stride + window.extent - inputs, 0)
            before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
            window = window._replace(before=before, after=total - before)
        elif ceil_mode and auto_pad == "NOTSET":
            overhang = -(window.before + inputs + window.after - window.extent) % window.stride
            longer = window._replace(after=window.after + overhang)
            # A window that would start in the padding is left out.
            if (longer.outputs(inputs) - 1) * window.stride < window.before + inputs:
                window = longer
        if window.outputs(inputs) < 1:
            raise ValueError(
                f"the kernel spans {window.extent} on axis {axis + 2}, "
                f"but the padded input only {window.before + inputs + window.after}"
            )
        windows.append(window)
    return tuple(windows)


def integers(name: str, values: Integers | None, count: int, minimum: int) -> tuple[int, ...]:
    if values is None:
        return (minimum,) * count
    try:
        given = tuple(map(operator.index, values))
    except TypeError:
        raise TypeError(f"{name} must be a sequence of {count} integers, not {values!r}") from None
    if len(given) != count or min(given) < minimum:
        raise ValueError(f"{name} must be {count} integers of at least {minimum}, not {given}")
    if max(given) > _MAX_ATTRIBUTE:
        raise ValueError(f"{name} must be at most {_MAX_ATTRIBUTE}, not {given}")
    return given
