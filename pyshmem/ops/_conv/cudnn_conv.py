"""One PE's convolution by cuDNN: adapts the geometry, chooses an engine once, and runs it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice, pairwise

import numpy

from pyshmem._cuda.capture import capturing, keep
from pyshmem.ops._cache import plan_cache
from pyshmem.ops._conv.cudnn_engines import ALIGNMENT, Engine, Problem, engines
from pyshmem.ops._conv.kernels import add_bias
from pyshmem.ops._layout import Shape, along
from pyshmem.ops._local.arrays import Array, empty
from pyshmem.ops._local.scratch import dense, dense_output
from pyshmem.ops._vendor import cudnn
from pyshmem.ops._window.geometry import Window

_MAX_ELEMENTS = 2**31 - 1  # in a tensor: engines may index with 32 bits
_LARGE_OUTPUTS, _LARGE_PRODUCTS = 1 << 22, 1 << 30  # Below both, cuDNN's first choice is not timed.
_TIMED_ENGINES = 10
_SLOW_RATIO = 5  # An engine that takes this many times as long as the best counts as slow.
_BYTE = numpy.dtype(numpy.uint8)

_variant_pack = plan_cache(cudnn.variant_pack)


@dataclass
class _EngineChoice:
    made: bool = False
    engine: Engine | None = None


def convolve(
    y: Array,
    x: Array,
    weight: Array,
    bias: Array | None,
    windows: tuple[Window, ...],
    tf32: bool,
    channels_last: bool,
) -> bool:
    """Fill ``y``, or return False if cuDNN cannot. Arrays are copied unless they are dense and aligned."""
    if (fitted := fit_geometry(y.shape, x.shape, windows)) is None:
        return False
    crop, windows = fitted
    x = x[crop] if crop else x
    if max(y.size, x.size) > _MAX_ELEMENTS:
        return y.size > y.shape[1] and all(
            convolve(y_half, x_half, weight, bias, shifted, tf32, channels_last)
            for y_half, x_half, shifted in _halves(y, x, windows)
        )
    with dense_output(y, channels_last, ALIGNMENT) as target:
        arrays = [
            target,
            dense(x, "cuda", channels_last, ALIGNMENT),
            dense(weight, "cuda", channels_last, ALIGNMENT),
        ]
        if bias is not None:
            arrays.append(dense(bias, "cuda", False, ALIGNMENT))
        return _convolve_dense(arrays, windows, tf32, channels_last)


def _halves(
    y: Array, x: Array, windows: tuple[Window, ...]
) -> Iterator[tuple[Array, Array, tuple[Window, ...]]]:
    """Splits ``y`` on its outermost axis that can be split, channels aside."""
    axis = next(axis for axis, length in enumerate(y.shape) if axis != 1 and length > 1)
    middle = y.shape[axis] // 2
    for start, stop in ((0, middle), (middle, y.shape[axis])):
        half = along(axis, (start, stop))
        shifted = tuple(
            w._replace(before=w.before - start * w.stride) if spatial == axis else w
            for spatial, w in enumerate(windows, start=2)
        )
        yield y[half], x if axis else x[half], shifted


def _convolve_dense(
    arrays: list[Array], windows: tuple[Window, ...], tf32: bool, channels_last: bool
) -> bool:
    """``arrays`` are y, x, the weight and perhaps the bias."""
    y, x, weight, *bias = arrays
    problem = Problem(y.shape, x.shape, weight.shape, windows, x.dtype, channels_last, tf32, y.data.device_id)

    choice = _engine_choice(problem, bool(bias))
    if not choice.made:
        choice.engine, choice.made = _choose(problem, arrays), True
    if choice.engine is None:
        return False
    engine = keep(choice.engine)
    _run(engine, arrays, empty((engine.workspace,), _BYTE, "cuda") if engine.workspace else None)
    return True


@plan_cache
def fit_geometry(
    y: Shape, x: Shape, windows: tuple[Window, ...]
) -> tuple[tuple[slice, ...], tuple[Window, ...]] | None:
    """A crop of ``x``, and windows whose padding then gives exactly ``y``'s shape.

    The crop is an empty tuple if all of ``x`` is kept. Returns None if some window lies wholly in the
    padding.
    """
    crop, fitted = [slice(0, size) for size in x[:2]], []
    for outputs, inputs, w in zip(y[2:], x[2:], windows, strict=True):
        start, before = max(-w.before, 0), max(w.before, 0)
        end = (outputs - 1) * w.stride - w.before + w.extent  # of the last window
        stop = inputs if inputs < end + w.stride else end
        # Extra padding of less than a stride adds no output, and most engines need symmetric padding.
        min_after = end - stop
        after = before if min_after <= before < min_after + w.stride else max(min_after, 0)
        if start >= stop or max(before, after) >= w.extent:
            return None
        crop.append(slice(start, stop))
        fitted.append(w._replace(before=before, after=after))
    return () if crop == [slice(0, size) for size in x] else tuple(crop), tuple(fitted)


@plan_cache
def _engine_choice(problem: Problem, biased: bool) -> _EngineChoice:
    return _EngineChoice()


def _choose(problem: Problem, arrays: list[Array]) -> Engine | None:
    fusions = (True, False) if len(arrays) == 4 else (False,)
    outputs = math.prod(problem.y)
    if outputs < _LARGE_OUTPUTS and outputs * math.prod(problem.weight[1:]) < _LARGE_PRODUCTS:
        # Adding the bias afterwards rounds twice. In 16 bits that is only worth it for a large problem.
        kinds = fusions[:1] if problem.dtype.itemsize == 2 else fusions
        return next((engine for fused in kinds for engine in engines(problem, fused)), None)
    lists = [list(islice(engines(problem, fused), _TIMED_ENGINES)) for fused in fusions]
    if sum(map(len, lists)) < 2 or capturing():
        return next(chain(*lists), None)
    return _fastest(lists, arrays)


def _fastest(lists: list[list[Engine]], arrays: list[Array]) -> Engine:
    """The first engine, in cuDNN's order, that no other beats in every round.

    Where other work on the GPU makes the times erratic, cuDNN's first choice therefore stands.
    """
    workspace = empty((max(engine.workspace for engine in chain(*lists)),), _BYTE, "cuda")
    first_times: dict[Engine, float] = {}

    def is_slow(engine: Engine) -> bool:
        return first_times[engine] > _SLOW_RATIO * min(first_times.values())

    for engines_in_order in lists:
        slow = 0
        for engine in engines_in_order:
            (first_times[engine],) = _times([engine], arrays, workspace)
            slow += is_slow(engine)
            if slow == 2:  # The last candidates can take 50 times as long, but the best may follow one.
                break
    leaders = [each[0] for each in lists if each]
    candidates = [engine for engine in first_times if engine in leaders or not is_slow(engine)]
    there_and_back = candidates + candidates[::-1]  # The clock drifts under load.
    times = numpy.reshape(_times(there_and_back * 2, arrays, workspace), (4, -1))
    times[1::2] = times[1::2, ::-1]
    is_beaten = (times[:, :, None] < times[:, None, :]).all(axis=0).any(axis=0)
    return candidates[is_beaten.argmin()]


def _times(order: list[Engine], arrays: list[Array], workspace: Array) -> list[float]:
    import cupy

    events = [cupy.cuda.Event() for _ in range(len(order) + 1)]
    # An extra first run loads its kernels, and keeps the GPU busy while the rest are queued.
    for engine, event in zip([order[0], *order], events, strict=True):
        _run(engine, arrays, workspace)
        event.record()
    events[-1].synchronize()
    return [cupy.cuda.get_elapsed_time(*pair) for pair in pairwise(events)]


def _run(engine: Engine, arrays: list[Array], workspace: Array | None) -> None:
    import cupy

    y, _, _, *bias = arrays
    addresses = tuple([array.data.ptr for array in arrays[: 4 if engine.fused else 3]])
    variant_pack = _variant_pack(addresses, 0 if workspace is None else workspace.data.ptr)
    cudnn.handle(y.data.device_id).execute(engine.plan, variant_pack, cupy.cuda.get_current_stream().ptr)
    if bias and not engine.fused:
        add_bias(y, *bias)
