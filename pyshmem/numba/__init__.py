"""Communication from Numba. See docs/kernels.md.

After this import, `numba.njit` functions can make pyshmem's calls. A `numba.cuda.jit` kernel takes `ctx()`.
"""

from importlib.util import find_spec as _find_spec

from pyshmem._cuda.link import Handle as _Handle
from pyshmem.numba import _njit
from pyshmem.numba._context import KernelCtx as _KernelCtx

__all__ = ["ctx"]


def ctx() -> _KernelCtx:
    """The argument through which a `numba.cuda.jit` kernel communicates. It stays valid until finalize.

    Collective if the job has not used the GPU yet.
    """
    if not _find_spec("numba_cuda"):
        raise ImportError(
            "kernels on the GPU need the package numba-cuda, not the CUDA target built into Numba"
        )
    from pyshmem.numba import _cuda  # noqa: F401  It registers the context's methods.

    return _KernelCtx(_Handle.current())


_njit.register()
