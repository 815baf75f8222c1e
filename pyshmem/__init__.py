"""One-sided communication (OpenSHMEM) for Python, on CPUs and GPUs.

Importing starts nothing: no MPI, no CUDA, no thread. `init()` starts this PE.
"""

# The aliases keep these modules out of the package's public names.
import importlib as _importlib
import sys as _sys
import types as _types
import typing as _typing
from importlib.util import find_spec as _find_spec

from pyshmem._base import launcher as _launcher

if _typing.TYPE_CHECKING:
    from pyshmem._public import *  # noqa: F403


class _Unloaded(_types.ModuleType):
    """This module's class until a name is first used, so that `pyshmem doctor` runs without the core."""

    def __getattr__(self, name: str) -> object:
        if name == "_core" and not _find_spec("._core", __name__):
            raise ImportError(
                f"{__file__.removesuffix('/__init__.py')} has no compiled core for this Python. A checkout "
                "hides any installed pyshmem: work in another folder, or run `pip install -e .` there."
            )
        if name in ("compat", "external", "moe", "numba", "ops", "qp", "torch", "triton") or (
            name.startswith("_") and name != "__all__"
        ):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        _load()
        return getattr(self, name)

    @property
    def __dict__(self) -> dict[str, object]:  # type: ignore[override]
        _load()
        return globals()


def _load() -> None:
    api = _importlib.import_module("._public", __name__)
    for name in ("__all__", *api.__all__):
        globals().setdefault(name, getattr(api, name))  # A program may have replaced some already.
    _sys.modules[__name__].__class__ = _types.ModuleType


_sys.modules[__name__].__class__ = _Unloaded
_launcher.on_import()
