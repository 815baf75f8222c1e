"""Which `while` loops of a Triton kernel are refused, because they wait for a plain load."""

import pytest

from tests.support import whole

triton = pytest.importorskip("triton")
pytestmark = whole

import triton.language as tl  # noqa: E402

import pyshmem.triton as pt  # noqa: E402
from pyshmem.triton._wait_loops import refuse_stale_waits  # noqa: E402


@triton.jit
def is_set(flag):
    return tl.load(flag) != 0


@triton.jit
def spin(flag):
    while tl.load(flag) == 0:
        pass


@triton.jit
def count_down(word):
    tl.store(word, tl.load(word) - 1)


def through_a_variable(ctx, flags):
    seen = 0
    while seen < 4:
        seen = 0
        for i in range(4):
            seen += tl.load(flags + i)


def through_a_choice(ctx, flag):
    done = False
    while not done:
        if tl.load(flag, cache_modifier=".cg") > 0:
            done = True


def with_a_bound(ctx, flag, turns):
    count = 0
    while (tl.load(flag) == 0) & (count < 1000) and pt.ok(ctx):
        count += 1
        tl.store(turns, count)


def through_a_function(ctx, flag):
    while not is_set(flag):
        pass


def in_a_function(ctx, flag):
    spin(flag)


@pytest.mark.parametrize(
    "kernel", [through_a_variable, through_a_choice, with_a_bound, through_a_function, in_a_function]
)
def test_refused(kernel):
    with pytest.raises(ValueError, match=r"test_triton_wait_loops.py:\d+ waits for a tl.load"):
        refuse_stale_waits(kernel)


def test_the_error_names_the_line():
    def kernel(ctx, flag):
        while tl.load(flag) == 0:
            pass

    with pytest.raises(ValueError, match=f":{kernel.__code__.co_firstlineno + 1} waits"):
        refuse_stale_waits(kernel)


def fresh_loads(ctx, flag):
    while tl.load(flag, volatile=True) == 0:
        pass
    while pt.load(ctx, flag, 0) == 0:
        pass
    while tl.load(flag) == 0:
        pt.barrier_all(ctx)


def progress(ctx, links, count):
    i = 0
    while i < tl.load(count):
        i += 1
    while i >= 0:
        after = tl.load(links + i)
        i = after


def own_stores(ctx, words):
    last = words + 3
    while tl.load(words + 3) > 0:
        tl.store(last, tl.load(last) - 1)
    while tl.load(words) > 0:
        count_down(words)


def stores_by_a_method(ctx, word):
    while tl.load(word) > 0:
        word.store(0)


def stores_by_an_argument(ctx, word, step: tl.constexpr):
    while tl.load(word) > 0:
        step(word)


@pytest.mark.parametrize(
    "kernel", [fresh_loads, progress, own_stores, stores_by_a_method, stores_by_an_argument]
)
def test_taken(kernel):
    assert refuse_stale_waits(kernel) is None
