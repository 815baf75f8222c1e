"""Arrays that are split over the PEs of a team along one axis."""

import operator
from itertools import accumulate
from typing import Any, SupportsIndex, cast

import numpy
from numpy.lib.array_utils import normalize_axis_index

from pyshmem import _core
from pyshmem._api import query
from pyshmem._api.arrays import resolve_device
from pyshmem._api.teams import TEAM_WORLD, Team, require_team
from pyshmem._base.entry import entry
from pyshmem._base.observers import operation
from pyshmem._base.operands import as_array
from pyshmem._base.tensors import is_tensor
from pyshmem._base.types import Device, DeviceOrAuto
from pyshmem._cuda.gpu import gpu_decided, why_no_gpu
from pyshmem._runtime.job import checking_arguments
from pyshmem.ops._cache import plan_cache
from pyshmem.ops._exchange.exchange import Exchange
from pyshmem.ops._exchange.fetch import fetch_rows
from pyshmem.ops._layout import Interval, Layout, Shape, along, even_layout, replaced
from pyshmem.ops._local.arrays import (
    Array,
    DType,
    copied,
    device_of,
    is_channels_last,
    is_dense,
    output,
    to_device,
)
from pyshmem.ops._local.own_gpu import own_gpu_current, to_own_gpu
from pyshmem.ops._local.scratch import dense, dense_output
from pyshmem.ops._sharding.call import CollectiveCall, prepare_tensor, sharding_teams

_C_ORDER, _CHANNELS_LAST = 1, 2  # flags for the agreement, which ANDs them


class ShardedArray:
    """An array of which each PE of a team holds a slice. Make one with `shard` or `from_local`."""

    def __init__(self, local: Array, layout: Layout, team: Team, given: Any = None) -> None:
        self._local, self._layout, self._team = local, layout, team
        self._tensor = given if is_tensor(given) else None  # the tensor that `local` views
        self._on_gpu = device_of(local) == "cuda"

    @property
    def local(self) -> Array:
        """This PE's part: an ordinary NumPy or CuPy array, C-contiguous or channels last."""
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
        """The team's PE ``p`` holds indices ``bounds[p]`` up to ``bounds[p + 1]`` of the split axis."""
        return self._layout.bounds

    @property
    def team(self) -> Team:
        """The PEs that hold it."""
        return self._team

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        dtype: DType = self._local.dtype
        return dtype

    @property
    def device(self) -> Device:
        """Where the parts are: ``"cpu"`` or ``"cuda"``."""
        return "cuda" if self._on_gpu else "cpu"

    @operation
    def gather(self, *, out: Any = None) -> Array:
        """Return the whole array on every PE. Collective."""
        with CollectiveCall("gather", self._team, self.device, x=self, out=out) as call:
            whole = output(out, self.shape, self._local, self._layout.channels_last, x=self._local)
            call.agree(repr(self), whole)
            return _rows_into(whole, self, self.axis, ((0, self.shape[self.axis]),) * call.n)

    @operation
    def reshard(self, axis: SupportsIndex, *, out: "ShardedArray | None" = None) -> "ShardedArray":
        """Return a copy that is split evenly along ``axis``, which may be the same one. Collective."""
        with CollectiveCall("reshard", self._team, self.device, x=self, out=out) as call:
            axis = normalize_axis_index(operator.index(axis), len(self.shape))
            layout = even_layout(self.shape, axis, call.n, self._layout.channels_last)
            result = sharded_output(out, layout, self, x=self)
            call.agree(f"{self}, axis={axis}", result.local)
            _rows_into(result.local, self, axis, layout.parts)
            return result

    @entry
    def with_local(self, array: Any) -> "ShardedArray":
        """Return an array that is split like this one, with ``array`` as this PE's part. Not collective.

        The dtype and the other axes may change, if they do on every PE. The order in memory stays, so a part
        in another is copied.
        """
        part = _checked_array(array)
        if part.ndim <= self.axis or part.shape[self.axis] != self._local.shape[self.axis]:
            raise ValueError(
                f"a part of shape {part.shape} cannot replace one of shape {self._local.shape}, "
                f"which is split on axis {self.axis}"
            )
        channels_last = self._layout.channels_last and part.ndim == len(self.shape)
        layout = Layout(
            replaced(part.shape, self.axis, self.bounds[-1]), self.axis, self.bounds, channels_last
        )
        with own_gpu_current():
            local = dense(to_own_gpu(part), device_of(part), channels_last)
        return ShardedArray(local, layout, self._team, array if local is part else None)

    def __array__(self, dtype: object = None, copy: object = None) -> Array:
        raise TypeError("a ShardedArray is not an ordinary array: use its .local or .gather()")

    def __repr__(self) -> str:
        # This is the same on every PE, so that operations can use it to compare their arguments.
        return _describe(self._layout, self.dtype, self.device)


@plan_cache
def _describe(layout: Layout, dtype: DType, device: str) -> str:
    shape, axis, bounds, channels_last = layout
    order = ", channels last" if channels_last else ""
    return f"ShardedArray(shape={shape}, dtype={dtype}, axis={axis}, bounds={bounds}, device={device}{order})"


