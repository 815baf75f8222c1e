"""Generates calls of the C interface, <pyshmem/host.h>."""

import ctypes
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils

from pyshmem import _core
from pyshmem.numba._lowering import Argument, Type, Value, kind_of

INT, LONG, _BYTE = ir.IntType(32), ir.IntType(64), ir.IntType(8)
_POINTER = _BYTE.as_pointer()
NULL = _POINTER(None)
_ARRAY = ir.LiteralStructType([_POINTER, _POINTER, _POINTER, INT, INT, _BYTE, _BYTE])
_PENDING = 1
SYMBOL_PREFIX = "pyshmem_"
# The functions of `pyshmem_api`, in its order.
FUNCTIONS = (
    *("my_pe", "n_pes", "put", "get", "put_signal", "atomic", "atomic_nbi"),
    *("wait_until", "test", "signal_wait_until", "signal_fetch", "wait_until_many", "test_many"),
    *("fence", "quiet", "barrier_all", "convert", "release_after_quiet", "keep_error"),
)


def add_symbols() -> None:
    """Compiled code finds the functions by name, so that Numba can cache it."""
    _, *addresses = (ctypes.c_void_p * (1 + len(FUNCTIONS))).from_address(_core.HOST_API_ADDRESS)
    for name, address in zip(FUNCTIONS, addresses, strict=True):
        binding.add_symbol(SYMBOL_PREFIX + name, address)
    binding.add_symbol(SYMBOL_PREFIX + "pause_loop", _core.PAUSE_LOOP_ADDRESS)
    binding.add_symbol(SYMBOL_PREFIX + "end_loop", _core.END_LOOP_ADDRESS)


def _reload() -> None:
    HostApi.in_use = True


class KeptError(Exception):
    """Numba raises only exceptions that it knew of when compiling. Making this one raises the call's own."""

    def __init__(self) -> None:
        _core.raise_kept_error()


class HostApi:
    in_use = False  # whether any function of this process makes a call

    def __init__(self, context: Any, builder: Any) -> None:
        self.context, self.builder = context, builder
        HostApi.in_use = True
        # A process that finds the function in Numba's cache imports this package, in order to call this.
        context.active_code_library._reload_init.add(_reload)

    def call(self, name: str, *arguments: Value) -> Value:
        """Returns the function's status, having raised its exception if it failed."""
        status = self.call_unchecked(name, *arguments)
        with cgutils.if_unlikely(self.builder, self.builder.icmp_signed("<", status, INT(0))):
            self.call_unchecked("keep_error")
            self.context.call_conv.return_user_exc(self.builder, KeptError)
        return status

    def array(self, given: Argument) -> Value:
        """The address of a `pyshmem_array`."""
        array, ndim = self._fields(given), given.type.ndim
        shape = self.on_stack(array.shape) if ndim else NULL
        strides = self.on_stack(array.strides) if ndim and given.type.layout != "C" else NULL
        return self._describe(array.data, given.type.dtype, shape, strides, ndim, not given.type.mutable)

    def element(self, address: Value, dtype: Type) -> Value:
        return self._describe(address, dtype, NULL, NULL, 0, False)

    def number(self, given: Argument, dtype: Type) -> Value:
        """The address of a number, taken in `dtype` by the rules of Python's calls."""
        plain = types.unliteral(given.type)
        if isinstance(given.type, types.IntegerLiteral) and isinstance(dtype, types.Integer):
            plain = dtype if dtype.minval <= given.type.literal_value <= dtype.maxval else plain
        value = self.context.cast(self.builder, given.value, given.type, plain)
        address = self.on_stack(self.context.get_value_as_data(self.builder, plain, value))
        if plain == dtype:
            return address
        converted = self.room_for(dtype)
        self.call("convert", self.element(converted, dtype), self.element(address, plain))
        return converted

    def integer(self, given: Argument) -> Value:
        return self.context.cast(self.builder, given.value, given.type, types.int64)

    def size(self, given: Argument) -> Value:
        return self._fields(given).nitems

    def room_for(self, dtype: Type) -> Value:
        slot = cgutils.alloca_once(self.builder, self.context.get_data_type(dtype))
        return self.builder.bitcast(slot, _POINTER)

    def on_stack(self, value: Value) -> Value:
        return self.builder.bitcast(cgutils.alloca_once_value(self.builder, value), _POINTER)

    def load(self, address: Value, dtype: Type) -> Value:
        typed = self.builder.bitcast(address, self.context.get_data_type(dtype).as_pointer())
        return self.context.unpack_value(self.builder, dtype, typed)

    def keep_if_pending(self, status: Value, operand: Argument) -> None:
        """Numba would free an array after its last use in the function, which may precede the quiet."""
        builder, array = self.builder, self._fields(operand)
        pending = builder.icmp_signed("==", status, INT(_PENDING))
        with builder.if_then(builder.and_(pending, cgutils.is_not_null(builder, array.meminfo))):
            self.context.nrt.incref(builder, operand.type, operand.value)
            release = self._declare("NRT_MemInfo_release", ir.VoidType(), [_POINTER])
            owner = builder.bitcast(array.meminfo, _POINTER)
            size = builder.mul(array.nitems, array.itemsize)
            self.call("release_after_quiet", builder.bitcast(release, _POINTER), owner, size)

    def _fields(self, given: Argument) -> Any:
        return self.context.make_array(given.type)(self.context, self.builder, given.value)

    def _describe(
        self, data: Value, dtype: Type, shape: Value, strides: Value, ndim: int, read_only: bool
    ) -> Value:
        itemsize = self.context.get_abi_sizeof(self.context.get_data_type(dtype))
        numbers = INT(ndim), INT(itemsize), _BYTE(ord(kind_of(dtype))), _BYTE(int(read_only))
        struct = _ARRAY(ir.Undefined)
        for index, field in enumerate([self.builder.bitcast(data, _POINTER), shape, strides, *numbers]):
            struct = self.builder.insert_value(struct, field, index)
        return self.on_stack(struct)

    def call_unchecked(self, name: str, *arguments: Value) -> Value:
        function = self._declare(SYMBOL_PREFIX + name, INT, [argument.type for argument in arguments])
        return self.builder.call(function, arguments)

    def _declare(self, symbol: str, result: Any, arguments: list[Any]) -> Any:
        return cgutils.get_or_insert_function(self.builder.module, ir.FunctionType(result, arguments), symbol)
