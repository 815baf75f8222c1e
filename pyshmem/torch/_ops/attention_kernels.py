"""Attention within one tile.

Operands are [batch, heads, tokens, width], and a log-sum-exp is [batch, heads, tokens]. A backward pass takes
the result and the log-sum-exp over all tiles, and adds this tile's share to the gradients of q, k and v.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from pyshmem.ops._attention.arguments import Scoring
from pyshmem.ops._layout import Interval
from pyshmem.torch._ops import attention_mma
from pyshmem.torch._ops.attention_tiles import Tile, Visibility, key_spans

_aten = torch.ops.aten
_BLOCK_TOKENS = {"cpu": 256, "cuda": 1024}  # of the scores that are held at once
_MAX_FLASH_WIDTH = 192  # Wider heads have a backward pass on some GPUs only.
_MIN_CUDNN_TOKENS, _MAX_CUDNN_WIDTH = 1024, 128


class Kernel(Protocol):
    def tiles(self, queries: Interval, keys: Interval) -> Iterable[Tile]:
        """Covers what these queries see of these keys with tiles that the kernel takes."""

    def forward(self, tile: Tile, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]: ...

    def add_gradients(self, tile: Tile, totals: list[Tensor], *operands: Tensor) -> None:
        """The operands are q, k, v, the result, its log-sum-exp and its gradient."""


def choose_kernel(
    q: Tensor, v: Tensor, visibility: Visibility, ranges: Tensor | None, scoring: Scoring
) -> Kernel:
    width = q.shape[-1]
    is_plain = scoring.softcap is None and scoring.scale > 0 and ranges is None and v.shape[-1] == width
    if q.is_cpu and is_plain:
        return CpuFlash(visibility, scoring.scale)
    if q.is_cuda and attention_mma.has_tensor_cores_for(q, v):
        # Each document would take a launch of its own, with a new shape.
        is_fused = is_plain and width <= _MAX_FLASH_WIDTH
        takes_ours = attention_mma.takes(q, v, scoring)
        if is_fused and (len(visibility.documents) <= 2 or not takes_ours):
            return CudaFlash(visibility, scoring.scale)
        if takes_ours:
            return attention_mma.Mma(q.device, visibility, ranges, scoring)
    spans = None if ranges is None else key_spans(ranges, visibility.keys)
    return Products(visibility, scoring, spans, _BLOCK_TOKENS[q.device.type])


def _for_each_query_head(shared: Tensor, q: Tensor) -> Tensor:
    group = q.shape[1] // shared.shape[1]
    return shared if group == 1 else shared.repeat_interleave(group, 1)


def _add(totals: list[Tensor], shares: Iterable[Tensor]) -> None:
    """A share of the keys' gradient may have a head for each of the queries'."""
    for total, share in zip(totals, shares, strict=True):
        heads = total.shape[1]
        total += (
            share if share.shape[1] == heads else share.unflatten(1, (heads, -1)).sum(2, dtype=total.dtype)
        )


class CpuFlash(NamedTuple):
    visibility: Visibility
    scale: float

    def tiles(self, queries: Interval, keys: Interval) -> Iterable[Tile]:
        return self.visibility.tiles(queries, keys)

    def forward(self, tile: Tile, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        y, lse = _aten._scaled_dot_product_flash_attention_for_cpu(
            q, k, v, 0.0, tile.causal, scale=self.scale
        )
        return y, lse

    def add_gradients(self, tile: Tile, totals: list[Tensor], *operands: Tensor) -> None:
        *inputs, dy = operands
        backward = _aten._scaled_dot_product_flash_attention_for_cpu_backward
        _add(totals, backward(dy, *inputs, 0.0, tile.causal, scale=self.scale))


class CudaFlash(NamedTuple):
    """cuDNN's kernels where PyTorch would choose them, and otherwise FlashAttention's."""

    visibility: Visibility
    scale: float

    def tiles(self, queries: Interval, keys: Interval) -> Iterable[Tile]:
        return self.visibility.tiles(queries, keys)

    def forward(self, tile: Tile, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        if _prefers_cudnn(tile, q, k, v):
            y, lse, *_ = _aten._scaled_dot_product_cudnn_attention(
                q, k, v, None, True, 0.0, tile.causal, scale=self.scale
            )
        else:
            y, lse, *_ = _aten._scaled_dot_product_flash_attention(
                q, k, v, 0.0, tile.causal, scale=self.scale
            )
        return y, lse.reshape(y.shape[:3])

    def add_gradients(self, tile: Tile, totals: list[Tensor], *operands: Tensor) -> None:
        q, k, v, y, lse, dy = operands
        shape: tuple[Any, ...] = None, None, q.shape[2], k.shape[2], 0.0, tile.causal
        seed, lse = q.new_empty(2, dtype=torch.uint64), lse.contiguous()  # There is no dropout to seed.
        if _prefers_cudnn(tile, q, k, v):
            # Its cache of plans does not look at the strides of these two.
            y, dy = (t if t.stride() == q.stride() else torch.empty_like(q).copy_(t) for t in (y, dy))
            backward = _aten._scaled_dot_product_cudnn_attention_backward
            _add(totals, backward(dy, q, k, v, y, lse[..., None], seed, seed, None, *shape, scale=self.scale))
        else:
            backward = _aten._scaled_dot_product_flash_attention_backward
            _add(totals, backward(dy, q, k, v, y, lse, *shape, seed, seed, scale=self.scale))


def _prefers_cudnn(tile: Tile, q: Tensor, k: Tensor, v: Tensor) -> bool:
    """A short tile is not worth the plan that cuDNN makes for each new shape."""
    if min(q.shape[2], k.shape[2]) < _MIN_CUDNN_TOKENS or q.shape[3] > _MAX_CUDNN_WIDTH:
        return False
    choice = torch._fused_sdp_choice(q, k, v, is_causal=tile.causal, enable_gqa=q.shape[1] != k.shape[1])
    return (
        bool(choice == SDPBackend.CUDNN_ATTENTION.value) and not torch.are_deterministic_algorithms_enabled()
    )


class Products(NamedTuple):
    """Plain matrix products of a block at a time, for what no fused kernel takes."""

    visibility: Visibility
    scoring: Scoring
    spans: Tensor | None
    block: int

    def tiles(self, queries: Interval, keys: Interval) -> Iterator[Tile]:
        for (first_query, end_query), (first_key, end_key), causal in self.visibility.tiles(queries, keys):
            for query in range(first_query, end_query, self.block):
                rows = query, min(query + self.block, end_query)
                diagonal = first_key + query - first_query if causal else end_key
                for key in range(first_key, min(diagonal + 1, end_key), self.block):
                    tile = Tile(rows, (key, min(key + self.block, end_key)), key == diagonal)
                    # On a GPU, looking would make the host wait.
                    if self.spans is None or self.spans.is_cuda or self._meets(tile, self.spans):
                        yield tile

    def forward(self, tile: Tile, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        scores, hidden = self._scores(q, k), self._hidden(tile, q.device)
        scores = scores if hidden is None else scores.masked_fill_(hidden, -math.inf)
        peak = scores.amax(-1, keepdim=True)
        weights = _weights(scores, peak)
        total, v = weights.sum(-1, keepdim=True), _for_each_query_head(v, q).to(scores.dtype)
        sums = weights @ v if hidden is None else _visible_product(weights, v, hidden)
        return sums / total.masked_fill(total == 0, 1), (peak + total.log())[..., 0]

    def add_gradients(self, tile: Tile, totals: list[Tensor], *operands: Tensor) -> None:
        q, k, v, y, lse, dy = (operand.to(totals[0].dtype) for operand in operands)
        scores, hidden = self._scores(q, k), self._hidden(tile, q.device)
        k, v, weights = (
            _for_each_query_head(k, q),
            _for_each_query_head(v, q),
            _weights(scores, lse[..., None]),
        )
        dscores = weights * (dy @ v.mT - (dy * y).sum(-1, keepdim=True)) * self.scoring.scale
        if self.scoring.softcap is not None:
            dscores *= 1 - (scores / self.scoring.softcap).square()
        if hidden is not None:  # The queries that see a NaN have it in their log-sum-exp.
            weights, dscores, k = (
                weights.masked_fill_(hidden, 0),
                dscores.masked_fill_(hidden, 0),
                k.nan_to_num(0, 0, 0),
            )
        _add(totals, (dscores @ k, dscores.mT @ q, weights.mT @ dy))

    def _scores(self, q: Tensor, k: Tensor) -> Tensor:
        wide, (scale, softcap) = torch.promote_types(q.dtype, torch.float32), self.scoring
        scores = q.to(wide) @ _for_each_query_head(k, q).to(wide).mT * scale
        return scores if softcap is None else (scores / softcap).tanh() * softcap

    @staticmethod
    def _meets(tile: Tile, spans: Tensor) -> bool:
        starts, stops = spans[slice(*tile.queries)].clamp(*tile.keys).unbind(2)
        return bool((starts < stops).any())

    def _hidden(self, tile: Tile, device: torch.device) -> Tensor | None:
        keys = torch.arange(*tile.keys, device=device)
        later = keys > keys[:, None] if tile.causal else None
        if self.spans is None:
            return later
        starts, stops = self.spans[slice(*tile.queries), ..., None].unbind(2)
        outside = ((keys < starts) | (stops <= keys)).all(1)
        return outside if later is None else outside | later


def _weights(scores: Tensor, shift: Tensor) -> Tensor:
    """A query that sees no key gets zeros."""
    return (scores - shift.masked_fill(shift == -math.inf, 0)).clamp_(max=0).exp_()


def _visible_product(weights: Tensor, v: Tensor, hidden: Tensor) -> Tensor:
    """A weight of zero would not hide a NaN or an infinity. A query that does see one gets NaN."""
    is_spoilt = (~hidden).to(v.dtype) @ (~v.isfinite()).any(-1, keepdim=True).to(v.dtype) > 0
    return (weights @ v.nan_to_num(0, 0, 0)).masked_fill_(is_spoilt, math.nan)
