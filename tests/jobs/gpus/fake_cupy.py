"""As much of CuPy as a job needs to start its GPUs and to move arrays between them, over libcuda.cpp.

Like CuPy, it queues kernels and copies between GPUs, and runs them only when someone waits for that device.
"""

import collections
import ctypes
import functools
import sys
from types import SimpleNamespace

import numpy

driver = ctypes.CDLL("libcuda.so.1")
FIRST_PRIMARY, SELF_TEST_KERNEL = 100, 2

queued = collections.defaultdict(list)  # by device
launches = []  # the names of the kernels
lost_launches = set()  # by their indices in `launches`


def _ask(function, kind):
    result = kind()
    function(ctypes.byref(result))
    return result.value


def current_context():
    return _ask(driver.cuCtxGetCurrent, ctypes.c_long)


def get_device():
    return (current_context() or FIRST_PRIMARY) - FIRST_PRIMARY


def set_device(ordinal):
    driver.cuCtxSetCurrent(ctypes.c_long(FIRST_PRIMARY + ordinal))


def pci_address(ordinal):
    address = ctypes.create_string_buffer(16)
    driver.cuDeviceGetPCIBusId(address, len(address), ordinal)
    return address.value.decode()


class Device:
    def __init__(self, ordinal=None):
        self.id = get_device() if ordinal is None else ordinal
        self.attributes = {"MultiProcessorCount": 120}

    def __enter__(self):
        self._previous = get_device()
        set_device(self.id)

    def __exit__(self, *_):
        set_device(self._previous)

    def synchronize(self):
        while queued[self.id]:
            queued[self.id].pop(0)()


class RawModule:
    def __init__(self, code, options):
        self._code = code

    def get_function(self, name):
        assert name.rstrip("0123456789") in self._code  # A macro may append a number.
        return Kernel(name)


class Kernel:
    """Only `peer_test` can be called."""

    def __init__(self, name):
        self.name, self.kernel = name, SimpleNamespace(ptr=SELF_TEST_KERNEL if name == "self_test" else 1)

    def __call__(self, grid, block, arguments):
        assert (self.name, grid) == ("peer_test", (1,))
        if len(launches) not in lost_launches:
            queued[get_device()].append(functools.partial(ctypes.memmove, *arguments, 8 * block[0]))
        launches.append(self.name)


class ndarray:
    def __init__(self, values, ordinal):
        self.values, self.device = values, Device(ordinal)
        self.data = SimpleNamespace(device_id=ordinal, ptr=values.ctypes.data)

    def __getattr__(self, name):
        if name not in ("shape", "strides", "ndim", "size", "nbytes", "itemsize", "dtype", "flags"):
            raise AttributeError(name)
        return getattr(self.values, name)

    def __dlpack__(self):
        raise NotImplementedError

    def __getitem__(self, index):
        return ndarray(self.values[index], self.device.id)

    def transpose(self, *axes):
        return ndarray(self.values.transpose(*axes), self.device.id)

    def copy(self, order):
        return array(self, order)

    def get(self):
        self.device.synchronize()
        return self.values.copy(order="C")


def array(source, order):
    copy = ndarray(numpy.zeros_like(source.values, order=order), get_device())
    queued[get_device()].append(functools.partial(numpy.copyto, copy.values, source.values))
    return copy


def asarray(values, blocking=False):
    return ndarray(values.copy(order="K"), get_device())


cuda = SimpleNamespace(
    Device=Device,
    get_current_stream=lambda ordinal=None: SimpleNamespace(ptr=0, synchronize=Device(ordinal).synchronize),
    driver=SimpleNamespace(ctxGetCurrent=current_context),
    runtime=SimpleNamespace(
        getDevice=get_device,
        setDevice=set_device,
        getDeviceCount=functools.partial(_ask, driver.cuDeviceGetCount, ctypes.c_int),
        deviceGetPCIBusId=pci_address,
        streamIsCapturing=bool,
    ),
)
sys.modules["cupy"] = sys.modules[__name__]
