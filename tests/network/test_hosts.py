"""Jobs on two hosts, made of network namespaces, with two PEs on each: PEs 0 and 1 near, 2 and 3 far."""

import contextlib
import json
import os
import re
import signal
import sys
import textwrap

import pytest

from tests.network.cluster import jobs
from tests.network.cluster.hosts import send
from tests.support import ROOT, eventually, run, with_whole
from tests.support.snippets import PREAMBLE
from tests.support.suites import CPU_SUITE, quick_and_rest
from tests.support.tally import check_passed

SUITES = ("rma", "atomics", "atomics_nbi", "collectives", "reductions", "ops_conv", "ops_attention")
MORE_SUITES = (
    "add_at",
    "indexed",
    "contexts",
    "locks",
    "moe",
    "ordering",
    "strided",
    "teams",
    "waits",
    "ops_sharded",
)
QUICK, REST = quick_and_rest(SUITES, MORE_SUITES, slow=["seventy_thousand"])

cluster, hosts, start = jobs.cluster, jobs.hosts, jobs.start

ACTIVITIES = ("atomic", "put", "barrier")
NAMES_A_PE = r"(Peer|Timeout|Transport)Error: [^\n]*PEs? {}"


@contextlib.contextmanager
def paused(pids):
    send(signal.SIGSTOP, pids)
    try:
        yield
    finally:
        send(signal.SIGCONT, pids)


@pytest.mark.parametrize("part", with_whole(["quick"], ["rest"]))
@pytest.mark.parametrize(("transport", "round_robin"), with_whole([("auto", True)], [("fabric", False)]))
def test_suites(hosts, transport, round_robin, part):
    arguments = QUICK if part == "quick" else REST
    env = CPU_SUITE | {"PYSHMEM_TRANSPORT": transport}
    job = run(hosts.mpirun(*arguments, round_robin=round_robin, **env), limit=480)
    assert job.returncode == 0, job.stderr + job.stdout
    check_passed(job.stdout, pes=4)


def test_a_mixed_job(start):
    program = """
        shmem.init(timeout=30)
        here, neighbour, remote = [me & 2, me | 1], me ^ 1, me ^ 2

        names = shmem.full(1, me)
        assert all(shmem.transport(pe) == ("direct" if pe in here else "fabric") for pe in range(4))
        assert [pe for pe in range(4) if shmem.ptr(names, pe) is not None] == here
        assert shmem.ptr(names, neighbour)[0] == neighbour
        team = shmem.TEAM_SHARED
        assert [team.translate_pe(rank, shmem.TEAM_WORLD) for rank in range(team.n_pes())] == here
        say("routes")

        # The owner, its neighbour and two PEs of the other host draw from one word.
        for dtype in ("int64", "int32", "float64"):
            word, drawn = shmem.zeros(1, dtype), numpy.empty(4 * 300, dtype)
            mine = [shmem.atomic_fetch_add(word, 1, 1) for _ in range(300)]
            shmem.fcollect(drawn, numpy.array(mine, dtype))
            assert sorted(drawn) == list(range(drawn.size)), dtype
        # Neighbours are far faster, so they go on until the far host is done.
        total, done, added = shmem.zeros(1, int), shmem.zeros(1, int), numpy.zeros(1, int)
        while added < 300 if me >= 2 else not shmem.test(done, "==", 1):
            shmem.atomic_fetch_add(total, 1, 1)
            added += 1
        if me >= 2:
            shmem.put(done, 1, remote)
        shmem.sum_reduce(added, added)
        assert shmem.atomic_fetch(total, 1) == added[0]
        say("atomics")

        # A put to a neighbour is a store, but an atomic goes through the engine.
        words = shmem.zeros(200, int)
        for pe in (neighbour, remote):
            for i in range(words.size):
                shmem.atomic_add(words[i : i + 1], 1000, pe)
                shmem.fence()
                shmem.put(words[i : i + 1], 7, pe)
                shmem.fence()
                shmem.atomic_add(words[i : i + 1], 1, pe)
            shmem.barrier_all()
            assert (words == 8).all(), words
            shmem.barrier_all()
        # Data crosses the network, and a flag tells a neighbour, which then gets the data from there.
        data, flag, seen = shmem.zeros(20_000, int), shmem.new_signal(), numpy.empty(20_000, int)
        for stamp in range(1, 51):
            shmem.put_nbi(data, numpy.full(data.size, stamp), remote)
            shmem.quiet()
            shmem.atomic_set(flag, stamp, neighbour)
            shmem.wait_until(flag, "==", stamp)
            shmem.get(seen, data, remote ^ 1)
            assert (seen == stamp).all()
            shmem.barrier_all()
        # Data comes from the other host with a signal, and its owner's neighbour loads it.
        for stamp in range(51, 101):
            shmem.put_signal_nbi(data, numpy.full(data.size, stamp), remote, flag, 1, shmem.SIGNAL_ADD)
            shmem.wait_until(flag, "==", stamp)
            team.sync()
            assert (shmem.ptr(data, neighbour) == stamp).all()
            shmem.barrier_all()
        say("order")
    """
    assert start(program).lines() == [["routes", "atomics", "order"]] * 4


