"""PYSHMEM_TRACE and NVTX ranges, in jobs of their own."""

import json
import os
import textwrap
from pathlib import Path

import pytest

from tests.jobs import test_commands
from tests.network.cluster import jobs
from tests.network.fake_device.build import nic
from tests.support import ROOT, eventually, missing, run, snippets, whole
from tests.support.snippets import lines
from tests.support.timeline import Timeline

job, gpu, listener = snippets.job, snippets.gpu, test_commands.listener
cluster, hosts, start = jobs.cluster, jobs.hosts, jobs.start

MS = 1_000_000
AWKWARD = 'a"b\\c\n\t</script>{é\udcff'
AS_TEXT = AWKWARD.replace("\udcff", r"\udcff")


@pytest.fixture
def file(tmp_path):
    return tmp_path / "trace.json"


def numbered(file, number):
    return file.with_suffix(f".{number}.json") if number > 1 else file


def source(each):
    """The line of the program to which a slice points."""
    name, _, number = each.args["source"].rpartition(":")
    return Path(name).read_text().splitlines()[int(number) - 1].strip()


def collectors(file):
    def writes_it(process):
        try:
            return str(file).encode() in (process / "cmdline").read_bytes()
        except OSError:
            return False

    return [process.name for process in Path("/proc").glob("[0-9]*") if writes_it(process)]


EXCHANGE = """
def exchange(device):
    me = shmem.my_pe()
    a, ready = shmem.zeros((1 << 14, 4), device=device), shmem.new_signal(device=device)
    mine = shmem.ones(a.shape, device=device)
    with shmem.TEAM_WORLD.split_strided(1, -1, 2) as reverse, reverse.create_ctx() as ctx:
        shmem.put_nbi(a, mine, me, ctx=ctx)
    shmem.put(a[:300, 1], 2.0, 1 - me)
    shmem.put_signal(a[0], mine[0], 1 - me, ready, 1, shmem.SIGNAL_SET, size=3)
    shmem.signal_wait_until(ready, "==", 1)
    shmem.get(mine[1], a[1], 1 - me)
    shmem.atomic_add(a[2, :1], 1.0, 1 - me)
    shmem.sum_reduce(mine, mine, size=5)
    shmem.barrier_all()
"""


def test_calls_and_arrivals_on_each_transport(job, file):
    # What is seen of a large put and of small ones. Nobody sees a NIC write.
    known = {
        "direct": ("arrived", "arrived"),
        "loopback": ("arrived", "arrived"),
        "fabric": ("completed", "arrived"),
        "mlx5": ("completed", "completed"),
    }
    program = f"""
        for transport in {list(known)}:
            shmem.init(transport=transport)
            exchange("cpu")
            shmem.get_at(shmem.zeros((20, 4)), range(20), 1 - shmem.my_pe())
            shmem.finalize()
    """
    environment = {"PYSHMEM_TRACE": file, **nic()}
    result = job(2, EXCHANGE + textwrap.dedent(program), **environment)
    assert (result.returncode, result.stderr) == (0, "") and not collectors(file)
    for number, (large, small) in enumerate(known.values(), 1):
        timeline = Timeline(numbered(file, number))
        assert timeline.processes == {0: "PE 0", 1: "PE 1"}
        assert timeline.summary["endings"] == [None, None] and timeline.summary["dropped"] == [0, 0]
        put = 524288 + 2400 + 24
        assert timeline.summary["traffic"] == {
            "bytes_put": [[0, put], [put, 0]],
            "bytes_got": [[0, 672], [672, 0]],
            "atomics": [[0, 2], [2, 0]],
        }
        for me in (0, 1):
            (barrier,) = timeline.slices(me, "barrier_all")
            assert barrier.track.startswith("MainThread") and timeline.slices(me, "finalize")
            assert timeline.slices(me, "sum_reduce")[0].args["bytes"] == 40
            for name, size, how in (
                ("put_nbi", 524288, large),
                ("put", 2400, small),
                ("put_signal", 24, small),
                ("get", 32, None),
                ("get_at", 640, None),
                ("atomic_add", 8, None),
            ):
                (call,) = timeline.slices(me, name)
                assert (call.args["peer"], call.args["bytes"]) == (1 - me, size)
                assert source(call).startswith(f"shmem.{name}(")
                assert bool(call.arrival) == bool(how)
                if end := call.arrival:
                    assert (end.pe, end.track, end.name) == (1 - me, f"from PE {me}", f"{name} {how}")
                    assert call.begin < end.begin < barrier.end and ("note" in end.args) == (
                        how == "completed"
                    )


