"""Convolution of a split tensor. PyTorch's own kernels do the arithmetic."""

import functools
import operator
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, SupportsIndex

import torch
from torch import Tensor

from pyshmem.ops._cache import plan_cache
from pyshmem.ops._layout import Interval, replaced
from pyshmem.ops._window import stencil_plan
from pyshmem.ops._window.geometry import Window, check_shapes
from pyshmem.torch._ops.rows import (
    assemble,
    disassemble,
    empty_result,
    memory_format,
    parts_of,
    take_whole,
    with_rows,
)
from pyshmem.torch._ops.split import (
    AnyTeam,
    Sizes,
    Split,
    agreed,
    autocast,
    check_alike,
    collective,
    collective_operator,
    even_sizes,
    split_of,
    team_numbered,
)
from pyshmem.torch._ops.transfers import RowPlan, moving, plan_rows
from pyshmem.torch._ops.windows import Integers, output_sizes, rows_of, windows_of


@collective
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Integers = 1,
    padding: Integers | Literal["same", "valid"] = 0,
    dilation: Integers = 1,
    groups: SupportsIndex = 1,
    *,
    dim: SupportsIndex = 2,
    team: AnyTeam = None,
    sizes: Sizes = None,
) -> Tensor:
    """Convolves a tensor that is split along `dim`, over 1, 2 or 3 spatial axes. Collective.

    The other arguments are those of `torch.nn.functional.conv2d`.

    Along a spatial axis, an output goes to the rank that holds the middle of its window. If `x` is split by
    channel, the result is split evenly by filter.
    """
    split = split_of(x, dim, team, sizes)
    return conv_of_split(x, weight, bias, stride, padding, dilation, operator.index(groups), split=split)[0]


def conv_of_split(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Integers = 1,
    padding: Integers | str = 0,
    dilation: Integers = 1,
    groups: int = 1,
    *,
    split: Split,
) -> tuple[Tensor, list[int]]:
    """Also returns the lengths of the result's parts."""
    whole = split.whole_shape(x)
    check_shapes(whole, tuple(weight.shape), None if bias is None else tuple(bias.shape), groups)
    x, weight, bias = autocast(x, weight, bias)
    check_alike(x=x, weight=weight, bias=bias)
    kernel = tuple(weight.shape[2:])
    windows = [Window(*each) for each in windows_of(whole, kernel, stride, padding, dilation, False)]
    sizes = output_sizes(windows[split.dim - 2], split.sizes) if split.dim > 1 else split.sizes
    spans_ranks = split.dim > 1 and len(sizes) > 1
    for axis, window in enumerate(windows, start=2):  # PyTorch's kernels pad both ends alike.
        if window.after > window.before and not (spans_ranks and axis == split.dim):
            x = torch.nn.functional.pad(x, [0, 0] * (x.ndim - 1 - axis) + [0, window.after - window.before])
            windows[axis - 2] = window._replace(after=window.before)
    if spans_ranks:
        fields = [field for window in windows for field in window]
        return conv_forward(x, weight, bias, split.team, split.dim, split.sizes, fields, groups)[0], sizes
    if split.dim != 1:
        return _convolve(x, weight, bias, windows, groups), sizes
    sizes = even_sizes(len(weight), len(sizes))
    filters = parts_of(sizes)[split.rank]
    return _some_filters(take_whole(x, split), weight, bias, windows, groups, filters), sizes


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, windows: list[Window], groups: int) -> Tensor:
    return torch.convolution(x, weight, bias, *_attributes(windows, groups))


def _attributes(windows: list[Window], groups: int) -> tuple[Any, ...]:
    strides, pads = [w.stride for w in windows], [w.before for w in windows]
    return strides, pads, [w.dilation for w in windows], False, [0] * len(windows), groups


def _some_filters(
    x: Tensor, weight: Tensor, bias: Tensor | None, windows: list[Window], groups: int, filters: Interval
) -> Tensor:
    start, stop = filters
    if start == stop:
        lengths = [w.outputs(n) for w, n in zip(windows, x.shape[2:], strict=True)]
        return empty_result((len(x), 0, *lengths), x, weight, bias)
    each, channels = len(weight) // groups, weight.shape[1]
    first, last = start // each, -(-stop // each)  # the groups that have them
    taken = slice(start, stop) if last - first == 1 else slice(first * each, last * each)
    y = _convolve(
        x[:, first * channels : last * channels],
        weight[taken],
        None if bias is None else bias[taken],
        windows,
        last - first,
    )
    return y[:, start - taken.start : stop - taken.start]


