"""The options that importing `shmem` reads."""

import os
from typing import Any

_TRUTHS = {
    **dict.fromkeys(("1", "y", "yes", "on", "true"), True),
    **dict.fromkeys(("0", "n", "no", "off", "false"), False),
}


class Rc:
    """Start-up options. Set them by attribute or by a call, before `shmem` is imported.

    initialize: whether that import starts this PE.
    threads, thread_level: whether it asks for a thread level, and which. Every level is granted.
    finalize: whether the program counts on being finalized at exit. A PE that is still running always
        is, because its peers would otherwise take it for dead.
    """

    __module__ = "pyshmem.compat"

    initialize: bool = True
    threads: bool = False
    thread_level: str = "multiple"
    finalize: bool | None = None

    def __init__(self, **options: Any) -> None:
        self(**options)

    def __call__(self, **options: Any) -> None:
        """Sets all of these options or, if one is unknown, none."""
        if unknown := options.keys() - _OPTIONS:
            raise TypeError(f"rc has no option {min(unknown)!r}; it has {', '.join(_OPTIONS)}")
        vars(self).update(options)

    def __setattr__(self, name: str, value: Any) -> None:
        self(**{name: value})

    def __repr__(self) -> str:
        return f"<{self.__module__}.rc>"


_OPTIONS = tuple(Rc.__annotations__)
rc = Rc()


def read_environment() -> None:
    """Lets the SHMEM4PY_RC_* variables override what the program has set."""
    for option in _OPTIONS:
        variable = f"SHMEM4PY_RC_{option.upper()}"
        text = os.environ.get(variable, "").lower()
        if not text:
            continue
        if option != "thread_level" and text not in _TRUTHS:
            raise ValueError(f"{variable} is {text!r}; it must be one of {', '.join(_TRUTHS)}")
        setattr(rc, option, _TRUTHS.get(text, text))