def test_an_arrow_between_hosts_ends_when_the_data_lands(job, file):
    """PE 1's clock is a day ahead. It is stopped when the put is made, and PE 0 when the put lands."""
    shift = ["unshare", "--time", "--monotonic", "86400"]
    if run([*shift, "true"]).returncode:
        missing("time namespaces cannot be made")
    program = f"""
        if os.environ.get("OMPI_COMM_WORLD_RANK", os.environ.get("PMI_RANK")) == "1" and len(sys.argv) == 1:
            os.execvp("unshare", [*{shift}, sys.executable, __file__, "shifted"])
        shmem.init()
        me, a, facts = shmem.my_pe(), shmem.zeros(1, int), numpy.zeros((2, 2), int)
        shmem.fcollect(facts, numpy.array([os.getpid(), int(time.monotonic())]))
        other = facts[1 - me, 0]
        assert facts[1, 1] - facts[0, 1] > 80_000
        shmem.barrier_all()
        if me == 0:
            time.sleep(0.1)
            os.kill(other, signal.SIGSTOP)
            time.sleep(0.1)
            shmem.put_nbi(a, 1, 1)
            time.sleep(0.3)
            os.system(f"kill -STOP $PPID; sleep 0.1; kill -CONT {{other}}; sleep 0.6; kill -CONT $PPID")
            shmem.quiet()
        else:
            shmem.wait_until(a, "==", 1)
    """
    assert not lines(job(2, program, PYSHMEM_TRACE=file, PYSHMEM_TEST_HOST_PES=1))
    timeline = Timeline(file)
    (put,), (wait,) = timeline.slices(0, "put_nbi"), timeline.slices(1, "wait_until")
    quiet = next(each for each in timeline.slices(0, "quiet") if each.begin > put.begin)
    assert put.arrival.name == "put_nbi arrived"
    assert put.end + 400 * MS < put.arrival.begin < quiet.begin - 200 * MS
    assert abs(put.arrival.begin - wait.end) < 200 * MS
    error = timeline.summary["clock_error_ns"][1]
    one, other = (timeline.slices(pe, "barrier_all")[0] for pe in (0, 1))
    assert 0 < error < 10 * MS and max(one.begin, other.begin) < min(one.end, other.end) + error


def test_users_text_nesting_and_errors(job, file):
    program = f"""
        shmem.init()
        a, commands = shmem.zeros(4), shmem.CommandBuffer()
        with commands.debug_group({AWKWARD!r}):
            commands.put(a, 1.0, 0)
        commands.end()
        code = compile("commands.submit().wait()", {AWKWARD!r}, "exec")
        thread = threading.Thread(target=exec, args=(code, globals()), name={AWKWARD!r})
        thread.start(), thread.join()
        assert "PE 7" in outcome(shmem.put, a, 0, 7)
        if not os.fork():
            os._exit(0)
        os.wait()
        os.chdir("/")
    """
    file = file.with_name(f"{AWKWARD.replace('/', '')}.json")
    lines(job(None, program, PYSHMEM_TRACE=os.path.relpath(file, ROOT)))
    timeline = Timeline(file)
    (put,), (failed,) = timeline.slices(0, "put_nbi"), timeline.slices(0, "put (failed)")
    assert [put.parent.name, put.parent.parent.name] == [AS_TEXT, "CommandBuffer.submit"]
    assert put.track.startswith(AS_TEXT) and put.args["source"] == f"{AS_TEXT}:1" and put.arrival.pe == 0
    assert failed.args["error"].startswith("ValueError: PE 7") and timeline.summary["endings"] == [None]


