"""The verbs and mlx5 transports in real jobs, under the real libibverbs and libmlx5, on the fake device."""

import collections
import ctypes
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.network.fake_device.build import library, nic
from tests.support import run, selected, snippets, whole
from tests.support.suites import DC, FAULT_INJECTION, TWO_HOSTS, run_suite, spmd_files

gpu, job = snippets.gpu, snippets.job

# The transport, its settings, and what the NIC must count.
ROUTES = {
    "verbs": ("verbs", {}, "RC work requests"),
    "mlx5": ("mlx5", {}, "RC WQEs"),
    "dc": ("mlx5", DC, "DC WQEs"),
    "mixed-verbs": ("auto", TWO_HOSTS, "RC work requests"),
    "mixed-mlx5": ("auto", {**TWO_HOSTS, "PYSHMEM_NETWORK": "mlx5"}, "RC WQEs"),
    "mixed-dc": ("auto", {**TWO_HOSTS, **DC, "PYSHMEM_NETWORK": "mlx5"}, "DC WQEs"),
}


def counts(result):
    """The sum over all PEs of each thing that the NICs have counted."""
    totals = collections.Counter()
    for count, name in re.findall(r"fake device counted (\d+) (.*)", result.stderr):
        totals[name] += int(count)
    return totals


def run_on_nic(n, transport, device, names, *switches, **env):
    """Runs files of tests/spmd. Returns the names of what the NICs have counted."""
    # pytest would hide the library's output if it captured the descriptors.
    files = ["--capture=sys", *spmd_files(names.split())]
    job = run_suite(n, transport, device, files=files, **nic("counts", *switches), **env)
    return set(counts(job))


# Each way to announce data, 40 times. The flags must be seen at once, so both PEs look as often as they can.
FLAGS_AFTER_DATA = """
    shmem.init(timeout=60)
    me = shmem.my_pe()
    data, flag, stamp = shmem.zeros(20_000, "int64"), shmem.new_signal(), 0

    def put_fence(then):
        def send(part, source):
            shmem.put_nbi(part, source, 1)
            shmem.fence()
            then()
        return send

    def put_after_atomic():
        shmem.atomic_add(data[-1:], 0, 1)
        shmem.put(flag, stamp, 1)

    ways = {
        "set": lambda part, source: shmem.put_signal(part, source, 1, flag, stamp, shmem.SIGNAL_SET),
        "add": lambda part, source: shmem.put_signal(part, source, 1, flag, 1, shmem.SIGNAL_ADD),
        "put": put_fence(lambda: shmem.put(flag, stamp, 1)),
        "long put": put_fence(lambda: shmem.put_nbi(wide, numpy.full(wide.size, stamp, "uint64"), 1)),
        "put after an atomic": put_fence(put_after_atomic),
    }
    wide = shmem.zeros(8, "uint64")
    stale = set()
    for name, send in ways.items():
        for size in (2, 10_000) * 20:
            stamp += 1
            part, source = data[:size], shmem.full(size, stamp, "int64")
            if me == 0:
                send(part, source)
            else:
                shmem.wait_until(wide[:1] if name == "long put" else flag, ">=", stamp)
                if (part != stamp).any():
                    stale.add(name)
            shmem.barrier_all()
    for size in (2, 10_000) * 20:
        stamp += 1
        mine, got = numpy.full(size, stamp + me), numpy.zeros(size, "int64")
        shmem.broadcast(got, mine, 0)
        if (got != stamp).any():
            stale.add("broadcast")
        shmem.sum_reduce(got, mine)
        if (got != 2 * stamp + 1).any():
            stale.add("reduction")
    say(sorted(stale))
    shmem.finalize()  # The NIC reports its counts when it is closed.
"""


@pytest.mark.parametrize("route", ["verbs", "mlx5", pytest.param("dc", marks=whole)])
def test_no_flag_overtakes_its_data_under_adaptive_routing(job, route):
    transport, env, _ = ROUTES[route]
    result = job(2, FLAGS_AFTER_DATA, "--transport", transport, **nic("adaptive", "counts"), **env)
    assert snippets.lines(result) == ["[]"] * 2
    assert counts(result)["late writes"]


