"""The methods of the context that a `numba.cuda.jit` kernel takes. They are those of `pyshmem::Ctx`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy
from numba import types
from numba.cuda import cudadecl, cudaimpl
from numba.cuda.datamodel.models import UniTupleModel
from numba.cuda.extending import register_model
from numba.cuda.typing.templates import AbstractTemplate, AttributeTemplate

from pyshmem._base.atomics import ATOMICS, AtomicForm
from pyshmem._cuda import link
from pyshmem.numba._context import CtxType
from pyshmem.numba._device_api import WORD, DeviceApi
from pyshmem.numba._lowering import (
    Argument,
    Type,
    Value,
    bind,
    check_common,
    is_none,
    kind_of,
    parameters,
    require,
)

_SCOPES = ("thread", "warp", "block")
_REDUCTIONS = ("sum", "prod", "min", "max", "and", "or", "xor", "avg")  # in the order of `Reduce`
_ONE_ELEMENT = ("==", WORD(1))
_templates: dict[str, Any] = {}

register_model(CtxType)(UniTupleModel)


@cudadecl.registry.register_attr
class _Methods(AttributeTemplate):  # type: ignore[misc]
    key = CtxType

    def generic_resolve(self, ctx: CtxType, name: str) -> Type:
        return types.BoundFunction(_templates[name], ctx) if name in _templates else None


def _define(
    name: str,
    required: str,
    optional: str,
    generate: Callable[[DeviceApi], Value | None],
    result: Callable[[dict[str, Type]], Type] = lambda given: types.none,
) -> None:
    """`result` gives the type that the method returns, and may check its arguments' further."""
    pysig = parameters(f"self {required}", optional)

    def check(given: dict[str, Type]) -> Type:
        _check(given)
        return result(given)

    class Template(AbstractTemplate):  # type: ignore[misc]
        key, prefer_literal = (CtxType, name), True

        def generic(self, args: Any, keywords: Any) -> Any:
            return bind(f"ctx.{name}", pysig, (self.this, *args), keywords, check).as_method()

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Value:
        given = dict(zip(pysig.parameters, map(Argument, signature.args, values), strict=True))
        returned = generate(DeviceApi(context, builder, name, given))
        return context.get_dummy_value() if returned is None else returned

    _templates[name] = Template
    cudaimpl.registry.lower(Template.key, CtxType, types.VarArg(types.Any))(lower)


# ---- Types


def _check(given: dict[str, Type]) -> None:
    check_common(given)
    for role in filter(given.__contains__, ("target", "source", "signal", "ivar")):
        require(given[role], types.Array, f"the {role}", "an array, or a slice such as a[3:4]")
        is_one_element = role in ("signal", "ivar") or not {"target", "source"} <= given.keys()
        if given[role].layout != "C" and not is_one_element:
            raise TypeError(f"the {role} must be contiguous, in C order, but its type is {given[role]}")
    if "target" in given and "source" in given and given["target"].dtype != given["source"].dtype:
        raise TypeError(
            f"the source has dtype {given['source'].dtype} and the target {given['target'].dtype}"
        )
    if "signal" in given and given["signal"].dtype != types.uint64:
        raise TypeError(f"a signal has dtype uint64, not {given['signal'].dtype}")
    for role, choices in (("scope", _SCOPES), ("op", _REDUCTIONS)):
        if role in given:
            _choice(role, given[role], choices)


def _choice(role: str, given: Type, choices: tuple[str, ...]) -> str:
    """A constant's value. By default, it is the first of `choices`."""
    if is_none(given):
        return choices[0]
    if not isinstance(given, types.StringLiteral) or given.literal_value not in choices:
        raise TypeError(f"{role} must be one of the constants {', '.join(map(repr, choices))}, not {given}")
    return str(given.literal_value)


def _real(dtype: Type) -> numpy.dtype[Any] | None:
    is_real = kind_of(dtype) in "iu" or dtype in (types.float32, types.float64)
    return numpy.dtype(dtype.name) if is_real else None


