"""Every suite: the functions that yield its tables, and the jobs that it needs. This starts no MPI."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

Device = Literal["cpu", "cuda"]

MPI_YIELDS = "OMPI_MCA_mpi_yield_when_idle"
# On one host, `fabric` runs over TCP. These settings make MPI do so too.
MPI_ON_TCP = {
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,tcp",
    "OMPI_MCA_btl_tcp_if_include": "lo",
    "OMPI_MCA_osc": "^sm,ucx",
    "OMPI_MCA_coll": "^sm",
    "MPI4PY_RC_THREAD_LEVEL": "funneled",  # At a higher level, Open MPI 4 has no windows over TCP.
    "MPIR_CVAR_NOLOCAL": "1",  # The rest are for MPICH.
    "MPIR_CVAR_CH4_NETMOD": "ofi",
    "FI_PROVIDER": "tcp,ofi_rxm",
    "FI_TCP_IFACE": "lo",
}


@dataclass(frozen=True)
class Launch:
    """The jobs that a benchmark runs in: one for each number of PEs and each transport."""

    pes: tuple[int, ...] = (2,)
    transports: tuple[str | None, ...] = (None,)  # None leaves the choice to pyshmem.
    fixed_pes: bool = False  # Otherwise -n replaces `pes`.
    fixed_transport: bool = False  # Otherwise --transport replaces `transports`.
    mps: bool = True
    # NVSHMEM supports kernels that wait only if the MPS shares of a GPU's PEs add up to at most 100%.
    equal_shares: bool = False
    env: Mapping[str, str] = field(default_factory=dict)
    init: str | None = None  # a "module:function" that takes the transport, and replaces pyshmem.init


@dataclass(frozen=True)
class Benchmark:
    """A suite's tables on one device."""

    suite: str
    device: Device
    # Each "module:function" takes a Context and yields TableSpecs. They are names, since many import CuPy.
    tables: tuple[str, ...]
    launch: Launch = Launch()
    min_pes: int = 2


_DIRECT, _BOTH = ("direct",), ("direct", "loopback")
_KERNELS = Launch(equal_shares=True)
_ONE_PE = Launch(pes=(1,), fixed_pes=True, mps=False)
_TWO_ON_DIRECT = Launch(transports=_DIRECT, fixed_pes=True, fixed_transport=True)
_IDLE = Launch(transports=_BOTH, fixed_pes=True)
_BESIDE_GLOO = Launch(transports=_DIRECT, env={"GLOO_SOCKET_IFNAME": "lo"})


def _scale(**env: str) -> Benchmark:
    env[MPI_YIELDS] = "1"
    launch = Launch((2, 8, 32), ("fabric",), fixed_transport=True, env=env, init="network.scale:init")
    return Benchmark("scale", "cpu", ("network.scale:tables",), launch)


# These run by default, on any number of PEs and hosts. Neighbours with equal launches share a job.
STANDARD = (
    Benchmark("latency", "cpu", ("host_rma.tables:latency",)),
    Benchmark("bandwidth", "cpu", ("host_rma.tables:bandwidth",)),
    Benchmark("rate", "cpu", ("host_rma.tables:rate",)),
    Benchmark("atomics", "cpu", ("host_rma.tables:atomics",)),
    Benchmark("collectives", "cpu", ("collectives.cpu:tables",)),
    Benchmark("traffic", "cpu", ("traffic.python_calls:tables",)),
    Benchmark("tensor", "cpu", ("ops.cpu:summary",), min_pes=1),
    # The ping-pong must precede the sums, since it would take what they leave in the arrays for signals.
    Benchmark("latency", "cuda", ("gpu_rma.tables:latency",), _KERNELS),
    Benchmark("bandwidth", "cuda", ("gpu_rma.tables:bandwidth",), _KERNELS),
    Benchmark("rate", "cuda", ("gpu_rma.tables:rate",), _KERNELS),
    Benchmark("atomics", "cuda", ("gpu_rma.tables:atomics",), _KERNELS),
    Benchmark("collectives", "cuda", ("gpu_rma.tables:barrier", "collectives.gpu:sums"), _KERNELS),
    Benchmark(
        "traffic",
        "cuda",
        (
            "queue_pair.posting:host_ring",
            "traffic.scattered:tables",
            "queue_pair.round_trip:tables",
            "collectives.gpu:staged_sum",
            "ops.split:traffic",
            "traffic.python_calls:tables",
        ),
        Launch(transports=("loopback",)),
    ),
    Benchmark("tensor", "cuda", ("ops.gpu:summary", "ops.split:summary"), min_pes=1),
)

