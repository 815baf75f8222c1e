"""The faults that plant_faults.py plants, each with the tests that must catch it."""

from typing import NamedTuple

MLX5 = "pyshmem/include/pyshmem/detail/mlx5"

# pytest's arguments, after any variables as NAME=value. The tests in tests/native compile what they need;
# for the others, the extension is built again.
Tests = tuple[str, ...]
GOLDEN = ("tests/native/test_golden.py", "tests/native/test_beyond_golden.py")
RING = ("tests/native/test_ring.py",)
THREADS = ("tests/native/test_threads.py",)
LOOPBACK = ("tests/fuzz/test_programs.py::test_cpu[loopback]",)
FABRIC = ("tests/fuzz/test_programs.py::test_cpu[fabric]",)


class Fault(NamedTuple):
    file: str
    right: str
    wrong: str
    tests: Tests


def whole(tests: Tests) -> Tests:
    return ("PYSHMEM_TEST_WHOLE=1", *tests)


def on_nic(test: str) -> Tests:
    return (f"tests/network/test_rdma_jobs.py::test_{test}",)


def unit(file: str, test: str) -> Tests:
    return (f"tests/unit/test_{file}.py::test_{test}",)


def on_provider(test: str) -> Tests:
    return (f"tests/jobs/test_fabric_providers.py::test_{test}",)


def on_mock_gpus(case: str, job: str = "start_up_and_operands") -> Tests:
    """The PEs inherit the choice of tests, so it names both their case and the file that starts them."""
    return (f"PYTEST_ADDOPTS=-k 'test_gpus.py or {case}'", f"tests/jobs/test_gpus.py::test_{job}")


QUEUE_PAIR = {
    "fence-host-call": Fault("csrc/bindings/sync.cpp", "context->path.fence();", "", LOOPBACK),
    "fence-network": Fault("csrc/transport/network_batch.cpp", "= request.fence ||", "=", FABRIC),
    "fence-after-read": Fault(
        "csrc/transport/network_batch.cpp", "&& message_reads())", "&& false)", THREADS
    ),
    "fence-message": Fault("csrc/transport/message.cpp", "request.fence && !offset", "false", THREADS),
    "fence-engine": Fault("csrc/engine/executor.cpp", "fence = wqe.fence", "fence = false", THREADS),
    "fence-signal": Fault(f"{MLX5}/verbs.h", "flags | kFence, make)", "flags, make)", THREADS),
    "fence-ring": Fault(f"{MLX5}/ring.h", "store_max(&fence_asked, load_local(&reserved) + 1);", "", THREADS),
    "mark-early": Fault(f"{MLX5}/ring.h", "(ready_word == start) *", "(ready_word <= start) *", RING),
    "mark-kept": Fault(f"{MLX5}/ring_indices.h", "keep_bits(word, ~run(index, count));", "", THREADS),
    "mark-word": Fault(
        f"{MLX5}/ring_indices.h",
        "if ((index += count) % kBits) return index;",
        "if ((index += count) % kBits) return index + 1;",
        RING,
    ),
    "mark-unwanted": Fault(
        f"{MLX5}/ring.h", "if (!(flags & kDefer)) store_max(&doorbell_target, end);", "", RING
    ),
    "mark-doorbell": Fault(
        f"{MLX5}/ring.h",
        "memory.block_info(end - 1).doorbell));",
        "memory.block_info(from).doorbell));",
        RING,
    ),
    "poll-ahead": Fault(f"{MLX5}/ring.h", "arrived && tail.kind() == CqeKind::Success", "arrived", RING),
    "batch-fence": Fault("csrc/engine/gpu_copier.cpp", "open.slab.fence();", "", THREADS),
    "batch-read": Fault("csrc/engine/gpu_copier.cpp", "&& retired_ < fenced_)", "&& false)", THREADS),
    "batch-lock": Fault("csrc/engine/gpu_copier.cpp", "!awaited_->granted()", "false", THREADS),
    "batch-store": Fault("csrc/common/ticket_lock.h", "u32(released) == u32(earlier_)", "true", THREADS),
    "batch-word": Fault(
        "csrc/engine/gpu_copier.cpp",
        "will_change(request.mapped.address, request.bytes, false)",
        "false",
        THREADS,
    ),
    "owner-check": Fault(
        f"{MLX5}/cqe.h", "tail.owner() == owner_of(position, depth)", "(position | depth)", GOLDEN
    ),
    "owner-poller": Fault(
        f"{MLX5}/ring.h",
        "has_arrived(tail, position + stride - 1, memory.cq_depth)",
        "tail.kind() != CqeKind::Empty",
        GOLDEN,
    ),
    "owner-engine": Fault("csrc/engine/executor.cpp", "owner_of(produced_, memory_.cq_depth)", "0", THREADS),
    "wrap-writer": Fault(
        f"{MLX5}/ring.h", "at.depth * kSegmentsPerBlock - 1", "2 * at.depth * kSegmentsPerBlock - 1", GOLDEN
    ),
    "wrap-poller": Fault(
        f"{MLX5}/ring.h", "u16(tail.wqe_index() - before)", "(tail.wqe_index() - u16(before))", THREADS
    ),
    "wrap-record": Fault(
        f"{MLX5}/wqe.h", "(index + blocks_for(segments)) & 0xffff", "index + blocks_for(segments)", GOLDEN
    ),
    "wrap-room": Fault(
        f"{MLX5}/ring.h",
        "end - memory.depth, Awaited::RingSpace",
        "end - memory.depth - 1, Awaited::RingSpace",
        THREADS,
    ),
    "wrap-engine": Fault(
        "csrc/engine/executor.cpp", "base + u16(record - base)", "base - u16(base) + record", THREADS
    ),
    "wrap-engine-cq": Fault("csrc/engine/executor.cpp", "cq_record))) & 0xffffff)", "cq_record))))", THREADS),
    "wrap-parser": Fault(
        "csrc/engine/parser.cpp", "(size - offset), bytes, ", "(size - offset), bytes + 16, ", THREADS
    ),
    "wrap-twice": Fault("csrc/engine/executor.cpp", "spare_, limit - index)", "spare_)", THREADS),
}