@operation
def shard(
    array: Any, axis: SupportsIndex = 0, *, team: Team | None = None, device: DeviceOrAuto | None = None
) -> ShardedArray:
    """Split ``array`` evenly along ``axis``. Every PE passes the whole array and keeps a copy of its part.

    ``device`` is ``"cpu"``, ``"cuda"`` or ``"auto"``; by default the part stays where the array is.
    """
    team = TEAM_WORLD if team is None else require_team(team)
    with checking_arguments("shard", team._handle):
        whole, axis, device = _check_split(array, axis, team, device)
    channels_last = _agree_on_order(
        team, f"shard(shape={whole.shape}, dtype={whole.dtype}, axis={axis}, device={device})", whole
    )
    layout = even_layout(whole.shape, axis, team.n_pes(), channels_last)
    part = whole[along(axis, layout.parts[team.my_pe()])]
    device = resolve_device(device)
    with own_gpu_current():
        local = to_device(to_own_gpu(part), device, channels_last)
        return ShardedArray(copied(part, channels_last) if local is part else local, layout, team)


@operation
def from_local(
    part: Any, axis: SupportsIndex = 0, *, team: Team | None = None, device: DeviceOrAuto | None = None
) -> ShardedArray:
    """Join every PE's ``part`` along ``axis``, in PE order. Parts may have any length, zero too.

    Parts that are already on ``device``, and all C-contiguous or all channels last, are not copied.
    """
    given, team = part, TEAM_WORLD if team is None else require_team(team)
    with checking_arguments("from_local", team._handle):
        part, axis, device = _check_split(part, axis, team, device)
    pattern = ", ".join("*" if i == axis else str(length) for i, length in enumerate(part.shape))
    channels_last = _agree_on_order(
        team, f"from_local(shape=({pattern}), dtype={part.dtype}, device={device})", part
    )
    lengths = numpy.empty(team.n_pes(), numpy.int64)
    _core.fcollect(lengths, [part.shape[axis]], team=team)
    bounds = (0, *accumulate(lengths.tolist()))
    layout = Layout(replaced(part.shape, axis, bounds[-1]), axis, bounds, channels_last)
    device = resolve_device(device)
    with own_gpu_current():
        local = to_device(to_own_gpu(part), device, channels_last)
    return ShardedArray(local, layout, team, given if local is part else None)


def _agree_on_order(team: Team, description: str, array: Array) -> bool:
    """Returns whether the parts are to be channels last. A thin or empty part counts as both orders."""
    if team is not TEAM_WORLD:
        sharding_teams.get().add(team)
    orders = _C_ORDER * is_dense(array) + _CHANNELS_LAST * is_channels_last(array)
    return team._handle.agree(description, orders) == _CHANNELS_LAST


def _checked_array(obj: Any) -> Array:
    prepare_tensor("the array", obj)
    array = as_array(obj)
    if array.dtype.hasobject:
        raise TypeError(f"dtype {array.dtype} holds Python objects, which cannot move between PEs")
    return numpy.asarray(array) if isinstance(array, numpy.ndarray) else array


def _check_split(
    obj: Any, axis: SupportsIndex, team: Team, device: DeviceOrAuto | None
) -> tuple[Array, int, DeviceOrAuto]:
    if device not in (None, "cpu", "cuda", "auto"):
        raise ValueError(f"device must be 'cpu', 'cuda' or 'auto', not {device!r}")
    array = _checked_array(obj)
    device = device or cast(Device, device_of(array))
    if device != "cpu" and team.n_pes() < query.n_pes() and not gpu_decided():
        if device == "cuda" or not why_no_gpu():
            raise RuntimeError(
                "a job's first use of the GPU takes all its PEs, not a team: "
                "have them call pyshmem.device_ctx() first"
            )
        device = "cpu"
    return array, normalize_axis_index(operator.index(axis), array.ndim), device


def _rows_into(target: Array, x: ShardedArray, axis: int, rows: tuple[Interval, ...]) -> Array:
    with dense_output(target, x._layout.channels_last) as result:
        plan_rows(x._layout, x.dtype.itemsize, axis, rows).run(x.team, x.local, into=[result])
    return target


@plan_cache
def plan_rows(layout: Layout, itemsize: int, axis: int, rows: tuple[Interval, ...]) -> Exchange:
    return Exchange(fetch_rows(layout, itemsize, ([interval] for interval in rows), axis))


def check_sharded(**arguments: object) -> None:
    for name, value in arguments.items():
        if not isinstance(value, ShardedArray):
            raise TypeError(f"{name} must be a ShardedArray (see ops.shard), not {type(value).__name__}")


def sharded_output(
    out: ShardedArray | None, layout: Layout, like: ShardedArray, **inputs: Any
) -> ShardedArray:
    """The sharded array to write a result to: ``out``, once it is checked, or else a new one."""
    shape = layout.local_shape(like.team.my_pe())
    if out is None:
        return ShardedArray(output(None, shape, like.local, layout.channels_last), layout, like.team)
    check_sharded(out=out)
    if out.team is not like.team:
        raise ValueError(f"out is split over {out.team}, but the result over {like.team}")
    if out._layout[:3] != layout[:3]:
        wanted = "shape {}, axis {} and bounds {}"
        raise ValueError(
            f"out has {wanted.format(*out._layout)}, but the result has {wanted.format(*layout)}"
        )
    arrays = {name: x.local if isinstance(x, ShardedArray) else x for name, x in inputs.items()}
    output(out.local, shape, like.local, **arrays)
    return out