def check_route(route, n, names, *switches):
    transport, env, work = ROUTES[route]
    counted = run_on_nic(n, transport, "cpu", names, "adaptive", *switches, **env)
    assert {work, "late writes"} <= counted
    assert transport != "verbs" or "RC WQEs" not in counted


@pytest.mark.parametrize(
    ("route", "n", "names"),
    [
        ("verbs", 2, "rma atomics_nbi"),
        ("mlx5", 2, "rma atomics contexts queue_pair"),
        ("mixed-dc", 3, "swap_loops indexed"),
    ],
    ids=["verbs", "mlx5", "mixed-dc"],
)
def test_suites(route, n, names):
    check_route(route, n, names)


@whole
@pytest.mark.parametrize("route", ROUTES)
def test_more_suites(route):
    more = {"verbs": "ordering locks ops_sharded", "mlx5": "ordering locks teams ops_sharded"}.get(route, "")
    if route.endswith("dc"):
        more = "atomics_nbi add_at indexed ordering stats strided locks"
    basic = "" if route == "mlx5" else "rma atomics"  # test_suites has these.
    check_route(route, 3, f"{basic} collectives {more}", *(["roce"] if route == "dc" else []))


ALL_TO_ALL = """
    shmem.init(timeout=80)
    me, n = shmem.my_pe(), shmem.n_pes()
    table, total = shmem.zeros(n, "int64"), shmem.zeros(1, "int64")
    for pe in range(n):
        shmem.put(table[me : me + 1], me + 1, pe)
        shmem.atomic_add(total, me + 1, pe)
    shmem.barrier_all()
    say(table.tolist() == list(range(1, n + 1)) and total[0] == table.sum())
    shmem.finalize()
"""


def all_to_all(job, n, transport, *switches, **env):
    result = job(n, ALL_TO_ALL, "--transport", transport, **nic("counts", *switches), **env)
    assert snippets.lines(result) == ["True"] * n
    return counts(result)


@pytest.mark.parametrize("n", [5, pytest.param(32, marks=whole)])
def test_only_dc_keeps_queue_pairs_from_growing_with_the_job(job, n):
    # The self-test has a ring of its own.
    rc, dc = all_to_all(job, n, "mlx5"), all_to_all(job, n, "mlx5", **DC)
    assert rc["RC queue pairs"] >= n * 2 * (n + 1)
    assert (dc["RC queue pairs"], dc["DC initiators"], dc["DC targets"]) == (0, n * (2 + 1), n)


def test_atomics_keep_one_route_where_stores_reach_neighbours(job):
    program = """
        shmem.init(timeout=60)
        me, word, signal = shmem.my_pe(), shmem.zeros(1, "int64"), shmem.new_signal()
        data = shmem.zeros(4, "int64")
        shmem.quiet()
        before = shmem.stats()["wqes"]
        shmem.put(data, numpy.arange(4), me ^ 1)
        shmem.quiet()
        stored = shmem.stats()["wqes"] == before
        for _ in range(200):
            shmem.atomic_add(word, 1, 0)
            shmem.put_signal(data, data.copy(), 0, signal, 1, shmem.SIGNAL_ADD)
        posted = shmem.stats()["wqes"] - before >= 400
        shmem.barrier_all()
        totals = shmem.atomic_fetch(word, 0), shmem.atomic_fetch(signal, 0)
        shmem.barrier_all()
        # The store must not overtake the atomic.
        shmem.atomic_set(word, 1, me ^ 1)
        shmem.fence()
        shmem.put(word, 2, me ^ 1)
        shmem.barrier_all()
        say((shmem.transport(me ^ 1), shmem.transport(me ^ 2), stored, posted, *map(int, (*totals, word[0]))))
    """
    result = job(4, program, **nic("delay-us=300"), **ROUTES["mixed-mlx5"][1])
    assert snippets.lines(result) == ["('direct', 'mlx5', True, True, 800, 800, 2)"] * 4


