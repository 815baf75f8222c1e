"""Collectives on which the PEs disagree fail the job everywhere, and write nothing.

A failed job can finalize and start again, so many cases share one launch.
"""

import ast
import re
import textwrap

from tests.support import ROOT, snippets
from tests.support.snippets import both_transports, lines

job, gpu, device = snippets.job, snippets.gpu, snippets.device

# What a call can name: `odd` is true on the last PE, `t` and `s` are symmetric, and `team` runs backwards.
PROGRAM = """
    from mpi4py import MPI
    for index, call in enumerate(CALLS):
        shmem.init(timeout=20)
        me, n = shmem.my_pe(), shmem.n_pes()
        odd, team = me == n - 1, shmem.TEAM_WORLD.split_strided(n - 1, -1)
        t, s = (shmem.array(numpy.full(300_000, value), device=DEVICE) for value in (7, 1))
        private = t.copy()
        MPI.COMM_WORLD.Barrier()  # No PE is still allocating when the job fails.
        first = outcome(eval, call, globals())
        later = outcome(shmem.quiet)
        intact = all(((a if DEVICE == "cpu" else a.get()) == 7).all() for a in (t, private))
        say(repr((index, me, first, later, intact)))
        shmem.finalize()
"""

# Each call, and what the error must name on the CPU.
MISMATCHES = {
    "shmem.sum_reduce(t, s, 1 + odd)": [],
    "shmem.sum_reduce(t, s, 64 if odd else 4)": ["64", "4"],
    "shmem.sum_reduce(t, s, 300_000 if odd else 1)": ["300000"],
    "shmem.sum_reduce(private, s, 300_000 - odd)": ["300000", "299999"],
    "shmem.sum_reduce(t, s, 0 if odd else 5)": ["5"],
    "shmem.sum_reduce(*(a[:9].view('float64' if odd else 'int64') for a in (t, s)))": ["float64", "int64"],
    "shmem.reduce(t, s, 'max' if odd else 'sum', 1)": ["max", "sum"],
    "shmem.broadcast(t, s, int(odd), 1)": ["broadcast"],
    "shmem.broadcast(t, s, me)": ["broadcast"],
    "shmem.broadcast(t, s, 0, 2000 + odd)": ["2000", "2001"],
    "(shmem.alltoall if odd else shmem.fcollect)(t, s, 5000)": ["alltoall", "fcollect"],
    "shmem.reduce_scatter(t, s, size=70 + odd, team=team)": ["70", "71"],
    "shmem.collect(t.view('uint64' if odd else 'int64'), [1] * me)": ["uint64", "int64"],
    "(shmem.sum_inscan if odd else shmem.sum_exscan)(t, s, 3)": ["sum_inscan", "sum_exscan"],
    "shmem.reduce(t.view('float64'), s.view('float64'), 'avg' if odd else 'sum', 3)": ["avg", "sum"],
    "shmem.alltoallv(*(a.reshape(-1, 2 + odd) for a in (t, s)), [1] * n, expected=[1] * n)": ["alltoallv"],
    "shmem.alltoallv(t, s, [1 + odd] * n, expected=[1] * n)": ["2 rows", "expects"],
}
HOST_MISMATCHES = {
    "shmem.barrier_all() if odd else shmem.sum_reduce(t, s, 1)": ["barrier_all", "reduce"],
    "shmem.zeros(4) if odd else shmem.broadcast(t, s, 0)": ["allocation", "broadcast"],
    "team.sync() if odd else shmem.fcollect(t, s, 9, team)": ["sync", "fcollect"],
    "shmem.TEAM_WORLD.split_strided(0, 1 + odd)": ["split_strided"],
    "shmem.TEAM_WORLD.split_2d(1 + odd)": ["split_2d"],
    "shmem.Team.of(sorted(range(n), reverse=odd))": ["Team.of", "another order"],
    "shmem.TEAM_WORLD.split(0) if odd else shmem.sync_all()": ["split", "sync"],
    "team.destroy() if odd else team.sync()": ["destroy", "sync"],
    "shmem.broadcast(*(a[:2].view('M8[s]' if odd else 'M8[ms]') for a in (t, s)), 0)": ["broadcast"],
    "(outcome(shmem.sum_reduce, t, s, team=0) if odd else 0, shmem.sum_reduce(t, s, 1))": [],
    "(outcome(shmem.sum_reduce, t, s, count=1) if odd else 0, shmem.sum_reduce(t, s, 1))": [],
    "shmem.Lock() if odd else shmem.sync_all()": ["sync"],
}
# Each call, and what the last PE raises.
BAD_ARGUMENTS = {
    "shmem.broadcast(t, s, n if odd else 0, 1)": "ValueError",
    "shmem.sum_reduce(t, s[: s.size - odd])": "ValueError",
    "shmem.alltoall(t, s.view('float64') if odd else s, 500, team)": "TypeError",
    "shmem.reduce(private, s, 'mean' if odd else 'sum', 1)": "ValueError",
    "shmem.fcollect(t, None if odd else 1)": "TypeError",
    "shmem.alltoallv(t, s, [1 - 2 * odd] * n, expected=[1] * n)": "ValueError",
}


