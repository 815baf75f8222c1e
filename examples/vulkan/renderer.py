"""Stands in for a program that uses Vulkan. It builds renderer.cpp, which needs g++ and Vulkan's headers."""

import contextlib
import ctypes
import functools
import subprocess
import tempfile
from ctypes import byref, c_bool, c_int, c_ubyte, c_uint64, c_void_p
from pathlib import Path

import numpy

TIMEOUT_NS = 60 * 10**9


@functools.cache
def _library():
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).with_suffix(".cpp"), f"{folder}/renderer.so"
        subprocess.run(["g++", "-shared", "-fPIC", source, "-l:libvulkan.so.1", "-o", built], check=True)
        return ctypes.CDLL(built)


class Buffer(ctypes.Structure):
    _fields_ = (
        ("handles", c_void_p * 2),
        ("size", c_uint64),
        ("allocation_size", c_uint64),
        ("mapped", c_void_p),
        ("external", c_bool),
    )

    def array(self, dtype):
        """The contents of a mapped buffer, until the renderer closes."""
        return numpy.frombuffer((c_ubyte * self.size).from_address(self.mapped), dtype)


class Semaphore:
    """`signal` and `wait` are the host's, and for timelines."""

    def __init__(self, call, handle):
        self._call, self.handle = call, handle

    def descriptor(self):
        self._call("semaphore_descriptor", self.handle, byref(fd := c_int()))
        return fd.value

    def signal(self, value):
        self._call("signal_on_host", self.handle, c_uint64(value))

    def wait(self, value):
        self._call("wait_on_host", self.handle, c_uint64(value), c_uint64(TIMEOUT_NS))


class Renderer(ctypes.Structure):
    """The Vulkan device with this UUID or, given none, one that runs on the CPU. Use it in `with`."""

    _fields_ = (("handles", c_void_p * 5), ("host_alignment", c_uint64), ("uuid", c_ubyte * 16))

    def __init__(self, uuid=None):
        self._call("open_device", uuid)
        self._on_gpu, self._owned = uuid is not None, contextlib.ExitStack()

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        if not failure:  # After one, the queue may be waiting for a signal that never comes.
            self.finish()
            self._owned.close()
            self._call("close_device")

    def _call(self, name, *arguments):
        if result := getattr(_library(), name)(byref(self), *arguments):
            raise RuntimeError(f"{name} failed with VkResult {result}")

    def _buffer(self, maker, *arguments, **sizes):
        buffer = Buffer(**sizes)
        self._owned.callback(self._call, "destroy_buffer", byref(buffer))
        self._call(maker, byref(buffer), *arguments)
        return buffer

    def mapped_buffer(self, size):
        return self._buffer("mapped_buffer", size=size)

    def exportable_buffer(self, size, dedicated=False):
        return self._buffer("exportable_buffer", c_bool(dedicated), size=size)

    def descriptor(self, buffer):
        self._call("buffer_descriptor", byref(buffer), byref(fd := c_int()))
        return fd.value

    def buffer_from_descriptor(self, size, fd, allocation_size, offset):
        """Takes the descriptor."""
        sizes = {"size": size, "allocation_size": allocation_size}
        return self._buffer("buffer_from_descriptor", fd, c_uint64(offset), **sizes)

    def buffer_from_host(self, size, pages):
        self._owned.callback(lambda: pages)  # They must outlive Vulkan's memory.
        sizes = {"size": size, "allocation_size": pages.allocation_size}
        return self._buffer("buffer_from_address", c_void_p(pages.address), c_uint64(pages.offset), **sizes)

    def semaphore(self, kind):
        handle = c_void_p()
        self._call("create_semaphore", c_bool(kind == "timeline"), c_bool(self._on_gpu), byref(handle))
        self._owned.callback(self._call, "destroy_semaphore", handle)
        return Semaphore(self._call, handle)

    def copy(self, target, source, offset=0, wait=(None, 0), signal=(None, 0)):
        """Submits a copy to `offset` in the target. `wait` and `signal` are each a semaphore and a value."""
        order = [part for s, value in (wait, signal) for part in (s and s.handle, c_uint64(value or 0))]
        self._call("copy", byref(target), c_uint64(offset), byref(source), *order)

    def finish(self):
        self._call("finish")