def test_only_the_latest_events_are_kept(job, file):
    program = """
        shmem.init()
        a, commands = shmem.zeros(1000, "u1"), shmem.CommandBuffer()
        with commands.debug_group("outer"):
            for size in range(1, 1001):
                commands.get(numpy.empty(size, "u1"), a[:size], 0)
        commands.end()
        commands.submit().wait()
        shmem.finalize()
        os.environ["PYSHMEM_TRACE_EVENTS"] = "100000"
        shmem.init()
        shmem.finalize()
    """
    result = job(None, program, PYSHMEM_TRACE=file, PYSHMEM_TRACE_EVENTS=100)
    timeline = Timeline(file)
    (dropped,) = timeline.summary["dropped"]
    sizes = [each.args["bytes"] for each in timeline.slices(0, "get")]
    assert (
        len(timeline.slices(0)) == 100 and sizes == list(range(1001 - len(sizes), 1001)) and len(sizes) > 90
    )
    assert 900 < dropped < 950 and (0, f"{dropped} events dropped", {"dropped": dropped}) in timeline.notes
    assert timeline.slices(0, "outer") and f"{dropped} were dropped" in result.stderr
    assert Timeline(numbered(file, 2)).summary["dropped"] == [0]


def test_a_job_that_cannot_start_says_so_everywhere_and_harms_no_file(job, file):
    file.write_text("earlier")
    program = f"""
        for name in ("{file}/below", "{file.parent}/absent/x", "{file.parent}", "/proc/version"):
            os.environ["PYSHMEM_TRACE"] = name
            said = outcome(shmem.init)
            assert "PYSHMEM_TRACE" in said and name in said, said
            say(said.split(":")[0] if name != "/proc/version" else "refused")
        os.environ.update(PYSHMEM_TRACE="{file}", PYSHMEM_TRACE_EVENTS="-1")
        assert "PYSHMEM_TRACE_EVENTS is '-1'" in outcome(shmem.init)
        os.environ.update(PYSHMEM_TRACE_EVENTS="", PYSHMEM_PROVIDER="absent")
        say(outcome(shmem.init, transport="fabric").split(":")[0])
    """
    errors = ["FileNotFoundError", "IsADirectoryError", "NotADirectoryError", "TransportError", "refused"]
    assert lines(job(2, program)) == sorted(2 * errors)
    assert eventually(lambda: not collectors(file), 5)
    assert file.read_text() == "earlier" and {path.name for path in file.parent.iterdir()} == {
        file.name,
        "program.py",
    }


def test_pipes_private_files_and_the_programs_output(job, tmp_path):
    program = f"""
        import json
        os.chdir({str(tmp_path)!r})

        def trace(name, timeout=30):
            os.environ["PYSHMEM_TRACE"] = name
            shmem.init(timeout=timeout)
            for _ in range(2000):  # more than a pipe holds
                shmem.quiet()
            shmem.finalize()

        os.dup2(os.open("output", os.O_WRONLY | os.O_CREAT), 1)
        say(outcome(trace, "/dev/stdout"))

        open("private", "w").close(), os.chmod("private", 0o600), os.symlink("private", "link")
        trace("link")
        assert os.stat("private").st_mode & 0o777 == 0o600 and os.path.islink("link")

        os.mkfifo("pipe")
        unread = os.open("pipe", os.O_RDWR)
        trace("pipe", timeout=0.2)
        os.close(unread)

        held, read = os.open("pipe", os.O_RDWR), []
        reader = threading.Thread(target=lambda file: read.append(json.load(file)), args=[open("pipe")])
        reader.start(), trace("pipe"), os.close(held), reader.join()
        assert sum(event["name"] == "quiet" for event in read[0]["traceEvents"]) >= 2000

        assert "descriptor without a path" in outcome(trace, f"/dev/fd/{{os.pipe()[1]}}")
    """
    result = job(None, program)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("cannot write") == 1 and "nothing has read from it for 0.2 s" in result.stderr
    assert "The program's output goes there" in (tmp_path / "output").read_text()


