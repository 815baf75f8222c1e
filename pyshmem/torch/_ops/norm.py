"""Norms whose statistics span ranks. Each is a batch norm of some view, and only moments and sums travel."""

import math
import operator
from typing import Any, SupportsFloat, SupportsIndex, cast

import torch
from torch import Tensor
from torch.nn import functional

import pyshmem as shmem
from pyshmem.torch._ops.rows import empty_result, memory_format, take_whole, with_rows
from pyshmem.torch._ops.split import (
    AnyTeam,
    Sizes,
    Split,
    agreed,
    axis_of,
    check_alike,
    collective,
    collective_operator,
    split_of,
    team_numbered,
)


@collective
def batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: SupportsFloat = 0.1,
    eps: SupportsFloat = 1e-5,
    *,
    dim: SupportsIndex = 2,
    team: AnyTeam = None,
    sizes: Sizes = None,
) -> Tensor:
    """Normalises each channel of a tensor that is split along `dim`, by the whole tensor's statistics.

    The other arguments are those of `torch.nn.functional.batch_norm`.

    Collective. If `x` is split by channel, a rank updates only its own channels' running statistics.
    """
    split = split_of(x, dim, team, sizes)
    return batch_norm_of_split(
        x,
        running_mean,
        running_var,
        weight,
        bias,
        training,
        cast(float, momentum),
        cast(float, eps),
        split=split,
    )


@collective
def group_norm(
    x: Tensor,
    num_groups: SupportsIndex,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: SupportsFloat = 1e-5,
    *,
    dim: SupportsIndex = 2,
    team: AnyTeam = None,
    sizes: Sizes = None,
) -> Tensor:
    """Normalises each sample's groups of channels, in a tensor that is split along `dim`. Collective.

    The other arguments are those of `torch.nn.functional.group_norm`.
    """
    split = split_of(x, dim, team, sizes)
    return group_norm_of_split(x, operator.index(num_groups), weight, bias, cast(float, eps), split=split)


@collective
def layer_norm(
    x: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    eps: SupportsFloat = 1e-5,
    *,
    dim: SupportsIndex = -2,
    team: AnyTeam = None,
    sizes: Sizes = None,
) -> Tensor:
    """Normalises the last axis by its mean and variance. Collective if that is `dim`, the split axis.

    `scale` and `bias` are whole, and may be float32 beside a 16-bit `x`.
    """
    return _row_norm(x, scale, bias, cast(float, eps), True, dim, team, sizes)


@collective
def rms_norm(
    x: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    eps: SupportsFloat = 1e-5,
    *,
    dim: SupportsIndex = -2,
    team: AnyTeam = None,
    sizes: Sizes = None,
) -> Tensor:
    """Divides the last axis by the root of its mean square. Collective if that is `dim`, the split axis.

    `scale` and `bias` are whole, and may be float32 beside a 16-bit `x`.
    """
    return _row_norm(x, scale, bias, cast(float, eps), False, dim, team, sizes)


def batch_norm_of_split(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    split: Split,
) -> Tensor:
    whole = _whole_shape(x, split)
    _check_vectors(x, whole[1], running_mean=running_mean, running_var=running_var, weight=weight, bias=bias)
    count = math.prod(whole) // max(whole[1], 1)
    if training and count == 1:
        raise ValueError(f"training needs more than one value for each channel, but x has shape {whole}")
    if not training and (running_mean is None or running_var is None):
        raise ValueError("without training, batch_norm needs running_mean and running_var")
    vectors = [running_mean, running_var, weight, bias]
    if split.dim == 1:
        vectors = [split.own_share(vector, 0) for vector in vectors]
    if split.dim == 1 or len(split.sizes) == 1 or not training or not count:
        if not x.numel():
            return empty_result(tuple(x.shape), x, *vectors[2:]).to(x.dtype)
        options = training, momentum, eps, torch.backends.cudnn.enabled
        return torch.batch_norm(x, *vectors[2:], *vectors[:2], *options)
    y, mean, variance = standardize(x, weight, bias, split.team, split.dim, split.sizes, count, eps, True)
    with torch.no_grad():
        for running, now in ((running_mean, mean), (running_var, variance * (count / (count - 1)))):
            if running is not None:
                running.lerp_(now.to(running.dtype), momentum)
    return y


