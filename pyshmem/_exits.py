"""Learns how the program is ending, as soon as Python knows: before it prints, or waits for other threads."""

import ctypes
import gc
import sys
import threading
import traceback
from collections.abc import Callable
from types import TracebackType

from . import _core

# Takes the cause, as words to follow "PE 3", and an exit status.
Listener = Callable[[str, int], None]

_INTERRUPTED = 130  # as a shell reports SIGINT


def on_exception(listener: Listener, moot: Callable[[], bool]) -> None:
    """For one that nothing catches in the main thread. Unless it is `moot`, the earlier hook then runs."""
    main_hook = sys.excepthook

    def in_main(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if error is uncaught():
            listener(*explain(error))
        if not moot():
            main_hook(kind, error, trace)

    sys.excepthook = in_main


def on_thread_exception(listener: Listener) -> None:
    """The same for other threads."""
    thread_hook = threading.excepthook

    def in_thread(raised: threading.ExceptHookArgs) -> None:
        # A program with a hook of its own has decided what such an exception means.
        unhandled = threading.excepthook is in_thread and thread_hook is threading.__excepthook__
        if unhandled and raised.exc_value and not isinstance(raised.exc_value, SystemExit):
            cause, status = explain(raised.exc_value)
            listener(f"{cause} (in the thread {threading.current_thread().name!r})", status)
        thread_hook(raised)

    threading.excepthook = in_thread


def on_exit_status(listener: Listener) -> None:
    """For a SystemExit that nothing catches, unless its status is 0.

    Python has no hook for it, and tells exit handlers nothing. But it does ask the exception for its `code`,
    which no one else does from outside every frame.
    """
    attributes = gc.get_referents(vars(SystemExit))[0]
    member = attributes["code"]

    def code(error: SystemExit) -> object:
        value = member.__get__(error)
        status = value % 256 if isinstance(value, int) else int(value is not None)
        if status and sys._getframe().f_back is None:
            listener(f"exited with status {status}", status)
        return value

    attributes["code"] = property(code, member.__set__, member.__delete__, member.__doc__)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(SystemExit))
    if sys.version_info < (3, 12):
        _core.instantiate_exits(sys.exit)


def uncaught() -> BaseException | None:
    """The exception that is ending the program. Shells and test runners record ones that they survive."""
    error: BaseException | None = getattr(sys, "last_value", None)
    trace = getattr(sys, "last_traceback", None)
    reached_the_top = trace is not None and trace.tb_frame.f_back is None
    return error if reached_the_top and not hasattr(sys, "ps1") and not sys.flags.inspect else None


def explain(error: BaseException) -> tuple[str, int]:
    """What a listener takes. The cause is one printable line."""
    lines = traceback.format_exception_only(error)
    summary = next((line for line in lines if not line.startswith(" ")), lines[-1]).splitlines()[0]
    summary = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in summary)
    return f"ended with {summary}", _INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1
