"""A linear layer on a split tensor."""

from typing import SupportsIndex

import torch
from torch import Tensor

from pyshmem.torch._ops.rows import take_whole
from pyshmem.torch._ops.split import (
    AnyTeam,
    Sizes,
    autocast,
    axis_of,
    check_alike,
    collective,
    even_sizes,
    split_of,
)


@collective
def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    dim: SupportsIndex = -2,
    team: AnyTeam = None,
    sizes: Sizes = None,
) -> Tensor:
    """A dense layer, `x @ weight.T + bias`, of a tensor that is split along `dim`.

    If that is the last axis, the call is collective, and the result is split evenly by feature. Otherwise
    nothing travels.
    """
    if axis_of(x, dim) < x.ndim - 1:
        return torch.nn.functional.linear(x, weight, bias)
    split = split_of(x, dim, team, sizes)
    if weight.ndim != 2 or weight.shape[1] != sum(split.sizes):
        raise ValueError(
            f"weight of shape {tuple(weight.shape)} does not fit x's {sum(split.sizes)} features"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias has shape {tuple(bias.shape)}, but weight has {len(weight)} rows")
    x, weight, bias = autocast(x, weight, bias)
    check_alike(x=x, weight=weight, bias=bias)
    features = split._replace(sizes=even_sizes(len(weight), len(split.sizes)))
    return torch.nn.functional.linear(
        take_whole(x, split), features.own_share(weight, 0), features.own_share(bias, 0)
    )
