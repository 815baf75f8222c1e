"""Attention within one tile.

Operands are [batch, heads, tokens, width], and a log-sum-exp is [batch, heads, tokens]. A backward pass takes
the result and the log-sum-exp over all tiles, and returns this tile's shares of the gradients of q, k and v.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from pyshmem.ops._attention.arguments import Scoring
from pyshmem.ops._layout import Interval
from pyshmem.torch._ops import attention_gpu
from pyshmem.torch._ops.attention_tiles import Tile, Visibility, key_spans

_aten = torch.ops.aten
_BLOCK_TOKENS = {"cpu": 256, "cuda": 1024}  # of the scores that are held at once
_MAX_FLASH_WIDTH = 192  # Wider heads have a backward pass on some GPUs only.
_MIN_CUDNN_TOKENS, _MAX_CUDNN_WIDTH = 1024, 128


class Kernel(Protocol):
    def tiles(self, queries: Interval, keys: Interval) -> Iterable[Tile]:
        """Covers what these queries see of these keys with tiles that the kernel takes."""

    def forward(self, tile: Tile, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]: ...

    def backward(self, tile: Tile, *operands: Tensor) -> Sequence[Tensor]:
        """The operands are q, k, v, the result, its log-sum-exp and its gradient."""

    def blend(self, y: Tensor, lse: Tensor, more: Tensor, more_lse: Tensor) -> None:
        """Brings a result and its log-sum-exp up to date with those over more keys."""


def choose_kernel(
    q: Tensor, v: Tensor, visibility: Visibility, ranges: Tensor | None, scoring: Scoring
) -> Kernel:
    width = q.shape[-1]
    is_plain = scoring.softcap is None and scoring.scale > 0 and ranges is None and v.shape[-1] == width
    if q.is_cpu and is_plain:
        return CpuFlash(visibility, scoring.scale)
    if q.is_cuda and (gpu := attention_gpu.tensor_cores_for(q, v)):
        is_fused = is_plain and width <= _MAX_FLASH_WIDTH
        # With PyTorch's kernels, each document would take a launch of its own, with a new shape.
        is_better = len(visibility.documents) > 2 or attention_gpu.runs_on_hopper(gpu, width)
        if attention_gpu.takes(gpu, q, v, scoring) and (is_better or not is_fused):
            return attention_gpu.OwnKernels(gpu, q.dtype, visibility, ranges, scoring)
        if is_fused:
            return CudaFlash(visibility, scoring.scale)
    spans = None if ranges is None else key_spans(ranges, visibility.keys)
    return Products(visibility, scoring, spans, _BLOCK_TOKENS[q.device.type])


class _Blending:
    def blend(self, y: Tensor, lse: Tensor, more: Tensor, more_lse: Tensor) -> None:
        # Unlike quotients of a rounded total, these shares add up to one. Two tiles without keys give NaN.
        share = (more_lse - lse).sigmoid().masked_fill(more_lse == -math.inf, 0)[..., None]
        torch.addcmul(y * (1 - share), more, share, out=y)
        torch.logaddexp(lse, more_lse, out=lse)


def _for_each_query_head(shared: Tensor, q: Tensor) -> Tensor:
    group = q.shape[1] // shared.shape[1]
    return shared if group == 1 else shared.repeat_interleave(group, 1)


def _for_each_key_head(share: Tensor, k: Tensor) -> Tensor:
    heads = k.shape[1]
    return share if share.shape[1] == heads else share.unflatten(1, (heads, -1)).sum(2)


@dataclass(frozen=True)
class CpuFlash(_Blending):
    visibility: Visibility
    scale: float

    def tiles(self, queries: Interval, keys: Interval) -> Iterable[Tile]:
        return self.visibility.tiles(queries, keys)

    def forward(self, tile: Tile, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        y, lse = _aten._scaled_dot_product_flash_attention_for_cpu(
            q, k, v, 0.0, tile.causal, scale=self.scale
        )
        return y, lse

    def backward(self, tile: Tile, *operands: Tensor) -> Sequence[Tensor]:
        *inputs, dy = operands
        backward = _aten._scaled_dot_product_flash_attention_for_cpu_backward
        return tuple(backward(dy, *inputs, 0.0, tile.causal, scale=self.scale))


@dataclass(frozen=True)
class CudaFlash(_Blending):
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

    def backward(self, tile: Tile, *operands: Tensor) -> Sequence[Tensor]:
        q, k, v, y, lse, dy = operands
        shape: tuple[Any, ...] = None, None, q.shape[2], k.shape[2], 0.0, tile.causal
        seed, lse = q.new_empty(2, dtype=torch.uint64), lse.contiguous()  # There is no dropout to seed.
        if _prefers_cudnn(tile, q, k, v):
            # Its cache of plans does not look at the strides of these two.
            y, dy = (t if t.stride() == q.stride() else torch.empty_like(q).copy_(t) for t in (y, dy))
            backward = _aten._scaled_dot_product_cudnn_attention_backward
            return tuple(backward(dy, q, k, v, y, lse[..., None], seed, seed, None, *shape, scale=self.scale))
        backward = _aten._scaled_dot_product_flash_attention_backward
        return tuple(backward(dy, q, k, v, y, lse, *shape, seed, seed, scale=self.scale))


def _prefers_cudnn(tile: Tile, q: Tensor, k: Tensor, v: Tensor) -> bool:
    """A short tile is not worth the plan that cuDNN makes for each new shape."""
    if min(q.shape[2], k.shape[2]) < _MIN_CUDNN_TOKENS or q.shape[3] > _MAX_CUDNN_WIDTH:
        return False
    choice = torch._fused_sdp_choice(q, k, v, is_causal=tile.causal, enable_gqa=q.shape[1] != k.shape[1])
    return (
        bool(choice == SDPBackend.CUDNN_ATTENTION.value) and not torch.are_deterministic_algorithms_enabled()
    )


@dataclass(frozen=True)
class Products(_Blending):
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

    def backward(self, tile: Tile, *operands: Tensor) -> Sequence[Tensor]:
        wide = torch.promote_types(operands[0].dtype, torch.float32)
        q, k, v, y, lse, dy = (operand.to(wide) for operand in operands)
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
        return dscores @ k, *(_for_each_key_head(x, operands[1]) for x in (dscores.mT @ q, weights.mT @ dy))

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