def test_the_checkers_calls_are_set_apart(job, file):
    program = """
        shmem.init()
        shmem.put(shmem.zeros(1), 1.0, 0)
        say(outcome(shmem.barrier_all).count("shmem.put(shmem.zeros(1), 1.0, 0)"))
    """
    assert lines(job(2, program, PYSHMEM_TRACE=file, PYSHMEM_CHECK=1, PYSHMEM_TEST_HOST_PES=1)) == ["2", "2"]
    timeline = Timeline(file)
    for pe in (0, 1):
        for name in ("atomic_fetch_inc", "sum_reduce", "collect"):
            assert {each.parent.name for each in timeline.slices(pe, name)} == {"PYSHMEM_CHECK"}
        (put,), (barrier,) = timeline.slices(pe, "put"), timeline.slices(pe, "barrier_all (failed)")
        assert put.arrival.pe == 0 and barrier.args["error"].startswith("RaceError")


# What PE 1 does while PE 0 is in barrier_all, the PEs on a host, and how each one's last call shows.
FAILURES = {
    "timeout": ("time.sleep(60)", 2, "barrier_all (failed)", "put"),
    "mismatch": ("shmem.sum_reduce(a, a)", 2, "barrier_all (failed)", "sum_reduce (failed)"),
    "killed": (
        "die(os.getpid()), shmem.wait_until(a, '<', 0)",
        1,
        "barrier_all (",
        "wait_until (unfinished)",
    ),
    "all killed": (
        "die(*pids), shmem.wait_until(a, '<', 0)",
        2,
        "barrier_all (",
        "wait_until (unfinished)",
    ),
}


@pytest.mark.parametrize("failure", FAILURES)
def test_a_failed_job_leaves_its_trace(job, file, failure):
    action, host_pes, *last = FAILURES[failure]
    program = f"""
        def die(*pids):
            threading.Timer(0.3, lambda: [os.kill(pid, signal.SIGKILL) for pid in pids]).start()

        shmem.init(timeout=1 if {failure == "timeout"} else 30)
        me, a, pids = shmem.my_pe(), shmem.zeros(1, int), numpy.zeros(2, int)
        shmem.fcollect(pids, numpy.array([os.getpid()]))
        shmem.put(a, 1, 1 - me)
        say(time.time())
        if me:
            {action}
        shmem.barrier_all()
    """
    result = job(2, program, PYSHMEM_TRACE=file, PYSHMEM_TEST_HOST_PES=host_pes)
    assert result.returncode and eventually(lambda: not collectors(file), 5)
    failed_at = float(result.stdout.split()[0]) + (failure == "timeout")
    assert file.stat().st_mtime - failed_at < 5
    timeline = Timeline(file)
    for pe, name in enumerate(last):
        calls = [each for each in timeline.slices(pe) if each.track.startswith("Main")]
        assert [each for each in calls if each.name != "finalize"][-1].name.startswith(name)
        assert timeline.slices(pe, "put")[0].arrival.pe == 1 - pe
    endings = timeline.summary["endings"]
    if "killed" in failure:
        assert endings[1] == "ended without finalize" and timeline.summary["traffic"]["bytes_put"][1] is None
    else:
        assert endings[0].startswith(f"{failure.title()}Error")
        assert timeline.summary["traffic"]["bytes_put"][0] == [0, 8]


def test_calls_are_nvtx_ranges_without_a_trace(job, listener):
    program = """
        shmem.init()
        a = shmem.zeros(2)
        say("from here")
        shmem.iput(a, 1.0, 0)
        outcome(shmem.put, a, 0, 7)
        say("to here")
    """
    said = job(None, program, NVTX_INJECTION64_PATH=listener).stdout.splitlines()
    ranges = said[said.index("from here") + 1 : said.index("to here")]
    assert ranges == ["push pyshmem.iput", "push pyshmem.put", "pop", "pop", "push pyshmem.put", "pop"]


