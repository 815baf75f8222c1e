"""The encoder and the poller agree with libmlx5."""

import pytest

from tests.native.golden import CQES, GOLDEN, WQES, each
from tests.native.shim import BLOCK

# Our words for each `enum ibv_wc_status`.
STATUS_TEXT = {
    1: "local length error",
    2: "local QP operation error",
    4: "local protection error",
    5: "work request flushed",
    6: "memory window bind error",
    7: "bad response",
    8: "local access error",
    9: "remote invalid request",
    10: "remote access error",
    11: "remote operation error",
    12: "retries exhausted",
    13: "receiver-not-ready retries exhausted",
    16: "aborted by the peer",
    21: "general error",
}
(WRITE,) = WQES["write"]["ops"]


def masked(data, mask):
    return bytes(a & b for a, b in zip(data, mask, strict=True)).hex(" ", -16)


def written(open_bench, vector, fill=0):
    bench = open_bench(depth=vector["sq_wqebbs"], qpn=vector["qpn"], first=vector["start_index"])
    bench.wqes[:] = bytes([fill]) * len(bench.wqes)
    for op in vector["ops"]:
        bench.write(**op)
    return bench


@pytest.mark.parametrize("fill", [0x00, 0xFF])  # A byte left unwritten cannot be right on both.
@each(WQES)
def test_encoder_writes_the_same_bytes(open_bench, vector, fill):
    bench = written(open_bench, vector, fill)
    assert masked(bench.slots(vector["ring_slots"]), vector["mask"]) == masked(vector["wqe"], vector["mask"])
    assert set(bench.slots(set(range(vector["sq_wqebbs"])) - set(vector["ring_slots"]))) == {fill}
    assert bench.reserved == vector["end_index"]


@each(WQES)
def test_ringing_stores_the_same_record_and_doorbell(open_bench, vector):
    bench = written(open_bench, vector)
    assert int.from_bytes(bench.record) == vector["start_index"] % 65536
    assert not any(bench.doorbell)
    bench.ring()
    assert (bytes(bench.record), bytes(bench.doorbell)) == (vector["dbrec"], vector["doorbell"])


def test_doorbell_sequence(open_bench):
    """libmlx5 alternates between two offsets of the register. We use one, for the same values."""
    bench = open_bench(qpn=WQES["write"]["qpn"])
    for step in GOLDEN["doorbell_sequence"]:
        assert bench.reserved == step["index"]
        bench.write(**WRITE)
        bench.ring()
        assert (bytes(bench.record), bytes(bench.doorbell)) == (step["dbrec"], step["doorbell"])


def test_blueflame_copy_is_our_wqe_unwrapped(open_bench):
    copy = GOLDEN["blueflame_copy"]
    vector = WQES[copy["same_inputs_as"]]
    ours = written(open_bench, vector).slots(vector["ring_slots"])
    assert masked(ours, copy["mask"]) == masked(copy["uar"], copy["mask"])


def awaiting(open_bench, vector, lap=0):
    """A bench with the vector's CQE in place. The WQE that it names is the last of three outstanding."""
    index = int.from_bytes(vector["cqe"][60:62]) + 65536 * lap
    bench = open_bench(depth=vector["sq_wqebbs"], cq_depth=vector["cq_entries"], first=index - 2)
    for signaled in (False, False, True):
        bench.write(**{**WRITE, "signaled": signaled})
    bench.seek(vector["consumer_index"])
    offset = vector["consumer_index"] % vector["cq_entries"] * BLOCK
    bench.cqes[offset : offset + BLOCK] = vector["cqe"]
    return bench, index


@pytest.mark.parametrize("lap", [0, 1, 65536])
@each({name: vector for name, vector in CQES.items() if vector.get("wc_status") == 0})
def test_poller_credits_the_same_slot(open_bench, vector, lap):
    bench, index = awaiting(open_bench, vector, lap)
    assert bench.poll(bench.reserved) == "reached"
    assert bench.done == index + 1
    assert (bench.done - 1) % vector["sq_wqebbs"] == vector["sq_slot"]
    assert (bytes(bench.cq_record), bench.failure) == (vector["cq_dbrec"], "")


@each({name: vector for name, vector in CQES.items() if not vector["polled"]})
def test_poller_ignores_the_same_entries(open_bench, vector):
    bench, index = awaiting(open_bench, vector)
    assert bench.poll(bench.reserved) == "pending"
    assert (bench.done, bytes(bench.cq_record), bench.failure) == (index - 2, vector["cq_dbrec"], "")


@each({name: vector for name, vector in CQES.items() if vector.get("wc_status")})
def test_poller_reports_the_same_error(open_bench, vector):
    bench, index = awaiting(open_bench, vector)
    # Unlike libmlx5, we leave the entry in the queue, for every later wait to meet.
    assert [bench.poll(bench.reserved) for _ in range(2)] == ["failed", "failed"]
    assert (bench.done, int.from_bytes(bench.cq_record)) == (index - 2, vector["consumer_index"])
    cause = f"{STATUS_TEXT[vector['wc_status']]} (syndrome {vector['cqe'][55]:#x})"
    assert bench.failure.endswith(f"a write to PE 0 failed: {cause}")
