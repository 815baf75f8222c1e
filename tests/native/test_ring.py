"""Posters do not wait for each other, and the doorbell covers only whole WQEs. One thread plays all."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.native.golden import WQES
from tests.native.shim import BLOCK, Bench

(WRITE,) = WQES["write"]["ops"]
TWO_BLOCKS = {"op": "masked_compare_swap", "length": 8}


def record(bench):
    return int.from_bytes(bench.record)


def test_later_posters_leave_and_a_slow_one_rings_for_them(open_bench):
    bench = open_bench(depth=256, first=60)
    slow = bench.reserve(1)
    for _ in range(200):
        bench.write(**WRITE, rings=True)
    assert record(bench) == 60 and not any(bench.doorbell)
    bench.write(**WRITE, at=slow)  # It wants no doorbell for itself.
    assert record(bench) == 261
    assert bytes(bench.doorbell) == bench.slots([260 % 256])[:8]


@settings(max_examples=200)
@given(data=st.data(), first=st.sampled_from([0, 31, 32768 - 40, 2**32 - 7]))
def test_doorbell_follows_the_written_wqes_in_any_order(library, data, first):
    posts = data.draw(st.lists(st.tuples(st.integers(1, 2), st.booleans()), min_size=1, max_size=100))
    bench = Bench(library, depth=256, first=first)
    starts = [bench.reserve(blocks) for blocks, _ in posts]
    written, rung, wanted = set(), first, first
    for i in data.draw(st.permutations(range(len(posts)))):
        blocks, rings = posts[i]
        bench.write(**(WRITE if blocks == 1 else TWO_BLOCKS), at=starts[i], rings=rings)
        written.add(i)
        wanted = max(wanted, (starts[i] + blocks) * rings)
        gap = next((start for k, start in enumerate(starts) if k not in written), bench.reserved)
        rung = gap if wanted > rung else rung
        assert record(bench) == rung % 65536
    bench.ring()
    assert record(bench) == bench.reserved % 65536
    bench.close()


@pytest.mark.parametrize("arrived", [1, 2, 3, 7, 20, 31, 32])
@pytest.mark.parametrize("fails", [False, True])
def test_poller_that_looks_ahead_stops_at_the_last_success(open_bench, arrived, fails):
    bench = open_bench(depth=64, cq_depth=32)
    for index in range(40):
        bench.write(**{**WRITE, "signaled": True})
        if index < arrived:
            kind = 0xD0 if fails and index >= arrived // 2 else 0
            bench.cqes[index * BLOCK + 60 : (index + 1) * BLOCK] = bytes([0, index, 0, kind])
    successes = arrived // 2 if fails else arrived
    assert bench.poll(40) == ("failed" if fails else "pending")
    assert bench.done == int.from_bytes(bench.cq_record) == successes