def test_errors_that_every_pe_can_catch(start):
    program = """
        for transport in ("direct", "loopback", "fabric" if me == 3 else "auto"):
            say(outcome(shmem.init, transport=transport))
        for transport in ("auto", "fabric"):
            shmem.init(transport=transport, timeout=30)
            a = shmem.zeros(100)
            MPI.COMM_WORLD.Barrier()  # No PE is still allocating when the job fails.
            say(outcome(shmem.sum_reduce, a, a, 64 if me == 3 else 40))
            outcome(shmem.finalize)
    """
    expected = [
        "TransportError: PE 0 and PE 2 are on different hosts.*'direct'",
        "TransportError: PE 0 and PE 2 are on different hosts.*'loopback'",
        "MismatchError: PE 0 .*'auto'.* PE 3 .*'fabric'",
        *["MismatchError: .*40.* PE 3 .*64"] * 2,
    ]
    for said in start(program).lines():
        assert len(said) == len(expected) and all(map(re.match, expected, said)), said


@pytest.mark.parametrize(
    ("ending", "cause"),
    [("1 / 0", "PE 3 ended with ZeroDivisionError"), ("sys.exit(0)", "PE 3 left the job")],
    ids=["exception", "exit"],
)
def test_both_hosts_hear_why_a_far_pe_ended(start, ending, cause):
    job = start(f"shmem.init(timeout=0)\nif me == 3: {ending}\nshmem.barrier_all()\nsay('passed')")
    assert job.finish() != 0
    job.expect(cause, pes=range(3))
    assert "passed" not in str(job)
    assert "MPI_ABORT" not in str(job)  # After that, Open MPI's launcher hangs now and then.


@pytest.mark.parametrize("activity", with_whole(ACTIVITIES[:1], ACTIVITIES))
def test_a_killed_host(hosts, start, activity):
    job = start(f"shmem.init(timeout=0)\nrepeat({activity!r})")
    pes = job.busy(activity)
    # mpirun would notice too, and end the near PEs before they could show that they had.
    with paused(set(hosts.near.processes()) - pes):
        hosts.far.kill()
        job.expect(NAMES_A_PE.format("[23]"), pes=(0, 1), limit=20)
    assert job.finish() != 0 or hosts.open_mpi  # whose mpirun may exit with 0 on losing a daemon


