"""pyshmem's own kernels for attention on a GPU, which take a rank's whole mask in one launch."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from pyshmem._base.tensors import view_of
from pyshmem.ops._attention import mma
from pyshmem.ops._attention.arguments import Grouping, Mask, Scoring
from pyshmem.ops._attention.plan import Visibility as Limits
from pyshmem.ops._layout import Interval
from pyshmem.torch._ops.attention_tiles import Tile, Visibility, key_spans


def has_tensor_cores_for(q: Tensor, v: Tensor) -> bool:
    widths_fit = all(x.shape[-1] % 8 == 0 and x.shape[-1] <= mma.MAX_WIDTH for x in (q, v))
    return q.itemsize == 2 and widths_fit and mma.describe_gpu(q.device.index) is not None


def takes(q: Tensor, v: Tensor, scoring: Scoring) -> bool:
    """The backward pass adds to the queries' gradient in no fixed order."""
    dtype = str(q.dtype).removeprefix("torch.")
    has_backward = mma.has_backward(dtype, q.shape[-1], v.shape[-1], scoring, q.device.index)
    return has_backward and not torch.are_deterministic_algorithms_enabled()


class Mma:
    def __init__(
        self, device: torch.device, visibility: Visibility, ranges: Tensor | None, scoring: Scoring
    ) -> None:
        self._visibility, self._scoring = visibility, scoring
        self._spans = _document_mask(visibility.documents).table.get() if visibility.documents else None
        if ranges is not None:
            spans = key_spans(ranges, visibility.keys)
            if self._spans is not None:
                document = torch.as_tensor(self._spans, device=device)[:, :1]
                spans = spans.clamp(document[..., :1], document[..., 1:])
            self._spans = view_of(spans.contiguous())

    def tiles(self, queries: Interval, keys: Interval) -> Iterable[Tile]:
        return [Tile(queries, keys, False)]

    def forward(self, tile: Tile, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        y = q.new_empty(len(q), q.shape[2], q.shape[1], v.shape[3]).transpose(1, 2)
        lse, grouping = q.new_empty(q.shape[:3], dtype=torch.float32), Grouping(q.shape[1] // k.shape[1], 0)
        result = y, lse
        y, lse, q, k, v = _arrays(y, lse, q, k, v)
        mma.attend(y, lse, q, k, v, self._mask(tile), grouping, self._scoring)
        return result

    def add_gradients(self, tile: Tile, totals: list[Tensor], *operands: Tensor) -> None:
        q, k, v, y, lse, dy = _arrays(*operands)
        mma.add_gradients(_arrays(*totals), dy, y, lse, q, k, v, self._mask(tile), self._scoring)

    def _mask(self, tile: Tile) -> mma.DeviceMask:
        (first_query, _), (first_key, _), (keys, lead, _) = tile.queries, tile.keys, self._visibility
        spans = (0, keys, 0, 0) if self._spans is None else self._spans[first_query:]
        return mma.DeviceMask(spans, first_key, None if lead is None else first_query + lead + 1 - first_key)


@functools.lru_cache(maxsize=8)  # A model's layers share one.
def _document_mask(documents: tuple[int, ...]) -> Mask:
    return Mask(Limits(documents=documents).spans(documents[-1], documents[-1]))


def _arrays(*tensors: Tensor) -> list[Any]:
    return [view_of(tensor.transpose(1, 2)) for tensor in tensors]
