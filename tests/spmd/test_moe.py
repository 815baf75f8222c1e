"""Dispatch and combine against NumPy, bit for bit."""

import copy
import gc
import pickle
import random
import time
from pathlib import Path

import ml_dtypes
import numpy
import pytest
from numpy.testing import assert_array_equal

import pyshmem as shmem
from pyshmem import moe
from pyshmem._base.raw_arrays import copyable
from pyshmem._cuda.staging import HOST, dense_copy
from pyshmem.moe import _geometry
from tests.spmd.helpers import all_direct, counted, scaled
from tests.spmd.test_collectives import thinned, time_sliced
from tests.support import reference_moe as reference

FLOAT8 = ml_dtypes.float8_e4m3fn


def host(array):
    return dense_copy(array, HOST)


def same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert_array_equal(*(copyable(a).view(f"u{a.itemsize}") for a in (host(actual), expected)))


class Layer:
    """A dispatcher, and every rank's operands for one call of it."""

    def __init__(self, device, n_experts, top_k, max_tokens, width, dtype="float32", team=None, **options):
        self.dispatcher = moe.Dispatcher(n_experts, top_k, max_tokens, width, dtype, device, team, **options)
        self.rank, self.n = self.dispatcher.team.my_pe(), self.dispatcher.team.n_pes()
        self.sizes, self.device, self.dtype = (
            (n_experts, top_k, max_tokens, width),
            device,
            numpy.dtype(dtype),
        )
        self.experts = reference.experts_of(self.rank, self.n, n_experts)
        assert list(self.dispatcher.experts) == self.experts

    def draw(self, seed, counts=None, choose=None):
        """By default a rank has any number of tokens, and a token may choose an expert twice, or none."""
        n_experts, top_k, max_tokens, width = self.sizes
        rng = numpy.random.default_rng(seed)
        counts = rng.integers(0, max_tokens + 1, self.n) if counts is None else counts
        self.x = [rng.standard_normal((count, width), "float32").astype(self.dtype) for count in counts]
        self.ids = [rng.integers(-1, n_experts, (count, top_k)) for count in counts]
        self.ids = [choose(ids) for ids in self.ids] if choose else self.ids
        self.weights = rng.random((counts[self.rank], top_k), "float32")
        return self

    def there(self, array):
        return array if self.device == "cpu" else dense_copy(array, __import__("cupy").cuda.Device().id)

    def dispatch(self, **options):
        return self.dispatcher.dispatch(
            self.there(self.x[self.rank]), self.there(self.ids[self.rank]), **options
        )

    def check_batch(self, batch):
        rows, offsets = reference.batch_of(self.experts, self.x, self.ids)
        assert batch.offsets.dtype == "int32" and batch.offsets.tolist() == offsets.tolist()
        same_bits(batch.tokens[: len(rows)], rows)

    def outputs(self, dtype=None, rows=None):
        """Spare rows hold NaN."""
        tokens, offsets = reference.batch_of(self.experts, self.x, self.ids)
        outputs = numpy.full((rows or len(tokens), tokens.shape[1]), numpy.nan, dtype or self.dtype)
        expert = numpy.repeat(numpy.array(self.experts, int), numpy.diff(offsets))
        outputs[: len(tokens)] = reference.expert_output(expert, tokens, outputs.dtype)
        return self.there(outputs)

    def check_result(self, y, weighted=True):
        weights = self.weights if weighted else None
        same_bits(y, reference.combined(self.x[self.rank], self.ids[self.rank], weights, y.dtype))

    def check(self, dtype=None, weighted=True):
        self.check_batch(batch := self.dispatch())
        weights = self.there(self.weights) if weighted else None
        y = self.dispatcher.combine(self.outputs(dtype, len(batch.tokens)), batch, weights)
        assert y.dtype == (dtype or self.dtype)
        self.check_result(y, weighted)


def check_with_a_late_member(layer, late, wait):
    def finish(call):
        return call if wait else call.result()

    delay = 0.05 * (layer.rank == late)
    time.sleep(delay)
    layer.check_batch(batch := finish(layer.dispatch(wait=wait)))
    outputs, weights = layer.outputs(rows=len(batch.tokens)), layer.there(layer.weights)
    time.sleep(delay)
    layer.check_result(finish(layer.dispatcher.combine(outputs, batch, weights, wait=wait)))