@pytest.mark.parametrize("route", [pytest.param("verbs", marks=whole), "dc"])
@pytest.mark.parametrize(("network", "traffic_class"), [("", 0), ("roce", 106)], ids=["infiniband", "roce"])
def test_every_packet_has_the_service_level_traffic_class_and_partition(job, route, network, traffic_class):
    transport, env, _ = ROUTES[route]
    env = env | {
        "PYSHMEM_SERVICE_LEVEL": "03",
        "PYSHMEM_TRAFFIC_CLASS": traffic_class,
        "PYSHMEM_PARTITION_KEY": "0x1",
    }
    counted = all_to_all(job, 2, transport, *filter(None, [network]), **env)
    marks = [name for name in counted if name.startswith("packets")]
    assert marks == [f"packets of service level 3, traffic class {traffic_class}, partition 0x8001"]


@pytest.mark.parametrize("route", ["verbs", "dc"])
def test_a_route_that_times_out_is_tried_again(job, route):
    transport, env, _ = ROUTES[route]
    counted = all_to_all(job, 2, transport, "roce", "route-timeouts=3", **env)
    assert counted["route timeouts of address handles"] == 2 * 3
    assert counted["route timeouts of queue pairs"] == (0 if route == "dc" else 2 * 3)


@pytest.mark.parametrize(
    "route", [pytest.param("verbs", marks=whole), pytest.param("mlx5", marks=whole), "dc"]
)
def test_a_port_that_fails_is_reported_in_the_nics_own_words(job, route):
    program = """
        shmem.init(timeout=60)
        word = shmem.zeros(1, "int64")
        while shmem.my_pe() == 0:
            shmem.get(word, word, 2)
        shmem.barrier_all()
    """
    transport, env, _ = ROUTES[route]
    result = job(3, program, "--transport", transport, **nic("fail-after=1500"), **env)
    assert result.returncode and "on PE 0, mlx5_0:1 reports: port error" in result.stderr, result.stderr
    assert "to PE 2 failed: retries exhausted" in result.stderr, result.stderr
    assert "vendor syndrome 0x95" in result.stderr, result.stderr


def test_a_wait_for_a_peer_ends_when_a_signal_to_it_has_failed(job):
    program = """
        shmem.init(timeout=60)
        me, data, signal = shmem.my_pe(), shmem.zeros(1), shmem.new_signal()
        for turn in range(1, 1000):
            shmem.put_signal_nbi(data, 1.0, 1 - me, signal, turn, shmem.SIGNAL_SET)
            shmem.wait_until(signal, ">=", turn)
    """
    result = job(2, program, "--transport", "mlx5", **nic("fail-after=400"))
    assert re.search("TransportError: wait_until on PE .: .* retries exhausted", result.stderr), result.stderr


def test_auto_takes_verbs_between_hosts_on_lossy_ethernet():
    counted = run_on_nic(
        3, "auto", "cpu", "atomics contexts", "roce", "lossy", PYSHMEM_TEST_HOST_PES=2, **FAULT_INJECTION
    )
    assert {"RC queue pairs", "datagrams lost or doubled"} <= counted


