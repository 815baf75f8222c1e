"""Finds the loops of a Numba function that wait for another PE or thread to change an array.

Such a loop has an exit that depends on an array's elements, and on nothing that the loop itself advances.
Or it has a turn that reads an array and changes nothing.
"""

import collections
import copy
import functools
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy
from numba import types
from numba.core import analysis, ir

from pyshmem.numba._lowering import Type

_READING_METHODS = {f"array.{name}" for name in ("all", "any", "item", "max", "min", "sum")}
_READING_FUNCTIONS = (
    *(abs, all, any, bool, float, int, len, max, min, range, slice, sum),
    *(numpy.all, numpy.any, numpy.array_equal, numpy.count_nonzero, numpy.max, numpy.min, numpy.sum),
)
_ELEMENTS_UNREAD = ("getattr", "cast", "build_tuple", "pair_first", "pair_second", "exhaust_iter")
_STORES = ("SetItem", "StaticSetItem", "SetAttr")


class WaitLoop(NamedTuple):
    header: int  # the label of the block with which each turn begins
    exits: set[int]  # the labels of the blocks to which a change may lead
    # If it does nothing but wait: the statements that read, each with its array. Otherwise it is empty.
    polls: list[tuple[ir.Assign, str]]
    works: bool = False  # It would end by itself, and computes more than its course until then.
    scans: bool = False  # It only reads, and ends after one pass over an array.


def wait_loops(blocks: Mapping[int, ir.Block], typemap: Mapping[str, Type]) -> list[WaitLoop]:
    graph = analysis.compute_cfg_from_blocks(blocks)
    if not graph.loops():
        return []
    live = analysis.compute_live_map(graph, blocks, *_uses_and_definitions(blocks))
    found = []
    for loop in graph.loops().values():
        body = _Body({label: blocks[label] for label in loop.body}, typemap, live[loop.header])
        if polls := body.polls_if_idle():
            found.append(WaitLoop(loop.header, loop.exits, polls))
        elif exits := set(body.waiting_exits(loop.header)):
            is_innermost = loop.body & graph.loops().keys() == {loop.header}
            found.append(WaitLoop(loop.header, exits, [], body.works(), is_innermost and body.scans()))
    return found


def has_wait_loop(blocks: Mapping[int, ir.Block], typemap: Mapping[str, Type]) -> bool:
    """The same for the body of a parallel loop, whose last block may lack its end."""
    ended = {label: copy.copy(block) for label, block in blocks.items()}
    for block in ended.values():
        if not block.is_terminated:
            block.body = [*block.body, ir.Return(ir.Var(block.scope, "$end", block.loc), block.loc)]
    return not all(loop.scans for loop in wait_loops(ended, typemap))


