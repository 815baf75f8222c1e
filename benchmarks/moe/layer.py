"""The layer that the cases time, which has DeepSeek-V3's sizes. Its experts return their tokens unchanged."""

from typing import Any

import ml_dtypes
import numpy as np

from pyshmem import moe

from ..harness.world import WORLD, check, unique_value

EXPERTS, TOP_K, WIDTH = 256, 8, 7168
DTYPE = np.dtype(ml_dtypes.bfloat16)
ROW_BYTES = WIDTH * DTYPE.itemsize
SIZES = f"{WIDTH:,} bfloat16, {TOP_K} of {EXPERTS} experts"
WEIGHTS = np.array([16, 4, 4, 2, 2, 2, 1, 1], np.float32) / 32  # They add up to 1, without rounding.


class Layer:
    """Its operands are `xp`'s. A token starts with its experts' numbers, which shows a wrong route."""

    def __init__(self, xp: Any, tokens: int, device: str) -> None:
        self._xp, rng = xp, np.random.default_rng(WORLD.rank)
        self.chosen = rng.random((tokens, EXPERTS)).argpartition(TOP_K)[:, :TOP_K].copy()
        self._counts = WORLD.allreduce(np.bincount(self.chosen.ravel(), minlength=EXPERTS))
        self.dispatcher = moe.Dispatcher(
            EXPERTS, TOP_K, tokens, WIDTH, DTYPE, device, capacity=(tokens + 128) * TOP_K * 5 // 4
        )
        self.ids, self.weights = xp.asarray(self.chosen), xp.asarray(np.tile(WEIGHTS, (tokens, 1)))
        self._bits = xp.zeros((tokens, WIDTH), np.uint16)
        self._bits[:, :TOP_K] = xp.asarray(self.chosen.astype(DTYPE).view(np.uint16))
        self.x = self._bits.view(DTYPE)

    def renew(self) -> None:
        """Gives the tokens values that the last sample's did not have."""
        salt = (unique_value() >> 32) + WORLD.rank
        down, across = ((self._xp.arange(size) + salt) % 251 for size in self._bits[:, TOP_K:].shape)
        self._bits[:, TOP_K:] = (0x3F00 + down).astype(np.uint16)[:, None] + across.astype(np.uint16)

    def run(self) -> None:
        self.tokens = self.y = None  # A program has dropped the last layer's by now.
        batch = self.dispatcher.dispatch(self.x, self.ids)
        self.tokens, self.offsets = batch.tokens, batch.offsets
        self.y = self.dispatcher.combine(batch.tokens, batch, self.weights)

    def check(self, tokens: Any, offsets: Any, y: Any) -> None:
        experts = self.dispatcher.experts
        counts = self._counts[experts.start : experts.stop]
        check(offsets.tolist() == [0, *np.cumsum(counts)], "the offsets of the experts' rows")
        numbers = self._xp.asarray(np.repeat(experts, counts).astype(DTYPE).view(np.uint16))
        named = tokens.view(np.uint16)[: len(numbers), :TOP_K] == numbers[:, None]
        check(bool(named.any(1).all()), "a token reached an expert that it did not choose")
        check(bool((y.view(np.uint16) == self._bits).all()), "the combined rows")

    def crossing_bytes(self) -> int:
        """The mean of what a PE sends: a token once to each peer, and a row back for each choice."""
        parts = np.array_split(np.arange(EXPERTS), WORLD.size)
        chosen = [np.isin(self.chosen, part) for rank, part in enumerate(parts) if rank != WORLD.rank]
        rows = sum(int(of_peer.any(1).sum() + of_peer.sum()) for of_peer in chosen)
        return int(WORLD.allreduce(rows) * ROW_BYTES // WORLD.size)
