"""The types of public parameters and results. A `Literal` lists the strings that a call accepts."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, SupportsIndex, TypeAlias

import numpy
from numpy.typing import NDArray

if TYPE_CHECKING:
    import cupy

HostArray: TypeAlias = NDArray[Any]
GpuArray: TypeAlias = "cupy.ndarray"
Integers: TypeAlias = Sequence[SupportsIndex] | NDArray[numpy.integer[Any]]

Device: TypeAlias = Literal["cpu", "cuda"]
DeviceOrAuto: TypeAlias = Literal["cpu", "cuda", "auto"]
Transport: TypeAlias = Literal["direct", "loopback", "fabric", "verbs", "mlx5"]
TransportOrAuto: TypeAlias = Transport | Literal["auto"]
ReduceOp: TypeAlias = Literal["sum", "avg", "prod", "min", "max", "and", "or", "xor"]
CmpName: TypeAlias = Literal["==", "!=", ">", ">=", "<", "<=", "eq", "ne", "gt", "ge", "lt", "le"]