class _Body:
    """A loop's blocks, with those of the loops in it."""

    def __init__(self, blocks: Mapping[int, ir.Block], typemap: Mapping[str, Type], live: set[str]) -> None:
        self._blocks, self._types, self._live = blocks, typemap, live
        self._statements = [statement for block in blocks.values() for statement in block.body]
        self._branches = [each for each in self._statements if _is(each, "Branch")]
        self._item_stores = [each for each in self._statements if _is(each, "SetItem", "StaticSetItem")]
        self._definitions: dict[str, list[ir.Assign]] = collections.defaultdict(list)
        for statement in self._statements:
            if _is(statement, "Assign"):
                self._definitions[statement.target.name].append(statement)

    @functools.cached_property
    def _carried(self) -> set[str]:
        return set(filter(self._feeds_itself, self._live & self._definitions.keys()))

    def polls_if_idle(self) -> list[tuple[ir.Assign, str]]:
        """What the loop polls, if it has no effect, and only a change to an array can alter its course."""
        if not all(map(self._has_no_effect, self._statements)):
            return []
        course = self._leading_to(branch.cond.name for branch in self._branches)
        choices = [branch.cond.name for branch in self._branches if not self._is_exit(branch)]
        kept = self._live & {statement.target.name for statement in course}
        if any(map(self._advances, course)) or any(self._feeds_itself(name, choices) for name in kept):
            return []
        return [
            (statement, name)
            for statement in course
            for name in self._read_by(statement)
            if isinstance(_unless_none(self._types[name]), types.Array)
        ]

    def waiting_exits(self, header: int) -> Iterator[int]:
        is_for = any(_op(each) == "iternext" for each in self._blocks[header].body)
        if is_for and any(_is(each, *_STORES) for each in self._statements):
            return  # It ends by itself, and is at work until then.
        may_idle = self._has_idle_turn(header)
        for branch in filter(self._is_exit, self._branches):
            causes = self._leading_to([branch.cond.name])
            if may_idle or self._is_poll(causes) or self._is_set_by_a_poll(causes):
                yield from {branch.truebr, branch.falsebr} - self._blocks.keys()

    def works(self) -> bool:
        course = self._leading_to(branch.cond.name for branch in filter(self._is_exit, self._branches))
        results = self._carried - {statement.target.name for statement in course}
        has_effects = not all(map(self._has_no_effect, self._statements))
        return any(map(self._advances, course)) and (bool(results) or has_effects)

    def scans(self) -> bool:
        """Whether it is a `for` loop without effects, over an array's elements or indices."""
        return all(map(self._has_no_effect, self._statements)) and any(map(self._steps, self._statements))

    def _steps(self, statement: ir.Stmt) -> bool:
        """Whether it reads an array's next element."""
        if _op(statement) == "iternext":
            return isinstance(self._types[statement.value.value.name], types.ArrayIterator)
        if _op(statement) != "getitem" or not self._read_by(statement):
            return False
        ops = set(map(_op, self._leading_to([statement.value.index.name])))
        return "iternext" in ops and ops <= {"", "iternext", "pair_first", "build_tuple"}

    def _is_exit(self, branch: ir.Branch) -> bool:
        return not {branch.truebr, branch.falsebr} <= self._blocks.keys()

    def _is_poll(self, causes: list[ir.Assign]) -> bool:
        return any(map(self._read_by, causes)) and not any(map(self._advances, causes))

    def _is_set_by_a_poll(self, causes: list[ir.Assign]) -> bool:
        """As `done` is by `if flag[0]: done = True`."""
        return (
            any(len(self._definitions[each.target.name]) > 1 for each in causes)
            and not any(map(self._advances, causes))
            and any(self._is_poll(self._leading_to([branch.cond.name])) for branch in self._branches)
        )

    def _has_idle_turn(self, header: int) -> bool:
        """Whether a turn may read an array and change nothing, as when it finds a mailbox empty."""
        course = self._leading_to(branch.cond.name for branch in self._branches)
        names = {each.target.name for each in course}
        # A flag such as `swapped` is not live, since Python tests it at the end of the turn.
        ends = self._leading_to(branch.cond.name for branch in filter(self._is_exit, self._branches))
        flags = {each.target.name for each in ends if len(self._definitions[each.target.name]) > 1}
        state = self._leading_to(self._live & names | flags)
        changes = {id(each) for each in state if not _is(each.value, "Var")}
        reads = {id(each) for each in course if self._read_by(each)}

        def is_idle(each: ir.Stmt) -> bool:
            is_step = _op(each) == "iternext" and each.value.value.name in self._live
            return self._has_no_effect(each) and id(each) not in changes and not is_step

        pending, seen = [(header, False)], set()
        while pending:
            if (step := pending.pop()) not in seen:
                seen.add(step)
                if (block := self._blocks.get(step[0])) and all(map(is_idle, block.body)):
                    has_read = step[1] or any(id(each) in reads for each in block.body)
                    pending += ((label, has_read) for label in block.terminator.get_targets())
        return (header, True) in seen

    def _leading_to(self, names: Iterable[str]) -> list[ir.Assign]:
        """The loop's assignments to these variables, and to all from which those are computed."""
        found, pending, seen = [], list(names), set()
        while pending:
            if (name := pending.pop()) not in seen:
                seen.add(name)
                for statement in self._definitions.get(name, ()):
                    found.append(statement)
                    pending += _operands(statement)
        return found

    def _advances(self, statement: ir.Assign) -> bool:
        """Whether the loop itself may give it a new value in each turn."""
        op, value = _op(statement), statement.value
        if statement.target.name in self._carried:
            return True
        if any(
            isinstance(self._types[name], types.IteratorType) for name in self._live & {*_operands(statement)}
        ):
            return True
        if op == "call" and not self._only_reads(value):
            return not isinstance(self._types[value.func.name], types.Dispatcher | types.BoundFunction)
        return self._is_stored(statement)

    def _is_stored(self, statement: ir.Assign) -> bool:
        """Whether it reads an element that the loop sets at a fixed index, or computes from the array."""
        if _op(statement) not in ("getitem", "static_getitem"):
            return False
        array, index = statement.value.value.name, self._spelling(statement.value.index)
        return any(
            _is(store, "StaticSetItem")
            or any(array in self._read_by(each) for each in self._leading_to([store.value.name]))
            for store in self._item_stores
            if (store.target.name, self._spelling(store.index)) == (array, index)
        )

    def _spelling(self, index: Any) -> object:
        """The same for two indices that are written alike, though each tuple has a variable of its own."""
        if not _is(index, "Var"):
            return index
        match self._definitions.get(index.name):
            case [only] if _op(only) == "build_tuple":
                return tuple(map(self._spelling, only.value.items))
            case [only] if _is(only.value, "Const"):
                return only.value.value
        return [index.name]  # No constant index is a list.

    def _feeds_itself(self, variable: str, choices: Sequence[str] = ()) -> bool:
        """Whether it is computed from its value in the last turn, and not just copied.

        A variable that has several values to take also depends on the `choices`, which are conditions.
        """
        pending, seen = [(variable, False)], set()
        while pending:
            if (step := pending.pop()) not in seen:
                seen.add(step)
                statements = self._definitions.get(step[0], [])
                for each in statements:
                    is_chosen = len(statements) > 1 or _op(each) == "iternext"
                    sources = [*_operands(each), *(choices if is_chosen else ())]
                    pending += ((name, step[1] or bool(_op(each))) for name in sources)
        return (variable, True) in seen

    def _read_by(self, statement: ir.Assign) -> list[str]:
        """The variables whose elements it may read."""
        op, value = _op(statement), statement.value
        if op == "call" and getattr(self._types[value.func.name], "typing_key", None) is len:
            return []
        if op == "getattr" and isinstance(self._types[value.value.name], types.Record):
            return [value.value.name]
        if op == "getattr" and isinstance(self._types[statement.target.name], types.BoundFunction):
            return [value.value.name] if _holds_elements(self._types[value.value.name]) else []
        if (
            not op
            or op in _ELEMENTS_UNREAD
            or (op == "binop" and value.fn in (operator.is_, operator.is_not))
        ):
            return []
        return [name for name in _operands(statement) if _holds_elements(self._types[name])]

    def _has_no_effect(self, statement: ir.Stmt) -> bool:
        if not _is(statement, "Assign"):
            return _is(statement, "Branch", "Jump", "Del")
        for kind in map(self._types.get, _operands(statement)):
            # A class's operators and properties may do anything.
            if isinstance(kind, types.ClassInstanceType | types.StructRef) and _op(statement):
                return _op(statement) == "getattr" and statement.value.attr in getattr(kind, "struct", ())
        if _op(statement) == "inplace_binop":
            return isinstance(self._types[statement.value.lhs.name], types.Number | types.Boolean)
        if _op(statement) == "call":
            return self._only_reads(statement.value)
        return not _is(statement.value, "Yield")

    def _only_reads(self, call: ir.Expr) -> bool:
        function = self._types[call.func.name]
        key = getattr(function, "typing_key", None)
        if isinstance(function, types.BoundFunction):
            name = key if isinstance(key, str) else f"array.{key[1]}" if isinstance(key, tuple) else ""
            return isinstance(function.this, types.Array) and name in _READING_METHODS
        return isinstance(function, types.NumberClass) or any(key is each for each in _READING_FUNCTIONS)