# These run when they are named, each in jobs of its own on this host.
EXTENDED = (
    Benchmark("puts", "cpu", ("host_rma.tables:large_put",), Launch(transports=_DIRECT)),
    Benchmark("collective-sizes", "cpu", ("collectives.cpu:all_sizes",), Launch(transports=_DIRECT)),
    Benchmark(
        "oversubscribed",
        "cpu",
        ("collectives.cpu:oversubscribed",),
        Launch((8,), _DIRECT, env={MPI_YIELDS: "1"}, init="collectives.cpu:init_on_two_cores"),
    ),
    Benchmark("histogram", "cpu", ("traffic.histogram:tables",), Launch(transports=_BOTH, fixed_pes=True)),
    Benchmark("indexed", "cpu", ("traffic.indexed:tables",), Launch(transports=_BOTH)),
    Benchmark("engine", "cpu", ("queue_pair.engine:tables",), _TWO_ON_DIRECT),
    Benchmark("idle", "cpu", ("runtime.idle:tables", "host_rma.tables:after_idling"), _IDLE),
    Benchmark(
        "observed", "cpu", ("runtime.observed:tables",), Launch((2,), _DIRECT, env={"PYSHMEM_CHECK": "1"})
    ),
    Benchmark(
        "observed",
        "cpu",
        ("runtime.observed:tables",),
        Launch((2,), _DIRECT, init="runtime.observed:init_traced"),
    ),
    Benchmark("kernels", "cpu", ("compilers.suite:tables",), Launch(transports=_DIRECT)),
    Benchmark("kernels", "cuda", ("compilers.suite:tables",), Launch(transports=_BOTH, fixed_pes=True)),
    Benchmark("ops-cpu", "cpu", ("ops.cpu:all_shapes",), Launch(transports=_DIRECT), min_pes=1),
    Benchmark(
        "puts",
        "cuda",
        ("gpu_rma.tables:few_blocks",),
        Launch(transports=_DIRECT, fixed_pes=True, fixed_transport=True, equal_shares=True),
    ),
    Benchmark("puts", "cuda", ("gpu_rma.tables:whole_gpu",), _TWO_ON_DIRECT),
    Benchmark(
        "puts",
        "cuda",
        ("gpu_rma.tables:through_engine",),
        Launch(transports=("loopback",), fixed_pes=True, fixed_transport=True),
    ),
    Benchmark(
        "stream-barrier",
        "cuda",
        ("gpu_rma.tables:stream_barrier",),
        Launch(transports=_DIRECT, fixed_pes=True, mps=False),
    ),
    Benchmark("indexed", "cuda", ("traffic.indexed:tables",), Launch(transports=_BOTH)),
    Benchmark("posting", "cuda", ("queue_pair.posting:gpu_rings",), _TWO_ON_DIRECT),
    Benchmark("gpu-sum", "cuda", ("collectives.gpu:small_sums",), Launch((2, 4), _DIRECT, equal_shares=True)),
    Benchmark(
        "gpu-sum",
        "cuda",
        ("collectives.replayed:sums", "collectives.gpu:large_sum", "collectives.tensors:sums"),
        Launch((2, 4), _DIRECT),
    ),
    Benchmark("gpu-collectives", "cuda", ("collectives.replayed:patterns",), Launch((2, 4), _BOTH)),
    Benchmark("commands", "cuda", ("runtime.commands:tables",), Launch(transports=_BOTH)),
    Benchmark("idle", "cuda", ("runtime.idle:tables", "gpu_rma.tables:after_idling"), _IDLE),
    Benchmark("attention", "cuda", ("ops.attention:dense",), _ONE_PE),
    Benchmark("attention-sparse", "cuda", ("ops.attention:sparse",), _ONE_PE),
    Benchmark("decoding", "cuda", ("ops.decoding:tables",), _ONE_PE),
    Benchmark("conv", "cuda", ("ops.conv:plain",), _ONE_PE),
    Benchmark("conv-bias", "cuda", ("ops.conv:with_bias",), _ONE_PE),
    Benchmark(
        "conv-own", "cuda", ("ops.conv:plain",), Launch((1,), fixed_pes=True, env={"PYSHMEM_CUDNN": "0"})
    ),
    Benchmark("pool", "cuda", ("ops.pool:tables",), _ONE_PE),
    Benchmark("dense", "cuda", ("ops.dense:tables",), _ONE_PE),
    Benchmark("dense-split", "cuda", ("ops.dense:split",), Launch(transports=_DIRECT)),
    Benchmark("ops-split", "cuda", ("ops.split:all_shapes",), Launch((2, 4), _DIRECT)),
    Benchmark("torch", "cpu", ("pytorch.suite:tables",), _BESIDE_GLOO),
    Benchmark("torch", "cuda", ("pytorch.suite:tables",), _BESIDE_GLOO),
    Benchmark("gradients", "cpu", ("pytorch.suite:gradients",), _ONE_PE),
    Benchmark("gradients", "cuda", ("pytorch.suite:gradients",), _ONE_PE),
    Benchmark("training", "cpu", ("pytorch.suite:training",), Launch(transports=_DIRECT)),
    Benchmark("training", "cuda", ("pytorch.suite:training",), Launch((2, 4), _BOTH)),
    Benchmark("moe", "cpu", ("moe.cpu:tables",), _BESIDE_GLOO),
    Benchmark("moe", "cuda", ("moe.gpu:tables",), Launch((2, 4), _DIRECT)),
    Benchmark("moe", "cuda", ("moe.gpu:through_engine",), Launch((2,), ("loopback",), fixed_transport=True)),
    # These are last, since they fail where pyshmem was built without libfabric.
    Benchmark(
        "fabric",
        "cpu",
        ("network.fabric:tables", "traffic.indexed:tables"),
        Launch(
            transports=("fabric",),
            fixed_pes=True,
            fixed_transport=True,
            env={**MPI_ON_TCP, MPI_YIELDS: "0", "PYSHMEM_PROVIDER": "tcp", "PYSHMEM_INTERFACE": "lo"},
        ),
    ),
    _scale(),
    _scale(PYSHMEM_TEST_HOST_PES="1"),
)

BENCHMARKS = STANDARD + EXTENDED
STANDARD_SUITES = tuple(dict.fromkeys(benchmark.suite for benchmark in STANDARD))
EXTENDED_SUITES = tuple(dict.fromkeys(benchmark.suite for benchmark in EXTENDED))