def group_norm_of_split(
    x: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    split: Split,
) -> Tensor:
    whole = _whole_shape(x, split)
    _check_vectors(x, whole[1], weight=weight, bias=bias)
    if num_groups < 1 or whole[1] % num_groups:
        raise ValueError(f"num_groups={num_groups} does not divide the {whole[1]} channels of x")
    if split.dim < 2 or len(split.sizes) == 1:
        wide = (take_whole(x, split) if split.dim == 1 else x).to(_wide(x))
        y = torch.group_norm(wide, num_groups, _widened(weight, x), _widened(bias, x), eps).to(x.dtype)
        return y.narrow(1, split.own[0], x.shape[1]) if split.dim == 1 else y
    count = math.prod(whole[1:]) // num_groups
    y = _standardize_rows(x, len(x) * num_groups, split, count, eps, True)
    return _affine(y, weight, bias, [-1] + [1] * (x.ndim - 2)).to(x.dtype)


def _row_norm(
    x: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    eps: float,
    centres: bool,
    dim: SupportsIndex,
    team: AnyTeam,
    sizes: Sizes,
) -> Tensor:
    split = split_of(x, dim, team, sizes) if axis_of(x, dim) == x.ndim - 1 else None
    width = sum(split.sizes) if split else x.shape[-1]
    _check_vectors(x, width, scale=scale, bias=bias)
    if split and len(split.sizes) > 1:
        y = _standardize_rows(x, math.prod(x.shape[:-1]), split, width, eps, centres)
        return _affine(y, split.own_share(scale, 0), split.own_share(bias, 0), [-1]).to(x.dtype)
    same = all(vector is None or vector.dtype == x.dtype for vector in (scale, bias))
    if centres and same:
        return functional.layer_norm(x, [width], scale, bias, eps)
    if same and bias is None:
        return functional.rms_norm(x, [width], scale, eps)
    normalise = functional.layer_norm if centres else functional.rms_norm
    return _affine(normalise(x.to(_wide(x)), [width], eps=eps), scale, bias, [-1]).to(x.dtype)


