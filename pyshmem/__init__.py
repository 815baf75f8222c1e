"""One-sided communication (OpenSHMEM) for Python, on CPUs and GPUs.

Importing starts nothing: no MPI, no CUDA, no thread. `init()` starts this PE.
"""

from . import _core
from ._arrays import array, empty, free, full, new_signal, ones, zeros
from ._core import (
    atomic_add,
    atomic_and,
    atomic_compare_swap,
    atomic_fetch,
    atomic_fetch_add,
    atomic_fetch_and,
    atomic_fetch_inc,
    atomic_fetch_max,
    atomic_fetch_min,
    atomic_fetch_or,
    atomic_fetch_xor,
    atomic_inc,
    atomic_max,
    atomic_min,
    atomic_or,
    atomic_set,
    atomic_swap,
    atomic_xor,
    barrier_all,
    fence,
    get,
    get_nbi,
    put,
    put_nbi,
    put_signal,
    put_signal_nbi,
    quiet,
    signal_fetch,
    signal_wait_until,
    test,
    wait_until,
)
from ._errors import Error, KernelError, MismatchError, PeerError, TimeoutError, TransportError
from ._gpu import device_ctx
from ._kernels import kernel_options
from ._life import finalize, global_exit, init
from ._query import addr_accessible, my_pe, n_pes, pe_accessible, ptr, stats, transport

CMP_EQ = _core.Cmp.EQ
CMP_NE = _core.Cmp.NE
CMP_GT = _core.Cmp.GT
CMP_GE = _core.Cmp.GE
CMP_LT = _core.Cmp.LT
CMP_LE = _core.Cmp.LE
SIGNAL_SET = _core.SignalOp.SET
SIGNAL_ADD = _core.SignalOp.ADD

__all__ = [
    "CMP_EQ",
    "CMP_GE",
    "CMP_GT",
    "CMP_LE",
    "CMP_LT",
    "CMP_NE",
    "SIGNAL_ADD",
    "SIGNAL_SET",
    "Error",
    "KernelError",
    "MismatchError",
    "PeerError",
    "TimeoutError",
    "TransportError",
    "addr_accessible",
    "array",
    "atomic_add",
    "atomic_and",
    "atomic_compare_swap",
    "atomic_fetch",
    "atomic_fetch_add",
    "atomic_fetch_and",
    "atomic_fetch_inc",
    "atomic_fetch_max",
    "atomic_fetch_min",
    "atomic_fetch_or",
    "atomic_fetch_xor",
    "atomic_inc",
    "atomic_max",
    "atomic_min",
    "atomic_or",
    "atomic_set",
    "atomic_swap",
    "atomic_xor",
    "barrier_all",
    "device_ctx",
    "empty",
    "fence",
    "finalize",
    "free",
    "full",
    "get",
    "get_nbi",
    "global_exit",
    "init",
    "kernel_options",
    "my_pe",
    "n_pes",
    "new_signal",
    "ones",
    "pe_accessible",
    "ptr",
    "put",
    "put_nbi",
    "put_signal",
    "put_signal_nbi",
    "quiet",
    "signal_fetch",
    "signal_wait_until",
    "stats",
    "test",
    "transport",
    "wait_until",
    "zeros",
]