def _boolean(given: dict[str, Type]) -> Type:
    return types.boolean


def _element(role: str, given: dict[str, Type]) -> Type:
    if isinstance(dtype := given[role].dtype, types.Record | types.CharSeq | types.UnicodeCharSeq):
        raise TypeError(f"it takes numbers, not {dtype}; put and get take any dtype")
    return dtype if role == "source" else types.none


def _word_of_wait(given: dict[str, Type]) -> Type:
    dtype, value = given["ivar"].dtype, given["value"]
    link.word(_real(dtype), dtype)
    if isinstance(dtype, types.Integer) and (
        kind_of(value) in "fc"
        or (
            isinstance(value, types.IntegerLiteral)
            and not dtype.minval <= value.literal_value <= dtype.maxval
        )
    ):
        raise TypeError(f"a variable of dtype {dtype} cannot be compared with {value}")
    return types.boolean


def _word_of_atomic(form: AtomicForm, given: dict[str, Type]) -> Type:
    link.atomic_arguments(form, _real(dtype := given["target"].dtype), dtype)
    return dtype if form.fetching else types.none


def _reducible(given: dict[str, Type]) -> Type:
    if _real(given["target"].dtype) is None:
        raise TypeError(f"it takes integers, float32 and float64, not {given['target'].dtype}")
    return types.boolean


# ---- Code


def _scope(api: DeviceApi) -> str:
    return _choice("scope", api.given["scope"].type, _SCOPES).title()