# What follows would break only on real NICs or on several GPUs, so its tests run on stand-ins.
QUEUES, PORT = "csrc/transport/mlx5/queues.cpp", "csrc/transport/verbs/port.cpp"
NETWORK, NICS = "pyshmem/_runtime/network.py", "pyshmem/_system/nics.py"
REGISTERS = ("tests/native/test_rdma_links.py::test_rings_share_no_register_even_without_write_combining",)
MARKS = on_nic("every_packet_has_the_service_level_traffic_class_and_partition[roce-dc]")
FLUSHES = whole(on_mock_gpus("test_the_engine_flushes", "which_gpus_are_flushed"))
DUMPS = whole(on_mock_gpus("test_kernels_flush", "which_gpus_are_flushed"))
ONE_ROUTE = on_nic("atomics_keep_one_route_where_stores_reach_neighbours")
PORT_FAILS = "a_port_that_fails_is_reported_in_the_nics_own_words"

RDMA = {
    "order-verbs": Fault(
        "csrc/transport/verbs/verbs_link.cpp",
        "peers_(identity.pes) {}",
        "peers_(identity.pes) { traits_.orders_after_writes = true; }",
        on_nic("no_flag_overtakes_its_data_under_adaptive_routing[verbs]"),
    ),
    "order-mlx5": Fault(
        f"{MLX5}/ring.h",
        "fenced ? kControlStrongOrder : 0",
        "fenced ? kControlFence : 0",
        on_nic("no_flag_overtakes_its_data_under_adaptive_routing[mlx5]"),
    ),
    "register-domain": Fault(
        QUEUES, "domain.td = thread_domains_", "in_use_.clear(), thread_domains_", REGISTERS
    ),
    "register-pairs": Fault(QUEUES, "while (in_use.contains(memory_.doorbell))", "while (false)", REGISTERS),
    "packet-level": Fault(PORT, "path.sl = choice_.service_level;", "", MARKS),
    "packet-class": Fault(PORT, "path.grh.traffic_class = choice_.traffic_class;", "", MARKS),
    "packet-partition": Fault(PORT, "attributes.pkey_index = pkey_index_;", "", MARKS),
    "nic-rails": Fault(
        NETWORK,
        "(1,) if one_host else (0, 1)",
        "(1,) if one_host else (0,)",
        ("tests/network/test_reach.py::test_isolated_rails_are_named_on_every_pe[dc]",),
    ),
    "nic-nearer": Fault(
        NICS,
        "slow, distance, -port.rate, port.ethernet,",
        "slow, port.ethernet, distance, -port.rate,",
        unit("nics", "the_nearer_port_wins_unless_it_is_far_slower"),
    ),
    "nic-storage": Fault(
        NICS, "2 * port.rate < fastest", "False", unit("nics", "the_nearer_port_wins_unless_it_is_far_slower")
    ),
    "nic-nvlink": Fault(
        NICS,
        "name or not port.manages_nvlink",
        "True",
        unit("nics", "the_bridge_to_the_nvlink_switches_is_no_nic"),
    ),
    "retry-connect": Fault(
        PORT,
        "retrying_timeouts([&] { return modify_qp(qp, &attributes, kMask); })",
        "modify_qp(qp, &attributes, kMask)",
        on_nic("a_route_that_times_out_is_tried_again[verbs]"),
    ),
    "retry-address": Fault(
        PORT, "retrying_timeouts(create)", "create()", on_nic("a_route_that_times_out_is_tried_again[dc]")
    ),
    "flush-look-once": Fault(
        f"{MLX5}/self_test.h",
        "(memory_.found = load_acquire(target + kLast)) != round",
        "!check_value(target + kLast, round)",
        on_nic("init_explains_an_unfit_nic_or_setting[early-completions]"),
    ),
    "flush-ampere": Fault(
        "csrc/rma/transport_manager.cpp",
        "gpu.get(cuda::kRdmaWritesOrdering) < cuda::kOrderedForOwner",
        "false",
        FLUSHES,
    ),
    "flush-grace": Fault(
        "csrc/rma/transport_manager.cpp", "gpu.get(cuda::kUsesHostPageTables)", "false", DUMPS
    ),
    "flush-in-vain": Fault("csrc/cuda/device.cpp", "!get(kUsesHostPageTables)", "true", FLUSHES),
    "flush-engine": Fault("csrc/transport/network.cpp", "if (needs_flush_) own_.flush_gpu();", "", FLUSHES),
    "flush-kernels": Fault(
        "csrc/rma/stream/device_context.cpp",
        "transport.has_rings() && transport.needs_flush(*device)",
        "false",
        DUMPS,
    ),
    "flush-found": Fault("csrc/bindings/setup.cpp", "gpu->context.enable_flush();", "", DUMPS),
    "report-events": Fault(
        "csrc/transport/verbs/async_events.cpp",
        "get_async_event(port_.context(), &event) == 0;",
        "false;",
        on_nic(f"{PORT_FAILS}[dc]"),
    ),
    "report-verbs": Fault(
        "csrc/transport/verbs/completions.cpp",
        "completion.vendor_err",
        "0",
        whole(on_nic(f"{PORT_FAILS}[verbs]")),
    ),
    "report-mlx5": Fault(
        "csrc/failure/health.cpp",
        "describe_failure(detail)",
        "describe_failure(detail & 0xffff)",
        on_nic(f"{PORT_FAILS}[dc]"),
    ),
    "report-kernel": Fault(
        "csrc/transport/mlx5/cq_watch.cpp",
        "cqe->vendor_syndrome << 16 | ",
        "",
        ("tests/native/test_rdma_links.py::test_rings_and_gpus",),
    ),
    "report-atomic-mode": Fault(
        "csrc/rma/self_test.cpp",
        "masked = outcome.step >=",
        "masked = false && outcome.step >=",
        on_nic("init_explains_an_unfit_nic_or_setting[no-masked-atomics]"),
    ),
    "mixed-stores": Fault(
        "pyshmem/_runtime/handshake.py", 'transport in ("auto", "direct")', 'transport == "direct"', ONE_ROUTE
    ),
    "mixed-atomics": Fault(
        "csrc/rma/host/host_path.h", "return direct(pe) && !by_nic();", "return direct(pe);", ONE_ROUTE
    ),
    "mixed-fence": Fault(
        "csrc/rma/host/host_path.cpp",
        "::atomics_to_neighbours() const {",
        "::atomics_to_neighbours() const { return false;",
        ONE_ROUTE,
    ),
    "dc-unused": Fault(
        NETWORK,
        'settings.dc_initiators if settings.connection == "dc" else 0',
        "0",
        on_nic("only_dc_keeps_queue_pairs_from_growing_with_the_job[5]"),
    ),
}