# The transport, the device's switches or pyshmem's settings, and what init must say.
REFUSALS = {
    ("verbs", "port-down"): "TransportError: .* no port is active among mlx5_0:1; check the cable",
    ("verbs", "memlock=65536"): "MemoryError: .*cannot register .* `ulimit -l`",
    ("verbs", "memlock=8388608"): "MemoryError: .*cannot register .* `ulimit -l`",  # the usual default
    ("mlx5", "memlock=1000000"): "MemoryError: .*cannot register .* `ulimit -l`",
    ("mlx5", "rxe0"): "TransportError: .* needs a ConnectX-4 .* rxe0:1; use the verbs transport",
    ("mlx5", "no-atomics"): "TransportError: .*IBV_ATOMIC_HCA.* use the verbs transport",
    ("mlx5", "deaf-doorbell"): "TransportError: .*self-test .* inline write .* did not answer the doorbell",
    ("mlx5", "lost-writes"): "TransportError: .*self-test .* inline write .* writes do not reach memory",
    ("mlx5", "swapped-atomics"): "TransportError: .*self-test .* fetch-add .* the other byte order",
    (
        "mlx5",
        "no-masked-atomics",
    ): "TransportError: .* 4-byte masked add .* vendor syndrome .* PCI_ATOMIC_MODE",
    ("mlx5", "early-completions"): "TransportError: .*self-test .* completed before its data was visible",
    ("mlx5", "roce route-timeouts=99"): "TransportError: .*no path to PE 0 .* timed out",
    (
        "verbs",
        "PYSHMEM_PARTITION_KEY=0x8002",
    ): "TransportError: .* 0x8002, but .* has only 0xffff, 0x1, 0x8001",
    ("verbs", "roce PYSHMEM_SERVICE_LEVEL=8"): "TransportError: .* is on Ethernet, which has only 0 to 7",
    ("verbs", "PYSHMEM_TRAFFIC_CLASS=106"): "TransportError: .* on InfiniBand, use PYSHMEM_SERVICE_LEVEL",
    ("verbs", "PYSHMEM_SERVICE_LEVEL=16"): "ValueError: PYSHMEM_SERVICE_LEVEL is 16; it must be from 0 to 15",
    ("verbs", "PYSHMEM_CONNECTION=dc"): "TransportError: PYSHMEM_CONNECTION=dc needs mlx5",
    (
        "mlx5",
        "PYSHMEM_DC_INITIATORS=3",
    ): "ValueError: PYSHMEM_DC_INITIATORS is '3'; it must be one of 1, 2, 4",
}


@pytest.fixture(scope="module")
def attempts(request):
    """All at once, because the self-test waits seconds for what will never come."""
    library()

    def attempt(case):
        transport, words = case[0], case[1].split()
        env = dict(word.split("=") for word in words if word.startswith("PYSHMEM"))
        switches = [word for word in words if not word.startswith("PYSHMEM")]
        device = nic(names=("rxe0",)) if switches == ["rxe0"] else nic(*switches)
        return run(
            [sys.executable, "-c", f"import pyshmem; pyshmem.init(transport={transport!r})"], **device, **env
        )

    cases = [case for (case,) in selected(request, "case")]
    with ThreadPoolExecutor(len(REFUSALS) // 2) as pool:
        return dict(zip(cases, pool.map(attempt, cases), strict=True))


@pytest.mark.parametrize("case", REFUSALS, ids=lambda case: case[1])
def test_init_explains_an_unfit_nic_or_setting(attempts, case):
    result = attempts[case]
    assert result.returncode == 1 and re.search(REFUSALS[case], result.stderr), result.stderr


def test_init_finds_pes_of_one_host_in_different_partitions(job):
    program = """
        from mpi4py import MPI
        os.environ["PYSHMEM_PARTITION_KEY"] = ["0x8001", ""][MPI.COMM_WORLD.rank]
        say(outcome(shmem.init, transport="mlx5", timeout=5))
    """
    errors = snippets.lines(job(2, program, **nic(), **DC))
    assert [bool(re.search("cannot reach PE .* PYSHMEM_PARTITION_KEY", error)) for error in errors] == [
        True
    ] * 2


def test_dc_refuses_ports_of_different_mtus(job):
    program = """
        from mpi4py import MPI
        os.environ["PYSHMEM_MTU"] = str(1024 << MPI.COMM_WORLD.rank)
        say(outcome(shmem.init, transport="mlx5"))
    """
    first, second = snippets.lines(job(2, program, **nic(), **DC))
    assert "DC needs one MTU on all ports" in first and "set PYSHMEM_MTU" in second


def exports_dma_buf():
    driver, supported, attribute = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), 124
    assert driver.cuInit(0) == 0 and driver.cuDeviceGetAttribute(ctypes.byref(supported), attribute, 0) == 0
    return supported.value


