"""Refuses a `while` loop that waits for a plain `tl.load` to change, since the GPU may read it only once.

The answer comes from the source, so that it is the same under the interpreter.
"""

import ast
import collections
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

# After these calls, a plain load reads anew.
_ACQUIRING = {"wait_until", "test", "fence", "quiet", "barrier_all", "get", "inline_asm_elementwise"}


@functools.cache
def refuse_stale_waits(kernel: Callable[..., Any]) -> None:
    """Looks at the functions that the kernel calls too."""
    first = _Function(kernel)
    for function in first, *first.callees(first.tree):
        for loop in ast.walk(function.tree):
            if isinstance(loop, ast.While) and function.waits_in(loop):
                raise ValueError(
                    f"the loop at {function.file}:{loop.lineno} waits for a tl.load that may never see a "
                    "change: use pyshmem.triton.wait_until, or pass volatile=True; if the value is not meant "
                    "to change, load it before the loop"
                )


class _Function:
    def __init__(self, function: Callable[..., Any]) -> None:
        lines, first = inspect.getsourcelines(function)
        source = "".join(lines)
        # Unlike dedenting, this copes with a comment or a string that is further left than the `def`.
        before = "if True:\n" * source[0].isspace()
        self.tree = ast.increment_lineno(ast.parse(before + source), first - 1 - bool(before))
        self.file, self.variables = function.__code__.co_filename, function.__code__.co_varnames
        self._scope = collections.ChainMap(
            dict(inspect.getclosurevars(function).nonlocals), function.__globals__
        )

    def callees(self, tree: ast.AST, seen: set[object] | None = None) -> Iterator["_Function"]:
        """The user's own functions that this code leads to."""
        seen = set() if seen is None else seen
        for call in _calls([tree]):
            function = getattr(self._value(call.func), "fn", None)
            if inspect.isfunction(function) and function not in seen and not _is_tritons(function):
                seen.add(function)
                yield (callee := _Function(function))
                yield from callee.callees(callee.tree, seen)

    def waits_in(self, loop: ast.While) -> bool:
        """Whether a part of its condition depends on a plain load, and on nothing that the loop changes."""
        inner = [callee.tree for callee in self.callees(loop)]
        if any(map(_may_acquire, _calls([loop, *inner]))):
            return False
        stores = [call for call in _calls([loop]) if self._leads_to(call, _is_store)]
        stored = self._origins(stores)
        sources = _sources(loop.body)
        carried = {
            name
            for name in sources
            if name in _names(_leading_to(sources[name], sources)) and not _is_reset(name, loop)
        }
        for part in _parts(loop.test):
            causes = _leading_to([part], sources)
            loads = [call for call in _calls(causes) if self._leads_to(call, _Function._is_plain_load)]
            if loads and not carried & _names(causes) and not stored & self._origins(loads):
                return True
        return False

    def _leads_to(self, call: ast.Call, is_sought: Callable[["_Function", ast.Call], bool]) -> bool:
        return is_sought(self, call) or any(
            is_sought(callee, each) for callee in self.callees(call) for each in _calls([callee.tree])
        )

    def _origins(self, calls: list[ast.Call]) -> set[str]:
        """The names from which the pointers of these calls may come."""
        pointers = [
            pointer
            for call in calls
            for pointer in (
                [call.func, call.args[0]] if _name(call) in ("load", "store") and call.args else [call]
            )
        ]
        names = _names(_leading_to(pointers, _sources(self.tree.body)))
        return {name for name in names if not inspect.ismodule(self._scope.get(name))}

    def _is_plain_load(self, call: ast.Call) -> bool:
        options = {each.arg: ast.unparse(each.value) for each in call.keywords}
        is_fresh = options.get("volatile", "False") != "False" or options.get("cache_modifier") == "'.cv'"
        return _name(call) == "load" and _is_tritons(self._value(call.func)) and not is_fresh

    def _value(self, node: ast.expr) -> Any:
        """What a dotted name stands for, or None."""
        if isinstance(node, ast.Attribute):
            return getattr(self._value(node.value), node.attr, None)
        return self._scope.get(node.id) if isinstance(node, ast.Name) else None


def _may_acquire(call: ast.Call) -> bool:
    return _name(call) in _ACQUIRING or _name(call).startswith("atomic_")


def _is_store(function: _Function, call: ast.Call) -> bool:
    """A function that comes as an argument may be one."""
    return _name(call) == "store" or ast.unparse(call.func) in function.variables


def _is_tritons(function: object) -> bool:
    return str(getattr(function, "__module__", "")).partition(".")[0] == "triton"


def _name(call: ast.Call) -> str:
    return ast.unparse(call.func).rpartition(".")[2]


def _calls(trees: Iterable[ast.AST]) -> Iterator[ast.Call]:
    return (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Call))


def _names(trees: Iterable[ast.AST]) -> set[str]:
    return {node.id for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Name)}


def _parts(condition: ast.expr) -> list[ast.expr]:
    """The operands of its `and` and `or`, in either spelling."""
    if isinstance(condition, ast.BoolOp):
        return [part for each in condition.values for part in _parts(each)]
    if isinstance(condition, ast.BinOp) and isinstance(condition.op, ast.BitAnd | ast.BitOr):
        return [*_parts(condition.left), *_parts(condition.right)]
    return [condition]


def _sources(body: Iterable[ast.AST], around: tuple[ast.AST, ...] = ()) -> dict[str, list[ast.AST]]:
    """For each name that the statements assign, the expressions and conditions that decide its value."""
    sources: dict[str, list[ast.AST]] = collections.defaultdict(list)
    for node in body:
        match node:
            case ast.Assign(targets, value):
                names, causes = _names(targets), [value]
            case ast.AnnAssign(target, _, ast.expr() as value) | ast.For(target, value):
                names, causes = _names([target]), [value]
            case ast.AugAssign(target, _, value):
                names, causes = _names([target]), [value, target]
            case ast.If(test) | ast.While(test):
                names, causes = set(), [test]
            case _:
                names, causes = set(), []
        for name in names:
            sources[name] += [*causes, *around]
        inner = [*getattr(node, "body", ()), *getattr(node, "orelse", ())]
        for name, more in _sources(inner, (*around, *causes)).items():
            sources[name] += more
    return dict(sources)


def _leading_to(trees: Iterable[ast.AST], sources: dict[str, list[ast.AST]]) -> list[ast.AST]:
    """These expressions, and all that decide the names in them."""
    found, seen = list(trees), set[str]()
    while names := _names(found) - seen:
        seen |= names
        found += [source for name in names for source in sources.get(name, ())]
    return found


def _is_reset(name: str, loop: ast.While) -> bool:
    """Whether each turn assigns it before using it."""
    first = next(statement for statement in loop.body if name in _names([statement]))
    return isinstance(first, ast.Assign) and name not in _names([first.value])
