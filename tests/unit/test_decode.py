"""The engine's parser reads what libmlx5 writes, and refuses what is malformed."""

import dataclasses
import random
import struct

import pytest

from pyshmem.qp import Wqe, decode_wqe
from tests.native.golden import WQES, each

ABSENT = dict.fromkeys(field.name for field in dataclasses.fields(Wqe))
RENAMED = {"imm": "immediate", "add": "operand", "swap": "operand"}


def expected_fields(op):
    fields = {RENAMED.get(name, name): value for name, value in op.items() if name not in ("dlid", "sl")}
    if not op["length"]:  # libmlx5 drops the segment.
        fields |= {"laddr": None, "lkey": None, "inline": None}
    return ABSENT | fields


@pytest.mark.parametrize("stale", [0x00, 0xFF])
@each(WQES)
def test_agrees_with_libmlx5(vector, stale):
    data = bytes(byte if kept else stale for byte, kept in zip(vector["wqe"], vector["mask"], strict=True))
    index = vector["start_index"]
    for op in vector["ops"]:
        wqe = decode_wqe(data, vector["transport"])
        place = {"index": index % 65536, "qpn": vector["qpn"], "blocks": wqe.blocks}
        assert vars(wqe) == expected_fields(op) | place
        index, data = index + wqe.blocks, data[64 * wqe.blocks :]
    assert (index, data) == (vector["end_index"], b"")


# A vector, the bytes to change in it, and the complaint. Byte 3 is the opcode and 7 the segment count.
MALFORMED = [
    ("write", {7: 0}, "segment count is 0"),
    ("write", {7: 5}, "runs past the end"),
    ("write", {3: 0x0A}, "opcode is unknown"),
    ("write", {0: 8}, "takes no modifier"),
    ("fetch_add", {0: 8}, "takes no modifier"),
    ("write", {7: 1}, "remote address is missing"),
    ("write", {7: 4}, "exactly one data segment"),
    ("write", {34: 0}, "length 0"),
    ("inline_8", {3: 0x10}, "only a write can carry inline data"),
    ("inline_12", {35: 13}, "disagrees with the segment count"),
    ("inline_13", {35: 12}, "disagrees with the segment count"),
    ("inline_8", dict.fromkeys(range(32, 36), 0xFF), "disagrees with the segment count"),
    ("fetch_add", {7: 2}, "atomic segment is missing"),
    ("fetch_add", {7: 3}, "exactly one data segment"),
    ("fetch_add", {48: 0x80}, "only a write can carry inline data"),
    ("fetch_add", {51: 4}, "not the atomic's width"),
    ("fetch_add", {3: 0x15}, "4 or 8 bytes"),
    ("fetch_add", {0: 8, 3: 0x15}, "not the atomic's width"),
    ("compare_swap", {0: 9, 3: 0x14, 7: 3}, "atomic segment is missing"),
    ("dci_write", {7: 1}, "address vector is cut short"),
    ("dci_write", {7: 3}, "address vector is cut short"),
    ("dci_write", {7: 4}, "remote address is missing"),
]


@pytest.mark.parametrize(("name", "changes", "complaint"), MALFORMED)
def test_refuses_malformed_bytes(name, changes, complaint):
    data = bytes(changes.get(offset, byte) for offset, byte in enumerate(WQES[name]["wqe"]))
    with pytest.raises(ValueError, match=complaint):
        decode_wqe(data, WQES[name]["transport"])


def engine_only(opmod, opcode, fields, length):
    """libmlx5's fetch-add, with another opcode, third segment and length."""
    add = WQES["fetch_add"]["wqe"]
    return bytes([opmod, *add[1:3], opcode]) + add[4:32] + fields + struct.pack(">I", length) + add[52:64]


@pytest.mark.parametrize(("opcode", "name"), [(0xE0, "strided_write"), (0xE1, "strided_read")])
def test_reads_strides(opcode, name):
    wqe = decode_wqe(engine_only(0, opcode, struct.pack(">4I", 8, 3, 16, 40), 56))
    assert (wqe.op, wqe.strides, wqe.length, wqe.blocks, wqe.operand) == (name, (8, 3, 16, 40), 56, 1, None)


@pytest.mark.parametrize(
    "strides", [(0, 3, 16, 40), (8, 0, 16, 40), (16, 3, 16, 48), (8, 3, 7, 40), (8, 3, 16, 39)]
)
def test_refuses_runs_that_are_partial_or_overlap(strides):
    with pytest.raises(ValueError, match="whole runs in ascending order"):
        decode_wqe(engine_only(0, 0xE0, struct.pack(">4I", *strides), 56))


def test_reads_typed_atomics():
    operands = struct.pack(">2Q", 5, 6)
    wqe = decode_wqe(engine_only(0x82, 0xE2, operands, 4))
    assert (wqe.op, wqe.atomic, wqe.dtype, wqe.operand) == ("typed_atomic", "max", "float32", 5)
    assert wqe.compare is wqe.mask is wqe.strides is None
    assert decode_wqe(engine_only(0x23, 0xE2, operands, 8)).compare == 6
    for opmod, length in [(0x82, 8), (0x92, 4), (0x86, 8), (0x65, 8)]:
        with pytest.raises(ValueError, match="no typed atomic"):
            decode_wqe(engine_only(opmod, 0xE2, operands, length))


@each(WQES)
def test_needs_all_the_segments_and_no_more(vector):
    data, transport = vector["wqe"], vector["transport"]
    size = 16 * data[7]
    assert decode_wqe(data[:size], transport) == decode_wqe(data, transport)
    for cut in range(size):
        with pytest.raises(ValueError, match="cut short" if cut < 16 else "runs past the end"):
            decode_wqe(data[:cut], transport)


def test_takes_any_buffer_and_two_transports():
    data = WQES["write"]["wqe"]
    assert decode_wqe(bytearray(data)) == decode_wqe(memoryview(data)) == decode_wqe(data)
    with pytest.raises(ValueError, match="'RC' or 'DCI'"):
        decode_wqe(data, "UD")
    with pytest.raises(TypeError):
        decode_wqe(data.hex())


def test_mutations_are_refused_or_read_within_bounds():
    rng, vectors = random.Random(5), list(WQES.values())
    trials, refused = 30_000, 0
    for _ in range(trials):
        data = bytearray(rng.choice(vectors)["wqe"])
        for _ in range(rng.randint(1, 4)):
            offset = rng.choice([0, 3, 7, 32, 35, rng.randrange(len(data))])  # mostly what steers the parser
            data[offset] = rng.choice([rng.randrange(24), rng.randrange(256)])
        if rng.random() < 0.2:
            del data[rng.randrange(len(data)) :]
        try:
            wqe = decode_wqe(data, rng.choice(["RC", "DCI"]))
        except ValueError:
            refused += 1
            continue
        assert 64 * (wqe.blocks - 1) < len(data)
        assert wqe.inline is None or (len(wqe.inline) == wqe.length and wqe.inline in data)
    assert trials // 50 < refused < trials - trials // 50
