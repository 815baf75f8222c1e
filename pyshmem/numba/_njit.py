"""Teaches `numba.njit` the host calls. Whatever types cannot rule out is left to the calls' own checks."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy
from numba import types
from numba.core.cpu import CPUContext
from numba.core.errors import TypingError
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.cpython.listobj import ListInstance
from numba.extending import lower_builtin
from numba.np.numpy_support import as_dtype

import pyshmem as shmem
from pyshmem._base.atomics import ATOMICS, AtomicForm
from pyshmem.numba import _parallel, _plain_reads
from pyshmem.numba._host_api import INT, LONG, NULL, HostApi, add_symbols
from pyshmem.numba._lowering import (
    Argument,
    Type,
    Value,
    bind,
    check_common,
    enum_value,
    is_none,
    kind_of,
    parameters,
    require,
)

Arguments = dict[str, Argument]
_NUMBERS = (types.Number, types.Boolean)
# The results of the waits on many variables, in the order of <pyshmem/host.h>.
_MANY = {"all": types.boolean, "any": types.Optional(types.int64), "some": types.List(types.int64)}
_VECTOR = 4


def register() -> None:
    add_symbols()
    _parallel.register()
    _plain_reads.register()
    for name in ("my_pe", "n_pes"):
        _define(name, "", "", partial(_query, name), types.int64)
    for name, optional in (("fence", "ctx"), ("quiet", "ctx"), ("barrier_all", "")):
        _define(name, "", optional, partial(_order, name))
    for suffix in ("", "_nbi"):
        for name in ("put", "get", "put_signal"):
            required = "target source pe" + " signal value sigop" * (name == "put_signal")
            _define(name + suffix, required, "size ctx", partial(_transfer, name, bool(suffix)))
    for name, form in ATOMICS.items():
        required = " ".join(["target", *form.operands, "pe"])
        _define(name, required, "ctx", partial(_atomic, form), "target" if form.fetching else types.none)
        if form.fetching:
            _define(f"{name}_nbi", f"fetch {required}", "ctx", partial(_atomic, form))
    _define("wait_until", "ivar cmp value", "", partial(_wait, "wait_until"))
    _define("test", "ivar cmp value", "", partial(_wait, "test"), types.boolean)
    _define("signal_wait_until", "signal cmp value", "", partial(_wait, "signal_wait_until"), "signal")
    _define("signal_fetch", "signal", "", partial(_wait, "signal_fetch"), "signal")
    for op in ("add", "set"):
        _define(f"signal_{op}", "signal value pe", "ctx", partial(_signal, ATOMICS[f"atomic_{op}"]))
    for verb, which, vector in itertools.product(("wait_until", "test"), _MANY, (False, True)):
        name, required = f"{verb}_{which}" + "_vector" * vector, "ivars cmp value" + "s" * vector
        result = types.none if (verb, which) == ("wait_until", "all") else _MANY[which]
        _define(name, required, "status", partial(_wait_many, verb, which), result)


def _define(
    name: str,
    required: str,
    optional: str,
    generate: Callable[[HostApi, Arguments], Value | None],
    result: Type | str = types.none,
) -> None:
    """`result` is a type, or the parameter whose dtype the call returns."""
    function, pysig = getattr(shmem, name), parameters(required, optional)

    def check(given: dict[str, Type]) -> Type:
        _check(name, given)
        return given[result].dtype if isinstance(result, str) else result

    class Template(AbstractTemplate):  # type: ignore[misc]
        key, prefer_literal = function, True

        def generic(self, args: Any, keywords: Any) -> Any:
            HostApi.in_use = True
            return bind(name, pysig, args, keywords, check)

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Value:
        if not isinstance(context, CPUContext):
            raise TypingError(f"{name} runs on the CPU; a kernel calls the methods of pyshmem.numba.ctx()")
        given = dict(zip(pysig.parameters, map(Argument, signature.args, values), strict=True))
        returned = generate(HostApi(context, builder), given)
        return context.get_dummy_value() if returned is None else returned

    infer_global(function, types.Function(Template))
    lower_builtin(function, types.VarArg(types.Any))(lower)


def _check(name: str, given: dict[str, Type]) -> None:
    check_common(given)
    for role in filter(given.__contains__, ("target", "source", "fetch", "signal", "ivar")):
        is_word = role != "source" and (role != "target" or "source" not in given)
        if role == "source" and name.startswith("put") and kind_of(given["target"].dtype) != "V":
            require(given[role], (types.Array, *_NUMBERS), "the source", "an array or a number")
        else:
            require(given[role], types.Array, f"the {role}", "an array" + ", such as a[3:4]" * is_word)
        if is_word:
            require(given[role].dtype, _NUMBERS, f"the {role}'s dtype", "a 32- or 64-bit number")
    for role in filter(given.__contains__, ("ivars", "values", "status")):
        if role != "status" or not is_none(given[role]):
            require(given[role], types.Array, f"the {role}", "an array")
            require(given[role].dtype, _NUMBERS, f"the dtype of the {role}", "a number")
    if "signal" in given and given["signal"].dtype != types.uint64:
        raise TypeError(f"a signal has dtype uint64, not {given['signal'].dtype}")
    if isinstance(source := given.get("source"), types.Array):
        dtypes = source.dtype, given["target"].dtype
        if dtypes[0] != dtypes[1] and "V" in map(kind_of, dtypes):  # The C interface cannot tell these apart.
            raise TypeError("the source has dtype {} and the target {}".format(*dtypes))
        if isinstance(dtypes[1], types.Record) and _omits_fields(as_dtype(dtypes[1])):
            raise TypeError(
                "the target's records have gaps that may hold other fields, which would be overwritten: "
                "pass one field at a time"
            )


def _omits_fields(dtype: numpy.dtype[Any]) -> bool:
    """Whether it has gaps that alignment does not explain. Compiled code cannot ask for an array's base."""
    fields = [(name, dtype[name]) for name in dtype.names or ()]
    return bool(fields) and (
        dtype != numpy.dtype(fields, align=dtype.isalignedstruct)
        or any(_omits_fields(field.base) for _, field in fields)
    )


