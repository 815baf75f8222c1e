"""What the calls of `njit` and of `numba.cuda` share: binding arguments, and reading constants and arrays."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from numba import types
from numba.core.errors import TypingError
from numba.core.typing import signature

from pyshmem import _core

Type = Any  # one of Numba's
Value = Any  # one of LLVM's


class Argument(NamedTuple):
    type: Type
    value: Value


def parameters(required: str, optional: str = "") -> inspect.Signature:
    """A signature from names. The optional parameters default to None."""
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    return inspect.Signature(
        [inspect.Parameter(name, kind) for name in required.split()]
        + [inspect.Parameter(name, kind, default=None) for name in optional.split()]
    )


def bind(
    call: str,
    pysig: inspect.Signature,
    args: Sequence[Type],
    keywords: Mapping[str, Type],
    result: Callable[[dict[str, Type]], Type],
) -> Any:
    """Returns Numba's signature for a call. `result` checks the types, by name, and gives the result's."""
    try:
        bound = pysig.bind(*args, **keywords).arguments
        given = {name: bound.get(name, types.none) for name in pysig.parameters}
        return signature(result(given), *given.values()).replace(pysig=pysig)
    except (TypeError, ValueError) as error:
        raise TypingError(f"{call}: {error}") from None


def is_none(given: Type) -> bool:
    return isinstance(given, types.NoneType) or (isinstance(given, types.Omitted) and given.value is None)


def kind_of(dtype: Type) -> str:
    """NumPy's letter for a kind of number, or V for anything else."""
    if isinstance(dtype, types.Integer):
        return "i" if dtype.signed else "u"
    kinds = ((types.Boolean, "b"), (types.Float, "f"), (types.Complex, "c"))
    return next((kind for family, kind in kinds if isinstance(dtype, family)), "V")


def require(given: Type, kinds: Any, role: str, what: str) -> None:
    if not isinstance(given, kinds):
        raise TypeError(f"{role} must be {what}, not {given}")


def check_common(given: Mapping[str, Type]) -> None:
    """Checks the arguments that mean the same to every call."""
    for role, each in given.items():
        if role in ("pe", "root") or (role == "size" and not is_none(each)):
            require(each, types.Integer, role, "an integer")
        elif role in ("value", "cond"):
            require(each, (types.Number, types.Boolean), role, "a number")
        elif role == "cmp" and isinstance(each, types.StringLiteral):
            _core.comparison(each.literal_value)
        elif role == "cmp" and getattr(each, "instance_class", None) is not _core.Cmp:
            raise TypeError(
                f"cmp must be a comparison such as CMP_GE, or a constant such as '>=', not {each}"
            )
        elif role == "sigop" and getattr(each, "instance_class", None) is not _core.SignalOp:
            raise TypeError(f"sigop must be SIGNAL_SET or SIGNAL_ADD, not {each}")
        elif role == "ctx" and not is_none(each):
            raise TypeError("ctx must be None, since compiled code has only the default context")


def enum_value(context: Any, builder: Any, given: Argument, to: Type) -> Value:
    """The number of a `cmp` or a `sigop`."""
    if isinstance(given.type, types.StringLiteral):
        return context.get_constant(to, _core.comparison(given.type.literal_value).value)
    return context.cast(builder, given.value, given.type.dtype, to)