def outcomes(job, n, calls, device, transport, prelude=""):
    """For each call, what it and then a quiet raised on each PE. No target may have changed."""
    calls = list(calls)
    program = f"CALLS, DEVICE = {calls!r}, {device!r}\n" + textwrap.dedent(prelude) + textwrap.dedent(PROGRAM)
    said = sorted(map(ast.literal_eval, lines(job(n, program, PYSHMEM_TRANSPORT=transport))))
    assert len(said) == n * len(calls)
    assert not [calls[index] for index, *_, intact in said if not intact]
    return {call: [row[2:4] for row in said if row[0] == index] for index, call in enumerate(calls)}


@both_transports
def test_disagreements(job, device, transport):
    mismatches = MISMATCHES | (HOST_MISMATCHES if device == "cpu" else {})
    for call, said in outcomes(job, 3, [*mismatches, *BAD_ARGUMENTS], device, transport).items():
        assert all(later.startswith("MismatchError") for _, later in said), (call, said)
        firsts = [first for first, _ in said]
        if call in BAD_ARGUMENTS:
            assert firsts.pop().startswith(BAD_ARGUMENTS[call]), (call, said)
        for first in firsts:
            assert first.startswith("MismatchError") or (device, first) == ("cuda", "no error"), (call, said)
            words = mismatches.get(call, []) if device == "cpu" else []
            assert all(word in first for word in words), (call, said)


def test_disagreement_between_hosts(job, monkeypatch, device):
    """The odd PE is not its host's leader, and the other host must hear of it too."""
    monkeypatch.setenv("PYSHMEM_TEST_HOST_PES", "2")
    for call, said in outcomes(job, 4, list(MISMATCHES)[:4], device, "auto").items():
        assert all(pair[device == "cuda"].startswith("MismatchError") for pair in said), (call, said)


def test_one_pe_on_the_cpu_and_one_on_the_gpu(job, gpu):
    call = "shmem.barrier_all() if odd else shmem.sum_reduce(t, s)"
    (said,) = outcomes(job, 2, [call], "cuda", "direct").values()
    assert all(later.startswith("MismatchError") and "GPU" in later for _, later in said), said


def test_a_collect_that_overflows_one_target_writes_to_none(job, device):
    (said,) = outcomes(job, 2, ["shmem.collect(t[: 10 - odd], s[:5])"], device, "direct").values()
    for first, later in said:
        if device == "cpu":
            assert re.match("ValueError.* 10 .* 9", first) and later == "no error", said
        else:
            assert re.match("KernelError|PeerError", later), said


def test_bad_counts_on_the_gpu_write_to_no_target(job, gpu):
    calls = {
        "shmem.alltoallv(t, s, cupy.array([1, 1 - 2 * odd]))": "negative count",
        "shmem.alltoallv(t, s[:5], cupy.array([2, 3 + odd]))": "the 5 rows",
        "shmem.alltoallv(t[: 10 - odd], s, cupy.array([5, 5]))": "more than its target holds",
    }
    for call, said in outcomes(job, 2, calls, "cuda", "direct", "import cupy").items():
        assert all(re.match(f"(Kernel|Peer)Error.*{calls[call]}", later) for _, later in said), said


@both_transports
def test_disagreement_in_kernels(job, gpu, transport):
    prelude = f"""
        import cupy
        code = open({str(ROOT / "tests/spmd/kernels/collectives.cu")!r}).read()
        kernel = cupy.RawKernel(code, "collective", options=shmem.kernel_options())

        def launch(count, call, argument, width=8):
            succeeded = cupy.zeros(1, "int32")
            numbers = map(int, (count, call, argument, width))
            kernel((1,), (128,), (shmem.device_ctx(), t, s, *numbers, succeeded))
            assert not succeeded.get()[0]
    """
    calls = ["launch(1 + odd, 3, 0)", "launch(9000, 1 + odd, 0)", "launch(4, 0, odd)", "launch(4, 3, odd)"]
    for call, said in outcomes(job, 2, calls, "cuda", transport, prelude).items():
        assert all(first == "no error" and later.startswith("Mismatch") for first, later in said), (
            call,
            said,
        )