@pytest.fixture
def small_slots(monkeypatch):
    """A few tokens then take several rounds, and short rows several passes."""
    for name in ("CPU", "CPU_QUEUED", "GPU", "GPU_LAGGED", "GPU_QUEUED"):
        monkeypatch.setattr(_geometry, f"_{name}_SLOT_BYTES", 4096)
    monkeypatch.setattr(_geometry, "_MAX_ROW_BYTES", 512)


def test_seeded_shapes_dtypes_and_routings(device, small_slots):
    dtypes = ["float32", ml_dtypes.bfloat16, "float16", "float64"]
    for seed in thinned(range(scaled(48, 12)), device, 3):
        pick = random.Random(seed).choice
        most = pick([1, 9, 40] if device == "cpu" else [1, 40, 300])
        layer = Layer(
            device, pick([1, 2, 7, 64]), pick([1, 2, 8, 11]), most, pick([1, 7, 64, 600]), dtypes[seed % 4]
        )
        print(layer.dispatcher)
        layer.draw(seed).check()
        layer.draw(seed + 100, [most] * layer.n).check(pick(dtypes), weighted=seed % 3)


def test_skewed_routing(device, n):
    layer, full = Layer(device, 2 * n + 1, 4, 70, 24), [70] * n
    layer.draw(0, full, lambda ids: numpy.full_like(ids, 2 * n)).check()  # This fills the last rank's batch.
    layer.draw(1, full, lambda ids: numpy.where(numpy.arange(4) == 2, 0, -1) + 0 * ids).check()
    layer.draw(2, full, lambda ids: numpy.full_like(ids, -1)).check()
    layer.draw(3, [0] * n).check()
    layer.draw(4, [0] * (n - 1) + [70]).check()
    layer.draw(5, [70] + [1] * (n - 1)).check()


def test_pes_with_no_experts(device, n):
    layer = Layer(device, max(n - 2, 1), 3, 20, 16).draw(0, [20] * n)
    layer.check()
    batch = layer.dispatch()
    assert layer.experts or (batch.tokens.shape, batch.offsets.tolist()) == ((0, 16), [0])


def test_the_most_experts_and_choices(device):
    Layer(device, 4096, 32, 20, 8).draw(0).check()


def test_rows_of_a_real_model(device, n):
    Layer(device, 256, 8, 24, 7168, ml_dtypes.bfloat16).draw(0, [24] * n).check()


@pytest.mark.gpu
@pytest.mark.parametrize("width", [256, 200])
def test_many_rounds_reuse_their_slots(width, small_slots):
    """Lines that have been read are discarded from L2. At some widths, tokens share one with their scales."""
    layer = Layer("cuda", 64, 8, 100 if time_sliced("cuda") else 1000, width, ml_dtypes.bfloat16)
    layer.draw(0).check()
    scales = [x[:, :64].astype("float32") for x in layer.draw(1).x]
    layer.check_batch(batch := layer.dispatch(scales=layer.there(scales[layer.rank]), wait=False).result())
    expected, _ = reference.batch_of(layer.experts, scales, layer.ids)
    same_bits(batch.scales[: len(expected)], expected)
    pending = layer.dispatcher.combine(layer.outputs(), batch, wait=False)
    layer.check_result(pending.result(), weighted=False)


@pytest.mark.large
@pytest.mark.parametrize(("tokens", "width"), [(128, 7168), (8192, 256)])
def test_many_tokens(device, n, tokens, width):
    Layer(device, 256, 8, tokens, width, ml_dtypes.bfloat16).draw(0, [tokens - pe for pe in range(n)]).check()


def test_each_team_has_its_own_dispatcher(device, me, n):
    """The teams differ in size and run backwards or out of order, and one PE may be in none."""
    team = shmem.TEAM_WORLD.split(None if n > 2 and me == 1 else int(me == 0), me % 3)
    if team:
        Layer(device, 5 + (me == 0), 2, 30, 12, team=team).draw(0).check()
    else:
        with pytest.raises(ValueError, match="not in the dispatcher's team"):
            moe.Dispatcher(5, 2, 30, 12, device=device, team=team).dispatch(None, None)
    team.destroy()
    with shmem.Team.of([*range(1, n), 0]) as rotated:
        layer = Layer(device, 9, 3, 30, 12, team=rotated).draw(1)
        layer.check()
    with pytest.raises(ValueError, match="team has been destroyed"):
        layer.dispatch()


