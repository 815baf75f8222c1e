"""Compiled code that is kept on disk, for what CuPy's cache does not cover."""

import contextlib
import functools
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path


def digest(parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]


def cached_file(name: str, make: Callable[[], bytes]) -> Path:
    """The cache's file of this name, which must determine its contents."""
    path = _cache_folder() / name
    if not path.exists():
        contents = make()
        # Other PEs may be making it too, and none may see half of it.
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as partial:
            partial.write(contents)
            partial.flush()
            os.fsync(partial.fileno())
        os.replace(partial.name, path)
    return path


@functools.cache
def _cache_folder() -> Path:
    with contextlib.suppress(OSError, RuntimeError):  # A compute node may have no home to write to.
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "pyshmem")
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    return Path(_temporary_folder().name)


@functools.cache
def _temporary_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="pyshmem-")
