"""A job's settings: from `init`'s arguments, then the environment."""

import math
import os
from dataclasses import dataclass

from ._errors import TransportError

_TRANSPORTS = ("auto", "direct", "loopback")
_NETWORK_TRANSPORTS = ("fabric", "verbs", "mlx5")
_DEFAULT_TIMEOUT = 600.0
_FOREVER_NS = 2**62


@dataclass(frozen=True)
class Settings:
    transport: str
    timeout: float
    # For tests:
    first_index: int  # where rings and epochs start counting
    unruly_seed: int | None  # makes the engine delay and reorder
    host_pes: int  # if not 0, collectives take each run of this many PEs for a host

    @property
    def timeout_ns(self) -> int:
        return math.ceil(min(self.timeout * 1e9, _FOREVER_NS))


def read(transport: str | None, timeout: float | None) -> Settings:
    seed = os.environ.get("PYSHMEM_TEST_UNRULY")
    return Settings(
        transport=_transport(transport),
        timeout=_timeout(timeout),
        first_index=int(os.environ.get("PYSHMEM_TEST_FIRST_INDEX") or 0),
        unruly_seed=int(seed) if seed else None,
        host_pes=int(os.environ.get("PYSHMEM_TEST_HOST_PES") or 0),
    )


def _transport(given: str | None) -> str:
    name = given if given is not None else os.environ.get("PYSHMEM_TRANSPORT", "").strip() or "auto"
    if name in _NETWORK_TRANSPORTS:
        raise TransportError(f"this release has no {name!r} transport; it has {', '.join(_TRANSPORTS)}")
    if name not in _TRANSPORTS:
        origin = "transport" if given is not None else "PYSHMEM_TRANSPORT"
        raise ValueError(f"{origin} is {name!r}; it must be one of {', '.join(_TRANSPORTS)}")
    return "direct" if name == "auto" else name


def _timeout(given: float | None) -> float:
    value = given if given is not None else os.environ.get("PYSHMEM_TIMEOUT", "").strip() or _DEFAULT_TIMEOUT
    try:
        seconds = float(value)
    except (TypeError, ValueError):
        seconds = math.nan
    if not seconds >= 0:
        origin = "timeout" if given is not None else "PYSHMEM_TIMEOUT"
        raise ValueError(f"{origin} is {value!r}; it must be a number of seconds, or 0 for no limit")
    return seconds
