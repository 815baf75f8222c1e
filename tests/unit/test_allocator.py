"""The heap's allocator, against a model that tries every offset."""

import itertools

from hypothesis import given
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from pyshmem._allocator import Allocator, round_up


class FirstFit(RuleBasedStateMachine):
    @initialize(start=st.integers(0, 40))
    def begin(self, start):
        self.start, self.allocator, self.blocks = start, Allocator(start), []

    def lowest_fit(self, size, align, edges=()):
        used = {byte for offset, length in self.blocks for byte in range(offset, offset + length)}
        offsets = (offset for offset in itertools.count(self.start) if offset % align == 0)
        offsets = (offset for offset in offsets if not any(offset < edge < offset + size for edge in edges))
        return next(offset for offset in offsets if used.isdisjoint(range(offset, offset + size)))

    @rule(
        size=st.integers(1, 24),
        align=st.sampled_from([1, 2, 4, 8, 32]),
        edges=st.lists(st.integers(0, 150), max_size=6).map(sorted),
    )
    def allocate(self, size, align, edges):
        offset = self.allocator.find(size, align, edges)
        assert offset == self.lowest_fit(size, align, edges)
        self.allocator.take(offset, size)
        self.blocks.append((offset, size))

    @precondition(lambda self: self.blocks)
    @rule(choice=st.integers(0, 100))
    def release(self, choice):
        self.allocator.release(*self.blocks.pop(choice % len(self.blocks)))

    @invariant()
    def finding_takes_nothing_and_misses_no_hole(self):
        for size in (1, 1, 7, 40):
            assert self.allocator.find(size, 1) == self.lowest_fit(size, 1)

    @invariant()
    def the_rest_is_free(self):
        assert self.allocator.free_below(10**6) == 10**6 - self.start - sum(size for _, size in self.blocks)

    def teardown(self):
        if hasattr(self, "allocator"):
            for block in self.blocks:
                self.allocator.release(*block)
            assert self.allocator.find(2**40, 1) == self.start


TestFirstFit = FirstFit.TestCase


@given(value=st.integers(0, 2**70), multiple=st.integers(1, 2**30))
def test_round_up(value, multiple):
    rounded = round_up(value, multiple)
    assert rounded % multiple == 0 and value <= rounded < value + multiple