def _standardize_rows(x: Tensor, rows: int, split: Split, count: int, eps: float, centres: bool) -> Tensor:
    """The result is wide, so that a 16-bit one is rounded only after its scale and bias."""
    view = x.to(_wide(x)).reshape(1, rows, x.numel() // max(rows, 1))
    return standardize(view, None, None, split.team, 2, split.sizes, count, eps, centres)[0].view(x.shape)


def _affine(y: Tensor, scale: Tensor | None, bias: Tensor | None, shape: list[int]) -> Tensor:
    y = y if scale is None else y * scale.view([len(scale), *shape[1:]])
    return y if bias is None else y + bias.view([len(bias), *shape[1:]])


def _wide(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _widened(vector: Tensor | None, x: Tensor) -> Tensor | None:
    return None if vector is None else vector.to(_wide(x))


def _whole_shape(x: Tensor, split: Split) -> tuple[int, ...]:
    if x.ndim < 2:
        raise ValueError(f"x must be [batch, channels, ...], but has shape {tuple(x.shape)}")
    return split.whole_shape(x)


def _check_vectors(x: Tensor, length: int, **vectors: Tensor | None) -> None:
    check_alike(x=x)
    for role, vector in vectors.items():
        if vector is not None and vector.shape != (length,):
            raise ValueError(f"{role} has shape {tuple(vector.shape)}, but must have {length} entries")
        if vector is not None and (vector.dtype not in (x.dtype, _wide(x)) or vector.device != x.device):
            raise TypeError(f"x is {x.dtype} on {x.device}, but {role} is {vector.dtype} on {vector.device}")


def _normalise(
    x: Tensor, mean: Tensor, variance: Tensor, scale: Tensor | None, shift: Tensor | None, eps: float
) -> Tensor:
    if not x.numel():
        return with_rows(x, 0, len(x))
    y = torch.native_batch_norm(x, _widened(scale, x), _widened(shift, x), mean, variance, False, 0.0, eps)[0]
    return y.contiguous(memory_format=memory_format(x))


@collective_operator("standardize")
def standardize(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    team: int,
    dim: int,
    sizes: list[int],
    count: int,
    eps: float,
    centres: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """A batch norm of channels with `count` values over all ranks. Also returns means and variances."""
    channels = x.shape[1]
    results: list[Tensor] = []
    with agreed(
        "a norm", team, x, dim, (sizes, count, eps, centres), results, weight=weight, bias=bias
    ) as members:
        own = x.new_zeros(3, channels, dtype=_wide(x))
        if x.numel():
            # Running statistics, although unused, make PyTorch keep those of a 16-bit tensor in float32.
            own[0], own[1] = torch.batch_norm_update_stats(x, own[0].clone(), own[1].clone(), 0.0)
            own[2].fill_(x.numel() / channels / count)
        gathered = own.new_empty(len(sizes), 3, channels)
        shmem.fcollect(gathered, own, team=members)
        means, variances, shares = gathered.unbind(1)
        mean = (means * shares).sum(0) if centres else torch.zeros_like(own[0])
        variance = ((variances + (means - mean).square()) * shares).sum(0)
        results += _normalise(x, mean, variance, weight, bias, eps), mean, variance
    return results[0], mean, variance


@collective_operator("standardize_backward")
def standardize_backward(
    dy: Tensor,
    x: Tensor,
    weight: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    team: int,
    dim: int,
    sizes: list[int],
    count: int,
    eps: float,
    centres: bool,
) -> tuple[Tensor, Tensor]:
    """Returns the gradient of `x`, and this rank's shares of the weight's and the bias's."""
    results: list[Tensor] = []
    with agreed(
        "the backward pass of a norm", team, x, dim, (sizes, count, eps, centres), results
    ) as members:
        inverse, own = (variance + eps).rsqrt(), mean.new_zeros(2, len(mean))
        gain = inverse if weight is None else inverse * weight
        if x.numel():
            arguments = torch.ones_like(mean), None, None, mean, inverse, True, eps, [False, True, True]
            _, own[0], own[1] = torch.ops.aten.native_batch_norm_backward(dy, x, *arguments)
        total = torch.empty_like(own)
        shmem.sum_reduce(total, own, team=members)
        scale, shift = total * (-gain / count)
        dx = _normalise(x, mean, variance, scale, shift if centres else None, eps)
        results += dx.addcmul_(dy, gain.view(len(gain), *[1] * (x.ndim - 2))), own
    return dx, own


@standardize.register_fake
def _(x: Tensor, *_: Any) -> Any:
    return with_rows(x, 0, len(x)), *(x.new_empty(x.shape[1], dtype=_wide(x)) for _ in range(2))


@standardize_backward.register_fake
def _(dy: Tensor, x: Tensor, weight: Any, mean: Tensor, *_: Any) -> Any:
    return with_rows(x, 0, len(x)), mean.new_empty(2, len(mean))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:2], *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.arguments, ctx.team = inputs[3:], team_numbered(inputs[3])


def _backward(ctx: Any, dy: Tensor, *_: Tensor) -> tuple[Any, ...]:
    dx, shares = standardize_backward(dy, *ctx.saved_tensors, *ctx.arguments)
    vectors = [shares[i] if ctx.needs_input_grad[1 + i] else None for i in range(2)]
    return dx, *vectors, *[None] * len(ctx.arguments)


standardize.register_autograd(_backward, setup_context=_save)
