"""Arrays that are split over the PEs along one axis."""

from itertools import accumulate
from typing import Any

import numpy
from numpy.lib.array_utils import normalize_axis_index

import pyshmem as shmem
from pyshmem._arrays import resolve_device
from pyshmem._job import agree, refusing
from pyshmem._operands import as_array
from pyshmem.ops._exchange import fetch
from pyshmem.ops._layout import Layout, Shape, even_layout, replaced
from pyshmem.ops._local import Array, DType, device_of, output, to_device


class ShardedArray:
    """An array of which each PE holds a slice. Make one with `shard` or `from_local`."""

    def __init__(self, local: Array, layout: Layout) -> None:
        self._local = local
        self._layout = layout

    @property
    def local(self) -> Array:
        """This PE's part: an ordinary, C-contiguous NumPy or CuPy array."""
        return self._local

    @property
    def shape(self) -> Shape:
        """The shape of the whole array."""
        return self._layout.shape

    @property
    def axis(self) -> int:
        """The axis that is split."""
        return self._layout.axis

    @property
    def bounds(self) -> tuple[int, ...]:
        """PE ``p`` holds indices ``bounds[p]`` up to ``bounds[p + 1]`` of the split axis."""
        return self._layout.bounds

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        dtype: DType = self._local.dtype
        return dtype

    @property
    def device(self) -> str:
        """Where the parts are: ``"cpu"`` or ``"cuda"``."""
        return device_of(self._local)

    def gather(self, *, out: Array | None = None) -> Array:
        """Return the whole array on every PE. Collective."""
        with refusing("gather"):
            whole = output(out, self.shape, self._local, x=self._local)
        agree(f"gather({self})")
        return _gather(self._local, self._layout, whole)

    def with_local(self, array: Any) -> "ShardedArray":
        """Return an array that is split like this one, with ``array`` as this PE's part. Not collective.

        The dtype and the lengths of the other axes may change, if they do on every PE.
        """
        part = _checked(array)
        rows = self._local.shape[self.axis]
        if part.ndim != len(self.shape) or part.shape[self.axis] != rows:
            raise ValueError(
                f"a part of shape {part.shape} cannot replace one of shape {self._local.shape}, "
                f"which is split on axis {self.axis}"
            )
        layout = self._layout._replace(shape=replaced(part.shape, self.axis, self.shape[self.axis]))
        return ShardedArray(to_device(part, device_of(part)), layout)

    def __array__(self, dtype: object = None, copy: object = None) -> Array:
        raise TypeError("a ShardedArray is not an ordinary array: use its .local or .gather()")

    def __repr__(self) -> str:
        # The same on every PE, so that operations can use it to compare their arguments.
        return (
            f"ShardedArray(shape={self.shape}, dtype={self.dtype}, axis={self.axis}, "
            f"bounds={self.bounds}, device={self.device})"
        )


def shard(array: Any, axis: int = 0, *, team: None = None, device: str | None = None) -> ShardedArray:
    """Split ``array`` evenly along ``axis``. Every PE passes the whole array and keeps a copy of its part.

    ``device`` is ``"cpu"``, ``"cuda"`` or ``"auto"``; by default the part stays where the array is.
    """
    with refusing("shard"):
        whole, axis, device = _check_split(array, axis, team, device)
    agree(f"shard(shape={whole.shape}, dtype={whole.dtype}, axis={axis}, device={device})")
    layout = even_layout(whole.shape, axis, shmem.n_pes())
    part = whole[(slice(None),) * axis + (slice(*layout.parts[shmem.my_pe()]),)]
    local = to_device(part, resolve_device(device))
    return ShardedArray(part.copy() if local is part else local, layout)


def from_local(part: Any, axis: int = 0, *, team: None = None, device: str | None = None) -> ShardedArray:
    """Join every PE's ``part`` along ``axis``, in PE order. Parts may have any length, zero too.

    A C-contiguous part that is already on ``device`` is not copied.
    """
    with refusing("from_local"):
        part, axis, device = _check_split(part, axis, team, device)
    pattern = ", ".join("*" if i == axis else str(length) for i, length in enumerate(part.shape))
    agree(f"from_local(shape=({pattern}), dtype={part.dtype}, device={device})")
    n = shmem.n_pes()
    lengths = _gather(numpy.array([part.shape[axis]]), even_layout((n,), 0, n))
    bounds = (0, *accumulate(lengths.tolist()))
    layout = Layout(replaced(part.shape, axis, bounds[-1]), axis, bounds)
    return ShardedArray(to_device(part, resolve_device(device)), layout)


def check_sharded(**arguments: object) -> None:
    for name, value in arguments.items():
        if not isinstance(value, ShardedArray):
            raise TypeError(f"{name} must be a ShardedArray (see ops.shard), not {type(value).__name__}")


def sharded_output(out: ShardedArray | None, layout: Layout, like: Array, **inputs: Array) -> ShardedArray:
    """The array to write a result to: ``out`` if it is fit for that, or a new one if it is None."""
    shape = layout.local_shape(shmem.my_pe())
    if out is None:
        return ShardedArray(output(None, shape, like), layout)
    check_sharded(out=out)
    if out._layout != layout:
        raise ValueError(f"out has {out._layout}, but the result has {layout}")
    output(out.local, shape, like, **inputs)
    return out


def _gather(part: Array, layout: Layout, out: Array | None = None) -> Array:
    everything = ((0, layout.shape[layout.axis]),)
    return fetch(part, layout, (everything,) * layout.n_pes, out)


def _checked(obj: Any) -> Array:
    array = as_array(obj)
    if array.dtype.hasobject:
        raise TypeError(f"dtype {array.dtype} holds Python objects, which cannot move between PEs")
    return array


def _check_split(obj: Any, axis: int, team: object, device: str | None) -> tuple[Array, int, str]:
    if team is not None:
        raise ValueError(f"arrays are split over all PEs: team must be None, not {team!r}")
    if device not in (None, "cpu", "cuda", "auto"):
        raise ValueError(f"device must be 'cpu', 'cuda' or 'auto', not {device!r}")
    array = _checked(obj)
    return array, normalize_axis_index(axis, array.ndim), device or device_of(array)
