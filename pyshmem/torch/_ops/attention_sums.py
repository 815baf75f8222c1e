"""Attention's result and gradients, as they grow by the tiles' shares. Tensors have the heads first.

A first share that has all the tokens is not copied. A second joins it in its own dtype, which rounds no more
often than a wide sum would. From the third on, the sum is wide.
"""

import math

import torch
from torch import Tensor

from pyshmem.ops._layout import Interval
from pyshmem.torch._ops.attention_kernels import Kernel
from pyshmem.torch._ops.attention_steps import TOKENS, Side, some_tokens
from pyshmem.torch._ops.transfers import Transfer

_NARROW_SHARES = 2


class Gradient:
    def __init__(self, operand: Tensor) -> None:
        self._operand, self._shares = operand, 0
        self._total: Tensor | None = None

    def tensor(self) -> Tensor:
        if self._total is None:
            self._total = _zeros(self._operand, self._operand.shape[3], self._operand.dtype)
        return self._total

    def add(self, tokens: Interval, share: Tensor) -> None:
        self._shares += 1
        if self._total is None and share.shape[TOKENS] == self._operand.shape[TOKENS]:
            self._total = share
        else:
            self._total = _widened(self.tensor(), share, self._shares)
            some_tokens(self._total, tokens).add_(share)


class Result:
    def __init__(self, kernel: Kernel, q: Tensor, v: Tensor) -> None:
        self._kernel, self._q, self._width, self._shares = kernel, q, v.shape[3], 0
        self._tensors: list[Tensor] | None = None

    def tensors(self) -> list[Tensor]:
        """With the log-sum-exp."""
        if self._tensors is None:
            y = _zeros(self._q, self._width, self._q.dtype)
            self._tensors = [y, y.new_full(y.shape[:3], -math.inf, dtype=_wide(y))]
        return self._tensors

    def add(self, tokens: Interval, share: Tensor, its_lse: Tensor) -> None:
        self._shares += 1
        if self._tensors is None and share.shape[TOKENS] == self._q.shape[TOKENS]:
            self._tensors = [share, its_lse]
        elif share.numel():
            y, lse = self.tensors()
            self._tensors = [y := _widened(y, share, self._shares), lse]
            self._kernel.blend(some_tokens(y, tokens), some_tokens(lse, tokens), share, its_lse)

    def add_returned(self, queries: Side, transfers: list[Transfer]) -> None:
        if plan := queries.plan:
            for (rows, y), (_, lse) in zip(*(plan.returned(each, TOKENS) for each in transfers), strict=True):
                self.add(rows, y, lse)


def _wide(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _widened(total: Tensor, share: Tensor, shares: int) -> Tensor:
    return total.to(_wide(total)) if shares > _NARROW_SHARES or share.dtype != total.dtype else total


def _zeros(like: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    return like.new_zeros(len(like), like.shape[2], like.shape[1], width, dtype=dtype).transpose(1, 2)