@pytest.mark.parametrize("row", [(2,), (), (3, 500)], ids=["together", "scalars", "in_other_passes"])
def test_float8_travels_with_its_scales(device, row):
    layer = Layer(device, 6, 2, 25, 256, FLOAT8).draw(0)
    scales = [numpy.random.default_rng(len(x)).random((len(x), *row), "float32") for x in layer.x]
    layer.check_batch(batch := layer.dispatch(scales=layer.there(scales[layer.rank])))
    expected, _ = reference.batch_of(layer.experts, scales, layer.ids)
    assert len(batch.scales) == len(batch.tokens) and layer.dispatch().scales is None
    same_bits(batch.scales[: len(expected)], expected)
    outputs = layer.outputs(ml_dtypes.bfloat16)
    layer.check_result(layer.dispatcher.combine(outputs, batch, layer.there(layer.weights)))


def test_operands_may_be_views_or_lists(device, xp, me):
    layer = Layer(device, 5, 2, 12, 8).draw(0, [12] * shmem.n_pes())
    x, ids, outputs = layer.there(layer.x[me]), layer.ids[me], layer.outputs()

    def views(rows):
        padded = xp.concatenate([rows[:, :1], rows, rows], 1)
        return padded[:, 1:9], xp.asfortranarray(rows), rows[::-1].copy()[::-1]

    forms = [
        ids.tolist(),
        layer.there(ids.astype("int32")),
        xp.asfortranarray(xp.asarray(ids.astype("int8"))),
    ]
    for tokens, chosen, results in zip(views(x), forms, views(outputs), strict=True):
        layer.check_batch(batch := layer.dispatcher.dispatch(tokens, chosen))
        weights = numpy.where(ids < 0, numpy.nan, layer.weights)  # What goes with -1 is not used.
        layer.check_result(layer.dispatcher.combine(results, batch, weights.tolist()))


@pytest.mark.parametrize("dtype", ["uint8", "uint32", "uint64"])
def test_expert_numbers_may_be_unsigned(device, dtype):
    layer = Layer(device, 5, 2, 12, 8).draw(0, choose=lambda ids: abs(ids).astype(dtype))
    layer.check_batch(layer.dispatch())


def test_batches_outlive_later_calls_and_combine_in_any_order(device):
    layer = Layer(device, 8, 2, 30, 16)
    batches = [layer.draw(seed).dispatch() for seed in range(3)]
    for seed in (1, 0, 2, 1):
        layer.draw(seed).check_batch(batches[seed])
        layer.check_result(layer.dispatcher.combine(layer.outputs(), batches[seed]), weighted=False)


def test_calls_that_do_not_wait_return_before_the_peers_have_made_theirs(device, me, n, small_slots):
    one, other = (Layer(device, 8, 3, 200, 40).draw(seed) for seed in range(2))
    operands = [(each.there(each.x[me]), each.there(each.ids[me])) for each in (one, other)]
    outputs, weights, turn = one.outputs(), one.there(one.weights), shmem.zeros(1, "int64")

    def in_turn(number, call):
        shmem.wait_until(turn, ">=", number if me else 0)
        pending = call()
        shmem.atomic_set(turn, number, (me + 1) % n)
        return pending

    layers = zip((one, other), operands, strict=True)
    first, second = in_turn(
        1, lambda: [each.dispatcher.dispatch(*given, wait=False) for each, given in layers]
    )
    for pending in (first, second) if me % 2 else (second, first):
        pending.result()
    assert first.result() is first.result()
    one.check_batch(first.result())
    other.check_batch(second.result())
    pending = in_turn(2, lambda: one.dispatcher.combine(outputs, first.result(), weights, wait=False))
    other.check()
    one.check_result(pending.result())
    one.dispatch(wait=me % 2 == 0)  # PEs need not agree on that, nor ask for the result.
    one.dispatcher.destroy()


@pytest.mark.gpu
def test_a_large_collective_does_not_keep_a_pending_call_off_the_gpu(me, n):
    """Rank 0 dispatches before it sums. A sum that overtook another rank's dispatch would wait for ever."""
    import cupy

    layer = Layer("cuda", 4 * n, 2, 300, 64).draw(0, [300] * n)
    x, ids = layer.there(layer.x[me]), layer.there(layer.ids[me])
    terms, sums, delay = (cupy.ones(size, "float32") for size in (1 << 20, 1 << 20, 1 << 24))
    for _ in range(2 if time_sliced("cuda") else 10):
        delay.cumsum()  # Both calls are queued by the time this ends.
        batch = layer.dispatcher.dispatch(x, ids, wait=me == 0)
        shmem.sum_reduce(sums, terms)
        layer.check_batch(batch.result() if me else batch)
        assert bool((sums == n).all())


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [70, 2000])
def test_a_member_may_come_after_most_blocks_have_left(me, n, tokens, small_slots):
    layer = Layer("cuda", 4 * n, 3, tokens, 64)
    for turn in range(4):
        check_with_a_late_member(layer.draw(turn, [tokens] * n), turn % n, wait=turn < 2 or me == turn % 2)
    layer.draw(4).check()