class _Plan(NamedTuple):
    """A rank convolves its own part while the halos travel, and then computes its edges again.

    The edges are of one length, so that they can be stacked as one batch.
    """

    rows: RowPlan
    shape: tuple[int, ...]  # of the result's spatial axes
    interior: list[Window] | None  # for its own part; None if one edge covers everything
    unpadded: list[Window]  # for an edge, whose rows include its padding
    edges: list[tuple[Interval, Interval]]  # each one's outputs, and its rows among those that the rank wants


def _plan_for(x: Tensor, team: int, dim: int, sizes: list[int], fields: list[int]) -> _Plan:
    is_large = bool(x.numel() * x.itemsize >= stencil_plan.MIN_OVERLAPPED_BYTES)
    shape, lengths = tuple(map(int, x.shape[2:])), tuple(map(int, sizes))
    return _plan(shape, dim - 2, lengths, tuple(map(int, fields)), is_large, team_numbered(team).my_pe())


@plan_cache
def _plan(
    shape: tuple[int, ...],
    axis: int,
    sizes: tuple[int, ...],
    fields: tuple[int, ...],
    is_large: bool,
    rank: int,
) -> _Plan:
    width = len(Window._fields)
    windows = [Window(*fields[at : at + width]) for at in range(0, len(fields), width)]
    window, outputs = windows[axis], parts_of(output_sizes(windows[axis], sizes))
    rows = plan_rows(sizes, tuple(rows_of(window, part) for part in outputs), False, rank)
    (start, stop), count = parts_of(list(sizes))[rank], outputs[rank][1] - outputs[rank][0]

    def padded_by(pad: int) -> list[Window]:
        return [*windows[:axis], window._replace(before=pad, after=pad), *windows[axis + 1 :]]

    pad = window.before + start - outputs[rank][0] * window.stride
    leading = -(-pad // window.stride) if start else 0
    trailing = (
        min((stop - start + pad - window.extent) // window.stride + 1, count) if stop < sum(sizes) else count
    )
    fits = start < stop and count > 0 and pad >= 0 and padded_by(pad)[axis].outputs(stop - start) == count
    overlaps = fits and 2 * (trailing - leading) >= count and (is_large or trailing - leading == count)
    length = max(leading, count - trailing) if overlaps else count
    firsts = [0] * (leading > 0) + [count - length] * (trailing < count) if overlaps else [0] * (count > 0)
    edges = [(first, first + length) for first in firsts]
    return _Plan(
        rows,
        replaced(tuple(w.outputs(n) for w, n in zip(windows, shape, strict=True)), axis, count),
        padded_by(pad) if overlaps else None,
        padded_by(0),
        [(edge, rows_of(padded_by(0)[axis], edge)) for edge in edges],
    )


def _empty_output(x: Tensor, weight: Tensor, plan: _Plan) -> Tensor:
    shape = (len(x), len(weight), *plan.shape)
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=memory_format(x, weight))


def _stacked_edges(plan: _Plan, dim: int, x: Tensor, own: Tensor | None, halo: Tensor) -> Tensor:
    """The rows that the edges read."""
    start, stop = plan.edges[0][1]
    shape = replaced((len(plan.edges) * x.shape[0], *x.shape[1:]), dim, stop - start)
    stack = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=memory_format(x))
    for (_, rows), edge in _by_edge(plan, stack):
        assemble(plan.rows, rows, dim, own, halo, edge)
    return stack


def _by_edge(plan: _Plan, stack: Tensor) -> Iterator[tuple[tuple[Interval, Interval], Tensor]]:
    count = len(plan.edges)
    return zip(plan.edges, stack.tensor_split(count) if count > 1 else [stack], strict=True)


@collective_operator("conv")
def conv_forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    team: int,
    dim: int,
    sizes: list[int],
    fields: list[int],
    groups: int,
) -> tuple[Tensor, Tensor]:
    """Also returns the halo rows, with the split axis first, for the backward pass."""
    plan = _plan_for(x, team, dim, sizes, fields)
    results: list[Tensor] = []
    details = sizes, tuple(weight.shape), fields, groups
    with agreed("conv", team, x, dim, details, results, weight=weight, bias=bias) as members:
        transfer, halo = plan.rows.fetch(x, dim)
        with moving(members, transfer):
            if plan.interior:
                y = _convolve(x, weight, bias, plan.interior, groups)
            elif not plan.edges:
                y = _empty_output(x, weight, plan)
        if plan.edges:
            edges = _convolve(_stacked_edges(plan, dim, x, x, halo), weight, bias, plan.unpadded, groups)
            if plan.interior:
                for ((start, stop), _), edge in _by_edge(plan, edges):
                    y.narrow(dim, start, stop - start).copy_(edge)
            else:
                y = edges
        results.append(y.contiguous(memory_format=memory_format(x, weight)))
    return results[0], transfer.inbox