@both_transports
def test_an_index_or_a_pe_on_the_gpu_that_is_out_of_range(job, gpu, transport):
    calls = {
        "shmem.atomic_add_at(t[:5], cupy.asarray([0, 5, 1]), 1, 0)": "index 5",
        "shmem.atomic_swap_at(t, cupy.arange(3), 1, cupy.asarray([0, 0, 1]))": "PE 1",
        "shmem.put_at(t.reshape(-1, 3), cupy.asarray([0, -100_001]), 1, 0)": "index -100001",
        "shmem.get_at(t[:5], cupy.asarray([0, 5, 1]), 0)": "index 5",
    }
    for call, ((_, later),) in outcomes(job, 1, calls, "cuda", transport, "import cupy").items():
        assert later.startswith("KernelError") and calls[call] in later, later


@both_transports
def test_a_timeout_names_the_collective_and_the_missing_pe(job, transport):
    program = """
        from mpi4py import MPI
        shmem.init(timeout=1.5)
        a, team = shmem.zeros(1), shmem.TEAM_WORLD.split_strided(2, -1)
        if shmem.my_pe() != 2:
            say(outcome(shmem.broadcast, a, a, 0, team=team))
        MPI.COMM_WORLD.Barrier()
        outcome(shmem.finalize)
    """
    said = lines(job(3, program, PYSHMEM_TRANSPORT=transport))
    assert len(said) == 2 and all(re.match("TimeoutError: broadcast.* for PE 2", line) for line in said), said


def test_a_pe_that_leaves_during_a_collective_is_named(job):
    program = """
        shmem.init(timeout=0)
        a, team = shmem.zeros(1), shmem.TEAM_WORLD.split_strided()
        if shmem.my_pe() == 0:
            shmem.sum_reduce(a, a, team=team)
            say("passed")
    """
    result = job(2, program)
    assert result.returncode != 0 and not result.stdout and "PE 1" in result.stderr, result.stderr


@both_transports
def test_finalize_completes_contexts_and_ends_their_use(job, transport):
    program = """
        shmem.init()
        a, team, lock = shmem.zeros(50_000), shmem.TEAM_WORLD.split_strided(), shmem.Lock()
        ctx = team.create_ctx()
        shmem.put_nbi(a, numpy.ones(a.size), 1 - shmem.my_pe(), ctx=ctx)
        shmem.finalize()
        assert a.all()
        shmem.init()
        shmem.TEAM_WORLD.split_strided()
        for call in (team.sync, ctx.quiet, lock.acquire):
            say(outcome(call))
    """
    said = lines(job(2, program, PYSHMEM_TRANSPORT=transport))
    assert len(said) == 6 and all(re.match("ValueError|RuntimeError", line) for line in said), said


OPERATIONS = """
    from pyshmem import ops

    def convolve(pad, repeats=0):
        # Into `private`, unless calls on which all agree come first.
        x, weight = ops.shard(numpy.ones((1, 1, 12)), 2, device=DEVICE), numpy.ones((1, 1, 3))
        for _ in range(repeats):
            ops.conv(x, weight, pads=(1, 1)), ops.conv(x, weight, pads=(2, 0))
        out = None if repeats else x.with_local(private[:4].view("float64").reshape(1, 1, 4))
        ops.conv(x, weight, pads=(pad, 2 - pad), out=out)
"""


def test_tensor_operations(job, device):
    """On the GPU, PEs that repeat a call compare it on the stream, and learn of a difference later."""
    calls = [f"convolve({pad} if odd else 1, {repeats})" for repeats in (0, 1) for pad in (0, 2, -1)]
    for call, said in outcomes(job, 3, calls, device, "direct", OPERATIONS).items():
        assert all(later.startswith("MismatchError") for _, later in said), (call, said)
        assert said[-1][0].startswith("ValueError") == ("-1 if" in call), (call, said)


WEIGHTS = """
    from pyshmem import ops

    def layer(draws, weight_of=numpy.ones, bias_of=numpy.ones):
        # `draws` are the layers, of one shape, that come first and have the same weights everywhere.
        xp = numpy if DEVICE == "cpu" else __import__("cupy")
        x = ops.shard(numpy.ones((6, 300)), device=DEVICE)
        for _ in range(draws):
            ops.linear(x, xp.ones((50, 300)), xp.ones(50))
        ops.linear(x, xp.asarray(weight_of((50, 300))), xp.asarray(bias_of(50)))

    def own(shape):
        return numpy.random.default_rng(me).random(shape)

    def nearly(shape):
        weight = numpy.ones(shape)
        weight[17, 3] += odd
        return weight

    def changed_in_place():
        x, weight = ops.shard(numpy.ones((6, 300)), device=DEVICE), numpy.ones((50, 300))
        ops.linear(x, weight)
        weight[17, 3] += odd
        ops.linear(x, weight)
"""


