"""Compiling kernels against the device headers."""

import functools
import hashlib
import tempfile
from pathlib import Path
from typing import Any

from pyshmem._base import settings

_INCLUDE = Path(__file__).parents[1] / "include"
_SOURCES = Path(__file__).parents[1] / "kernels"


def kernel_options() -> tuple[str, ...]:
    """The options with which `cupy.RawKernel` finds `<pyshmem/device.cuh>`. Needs no GPU.

    They carry a hash of the headers, because CuPy's cache does not notice a changed include.
    """
    return (
        f"-I{_INCLUDE}",
        f"-DPYSHMEM_HEADERS=0x{headers_digest()[:16]}",
        *(["-DPYSHMEM_CHECK"] if settings.checking() else []),
        *(["-DPYSHMEM_TRACE"] if settings.trace_file() else []),
    )


def get_include() -> str:
    """The folder of `<pyshmem/host.h>`, for C and Cython, and of the device headers."""
    return str(_INCLUDE)


@functools.cache
def headers_digest() -> str:
    digest = hashlib.sha256()
    for header in sorted([*_INCLUDE.rglob("*.h"), *_INCLUDE.rglob("*.cuh"), *_SOURCES.rglob("*.cuh")]):
        digest.update(header.read_bytes())
    return digest.hexdigest()


def load(file: str, name: str, defines: tuple[str, ...] = ()) -> Any:
    """Returns one of the library's kernels, loaded on the current GPU."""
    import cupy

    return _function(file, name, defines, cupy.cuda.runtime.getDevice())


def load_for(arch: str, file: str, name: str, defines: tuple[str, ...]) -> Any:
    """Like `load`, but uncached and for a target such as sm_90a.

    CuPy always names the GPU's plain target, and CUDA 12's NVRTC refuses a second one.
    """
    import cupy
    from cupy.cuda import nvrtc

    program = nvrtc.createProgram((_SOURCES / file).read_text(), file, [], [])
    try:
        nvrtc.compileProgram(program, [f"-arch={arch}", "-ftz=true", *_options(defines)])
        code = nvrtc.getCUBIN(program)
    except nvrtc.NVRTCError as error:
        raise RuntimeError(f"{file} does not compile for {arch}:\n{nvrtc.getProgramLog(program)}") from error
    finally:
        nvrtc.destroyProgram(program)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        Path(cubin.name).write_bytes(code)
        return cupy.RawModule(path=cubin.name).get_function(name)


@functools.cache
def _function(file: str, name: str, defines: tuple[str, ...], device: int) -> Any:
    return _module(file, defines).get_function(name)


@functools.cache
def _module(file: str, defines: tuple[str, ...]) -> Any:
    import cupy

    return cupy.RawModule(code=(_SOURCES / file).read_text(), options=_options(defines))


def _options(defines: tuple[str, ...]) -> tuple[str, ...]:
    # The host has checked our kernels' operands, and their scratch memory lies in no array.
    unchecked = (option for option in kernel_options() if option != "-DPYSHMEM_CHECK")
    return (*unchecked, f"-I{_SOURCES}", *(f"-D{define}" for define in defines))