@collective_operator("conv_backward")
def conv_backward(
    dy: Tensor,
    x: Tensor,
    halo: Tensor,
    weight: Tensor,
    team: int,
    dim: int,
    sizes: list[int],
    fields: list[int],
    groups: int,
    wanted: list[bool],
) -> tuple[Tensor, Tensor, Tensor]:
    """A convolution is linear. So the interior's pass, with its zeros in place of the halos, gives all that
    passes through this rank's own rows, and the edges' passes, with zeros in place of those, give the rest.
    """
    plan = _plan_for(x, team, dim, sizes, fields)
    results: list[Tensor] = []
    halo = halo.movedim(0, dim)

    def backward(dy: Tensor, x: Tensor, windows: list[Window], mask: list[bool]) -> list[Any]:
        attributes = _attributes(windows, groups)
        return list(torch.ops.aten.convolution_backward(dy, x, weight, [len(weight)], *attributes, mask))

    details = sizes, tuple(weight.shape), fields, groups, wanted
    with agreed("the backward pass of conv", team, x, dim, details, results) as members:
        own = None if plan.interior else x
        dx, dhalo = torch.zeros_like(x) if wanted[0] and own is not None else None, torch.zeros_like(halo)
        shares = []
        if plan.edges:
            dedges = [dy.narrow(dim, start, stop - start) for (start, stop), _ in plan.edges]
            stacks = (
                torch.cat(dedges) if len(dedges) > 1 else dedges[0],
                _stacked_edges(plan, dim, x, own, halo),
            )
            shares.append(backward(*stacks, plan.unpadded, [*wanted[:2], wanted[2] and not plan.interior]))
            for (_, rows), gradient in _by_edge(plan, shares[0][0]) if wanted[0] else ():
                disassemble(plan.rows, rows, dim, dx, dhalo, gradient)
        transfers = [plan.rows.send_back(dhalo, dim)] if wanted[0] else []
        with moving(members, *transfers):
            if plan.interior:
                shares.append(backward(dy, x, plan.interior, wanted))
                dx = shares[-1][0]
        for transfer in transfers:
            plan.rows.add_returned(dx, dim, transfer)
        shares = shares or [[None, torch.zeros_like(weight), weight.new_zeros(len(weight))]]
        dweight = functools.reduce(torch.add, [share[1] for share in shares]) if wanted[1] else None
        dbias = shares[-1][2] if wanted[2] else None
        for gradient, like in ((dx if wanted[0] else None, x), (dweight, weight), (dbias, dbias)):
            order = torch.contiguous_format if like is None else memory_format(like)
            results.append(x.new_empty(0) if gradient is None else gradient.contiguous(memory_format=order))
    return results[0], results[1], results[2]


@conv_forward.register_fake
def _(x: Tensor, weight: Tensor, bias: Any, team: int, dim: int, sizes: Any, fields: Any, groups: int) -> Any:
    plan = _plan_for(x, team, dim, sizes, fields)
    return _empty_output(x, weight, plan), x.new_empty(plan.rows.fetched, *x.movedim(dim, 0).shape[1:])


@conv_backward.register_fake
def _(dy: Tensor, x: Tensor, halo: Tensor, weight: Tensor, *arguments: Any) -> Any:
    gradients = with_rows(x, 0, len(x)), with_rows(weight, 0, len(weight)), x.new_empty(len(weight))
    return tuple(g if wanted else x.new_empty(0) for g, wanted in zip(gradients, arguments[-1], strict=True))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(inputs[0], output[1], inputs[1])
    ctx.mark_non_differentiable(output[1])
    ctx.arguments, ctx.team = inputs[3:], team_numbered(inputs[3])


def _backward(ctx: Any, dy: Tensor, _dhalo: Tensor) -> tuple[Any, ...]:
    wanted = list(ctx.needs_input_grad[:3])
    gradients = conv_backward(dy, *ctx.saved_tensors, *ctx.arguments, wanted)
    given = [gradient if want else None for gradient, want in zip(gradients, wanted, strict=True)]
    return *given, *[None] * len(ctx.arguments)


conv_forward.register_autograd(_backward, setup_context=_save)