@pytest.mark.parametrize("doorbell", ["gpu", "cpu"])
def test_gpu_mlx5(gpu, doorbell):
    # Under fault injection, a job takes the GPU for one that needs the consistency operation.
    switches, env = (["mapped-uar"], {}) if doorbell == "gpu" else ([], FAULT_INJECTION)
    names = "kernels kernel_queue_pair streams atomics"
    counted = run_on_nic(2, "mlx5", "cuda", names, *switches, PYSHMEM_DOORBELL=doorbell, **env)
    assert {"RC WQEs", "reads of GPU memory", "writes to GPU memory"} <= counted


@pytest.mark.parametrize("switches", [[], ["early-gpu-completions"]], ids=["ordered", "early"])
def test_gpu_kernels_flush_only_where_the_self_test_finds_the_need(gpu, switches):
    assert ("DUMPs" in run_on_nic(2, "mlx5", "cuda", "kernel_collectives", *switches)) == bool(switches)


def test_gpu_a_wait_for_a_peer_ends_when_a_kernels_signal_to_it_has_failed(job, gpu):
    program = """
        import cupy
        shmem.init(timeout=60)
        signal = shmem.new_signal(device="cuda")
        source = '''#include <pyshmem/device.cuh>
        extern "C" __global__ void turns(pyshmem::Ctx ctx, unsigned long long* signal) {
          for (unsigned long long turn = 1; turn < 1000; ++turn) {
            ctx.signal(signal, turn, pyshmem::Signal::Set, 1 - ctx.my_pe());
            ctx.wait_until(signal, pyshmem::Cmp::Ge, turn);
          }
        }'''
        turns = cupy.RawKernel(source, "turns", options=shmem.kernel_options())
        turns((1,), (1,), (shmem.device_ctx(), signal))
        shmem.barrier_all()
    """
    result = job(2, program, "--transport", "mlx5", **nic("fail-after=1200"))
    assert re.search("TransportError: .*a kernel's .* failed: retries exhausted", result.stderr), (
        result.stderr
    )


@pytest.mark.parametrize("route", ["dc", "mixed-mlx5", "mixed-dc"])
def test_gpu_shared_rings_and_mixed_routes(gpu, route):
    transport, env, work = ROUTES[route]
    counted = run_on_nic(3, transport, "cuda", "kernels kernel_collectives stats", "mapped-uar", **env)
    assert {work, "writes to GPU memory"} <= counted


@pytest.mark.parametrize("transport", ["verbs", "mlx5"])
def test_gpu_under_adaptive_routing(gpu, transport):
    names = "ordering kernel_queue_pair kernel_collectives"
    # Only the engine keeps unfenced puts to the same bytes in order.
    choice = "-k 'not to_the_same_bytes'" if transport == "mlx5" else ""
    assert "late writes" in run_on_nic(2, transport, "cuda", names, "adaptive", PYTEST_ADDOPTS=choice)


@pytest.mark.parametrize(
    ("way", "switches"),
    [("dma-buf", []), ("peer-memory", ["no-dmabuf"]), ("staging", ["no-dmabuf", "no-peermem"])],
    ids=["dma-buf", "peer-memory", "staging"],
)
def test_gpu_verbs(gpu, way, switches):
    if way == "dma-buf" and not exports_dma_buf():
        pytest.skip("the GPU's driver exports no dma-buf")
    counted = run_on_nic(
        2, "verbs", "cuda", "kernels atomics", *switches, **(FAULT_INJECTION if way == "peer-memory" else {})
    )
    direct = {"dma-buf regions", "peer-memory regions", "writes to GPU memory"}
    assert counted & direct == (set() if way == "staging" else {f"{way} regions", "writes to GPU memory"})


def test_gpu_memory_out_of_reach_is_explained_on_mlx5(gpu):
    program = "import pyshmem; pyshmem.init(); pyshmem.zeros(1, device='cuda')"
    job = run([sys.executable, "-c", program], PYSHMEM_TRANSPORT="mlx5", **nic("no-dmabuf", "no-peermem"))
    assert job.returncode and re.search("cannot reach GPU memory .* nvidia-peermem", job.stderr), job.stderr