def _units(api: DeviceApi) -> tuple[str, Value]:
    """The type in which the source's elements move, and how many of it they make."""
    itemsize, dtype = api.itemsize("source"), api.dtype("source")
    if isinstance(dtype, types.Record | types.CharSeq | types.UnicodeCharSeq):
        width = 1  # Nothing is known of its alignment.
    else:
        width = itemsize // 2 if isinstance(dtype, types.Complex) else itemsize
    return link.unit(width), api.builder.mul(api.size("source"), WORD(itemsize // width))


def _my_pe(api: DeviceApi) -> Value:
    return api.builder.and_(api.handle.me_and_pes, WORD(0xFFFFFFFF))


def _n_pes(api: DeviceApi) -> Value:
    return api.builder.lshr(api.handle.me_and_pes, WORD(32))


def _ptr(api: DeviceApi) -> Value:
    builder, view = api.builder, api.array("target")
    address = api.call(f"ptr<{link.unit(1)}>", api.address("target"), api.integer("pe"))
    reached = api.truth(address)
    view.data = builder.inttoptr(address, view.data.type)
    view.nitems = builder.select(reached, view.nitems, WORD(0))
    view.shape = builder.select(reached, view.shape, view.shape.type(None))
    view.meminfo, view.parent = view.meminfo.type(None), view.parent.type(None)
    return view._getvalue()


def _p(api: DeviceApi) -> None:
    arguments = api.address("target"), *api.words("value", api.dtype("target")), api.integer("pe")
    api.call_if_fitting({"target": _ONE_ELEMENT}, f"p<{link.unit(api.itemsize('target'))}>", *arguments)


def _g(api: DeviceApi) -> Value:
    slot = api.room()
    arguments = api.builder.ptrtoint(slot, WORD), api.address("source"), api.integer("pe")
    api.call_if_fitting({"source": _ONE_ELEMENT}, f"g<{link.unit(api.itemsize('source'))}>", *arguments)
    return api.load(slot, api.dtype("source"))


def _signal_arguments(api: DeviceApi) -> list[Value]:
    return [api.address("signal"), api.cast("value", types.uint64), api.enum("sigop")]


def _transfer(api: DeviceApi) -> None:
    unit, count = _units(api)
    lengths = {"target": (">=", api.size("source"))}
    arguments = [api.address("target"), api.address("source"), count]
    if "signal" in api.given:
        lengths["signal"] = _ONE_ELEMENT
        arguments += _signal_arguments(api)
    api.call_if_fitting(lengths, f"{api.method}<{_scope(api)}, {unit}>", *arguments, api.integer("pe"))


def _signal(api: DeviceApi) -> None:
    arguments = *_signal_arguments(api), api.integer("pe")
    api.call_if_fitting({"signal": _ONE_ELEMENT}, f"signal<{_scope(api)}>", *arguments)


def _atomic(form: AtomicForm, api: DeviceApi) -> Value | None:
    dtype = api.dtype("target")
    if form.increments:
        api.given["value"] = Argument(dtype, api.context.get_constant(dtype, 1))
    cond, value = (api.words(role, dtype)[0] if role in api.given else WORD(0) for role in ("cond", "value"))
    instance = f"atomic<{link.atomic_arguments(form, _real(dtype), dtype)}>"
    old = api.call_if_fitting(
        {"target": _ONE_ELEMENT}, instance, api.address("target"), cond, value, api.integer("pe")
    )
    return api.from_words(dtype, old) if form.fetching else None


def _order(api: DeviceApi) -> Value | None:
    done = api.call(f"{api.method}<{_scope(api)}>")
    return None if api.method == "fence" else api.truth(done)


def _wait(api: DeviceApi) -> Value:
    dtype = api.dtype("ivar")
    instance = f"{api.method}<{_scope(api)}, {link.word(_real(dtype), dtype)}>"
    arguments = api.address("ivar"), api.enum("cmp"), api.words("value", dtype)[0]
    return api.truth(api.call_if_fitting({"ivar": _ONE_ELEMENT}, instance, *arguments))


def _collective(api: DeviceApi) -> Value:
    builder, size, pes = api.builder, api.size("source"), _n_pes(api)
    unit, count = _units(api)
    lengths = {"target": (">=", builder.mul(size, pes) if api.method == "fcollect" else size)}
    more = []
    if api.method == "alltoall":
        lengths["source"] = "==", builder.sub(size, builder.urem(size, pes))
        count = builder.udiv(count, pes)
    elif api.method == "broadcast":
        more = [api.integer("root")]
    elif api.method == "reduce":
        unit = link.number(numpy.dtype(api.dtype("source").name))
        more = [WORD(_REDUCTIONS.index(_choice("op", api.given["op"].type, _REDUCTIONS)))]
    arguments = api.address("target"), api.address("source"), count, *more
    return api.truth(api.call_if_fitting(lengths, f"{api.method}<{unit}>", *arguments))


def _register() -> None:
    _define("my_pe", "", "", _my_pe, lambda given: types.int64)
    _define("n_pes", "", "", _n_pes, lambda given: types.int64)
    _define("ptr", "target pe", "", _ptr, lambda given: given["target"])
    _define("p", "target value pe", "", _p, partial(_element, "target"))
    _define("g", "source pe", "", _g, partial(_element, "source"))
    for name in ("put", "put_nbi", "get", "get_nbi"):
        _define(name, "target source pe", "scope", _transfer)
    for name in ("put_signal", "put_signal_nbi"):
        _define(name, "target source signal value sigop pe", "scope", _transfer)
    _define("signal", "signal value sigop pe", "scope", _signal)
    for name, form in ATOMICS.items():
        required = " ".join(["target", *form.operands, "pe"])
        _define(name, required, "", partial(_atomic, form), partial(_word_of_atomic, form))
    _define("fence", "", "scope", _order)
    for name in ("ok", "quiet", "barrier_all"):
        _define(name, "", "scope", _order, _boolean)
    for name in ("wait_until", "test"):
        _define(name, "ivar cmp value", "scope", _wait, _word_of_wait)
    _define("broadcast", "target source root", "", _collective, _boolean)
    for name in ("fcollect", "alltoall"):
        _define(name, "target source", "", _collective, _boolean)
    _define("reduce", "target source", "op", _collective, _reducible)


_register()
