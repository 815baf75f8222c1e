"""Hooks that report an uncaught exception or a non-zero exit as soon as Python knows of it."""

import atexit
import dis
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType, TracebackType

from pyshmem import _core

# A listener takes the cause, as words to follow "PE 3", and an exit status.
Listener = Callable[[str, int], None]

_INTERRUPTED = 130  # as a shell reports SIGINT
_FREE_TOOL_IDS = (4, 3)  # the ids that sys.monitoring reserves for no kind of tool

_outermost: list[FrameType] = []  # the main thread's frame, if nothing watches for a SystemExit


def on_exception(listener: Listener, silenced: Callable[[], bool]) -> None:
    """Reports an uncaught exception of the main thread. The earlier hook then runs, unless `silenced()`."""
    main_hook = sys.excepthook

    def in_main(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if error is uncaught():
            listener(*describe_exit(error))
        if not silenced():
            main_hook(kind, error, trace)

    sys.excepthook = in_main


class CancelledError(RuntimeError):
    """The program has itself cancelled the call, so a thread that ends with this does not end the job."""


def on_thread_exception(listener: Listener) -> None:
    """Reports an uncaught exception of any other thread. The listener runs in the thread that raised."""
    thread_hook = threading.excepthook

    def in_thread(raised: threading.ExceptHookArgs) -> None:
        # A program with a hook of its own has decided what such an exception means.
        unhandled = threading.excepthook is in_thread and thread_hook is threading.__excepthook__
        if unhandled and raised.exc_value and not isinstance(raised.exc_value, SystemExit | CancelledError):
            cause, status = describe_exit(raised.exc_value)
            listener(f"{cause} (in the thread {threading.current_thread().name!r})", status)
        thread_hook(raised)

    threading.excepthook = in_thread


def on_system_exit(listener: Listener) -> None:
    """Reports a SystemExit with a non-zero status, before Python joins threads or runs exit handlers.

    The listener is never called in Python 3.11, or if other tools hold the ids.
    """
    monitoring = getattr(sys, "monitoring", None)
    free = [tool for tool in _FREE_TOOL_IDS if monitoring and not monitoring.get_tool(tool)]
    if monitoring and free:
        callback = _core.watch_system_exit(lambda status: listener(*_exited(status)))
        monitoring.use_tool_id(free[0], "pyshmem")
        monitoring.register_callback(free[0], monitoring.events.PY_UNWIND, callback)
        monitoring.set_events(free[0], monitoring.events.PY_UNWIND)
    elif running := sys._current_frames().get(threading.main_thread().ident or 0):
        _outermost[:] = [frame for frame, _ in traceback.walk_stack(running) if not frame.f_back]


def exit_status_unknown() -> bool:
    """Whether the program may have exited with a status that no listener was told. Call this at exit."""
    return any(not dis.opname[f.f_code.co_code[f.f_lasti]].startswith("RETURN") for f in _outermost)


def after_exit_handlers(action: Callable[[], None]) -> None:
    """Runs `action` after all exit handlers, when Python drops their arguments."""

    class Last:
        def __del__(self) -> None:
            action()
            _outermost.clear()  # It would keep the program's globals from being finalized.

    atexit.register(id, Last())


def uncaught() -> BaseException | None:
    """The exception that is ending the program. Shells and test runners record ones that they survive."""
    error: BaseException | None = getattr(sys, "last_value", None)
    trace = getattr(sys, "last_traceback", None)
    reached_the_top = trace is not None and trace.tb_frame.f_back is None
    return error if reached_the_top and not hasattr(sys, "ps1") and not sys.flags.inspect else None


def describe_exit(error: BaseException) -> tuple[str, int]:
    """Returns the cause, as one printable line, and the exit status."""
    if isinstance(error, SystemExit):
        return _exited(error.code & 0xFF if isinstance(error.code, int) else int(error.code is not None))
    lines = traceback.format_exception_only(error)
    summary = next((line for line in lines if not line.startswith(" ")), lines[-1]).splitlines()[0]
    summary = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in summary)
    return f"ended with {summary}", _INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1


def _exited(status: int) -> tuple[str, int]:
    return f"exited with status {status}", status
