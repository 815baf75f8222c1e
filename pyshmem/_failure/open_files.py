"""Flushes and closes the program's open files, in a process that may be ended before Python does that."""

import contextlib
import gc
import io
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

# A thread that computes would otherwise keep the GIL for 5 ms after each write gives it up.
_SWITCH_SECONDS = 1e-4


class _OpenFiles(NamedTuple):
    streams: list[io.IOBase]
    log_handlers: list[Any]
    tar_files: list[Any]
    zip_files: list[Any]


# The module and base class of each field above. A module that is not imported has no instances.
_BASES = (("io", "IOBase"), ("logging", "Handler"), ("tarfile", "TarFile"), ("zipfile", "ZipFile"))


def flush_all() -> None:
    sys.setswitchinterval(_SWITCH_SECONDS)
    _flush(_find())


def close_all() -> None:
    """Flushes all files, and closes archives and compressed files, which are valid only once closed."""
    sys.setswitchinterval(_SWITCH_SECONDS)
    files = _find()
    _flush(files)
    # A tar file may write to a compressed stream, and that stream to a zip file.
    _call_each("close", filter(_is_written_archive, files.tar_files))
    _call_each(
        "close", (file for file in _writable(files.streams) if not (_is_text(file) or _is_plain(file)))
    )
    _call_each("close", filter(_is_written_archive, files.zip_files))
    _flush_streams(files.streams)


def _flush(files: _OpenFiles) -> None:
    _flush_streams(files.streams)
    _call_each("flush", files.log_handlers)


def _flush_streams(streams: list[io.IOBase]) -> None:
    """Flushes wrappers before the streams that they write to."""
    _call_each("flush", sorted(_writable(streams), key=lambda file: (not _is_text(file), _is_plain(file))))


def _call_each(method: str, files: Iterable[Any]) -> None:
    for file in files:
        with contextlib.suppress(Exception):  # One broken file must not cost the others their data.
            getattr(file, method)()


def _find() -> _OpenFiles:
    """Looks only at the objects' types, since `isinstance` may run a proxy's code."""
    gc.unfreeze()  # The garbage collector does not list frozen objects.
    # No tuple is made from a generator, which fails if another thread lists the objects meanwhile.
    bases = tuple([getattr(sys.modules.get(module), name, ()) for module, name in _BASES])
    objects = gc.get_objects()
    types = {kind for kind in set(map(type, objects)) if issubclass(kind, bases)}
    found = [each for each in objects if type(each) in types]
    return _OpenFiles(*[[each for each in found if issubclass(type(each), base)] for base in bases])


def _is_written_archive(archive: Any) -> bool:
    return getattr(archive, "mode", "r") != "r"


def _writable(streams: list[io.IOBase]) -> list[io.IOBase]:
    files = []
    for file in streams:
        with contextlib.suppress(Exception):
            if file.writable():
                files.append(file)
    return files


def _is_text(file: io.IOBase) -> bool:
    return isinstance(file, io.TextIOBase)


def _is_plain(file: io.IOBase) -> bool:
    return type(file).__module__ == "_io"
