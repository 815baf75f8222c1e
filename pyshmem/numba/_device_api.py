"""Generates a CUDA kernel's calls of the entry points to the device header."""

from typing import Any

from llvmlite import ir
from numba import cuda, types
from numba.core import cgutils

from pyshmem._cuda import link
from pyshmem.numba._lowering import Argument, Type, Value, enum_value

WORD = ir.IntType(64)


class DeviceApi:
    """One call of a method of `ctx`."""

    def __init__(self, context: Any, builder: Any, method: str, given: dict[str, Argument]) -> None:
        self.context, self.builder, self.method, self.given = context, builder, method, given
        self.handle = link.Handle._make(cgutils.unpack_tuple(builder, given["self"].value))

    def call(self, instance: str, *arguments: Value) -> Value:
        entry = link.Entry(self.given["self"].type.variant, instance, len(arguments))
        if entry not in _linkable:
            _linkable[entry] = cuda.LTOIR(entry.code("ltoir"), name=entry.symbol)
        self.context.active_code_library.add_linking_file(_linkable[entry])
        signature = ir.FunctionType(WORD, [WORD] * (link.HANDLE_WORDS + len(arguments)))
        function = cgutils.get_or_insert_function(self.builder.module, signature, entry.symbol)
        function.attributes.add("convergent")  # It may synchronise its threads.
        return self.builder.call(function, [*self.handle, *arguments])

    def call_if_fitting(
        self, lengths: dict[str, tuple[str, Value]], instance: str, *arguments: Value
    ) -> Value:
        """Makes the call if each array's size compares so with its number. Otherwise, fails the job."""
        builder, result = self.builder, cgutils.alloca_once_value(self.builder, WORD(0))
        end = builder.append_basic_block("called")
        for role, (comparison, wanted) in lengths.items():
            fitting, refused = builder.append_basic_block("fitting"), builder.append_basic_block("refused")
            fits = builder.icmp_unsigned(comparison, self.size(role), wanted)
            builder.cbranch(fits, fitting, refused).set_weights([999, 1])
            builder.position_at_end(refused)
            names = *_characters(f"ctx.{self.method}", 4), *_characters(role, 1)
            self.call("refuse_length", *names, self.size(role), wanted)
            builder.branch(end)
            builder.position_at_end(fitting)
        builder.store(self.call(instance, *arguments), result)
        builder.branch(end)
        builder.position_at_end(end)
        return builder.load(result)

    def array(self, role: str) -> Any:
        return self.context.make_array(self.given[role].type)(
            self.context, self.builder, self.given[role].value
        )

    def address(self, role: str) -> Value:
        return self.builder.ptrtoint(self.array(role).data, WORD)

    def size(self, role: str) -> Value:
        return self.array(role).nitems

    def dtype(self, role: str) -> Type:
        return self.given[role].type.dtype

    def itemsize(self, role: str) -> int:
        return int(self.context.get_abi_sizeof(self.context.get_data_type(self.dtype(role))))

    def integer(self, role: str) -> Value:
        return self.cast(role, types.int64)

    def cast(self, role: str, dtype: Type) -> Value:
        return self.context.cast(self.builder, self.given[role].value, self.given[role].type, dtype)

    def enum(self, role: str) -> Value:
        return enum_value(self.context, self.builder, self.given[role], types.int64)

    def words(self, role: str, dtype: Type) -> tuple[Value, Value]:
        """The two halves of a value's 16 bytes, zero-extended, once it has been cast to `dtype`."""
        slot = self.room()
        self.context.pack_value(self.builder, dtype, self.cast(role, dtype), self._typed(slot, dtype))
        low, high = cgutils.unpack_tuple(self.builder, self.builder.load(slot))
        return low, high

    def from_words(self, dtype: Type, low: Value) -> Value:
        slot = self.room()
        self.builder.store(low, self.builder.bitcast(slot, WORD.as_pointer()))
        return self.load(slot, dtype)

    def room(self) -> Value:
        """Room for any element."""
        return cgutils.alloca_once_value(self.builder, ir.ArrayType(WORD, 2)(None))

    def load(self, slot: Value, dtype: Type) -> Value:
        return self.context.unpack_value(self.builder, dtype, self._typed(slot, dtype))

    def truth(self, word: Value) -> Value:
        return self.builder.icmp_unsigned("!=", word, WORD(0))

    def _typed(self, slot: Value, dtype: Type) -> Value:
        return self.builder.bitcast(slot, self.context.get_data_type(dtype).as_pointer())


_linkable: dict[link.Entry, Any] = {}  # Numba links each object once, however many functions add it.


def _characters(text: str, words: int) -> list[Value]:
    data = text.encode()[: 8 * words - 1]
    return [WORD(int.from_bytes(data[8 * i : 8 * i + 8], "little")) for i in range(words)]
