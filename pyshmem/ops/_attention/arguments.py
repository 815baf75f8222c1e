"""What every kernel of attention is told, besides its arrays."""

import functools
import math
import numbers
from dataclasses import dataclass
from typing import NamedTuple

import numpy

from pyshmem.ops._local.arrays import Array
from pyshmem.ops._local.scratch import Table

MIN_SCALE = 2.0**-126  # stands for zero, which would turn a hidden key's minus infinity into NaN
MAX_SCALE = 2.0**127  # A larger one would overflow float32 once it is divided by ln 2.
SPANS_BYTES = 16  # of one query, in `Mask.spans`
_MIN_SOFTCAP = 1e-20  # Kernels divide by it in float32.
_SAMPLED_QUERIES = 127


@dataclass(frozen=True, eq=False)
class Mask:
    """Which keys each of a PE's queries sees. Cached plans hold one, so kernels can cache by its identity."""

    spans: Array  # int32 [queries, 2, 2]: two [start, stop) among the keys, may overlap; (0, 0) if empty

    @functools.cached_property
    def table(self) -> Table:
        return Table(self.spans)

    @functools.cached_property
    def mean_keys(self) -> int:
        """About how many a query sees."""
        sample = self.spans[:: len(self.spans) // _SAMPLED_QUERIES + 1].astype(numpy.int64)
        return int((sample[..., 1] - sample[..., 0]).sum()) // len(sample)

    @functools.cached_property
    def same_for_all(self) -> tuple[int, ...] | None:
        """The four ends of the spans, if no query has others."""
        first = self.spans[0].tobytes()
        is_same = self.spans[-1].tobytes() == first and self.spans.tobytes() == first * len(self.spans)
        return tuple(self.spans[0].ravel().tolist()) if is_same else None


class Grouping(NamedTuple):
    """Query head ``h`` reads key head ``(h + skipped) // size``."""

    size: int
    skipped: int


class Scoring(NamedTuple):
    """A score is ``scale`` times a product. With a ``softcap`` c, a score s then becomes c * tanh(s / c)."""

    scale: float
    softcap: float | None = None


def resolve_scoring(scale: object, softcap: object, width: int) -> Scoring:
    scoring = Scoring(
        1 / math.sqrt(width) if scale is None else _finite("scale", scale),
        None if softcap is None else _finite("softcap", softcap),
    )
    if scoring.softcap is not None and not _MIN_SOFTCAP <= scoring.softcap <= 1 / _MIN_SOFTCAP:
        raise ValueError(
            f"softcap must be positive, from {_MIN_SOFTCAP} to {1 / _MIN_SOFTCAP:.0e}, not {softcap}"
        )
    return scoring


def _finite(name: str, value: object) -> float:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a real number, not {value!r}")
    if not -math.inf < float(value) < math.inf:
        raise ValueError(f"{name} must be finite, not {value}")
    return float(value)


def batched(*arrays: Array) -> list[Array]:
    """Gives them all a batch axis, unless the first has one."""
    return [array[None] for array in arrays] if arrays[0].ndim == 3 else list(arrays)
