"""Compiling kernels against the device headers."""

import functools
import hashlib
from pathlib import Path
from typing import Any

from pyshmem._base import settings
from pyshmem._base.file_cache import cached_file, digest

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
    hashed = hashlib.sha256()
    for header in sorted([*_INCLUDE.rglob("*.h"), *_INCLUDE.rglob("*.cuh"), *_SOURCES.rglob("*.cuh")]):
        hashed.update(header.read_bytes())
    return hashed.hexdigest()


def load(file: str, name: str, defines: tuple[str, ...] = (), arch: str = "") -> Any:
    """Returns one of the library's kernels, loaded on the current GPU. `arch` is a target such as sm_90a."""
    import cupy

    return _function(file, name, defines, arch, cupy.cuda.runtime.getDevice())


@functools.cache
def _function(file: str, name: str, defines: tuple[str, ...], arch: str, device: int) -> Any:
    return _module(file, defines, arch).get_function(name)


@functools.cache
def _module(file: str, defines: tuple[str, ...], arch: str) -> Any:
    import cupy

    source, options = (_SOURCES / file).read_text(), _options(defines)
    if not arch:
        return cupy.RawModule(code=source, options=options)
    # CuPy always names the GPU's plain target, and CUDA 12's NVRTC refuses a second one.
    job = file, source, (f"-arch={arch}", "-ftz=true", *options)
    name = f"{digest((cupy.cuda.nvrtc.getVersion(), job))}.cubin"
    return cupy.RawModule(path=str(cached_file(name, functools.partial(_compile, *job))))


def _compile(file: str, source: str, options: tuple[str, ...]) -> bytes:
    from cupy.cuda import nvrtc

    program = nvrtc.createProgram(source, file, [], [])
    try:
        nvrtc.compileProgram(program, list(options))
        return bytes(nvrtc.getCUBIN(program))
    except nvrtc.NVRTCError as error:
        raise RuntimeError(f"{file} does not compile:\n{nvrtc.getProgramLog(program)}") from error
    finally:
        nvrtc.destroyProgram(program)


def _options(defines: tuple[str, ...]) -> tuple[str, ...]:
    # The host has checked our kernels' operands, and their scratch memory lies in no array.
    unchecked = (option for option in kernel_options() if option != "-DPYSHMEM_CHECK")
    return (*unchecked, f"-I{_SOURCES}", *(f"-D{define}" for define in defines))