def test_weights_that_differ_between_pes(job, device):
    calls = ["layer(0, own)", "layer(0, nearly)", "layer(2, own)", "layer(2, bias_of=own)"]
    calls += ["layer(2, nearly)"] * (device == "cpu")
    for call, said in outcomes(job, 3, calls, device, "direct", WEIGHTS).items():
        assert all(re.match("MismatchError.* must be the same on", later) for _, later in said), (call, said)
        if device == "cpu" or call.startswith("layer(0"):
            assert all(first.startswith("MismatchError") for first, _ in said), (call, said)


def test_the_checker_compares_whole_weights_at_every_call(job, device, monkeypatch):
    monkeypatch.setenv("PYSHMEM_CHECK", "1")
    (said,) = outcomes(job, 2, ["changed_in_place()"], device, "direct", WEIGHTS).values()
    assert all(re.match("MismatchError.* must be the same on", first) for first, _ in said), said


@both_transports
def test_a_result_of_differing_repeats_holds_no_plausible_values(job, gpu, transport):
    program = """
        from pyshmem import ops
        shmem.init(timeout=20)
        x, y = (ops.shard(numpy.ones(shape), device="cuda") for shape in [(8, 6), (12, 4)])
        for _ in range(2):
            x.gather(), y.gather()
        shmem.barrier_all()
        try:
            say(numpy.isnan((y if shmem.my_pe() else x).gather().get()).all())
        except shmem.MismatchError:
            say(True)
        say(outcome(shmem.quiet).split(":")[0])
        shmem.finalize()
    """
    assert lines(job(2, program, PYSHMEM_TRANSPORT=transport)) == ["MismatchError"] * 2 + ["True"] * 2


def test_two_threads_in_collectives_of_one_team(job):
    prelude = """
        from concurrent.futures import ThreadPoolExecutor
        from pyshmem import ops

        def twice(call, *arguments):
            # The other PE stays away, so the first thread is still in its call when the second comes.
            if odd:
                return shmem.wait_until(s[:1], "==", 2)
            with ThreadPoolExecutor(2) as pool:
                for future in [pool.submit(call, *arguments) for _ in range(2)]:
                    future.result()
    """
    calls = ["twice(shmem.sum_reduce, t, s)", "twice(shmem.barrier_all)", "twice(team.sync)"]
    calls += ["twice(shmem.zeros, 1)", "twice(ops.shard(s).gather)"]
    for call, said in outcomes(job, 2, calls, "cpu", "direct", prelude).items():
        assert all(re.match("MismatchError.*another of its threads", first) for first, _ in said), (
            call,
            said,
        )


@both_transports
def test_threads_with_a_team_each_make_first_calls_at_once(job, gpu, transport):
    program = """
        from concurrent.futures import ThreadPoolExecutor
        import cupy
        from pyshmem import ops
        shmem.init(timeout=40)
        shmem.device_ctx()
        teams = [shmem.TEAM_WORLD, shmem.TEAM_WORLD.split_strided()]

        def work(index):
            time.sleep(0.3 * (index == shmem.my_pe()))
            dtype, ones = ["float32", "float64"][index], numpy.ones((1, 2, 8, 8))
            with cupy.cuda.Stream(non_blocking=True):
                x = ops.shard(ones.astype(dtype), 2, team=teams[index], device="cuda")
                y = ops.max_pool(ops.conv(x, numpy.ones((4, 2, 3, 3), dtype)), (2, 2))
                return float(ops.rms_norm(y).gather().mean())

        with ThreadPoolExecutor(2) as pool:
            say([round(mean, 3) for mean in pool.map(work, range(2))])
    """
    assert lines(job(2, program, PYSHMEM_TRANSPORT=transport)) == ["[1.0, 1.0]"] * 2


def test_a_wait_that_times_out_says_what_it_saw(job, device):
    program = f"""
        for call in ("wait_until(a[1:], '>=', 5)", "wait_until_all_vector(a, 'gt', [0, 8])"):
            shmem.init(timeout=0.3)
            a = shmem.array([1, 3], device={device!r})
            say(outcome(eval, "shmem." + call, globals()))
            shmem.finalize()
    """
    one, many = lines(job(None, program))
    assert re.match("TimeoutError.* saw 3, and awaited a value >= 5", one), one
    assert re.match("TimeoutError.* saw 3 in element 1, and awaited a value > 8", many), many


def test_a_kernels_wait_that_times_out_says_what_it_saw(job, gpu):
    program = """
        import cupy
        shmem.init(timeout=0.5)
        shmem.wait_until(shmem.array([2.5], device="cuda"), "<", -1, stream=cupy.cuda.Stream.null)
        say(outcome(shmem.quiet))
        shmem.finalize()
    """
    (said,) = lines(job(None, program))
    assert re.match("TimeoutError.* saw 2.5, and awaited a value < -1", said), said
