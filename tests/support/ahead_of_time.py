"""Compiles and links kernels of Triton and numba.cuda for an H100, with no GPU."""

from pyshmem._cuda.link import Handle

_HEAP = 0x7F00_0000_0000


def handle(route):
    rings, offsets = (0 if route == "direct" else _HEAP - 512), (_HEAP - 256 if route == "mixed" else 0)
    return Handle(_HEAP - 1024, rings, offsets, _HEAP, 1 << 37, 1 << 26, 2 << 32, 0, 0xFFFFFFFF)


def compile_triton(kernel, route, *args, **options):
    """An argument that is a NumPy array stands for one on the GPU."""
    import numpy
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    from pyshmem.triton import _context, _kernels

    class Driver:
        get_current_device = get_current_stream = staticmethod(lambda *_: 0)
        get_current_target = staticmethod(lambda: GPUTarget("cuda", 90, 32))

    driver.set_active(Driver())
    args = [_kernels._Pointer(each) if isinstance(each, numpy.ndarray) else each for each in args]
    return kernel.run(
        _context.ctx_of(handle(route), _HEAP + (1 << 24)), *args, grid=(1,), warmup=True, **options
    )


def numba_ctx(route):
    import tests.support.numba_cuda  # noqa: F401
    from pyshmem.numba import _context, _cuda  # noqa: F401  # isort: skip

    return _context.KernelCtx(handle(route))


def compile_numba(kernel, route, *args):
    """Returns the linked code."""
    from numba import typeof

    from tests.support.numba_cuda import cuda

    signature = tuple(map(typeof, (numba_ctx(route), *args)))
    own, *entries = cuda.compile_all(kernel.py_func, signature, device=False, abi="numba", cc=(9, 0))[0]
    linker = cuda.cudadrv.driver._Linker(cc=(9, 0, "a"), lto=True)
    linker.add_ltoir(own)
    for entry in entries:
        linker.add_file_guess_ext(entry)
    return linker.complete().code