def _query(name: str, api: HostApi, given: Arguments) -> Value:
    return api.integer(Argument(types.int32, api.call(name)))


def _order(name: str, api: HostApi, given: Arguments) -> None:
    api.call(name)


def _transfer(name: str, nbi: bool, api: HostApi, given: Arguments) -> None:
    target, source, size = given["target"], given["source"], given["size"]
    if isinstance(source.type, types.Array):
        described = api.array(source)
    else:
        described = api.element(api.number(source, target.type.dtype), target.type.dtype)
        nbi = False  # The number is on the stack.
    arguments = [api.array(target), described, api.integer(given["pe"])]
    if signal := given.get("signal"):
        sigop = enum_value(api.context, api.builder, given["sigop"], types.int32)
        arguments += [api.array(signal), api.number(given["value"], signal.type.dtype), sigop]
    count = NULL if is_none(size.type) else api.on_stack(api.integer(size))
    status = api.call(name, *arguments, count, INT(int(nbi)))
    if nbi:
        api.keep_if_pending(status, target if name == "get" else source)


def _atomic(form: AtomicForm, api: HostApi, given: Arguments) -> Value | None:
    dtype = given["target"].type.dtype
    if form.increments:
        given = given | {"value": Argument(dtype, api.context.get_constant(dtype, 1))}
    cond, value = (api.number(given[role], dtype) if role in given else NULL for role in ("cond", "value"))
    arguments = INT(form.op), api.array(given["target"]), cond, value, api.integer(given["pe"])
    if fetch := given.get("fetch"):
        api.keep_if_pending(api.call("atomic_nbi", *arguments, api.array(fetch)), fetch)
        return None
    old = api.room_for(dtype) if form.fetching else NULL
    api.call("atomic", *arguments, old)
    return api.load(old, dtype) if form.fetching else None


def _signal(form: AtomicForm, api: HostApi, given: Arguments) -> None:
    _atomic(form, api, given | {"target": given["signal"]})


def _wait(name: str, api: HostApi, given: Arguments) -> Value | None:
    word = given.get("ivar") or given["signal"]
    dtype, arguments = word.type.dtype, [api.array(word)]
    if "cmp" in given:
        cmp = enum_value(api.context, api.builder, given["cmp"], types.int32)
        arguments += [cmp, api.number(given["value"], dtype)]
    if "signal" in given:
        api.call(name, *arguments, seen := api.room_for(dtype))
        return api.load(seen, dtype)
    status = api.call(name, *arguments)
    return api.builder.icmp_signed("!=", status, INT(0)) if name == "test" else None


def _wait_many(verb: str, which: str, api: HostApi, given: Arguments) -> Value | None:
    context, builder, ivars, status = api.context, api.builder, given["ivars"], given["status"]
    if "values" in given:
        values = api.array(given["values"])
    else:
        values = api.element(api.number(given["value"], ivars.type.dtype), ivars.type.dtype)
    call = partial(
        api.call,
        f"{verb}_many",
        INT(list(_MANY).index(which) + _VECTOR * ("values" in given)),
        api.array(ivars),
        enum_value(context, builder, given["cmp"], types.int32),
        values,
        NULL if is_none(status.type) else api.array(status),
    )
    if which == "all":
        met = builder.icmp_signed("!=", call(NULL), INT(0))
        return met if verb == "test" else None
    if which == "any":
        index, room = context.make_helper(builder, _MANY[which]), api.on_stack(LONG(0))
        index.valid = builder.icmp_signed("!=", call(room), INT(0))
        index.data = api.load(room, types.int64)
        return index._getvalue()
    indices = ListInstance.allocate(context, builder, _MANY[which], api.size(ivars))
    indices.size = builder.sext(call(builder.bitcast(indices.data, NULL.type)), LONG)
    return indices.value