def _is(node: object, *kinds: str) -> bool:
    """numba.cuda has copies of Numba's classes of statements, with the same names."""
    return type(node).__name__ in kinds


def _uses_and_definitions(blocks: Mapping[int, ir.Block]) -> tuple[dict[int, set[str]], ...]:
    """For each block, the variables that it uses before it assigns them, and those that it assigns."""
    used, defined = ({label: set[str]() for label in blocks} for _ in range(2))
    for label, block in blocks.items():
        for statement in block.body:
            if _is(statement, "Assign"):
                used[label] |= {*_operands(statement)} - defined[label]
                defined[label].add(statement.target.name)
            else:
                used[label] |= {variable.name for variable in statement.list_vars()} - defined[label]
    return used, defined


def _op(statement: ir.Stmt) -> str:
    """The kind of expression that it assigns, if it does more than copy."""
    return str(statement.value.op) if _is(statement, "Assign") and _is(statement.value, "Expr") else ""


def _operands(statement: ir.Assign) -> Iterator[str]:
    value = statement.value
    if _is(value, "Var"):
        yield value.name
    elif _is(value, "Expr"):
        yield from (variable.name for variable in value.list_vars())


def _holds_elements(given: Type) -> bool:
    if isinstance(given, types.BaseTuple):
        return any(map(_holds_elements, given.types))
    return isinstance(_unless_none(given), types.Array | types.Record | types.ClassInstanceType)


def _unless_none(given: Type) -> Type:
    return given.type if isinstance(given, types.Optional) else given
