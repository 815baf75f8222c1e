"""A job's settings: from `init`'s arguments, then the environment."""

import math
import os
from dataclasses import dataclass, replace

TRANSPORTS = ("direct", "loopback", "fabric", "verbs", "mlx5")
_DOORBELLS = ("auto", "gpu", "cpu")
_DEFAULT_TIMEOUT = 600.0
_FOREVER_NS = 2**62


@dataclass(frozen=True)
class Settings:
    transport: str
    timeout: float
    interface: str
    provider: str
    doorbell: str
    check: bool
    trace: str  # a file, or empty
    # For tests:
    first_index: int  # where rings and epochs start counting
    unruly_seed: int | None  # makes the engine delay and reorder
    host_pes: int  # if not 0, each run of this many PEs is taken for a host
    peer_pes: int  # if not 0, only within such runs are GPUs taken to have peer access

    @property
    def timeout_ns(self) -> int:
        return math.ceil(min(self.timeout * 1e9, _FOREVER_NS))


def read(transport: str | None, timeout: float | None) -> Settings:
    seed = os.environ.get("PYSHMEM_TEST_UNRULY")
    return Settings(
        transport=_choice("PYSHMEM_TRANSPORT", ("auto", *TRANSPORTS), transport),
        timeout=_timeout(timeout),
        interface=os.environ.get("PYSHMEM_INTERFACE", "").strip(),
        provider=os.environ.get("PYSHMEM_PROVIDER", "").strip(),
        doorbell=_choice("PYSHMEM_DOORBELL", _DOORBELLS),
        check=checking(),
        trace=trace_file(),
        first_index=int(os.environ.get("PYSHMEM_TEST_FIRST_INDEX") or 0),
        unruly_seed=int(seed) if seed else None,
        host_pes=int(os.environ.get("PYSHMEM_TEST_HOST_PES") or 0),
        peer_pes=int(os.environ.get("PYSHMEM_TEST_PEER_PES") or 0),
    )


def checking() -> bool:
    if (value := os.environ.get("PYSHMEM_CHECK", "").strip()) not in ("", "0", "1"):
        raise ValueError(f"PYSHMEM_CHECK is {value!r}; it must be 0 or 1")
    return value == "1"


def trace_file() -> str:
    name = os.environ.get("PYSHMEM_TRACE", "")
    if name == "1":
        raise ValueError("PYSHMEM_TRACE is '1'; it must name a file, such as job.json")
    return "" if name.strip() in ("", "0") else name


def on_one_host(settings: Settings) -> Settings:
    return replace(settings, transport="direct") if settings.transport == "auto" else settings


def _choice(variable: str, names: tuple[str, ...], given: str | None = None) -> str:
    name = given if given is not None else os.environ.get(variable, "").strip() or "auto"
    if name not in names:
        origin = variable if given is None else variable.removeprefix("PYSHMEM_").lower()
        raise ValueError(f"{origin} is {name!r}; it must be one of {', '.join(names)}")
    return name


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