def test_many_calls_may_be_pending(me, n):
    """On the CPU, where each has a thread. Rank 0 starts when the others have made all theirs."""
    layer, ready = Layer("cpu", 4, 2, 3, 8), shmem.zeros(1, "int64")
    shmem.wait_until(ready, ">=", 0 if me else n - 1)
    pending = [layer.draw(seed).dispatch(wait=False) for seed in range(scaled(100, 10))]
    shmem.atomic_inc(ready, 0)
    for seed, each in reversed(list(enumerate(pending))):
        layer.draw(seed).check_batch(each.result())
    shmem.barrier_all()


def test_a_token_crosses_to_a_peer_once(device, me, n):
    """Choosing eight of rank 0's experts costs no more than one. Only rings count what they carry."""
    layer, costs = Layer(device, 8 * n, 8, 16, 4096), []
    for choices in ([0] + [-1] * 7, range(8)):
        layer.draw(0, [16] * n, lambda ids, choices=choices: 0 * ids + list(choices))
        shmem.barrier_all()
        before = shmem.stats()
        layer.check_batch(layer.dispatch())
        costs.append(counted(before)["bytes_put" if device == "cuda" else "wqes"])
    assert costs[1] <= 1.1 * costs[0] + 2


def test_capacity_may_be_met_exactly(device, n):
    layer = Layer(device, n, 2, 10, 8, capacity=10 * n).draw(0, [10] * n, lambda ids: 0 * ids + [n - 1, -1])
    layer.check()
    assert len(layer.dispatch().tokens) <= 10 * n


def test_errors_in_the_routing_raise_on_every_pe_and_the_job_goes_on(me, n):
    """On the CPU. tests/jobs/test_moe.py has the GPU's, which end the job."""
    layer, last = Layer("cpu", n + 1, 2, 10, 8, capacity=10 * n), n - 1
    for expert in (n + 1, -2, 2**32):
        layer.draw(0, [3] * n).ids[last][2, 1] = expert
        with pytest.raises(ValueError, match=f"PE {last} chose expert {expert} for token 2"):
            layer.dispatch()
    layer.draw(0, [3] * n, lambda ids: abs(ids).astype("uint64")).ids[last][2, 1] = 2**64 - 1
    with pytest.raises(ValueError, match=f"PE {last} chose expert .* for token 2"):
        layer.dispatch()
    with pytest.raises(ValueError, match=f"PE {last} has 11 tokens, more than max_tokens, which is 10"):
        layer.draw(0, [1] * last + [11]).dispatch()
    with pytest.raises(ValueError, match=f"{12 * n} rows to PE {last}, more than its capacity of {10 * n}"):
        layer.draw(0, [6] * n, lambda ids: 0 * ids + n).dispatch(wait=False).result()
    layer.draw(0, [5] * n).check()


