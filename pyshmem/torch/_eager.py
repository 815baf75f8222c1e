"""Keeps torch.compile out of the classes whose methods PyTorch expects to be compiled code."""

import inspect
from typing import TypeVar

from pyshmem import _core

_Class = TypeVar("_Class", bound=type)


def eager_overrides(cls: _Class) -> _Class:
    """Makes each method that overrides another run as it is written. A graph then breaks at its call."""
    for name, method in list(vars(cls).items()):
        if inspect.isfunction(method) and not name.startswith("__") and hasattr(cls.__mro__[1], name):
            setattr(cls, name, _core.eager_method(method))
    return cls
