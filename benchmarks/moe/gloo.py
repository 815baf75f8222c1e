"""Dispatch and combine as programs write them with torch.distributed."""

from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from ..harness.world import WORLD
from .layer import EXPERTS, TOP_K, WIDTH, Layer


class GlooLayer:
    def __init__(self, layer: Layer, group: Any) -> None:
        self._x = torch.from_numpy(layer.x.view(np.int16)).view(torch.bfloat16)
        self._ids, self._weights = torch.from_numpy(layer.ids), torch.from_numpy(layer.weights).bfloat16()
        self._shares = [len(part) for part in np.array_split(np.arange(EXPERTS), WORLD.size)]
        self._group = group

    def run(self) -> None:
        self.tokens = self.y = None
        own, choices = self._shares[WORLD.rank], self._ids.ravel()
        by_expert, counts = choices.argsort(stable=True), choices.bincount(minlength=EXPERTS)
        theirs = self._exchange(counts, self._shares, [own] * WORLD.size).view(WORLD.size, own)
        sent, received = [int(part.sum()) for part in counts.split(self._shares)], theirs.sum(1).tolist()
        arrived = self._exchange(self._x.index_select(0, by_expert // TOP_K), sent, received)
        grouped = torch.arange(own).repeat(WORLD.size).repeat_interleave(theirs.ravel()).argsort(stable=True)
        tokens = arrived.index_select(0, grouped)

        returned = self._exchange(
            torch.index_select(tokens, 0, grouped.argsort(), out=arrived), received, sent
        )
        places = by_expert.argsort().view(-1, TOP_K)
        y = torch.nn.functional.embedding_bag(places, returned, mode="sum", per_sample_weights=self._weights)
        self.tokens, self.y = (rows.view(torch.int16).view(-1, WIDTH).numpy() for rows in (tokens, y))
        self.offsets = torch.nn.functional.pad(theirs.sum(0).cumsum(0), (1, 0))

    def _exchange(self, rows: torch.Tensor, sent: list[int], received: list[int]) -> torch.Tensor:
        result = rows.new_empty((sum(received), *rows.shape[1:]))
        dist.all_to_all_single(result, rows, received, sent, group=self._group)
        return result