CHOICE, MEMORY = "pyshmem/_system/fabric.py", "csrc/transport/fabric/memory.cpp"
GPU_MEMORY = ("tests/native/test_links.py::test_gpu_memory_is_registered_unless_that_allows_cuda_calls",)
CXI = on_provider("cxi_comes_from_the_sites_library_and_never_sees_a_private_operand")
EFA = on_provider("a_flag_that_was_reset_stays_so_on_efa[in-order]")

LIBFABRIC = {
    "fabric-order": Fault(
        "csrc/transport/fabric/fabric_link.cpp",
        '!std::string_view(provider()).starts_with("verbs") && ',
        "",
        ("tests/native/test_links.py::test_the_verbs_providers_claim_of_order_is_not_believed",),
    ),
    "fabric-option": Fault(MEMORY, "result && result != -FI_ENOPROTOOPT", "result", GPU_MEMORY),
    "fabric-headers": Fault(
        MEMORY,
        "library.version() < kGpuVersion",
        "std::min<u32>(library.version(), FI_VERSION(1, 17)) < kGpuVersion",
        GPU_MEMORY,
    ),
    "fabric-site": Fault(CHOICE, "if not (site := site_library()):", 'if not (site := ""):', CXI),
    "fabric-named": Fault("csrc/transport/fabric/library.cpp", '" (", path, ")"', '""', GPU_MEMORY),
    "fabric-unannounced": Fault(
        CHOICE, "if unused:", "if False:", unit("fabric_choice", "tcp_beside_an_unused_nic_is_announced")
    ),
    "fabric-nearest": Fault(
        CHOICE,
        "_nearest(domains, local_rank, launcher_chose).name",
        "domains[0].name",
        unit("fabric_choice", "each_pe_takes_the_nic_nearest_its_gpu"),
    ),
    "fabric-descriptor": Fault(MEMORY, "needs(FI_MR_LOCAL) || !in_software(info)", "needs(FI_MR_LOCAL)", CXI),
    "fabric-repeats": Fault(
        "csrc/transport/network_batch.cpp", " || network_.traits.repeats_writes", "", EFA
    ),
    "fabric-loopback": Fault(
        CHOICE,
        '"lo" if one_host and any(d.in_software and d.ip for d in domains) else ""',
        '""',
        unit("fabric_choice", "a_provider_that_only_the_site_has_is_found_and_kept_to_loopback"),
    ),
}

