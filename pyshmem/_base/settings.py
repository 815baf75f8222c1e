"""A job's settings: from `init`'s arguments, then the environment."""

import difflib
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import SupportsFloat

from pyshmem._base import launcher

_NETWORKS = ("fabric", "verbs", "mlx5")
TRANSPORTS = ("direct", "loopback", *_NETWORKS)
_PREFIX = "PYSHMEM_"
_NAMES = (
    *("TRANSPORT", "TIMEOUT", "CHECK", "TRACE", "TRACE_EVENTS", "CUDNN", "MPIRUN", "WERROR"),
    *("INTERFACE", "PROVIDER", "DOORBELL", "NIC", "GID_INDEX", "MTU"),
    *("NETWORK", "CONNECTION", "DC_INITIATORS", "SERVICE_LEVEL", "TRAFFIC_CLASS", "PARTITION_KEY"),
)
_OFF, _ON = ("", "0", "false", "no", "off"), ("1", "true", "yes", "on")
_DOORBELLS = ("auto", "gpu", "cpu")
_DC_INITIATORS = tuple(str(1 << power) for power in range(8))
_DEFAULT_TIMEOUT = 600.0
_FOREVER_NS = 2**62


@dataclass(frozen=True)
class Settings:
    transport: str
    timeout: float
    default_timeout: bool = field(compare=False)  # The user set no timeout, so work extends it.
    network: str  # what `auto` uses between hosts
    connection: str
    dc_initiators: int
    interface: str
    provider: str
    doorbell: str
    check: bool
    trace: str  # a file, or empty
    # For tests:
    first_index: int  # where rings and epochs start counting
    fault_seed: int | None  # makes the engine delay and reorder
    host_pes: int  # if not 0, each run of this many PEs is taken for a host
    peer_pes: int  # if not 0, only within such runs are GPUs taken to have peer access
    separate_gpus: bool  # PEs on one GPU use the fences, tests and plans of separate ones.

    @property
    def timeout_ns(self) -> int:
        return _nanoseconds(self.timeout)


def read(transport: str | None, timeout: SupportsFloat | None) -> Settings:
    seed = os.environ.get("PYSHMEM_TEST_FAULT_SEED")
    return Settings(
        transport=_choice("PYSHMEM_TRANSPORT", ("auto", *TRANSPORTS), transport),
        timeout=_timeout(timeout),
        default_timeout=_is_default(timeout),
        network=_choice("PYSHMEM_NETWORK", ("auto", *_NETWORKS)),
        connection=_choice("PYSHMEM_CONNECTION", ("rc", "dc"), default="rc"),
        dc_initiators=int(_choice("PYSHMEM_DC_INITIATORS", _DC_INITIATORS, default="16")),
        interface=os.environ.get("PYSHMEM_INTERFACE", "").strip(),
        provider=os.environ.get("PYSHMEM_PROVIDER", "").strip(),
        doorbell=_choice("PYSHMEM_DOORBELL", _DOORBELLS),
        check=checking(),
        trace="" if launcher.is_child() else trace_file(),  # The file belongs to the parent.
        first_index=int(os.environ.get("PYSHMEM_TEST_FIRST_INDEX") or 0),
        fault_seed=int(seed) if seed else None,
        host_pes=int(os.environ.get("PYSHMEM_TEST_HOST_PES") or 0),
        peer_pes=int(os.environ.get("PYSHMEM_TEST_PEER_PES") or 0),
        separate_gpus=_word("PYSHMEM_TEST_SEPARATE_GPUS") in _ON,
    )


def start_timeout(timeout: SupportsFloat | None) -> tuple[int, bool]:
    """Returns the timeout in ns, and whether it is the default. `read` reports a bad one, on all PEs."""
    try:
        seconds = _timeout(timeout)
    except ValueError:
        seconds = _DEFAULT_TIMEOUT
    return _nanoseconds(seconds), _is_default(timeout)


def checking() -> bool:
    if (word := _word("PYSHMEM_CHECK")) not in _OFF + _ON:
        raise ValueError(f"PYSHMEM_CHECK is {word!r}; it must be 0 or 1")
    return word in _ON


def trace_file() -> str:
    if (word := _word("PYSHMEM_TRACE")) in _ON:
        raise ValueError(f"PYSHMEM_TRACE is {word!r}; it must name a file, such as job.json")
    return "" if word in _OFF else os.environ["PYSHMEM_TRACE"]


def misspellings() -> Iterator[str]:
    """Yields a warning for each variable that has a setting's prefix but is not one."""
    for variable in sorted(os.environ):
        if not variable.upper().startswith(_PREFIX) or variable.startswith(f"{_PREFIX}TEST_"):
            continue
        if variable.removeprefix(_PREFIX) not in _NAMES:
            nearest = difflib.get_close_matches(variable.upper().removeprefix(_PREFIX), _NAMES, n=1)
            advice = f"the nearest is {_PREFIX}{nearest[0]}" if nearest else "docs/reference.md lists them"
            yield f"{variable!r} is not a setting, and is ignored; {advice}"


def on_one_host(settings: Settings) -> Settings:
    return replace(settings, transport="direct") if settings.transport == "auto" else settings


def _nanoseconds(seconds: float) -> int:
    return math.ceil(min(seconds * 1e9, _FOREVER_NS))


def _word(variable: str) -> str:
    return os.environ.get(variable, "").strip().lower()


def _choice(variable: str, names: tuple[str, ...], given: str | None = None, default: str = "auto") -> str:
    name = given if given is not None else _word(variable) or default
    if name not in names:
        origin = variable if given is None else variable.removeprefix("PYSHMEM_").lower()
        raise ValueError(f"{origin} is {name!r}; it must be one of {', '.join(names)}")
    return name


def _is_default(timeout: SupportsFloat | None) -> bool:
    return timeout is None and not _word("PYSHMEM_TIMEOUT")


def _timeout(given: SupportsFloat | None) -> float:
    default = os.environ.get("PYSHMEM_TEST_DEFAULT_TIMEOUT") or _DEFAULT_TIMEOUT
    value = given if given is not None else os.environ.get("PYSHMEM_TIMEOUT", "").strip() or default
    try:
        seconds = float(value)
    except (TypeError, ValueError):
        seconds = math.nan
    if not seconds >= 0:
        origin = "timeout" if given is not None else "PYSHMEM_TIMEOUT"
        raise ValueError(f"{origin} is {value!r}; it must be a number of seconds, or 0 for no limit")
    return seconds
