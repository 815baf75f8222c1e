"""A dispatcher's sizes, and the slots of symmetric memory that follow from them."""

import functools
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy

from pyshmem._memory.allocator import round_up

# As in kernels/moe/share.cuh.
MAX_EXPERTS, MAX_TOP_K = 4096, 32
_MAX_ROUND_TOKENS, _MAX_BANKED_CHOICES, _MAX_BANKED_MEMBERS = 32, 512, 2048
_LOG_HEAD_WORDS, _ENVELOPE_BYTES, _PACKET_BYTES = 3, 16, 32

MAX_ROWS = 2**31 - 2**16  # Kernels count rows in 32 bits, a few thousand past the last.
_MAX_ROW_BYTES = 32 << 10  # Wider rows move in several passes.
_LINE_BYTES = 128

# Slots have these sizes where the total allows. A few channels can feed any bus or NIC.
_CPU_SLOT_BYTES, _CPU_QUEUED_SLOT_BYTES, _CPU_TOTAL_BYTES = 1 << 20, 4 << 20, 32 << 20
_GPU_SLOT_BYTES, _GPU_QUEUED_SLOT_BYTES, _GPU_TOTAL_BYTES = 512 << 10, 4 << 20, 256 << 20
_FEW_CHANNELS = 16
# The engine takes microseconds for each slot that it copies, so there full rounds come before channels.
_FEWEST_ENGINE_CHANNELS = 4
# Slots with a lag are small enough to stay in L2. They may cost channels, down to what can feed NVLink.
_GPU_LAGGED_SLOT_BYTES, _MANY_CHANNELS = 128 << 10, 64


@dataclass(frozen=True)
class Shape:
    """What a dispatcher was made for."""

    n_experts: int
    top_k: int
    max_tokens: int
    width: int
    dtype: numpy.dtype[Any]
    capacity: int | None

    def check(self, members: int) -> None:
        limits = {"n_experts": MAX_EXPERTS, "top_k": MAX_TOP_K, "max_tokens": MAX_ROWS, "width": MAX_ROWS}
        for name, limit in limits.items():
            if not 1 <= getattr(self, name) <= limit:
                raise ValueError(f"{name} is {getattr(self, name)}; it must be from 1 to {limit}")
        if self.capacity is not None and self.capacity < 0:
            raise ValueError(f"capacity is {self.capacity}; it must not be negative")
        if (choices := members * self.max_tokens * self.top_k) > MAX_ROWS:
            raise ValueError(f"{members} PEs could make {choices} choices in a call; the limit is {MAX_ROWS}")
        if self.dtype.hasobject or self.dtype.shape or not self.dtype.itemsize:
            raise TypeError(f"tokens cannot have dtype {self.dtype}")

    def describe(self) -> str:
        return ", ".join(f"{field.name}={getattr(self, field.name)}" for field in fields(self))

    def experts_of(self, rank: int, members: int) -> range:
        """As numpy.array_split deals them."""
        each, extra = divmod(self.n_experts, members)
        return range(rank * each + min(rank, extra), (rank + 1) * each + min(rank + 1, extra))

    def room(self, members: int) -> int:
        """The most rows that a batch may have. A token may choose one expert several times."""
        worst = members * self.max_tokens * self.top_k
        return worst if self.capacity is None else min(self.capacity, worst)

    @functools.cached_property
    def row_bytes(self) -> int:
        """The most of a row that one pass of a combine moves. Experts turn float8 into 16 bits or more."""
        return round_up(min(self.width * max(self.dtype.itemsize, 2), _MAX_ROW_BYTES), _LINE_BYTES)

    @functools.cached_property
    def token_head_bytes(self) -> int:
        return round_up(self.top_k * _ENVELOPE_BYTES, _LINE_BYTES)

    @functools.cached_property
    def token_bytes(self) -> int:
        """A token's room in a slot: for all its choices' rows, and for one row with its head and scales."""
        scales = round_up(self.row_bytes // 8, _LINE_BYTES)
        return max(self.top_k * self.row_bytes, self.token_head_bytes + self.row_bytes + scales)


def cpu_slot_bytes(shape: Shape, members: int, direct: bool) -> int:
    wanted = min(_CPU_SLOT_BYTES if direct else _CPU_QUEUED_SLOT_BYTES, _CPU_TOTAL_BYTES // (3 * members))
    return min(max(wanted // shape.token_bytes, 1), shape.max_tokens) * shape.token_bytes


class GpuGeometry(NamedTuple):
    """See kernels/moe/share.cuh, and GpuTeam in the device header."""

    channels: int
    channel_bytes: int
    slot_bytes: int
    slot_head_bytes: int
    round_tokens: int
    lag: int
    log_words: int


def gpu_geometry(shape: Shape, members: int, direct: bool, sm_share: int, engine: bool) -> GpuGeometry:
    """A lag pays where there are several rounds, if there is room for its banks."""
    sm_share -= sm_share > _FEW_CHANNELS  # A block needs a whole SM, and a small kernel may be on one.
    plain = _gpu_geometry(shape, members, direct, sm_share, engine, lag=0)
    one_round = shape.max_tokens <= plain.channels * plain.round_tokens
    needed = 4 * members * shape.token_bytes * min(sm_share, _MANY_CHANNELS)
    if one_round or not direct or needed > _GPU_TOTAL_BYTES or 4 * members > _MAX_BANKED_MEMBERS:
        return plain
    return _gpu_geometry(shape, members, direct, sm_share, engine, lag=1)


def _gpu_geometry(
    shape: Shape, members: int, direct: bool, sm_share: int, engine: bool, lag: int
) -> GpuGeometry:
    banks = 2 + 2 * lag
    slots = banks * members * (1 if direct else 2)  # of a channel
    affordable = _GPU_TOTAL_BYTES // (slots * shape.token_bytes)  # tokens in a round, over all channels
    wanted = _GPU_LAGGED_SLOT_BYTES if lag else _GPU_SLOT_BYTES if direct else _GPU_QUEUED_SLOT_BYTES
    most = min(_MAX_ROUND_TOKENS, _MAX_BANKED_CHOICES // banks // shape.top_k)
    full_round = max(min(wanted // shape.token_bytes, most), 1)
    channels = max(affordable, _FEW_CHANNELS) if direct else _FEW_CHANNELS
    if engine and not direct:
        channels = min(
            max(min(affordable, shape.max_tokens) // full_round, _FEWEST_ENGINE_CHANNELS), channels
        )
    channels = min(channels, sm_share, shape.max_tokens)
    share = -(-shape.max_tokens // channels)
    round_tokens = max(min(full_round, affordable // channels, share), 1)
    head = round_up(4 * len(shape.experts_of(0, members)), _LINE_BYTES)
    slot_bytes = head + round_tokens * shape.token_bytes
    channel_bytes = round_up(_LINE_BYTES + banks * members * _PACKET_BYTES, _LINE_BYTES) + slots * slot_bytes
    if channel_bytes >= 2**32:
        raise ValueError(f"top_k={shape.top_k} with such rows is too much for a team of {members} GPUs")
    log_words = _LOG_HEAD_WORDS + -(-share // round_tokens) * members * (1 + round_tokens * shape.top_k)
    return GpuGeometry(channels, channel_bytes, slot_bytes, head, round_tokens, lag, log_words)