GPU, PLACEMENT = "pyshmem/_cuda/gpu.py", "pyshmem/_cuda/placement.py"
ROUTES, OWN_GPU = "pyshmem/_cuda/routes.py", "pyshmem/ops/_local/own_gpu.py"
WORDS = "pyshmem/kernels/shmem/words.cu"
RELEASES = unit("kernels_compile", "a_hosts_signal_or_atomic_first_releases_earlier_kernels_stores")

SEVERAL_GPUS = {
    "scope-switch": Fault(
        GPU, " and not any(gpu.separate for gpu in placements)", "", on_mock_gpus("test_separate_gpus")
    ),
    "scope-system": Fault(
        "csrc/rma/stream/device_context.cpp",
        "sharing.one_gpu ? FenceScope::Gpu : FenceScope::System",
        "FenceScope::Gpu",
        on_mock_gpus("test_separate_gpus"),
    ),
    "release-atomic": Fault(
        WORDS, "AtomicLaunch args) {\n  release_earlier_kernels(handle);", "AtomicLaunch args) {", RELEASES
    ),
    "release-signal": Fault(
        WORDS, "SignalLaunch args) {\n  release_earlier_kernels(handle);", "SignalLaunch args) {", RELEASES
    ),
    "release-step": Fault(
        "pyshmem/kernels/shmem/steps.cu",
        "wrote = handle.fence_scope != FenceScope::Gpu",
        "wrote = false",
        unit("kernels_compile", "a_first_step_releases_earlier_kernels_stores_to_other_gpus"),
    ),
    "peer-untested": Fault(
        ROUTES, "reached = _tested(job, device, reached)", "pass", on_mock_gpus("loses_data")
    ),
    "peer-kept": Fault(
        ROUTES, " if other not in failed[pe] and pe not in failed[other]", "", on_mock_gpus("loses_data")
    ),
    "peer-staging": Fault(
        "pyshmem/_cuda/staging.py",
        "array = _to_host(array)",
        "pass",
        on_mock_gpus("before_its_source_is_reused"),
    ),
    "gpu-shared": Fault(
        GPU,
        "placement.refuse_needless_sharing(job.topology.hosts, placements)",
        "",
        on_mock_gpus("needless_sharing"),
    ),
    "gpu-by-rank": Fault(
        PLACEMENT, "job.topology.neighbours.index(job.me) %", "0 %", on_mock_gpus("only_if_none_is_idle")
    ),
    "gpu-first-run": Fault(
        "pyshmem/_tools/cli/pe.py",
        "gpus[own:] + gpus[:own]",
        "gpus",
        ("tests/tools/test_launcher.py::test_each_pe_gets_a_gpu_of_its_own",),
    ),
    "gpu-first-bind": Fault(
        "launch/bind.py",
        "found[own:] + found[:own]",
        "found",
        unit("bind", "each_pe_gets_a_gpu_and_whole_cores_near_it"),
    ),
    "gpu-context": Fault(
        "pyshmem/_lifecycle.py",
        "_MIN_CONNECT_SECONDS), gpus.restoring_context():",
        "_MIN_CONNECT_SECONDS):",
        on_mock_gpus("network_leaves"),
    ),
    "gpu-context-mpi": Fault(
        "pyshmem/_lifecycle.py", "with gpus.restoring_context():", "if True:", on_mock_gpus("mpi_leaves")
    ),
    "gpu-exclusive": Fault(
        "csrc/engine/gpu_copier.cpp",
        "mode != cuda::kExclusiveProcess",
        "true",
        on_mock_gpus("refuses_the_engine"),
    ),
    "gpu-mig-sharers": Fault(
        PLACEMENT, "(machine, placement.uuid)", "(machine, placement.address)", on_mock_gpus("mig_instances")
    ),
    "gpu-mig-peers": Fault(
        ROUTES,
        "own.address == other.address and own.uuid != other.uuid",
        "False",
        on_mock_gpus("mig_instances"),
    ),
    "gpu-no-flush": Fault(
        "csrc/cuda/device.cpp",
        "get(kRdmaFlushOptions) & kFlushFromHost",
        "true",
        on_mock_gpus("without_the_flush", "a_gpu_that_cannot_flush"),
    ),
    "ordinal-operand": Fault(
        OWN_GPU, "gpu is None or array.data.device_id == gpu.ordinal", "True", on_mock_gpus("a_weight_comes")
    ),
    "ordinal-out": Fault(
        "pyshmem/ops/_local/arrays.py",
        "(ordinal := out.data.device_id) != like.data.device_id",
        "False",
        on_mock_gpus("out_must_be"),
    ),
    "ordinal-thread": Fault(
        OWN_GPU, "= cuda.Device(gpu.ordinal)", "= _UNCHANGED", on_mock_gpus("a_new_thread")
    ),
    "bind-pals": Fault(
        "pyshmem/_base/launcher.py",
        '"PALS_LOCAL_SIZE", "PALS_LOCAL_RANKID"',
        '"", ""',
        unit("bind", "every_launchers_local_rank_and_size"),
    ),
    "bind-list": Fault(
        "pyshmem/_system/gpus.py",
        "break  # As in CUDA",
        "continue  # As in CUDA",
        unit("bind", "the_list_of_gpus_ends_where_cudas_does"),
    ),
}

FAULTS = QUEUE_PAIR | RDMA | LIBFABRIC | SEVERAL_GPUS