def test_gpu_calls_show_in_stream_time(job, gpu, file):
    program = r'''
        import cupy, json
        SOURCE = """
        #include <pyshmem/device.cuh>
        extern "C" __global__ void nap() {
          for (auto start = pyshmem::core::clock_ns(); pyshmem::core::clock_ns() - start < 300000000;) {}
        }
        extern "C" __global__ void send(pyshmem::Ctx ctx, double* a) {
          ctx.p(a + threadIdx.x, 1.0, 1 - ctx.my_pe());
          ctx.quiet();
        }"""
        timed = shmem.kernel_options()
        untimed = tuple(option for option in timed if option != "-DPYSHMEM_TRACE")
        for transport in ("direct", "loopback"):
            shmem.init(transport=transport, timeout=60)
            me = shmem.my_pe()
            a, mine = shmem.zeros(1024, device="cuda"), shmem.ones(1024, device="cuda")
            modules = [cupy.RawModule(code=SOURCE, options=options) for options in (timed, untimed)]
            nap, sends = modules[0].get_function("nap"), [module.get_function("send") for module in modules]
            shmem.barrier_all()
            with cupy.cuda.Stream(non_blocking=True) as stream:
                stream.begin_capture()
                shmem.get(mine[:8], a[8:16], 1 - me)
                graph = stream.end_capture()
                if me == 0:
                    nap((1,), (1,), ())
                    shmem.put(a, mine, 1)
                    graph.launch(stream)
                shmem.quiet()
            shmem.barrier_all()
            assert float(a.sum()) == 1024 * me
            shmem.barrier_all()
            for timers, send in zip(("timed", "untimed"), sends):
                before = shmem.stats()
                for _ in range(20):
                    send((1,), (32,), (shmem.device_ctx(), a))
                added = {key: count - before[key] for key, count in shmem.stats().items()}
                if me == 0:
                    say(json.dumps([transport, timers, added]))
            shmem.finalize()
    '''
    added = {(a, b): counts for a, b, counts in map(json.loads, lines(job(2, program, PYSHMEM_TRACE=file)))}
    for number, how in ((1, "arrived"), (2, "completed")):
        timeline = Timeline(numbered(file, number))
        call, ran = timeline.slices(0, "put")
        assert ran.track.startswith("stream 0x") and ran.args == call.args and call.args["bytes"] == 8192
        assert call.end - call.begin < 150 * MS < ran.begin - call.end  # The host did not wait for the nap.
        quiet = next(each for each in timeline.slices(0, "quiet") if each.begin > call.end)
        assert abs(ran.end - quiet.end) < 100 * MS and ran.end < quiet.end + MS
        assert not call.arrival and (ran.arrival.pe, ran.arrival.name) == (1, f"put {how}")
        assert len(timeline.slices(0, "get")) == 1 and timeline.summary["dropped"] == [0, 0]
    timed, untimed = added["loopback", "timed"], added["loopback", "untimed"]
    assert timed["bytes_put_to_1"] == untimed["bytes_put_to_1"] == 20 * 32 * 8
    assert min(timed["build_ns"], timed["ring_ns"], timed["poll_ns"]) > 0 and timed["untimed_wqes"] == 0
    assert untimed["untimed_wqes"] >= 20 * 32 and not added["direct", "untimed"]["untimed_wqes"]


@whole
def test_two_hosts_and_then_a_cut_link(hosts, start, file):
    program = """
        shmem.init()
        shmem.put(shmem.zeros(1), 1.0, (me + 2) % 4)
        shmem.finalize()
        shmem.init(timeout=2)
        repeat("put")
    """
    running = start(program, PYSHMEM_TRACE=file)
    running.busy("put")
    whole = Timeline(file)
    assert [whole.slices(pe, "put")[0].arrival.pe for pe in range(4)] == [2, 3, 0, 1]
    hosts.cut()
    assert eventually(lambda: not collectors(numbered(file, 2)), 20)
    summary = json.loads(numbered(file, 2).read_text())["otherData"]
    assert all("Error" in ending for ending in summary["endings"][:2])
    assert summary["endings"][2:] == 2 * ["its host did not answer"]