def test_bad_arguments_on_every_pe_and_the_job_goes_on(device, xp, n):
    layer = Layer(device, n, 2, 4, 8).draw(
        0, [4] * n, lambda ids: 0 * ids + numpy.arange(n * 8).reshape(-1, 2)[:4] % n
    )
    dispatch, combine, make = layer.dispatcher.dispatch, layer.dispatcher.combine, moe.Dispatcher
    x, ids, batch, outputs = (
        xp.zeros((4, 8), "float32"),
        numpy.zeros((4, 2), int),
        layer.dispatch(),
        layer.outputs(),
    )
    foreign = Layer(device, n, 2, 4, 8).draw(0).dispatch()
    cases = [
        (ValueError, r"\(tokens, 8\), not \(4, 7\)", lambda: dispatch(x[:, :7], ids)),
        (TypeError, "float64, and the dispatcher float32", lambda: dispatch(x.astype(float), ids)),
        (TypeError, "list", lambda: dispatch(x.tolist(), ids)),
        (ValueError, r"\(4, 2\), not \(3, 2\)", lambda: dispatch(x, ids[:3])),
        (TypeError, "integers", lambda: dispatch(x, ids / 1)),
        (ValueError, "3 rows for 4 tokens", lambda: dispatch(x, ids, scales=x[:3])),
        (ValueError, "8 tokens, more than max_tokens", lambda: dispatch(xp.tile(x, (2, 1)), [[0, 0]] * 8)),
        (TypeError, "not of int32", lambda: combine(outputs.view("int32"), batch)),
        (TypeError, "what dispatch returned", lambda: combine(outputs, outputs)),
        (ValueError, "another dispatcher's", lambda: combine(outputs, foreign)),
        (ValueError, "weights must have the shape", lambda: combine(outputs, batch, x)),
        (TypeError, "real numbers", lambda: combine(outputs, batch, ids * 1j)),
        (ValueError, "n_experts is 4097", lambda: make(4097, 2, 4, 8)),
        (ValueError, "top_k is 0", lambda: make(4, 0, 4, 8)),
        (ValueError, "choices in a call", lambda: make(4, 32, 2**30, 8)),
        (ValueError, "capacity is -1", lambda: make(4, 2, 4, 8, capacity=-1)),
        (TypeError, "dtype object", lambda: make(4, 2, 4, 8, object)),
        (ValueError, "device is 'gpu'", lambda: make(4, 2, 4, 8, device="gpu")),
    ]
    if device == "cpu":
        cases += [(ValueError, "0 rows, but the experts were sent", lambda: combine(outputs[:0], batch))] * (
            n <= 8
        )
    else:
        cases += [(ValueError, "x is on the CPU", lambda: dispatch(x.get(), ids))]
    for error, text, call in cases:
        with pytest.raises(error, match=text):
            call()
    with layer.dispatcher:
        layer.check()
    with pytest.raises(ValueError, match="dispatcher has been destroyed"):
        layer.dispatch()


def test_copies_of_a_layer_share_its_dispatcher(device):
    layer = Layer(device, 4, 2, 6, 8).draw(0)
    twin = copy.deepcopy(layer)
    assert twin.dispatcher is copy.copy(layer.dispatcher) is layer.dispatcher
    twin.check()
    with pytest.raises(TypeError, match="Dispatcher belongs to its job"):
        pickle.dumps(layer)


def test_memory_stays_flat(device, xp, me, n):
    layer = Layer(device, 8, 2, 8, 512).draw(0, [8] * n)
    x, ids = layer.there(layer.x[me]), layer.there(layer.ids[me])

    def used_after(calls):
        for call in range(calls // 2):
            batch = layer.dispatcher.dispatch(x, ids)
            y = layer.dispatcher.combine(batch.tokens, batch, wait=call % 50 > 0)
        shmem.barrier_all()
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * 4096
        return resident, xp.get_default_memory_pool().total_bytes() if device == "cuda" else 0, y.shape

    calls = 20 if time_sliced(device) else scaled(1000, 1000 if all_direct(device) else 100)
    gc.disable()  # A cycle would then show.
    try:
        before, after = used_after(min(calls, 100)), used_after(calls)
    finally:
        gc.enable()
    assert after[0] - before[0] < 1 << 20 and after[1] - before[1] < 1 << 20, (before, after)


@pytest.mark.gpu
@pytest.mark.parametrize("wait", [True, False])
def test_a_graph_replays_with_new_routing(me, n, wait):
    import cupy

    layer, counts = Layer("cuda", 16, 4, 128, 256, "float16"), [128 - 9 * pe for pe in range(n)]
    layer.draw(0, counts)
    x, ids, weights = map(layer.there, (layer.x[me], layer.ids[me], layer.weights))
    outputs = layer.outputs(rows=n * 128 * 4)
    with cupy.cuda.Stream() as stream:
        stream.begin_capture()
        batch = layer.dispatcher.dispatch(x, ids, wait=wait)
        batch = batch if wait else batch.result()
        y = layer.dispatcher.combine(outputs, batch, weights, wait=wait)
        y = y if wait else y.result()
        graph = stream.end_capture()
        for seed in range(1, 4):
            layer.draw(seed, counts)
            for array, values in ((x, layer.x[me]), (ids, layer.ids[me]), (weights, layer.weights)):
                array.set(values)
            outputs[...] = layer.outputs(rows=len(outputs))
            graph.launch(stream)
            layer.check_batch(batch)
            layer.check_result(y)
            layer.draw(seed + 10).check()