def test_a_cut_link(hosts, start):
    """The program outlives two cuts, each followed by a new job, and dies of the third."""
    program = f"""
        for activity in {ACTIVITIES[:-1]}:
            shmem.init()
            error = outcome(repeat, activity)
            outcome(shmem.finalize)
            say(f"{{activity}} ended with {{error}}")
            wait_for(activity)
        shmem.init()
        repeat({ACTIVITIES[-1]!r})
    """
    job = start(program, PYSHMEM_TIMEOUT=2)
    for activity in ACTIVITIES:
        pes = job.busy(activity)
        hosts.cut()
        before = f"(?s)busy with {activity}.*"
        job.expect(before + NAMES_A_PE.format("[23]"), pes=(0, 1), limit=20)
        job.expect(before + NAMES_A_PE.format("[01]"), pes=(2, 3), limit=20)
        if activity == ACTIVITIES[-1]:
            # mpirun cannot reach the far PEs, so they must end by themselves. Its daemon there need not.
            assert eventually(lambda pes=pes: not pes & set(hosts.processes())), str(job)
        hosts.reconnect()
        job.release(activity)
    assert job.finish() != 0


def test_a_job_on_one_host_opens_no_port_to_others(hosts, tmp_path):
    """It runs on a host of the cluster, which is sure to have an address besides loopback."""
    program = """
        import json, subprocess
        from mpi4py import MPI

        def sockets():
            rows = subprocess.check_output(["ss", "-Htuanp"], text=True).splitlines()
            return {tuple(row.split()[i] for i in (1, 4, 5)) for row in rows if f"pid={os.getpid()}," in row}

        MPI.COMM_WORLD.allgather(0)
        before, new = sockets(), {}
        for transport in ("auto", "loopback", "fabric"):
            shmem.init(transport=transport)
            shmem.atomic_fetch_inc(shmem.zeros(1, int), 1 - shmem.my_pe())
            new[transport] = sorted(sockets() - before)
            shmem.finalize()
        say(json.dumps(new))
    """
    (tmp_path / "program.py").write_text(PREAMBLE + textwrap.dedent(program))
    command = hosts.near.command(sys.executable, "-m", "pyshmem", "run", "-n", 2, tmp_path / "program.py")
    job = run(command, PYTHONPATH=ROOT)
    assert job.returncode == 0 and len(job.stdout.splitlines()) == 2, job.stderr + job.stdout
    for new in map(json.loads, job.stdout.splitlines()):
        assert new["auto"] == new["loopback"] == []
        assert "LISTEN" in [state for state, _, _ in new["fabric"]]
        assert all(local.startswith(("127.", "[::1]")) for _, local, _ in new["fabric"]), new


def test_the_recipe_for_several_hosts(hosts, tmp_path):
    program = """
        shmem.init()
        a = shmem.zeros(1, int)
        shmem.sum_reduce(a, numpy.array([shmem.my_pe()]))
        facts = [shmem.my_pe(), os.uname().nodename, a[0], shmem.transport(0), *sys.argv[1:]]
        say(" ".join(map(str, [*facts, os.environ["CUDA_VISIBLE_DEVICES"]])))
    """
    (tmp_path / "program.py").write_text(PREAMBLE + textwrap.dedent(program))
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho '0, GPU-a, 0:FE:00.0'; echo '1, GPU-b, 0:FF:00.0'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    env = hosts.environment() | {"PYTHONPATH": ROOT, "PYSHMEM_TRANSPORT": "fabric"}
    env |= {"PATH": f"{tmp_path}{os.pathsep}{env['PATH']}", "CUDA_VISIBLE_DEVICES": "1,0"}
    job = run(hosts.near.command("launch/hosts.sh", "near,far", 2, tmp_path / "program.py", "a  b"), **env)
    assert job.returncode == 0, job.stderr + job.stdout
    places = [("near", "1,0"), ("near", "0,1"), ("far", "1,0"), ("far", "0,1")]
    expected = [f"{pe} {host} 6 fabric a  b {gpus}" for pe, (host, gpus) in enumerate(places)]
    assert sorted(job.stdout.splitlines()) == expected
