// What link_check cannot see of the verbs and mlx5 links: rings, the connector, and the ways to a GPU.
// It runs on the fake device, with a CUDA driver that only keeps accounts. `rdma_check [CHECK...]`
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <deque>
#include <map>
#include <set>
#include <thread>
#include <utility>

#include "csrc/transport/links.h"
#include "csrc/transport/verbs/library.h"
#include "expect.h"

using namespace pyshmem::core;

namespace {

constexpr u64 kTimeoutNs = 30'000'000'000, kSecret = 0x5ec2e7;

struct Driver {
  bool maps_registers = true, has_dma_buf = true;
  u64 shift = 0;  // from the host's addresses to the GPU's
  std::set<void*> pinned;
  int registers = 0, unpins = 0, descriptor = -1;
  u64 exported = 0, exported_bytes = 0;
} driver;

int queue_pairs = 0;

}  // namespace

namespace pyshmem::core::cuda {

void raise(const char* symbol, Result result) {
  throw_error(ErrorKind::Runtime, symbol, " failed with ", result);
}

void load_driver() {
#define PYSHMEM_SUCCEED(symbol, parameters) symbol.unchecked = [] parameters { return 0; };
  PYSHMEM_CUDA_CALLS(PYSHMEM_SUCCEED)
  cuCtxGetCurrent.unchecked = [](Context* context) { return *context = nullptr, 0; };
  cuDevicePrimaryCtxRetain.unchecked = [](Context* context, int) { return *context = nullptr, 0; };
  cuMemHostRegister_v2.unchecked = [](void* host, size_t, unsigned flags) {
    if (flags & kHostIoMemory && !driver.maps_registers) return 800;
    EXPECT(reinterpret_cast<u64>(host) % getpagesize() == 0 && driver.pinned.insert(host).second);
    return driver.registers += !!(flags & kHostIoMemory), 0;
  };
  cuMemHostUnregister.unchecked = [](void* host) {
    EXPECT(driver.pinned.erase(host));
    return ++driver.unpins, 0;
  };
  cuMemHostGetDevicePointer_v2.unchecked = [](char** mapped, void* host, unsigned) {
    return *mapped = static_cast<char*>(host) + driver.shift, 0;
  };
  cuMemGetHandleForAddressRange.unchecked = [](void* fd, char* address, size_t bytes, int, u64) {
    if (!driver.has_dma_buf) return 801;
    driver.exported = reinterpret_cast<u64>(address), driver.exported_bytes = bytes;
    return *static_cast<int*>(fd) = driver.descriptor = memfd_create("dma-buf", 0), 0;
  };
}

}  // namespace pyshmem::core::cuda

namespace {

VerbsChoice choice() {
  const VerbsPort port = list_verbs_ports().at(0);
  return {port.nic, port.port, port.gids.back().index, port.mtu};
}

std::shared_ptr<cuda::Device> gpu() { return std::make_shared<cuda::Device>(0); }

bool contains(const std::string& all, const char* part) { return all.find(part) != all.npos; }

std::string error_of(auto action) try { return action(), ""; } catch (const Error& error) {
  return error.what();
}

// Two PEs, whose MTUs differ. PE 1 has a word that PE 0 can reach.
struct Job {
  explicit Job(DoorbellMode doorbell_mode = DoorbellMode::Auto, u64 other_secret = kSecret) {
    VerbsChoice narrow = choice();
    narrow.mtu = 512;
    caller = open_mlx5({0, 2, kSecret}, choice(), doorbell_mode);
    owner = open_mlx5({1, 2, other_secret}, narrow, doorbell_mode);
    for (Link* link : {caller.get(), owner.get()})
      link->set_peer_addresses({caller->local_address(), owner->local_address()});
    const RemoteKey remote = owner->register_memory(reinterpret_cast<char*>(&word), 8, true, nullptr)->remote;
    target = {remote.base, u32(remote.key)};
  }

  void until(auto done) {
    std::vector<Event> events;
    for (const u64 limit = clock_ns() + kTimeoutNs; !done(); std::this_thread::yield()) {
      EXPECT(clock_ns() < limit);
      caller->poll(events), owner->poll(events);
    }
    EXPECT(events.empty());
  }

  void poll_for_a_while() {
    until([end = clock_ns() + 250'000'000] { return clock_ns() > end; });
  }

  // Adds to the word for several laps of the ring, as a kernel would, while this thread polls.
  void exercise(NicRing& nic) {
    until([&] { return nic.connected(); });
    std::vector<BlockInfo> block_infos(nic.memory.depth);
    Ring ring{};
    ring.memory = nic.memory, ring.memory.block_infos = block_infos.data();
    const u64 first = word, count = 5 * block_infos.size();
    u32 finished = 0, abort = 0;
    std::jthread kernel([&] {
      DeviceError device_error{};
      SpinGuard guard{0, 0, &abort, &device_error, kTimeoutNs};
      for (u64 i = 0; i < count; ++i) EXPECT(ring.post(&guard, Wqe::fetch_add(target, 1), kSignal).ok);
      const PostResult result = ring.post(&guard, Wqe::fetch_add(target, 0), kFetch);
      EXPECT(result.ok && result.low == first + count);
      store(&finished, 1u);
    });
    until([&] { return load(&finished); });
  }

  u64 word = 0;
  KeyedAddress target;
  std::unique_ptr<Link> caller, owner;
};

void host_rings() {
  Job job;
  for (const u32 depth : {1, 8, 100}) {
    const auto ring = job.caller->open_ring(1, depth, nullptr);
    const RingMemory& memory = ring->memory;
    EXPECT(memory.depth >= std::max(depth, kMinDepth) && memory.cq_depth >= memory.depth);
    EXPECT(memory.pe == 1 && memory.fence_scope == FenceScope::Nic &&
           memory.doorbell == ring->on_host.doorbell);
    job.exercise(*ring);
  }
  job.exercise(*job.owner->open_ring(1, 8, nullptr));
  EXPECT(job.caller->open_ring(1, kMaxDepth, nullptr)->memory.depth == kMaxDepth && driver.pinned.empty());
  EXPECT(contains(error_of([&] { job.caller->open_ring(1, kMaxDepth + 1, nullptr); }), "at most 32768"));
}

// More rings than the datagram queue has room for, of which some close before they are answered.
void many_rings() {
  Job job;
  std::deque<std::unique_ptr<NicRing>> rings;
  for (int i = 0; i < 150; ++i) rings.push_back(job.caller->open_ring(1, 8, nullptr));
  rings.resize(100);
  job.until([&] { return std::ranges::all_of(rings, &NicRing::connected); });
  job.exercise(*rings.back());
}

// Left to itself, libmlx5 gives the 17th queue pair the register of the 5th.
void distinct_registers() {
  Job job;
  std::deque<std::unique_ptr<NicRing>> rings;
  for (int i = 0; i < 60; ++i) {
    rings.push_back(job.caller->open_ring(1, 8, nullptr));
    if (i % 3 == 2) rings.erase(rings.end() - 2);
  }
  std::set<u64*> registers;
  for (const auto& ring : rings) registers.insert(ring->on_host.doorbell);
  EXPECT(registers.size() == 40);
  job.exercise(*rings.back());
}

void hanging_up() {
  Job job;
  const int idle = queue_pairs;
  auto ring = job.caller->open_ring(1, 8, nullptr);
  // The owner is late, and receives the same request several times.
  std::vector<Event> events;
  for (int i = 0; i < 3; ++i) {
    EXPECT(!ring->connected() && job.caller->prepare_wait().max_ns <= 100'000'000);
    usleep(110'000), job.caller->poll(events);
  }
  job.exercise(*ring);
  job.poll_for_a_while();
  EXPECT(queue_pairs == idle + 2 && job.caller->prepare_wait().max_ns == kForever);
  ring.reset();
  job.caller->open_ring(1, 8, nullptr);
  job.poll_for_a_while();
  EXPECT(queue_pairs == idle);
}

void another_job_is_not_answered() {
  Job job(DoorbellMode::Auto, kSecret + 1);
  const auto ring = job.caller->open_ring(1, 8, nullptr);
  const int before = queue_pairs;
  job.poll_for_a_while();
  EXPECT(!ring->connected() && queue_pairs == before);
}

void gpu_rings() {
  Job job(DoorbellMode::Gpu);
  std::deque<std::unique_ptr<NicRing>> rings;
  std::set<u64> pages;
  for (int i = 0; i < 4; ++i) {
    NicRing& ring = *rings.emplace_back(job.caller->open_ring(1, 8, gpu()));
    pages.insert(reinterpret_cast<u64>(ring.on_host.doorbell) / getpagesize());
  }
  for (auto& ring : rings) job.exercise(*ring);
  EXPECT(pages.size() < rings.size() && driver.registers == int(pages.size()));
  job.poll_for_a_while();
  EXPECT(contains(job.caller->describe(), "the GPU rings"));
  // The engine relays nothing, and wakes only to look for failed WQEs.
  EXPECT(job.caller->prepare_wait().max_ns >= 100'000'000 && job.caller->prepare_wait().max_ns != kForever);
}

void relayed_rings() {
  for (const DoorbellMode doorbell_mode : {DoorbellMode::Cpu, DoorbellMode::Auto}) {
    driver.maps_registers = doorbell_mode == DoorbellMode::Cpu;
    Job job(doorbell_mode);
    for (int i = 0; i < 3; ++i) {
      const auto ring = job.caller->open_ring(1, 8, gpu());
      job.exercise(*ring);
      EXPECT(job.caller->prepare_wait().max_ns <= 1'000'000 &&
             contains(job.caller->describe(), "the CPU rings"));
    }
    // Closing a ring never waits for the GPU, and the next one takes over its memory.
    EXPECT(driver.pinned.size() == 1 && !driver.unpins && !driver.registers);
    job.caller.reset();
    EXPECT(std::exchange(driver.unpins, 0) == 1);
  }
  Job job(DoorbellMode::Gpu);
  EXPECT(contains(error_of([&] { job.caller->open_ring(1, 8, gpu()); }), "PeerMappingOverride=1"));
}

// A GPU need not know host memory by the host's addresses, and WQEs then name results as it does.
void gpu_addresses() {
  driver.shift = u64{1} << 50;
  const auto shifted = [](const void* seen, const void* host) {
    return reinterpret_cast<u64>(seen) == reinterpret_cast<u64>(host) + driver.shift;
  };
  for (const DoorbellMode doorbell_mode : {DoorbellMode::Gpu, DoorbellMode::Cpu}) {
    Job job(doorbell_mode);
    const auto ring = job.caller->open_ring(1, 8, gpu());
    const RingMemory &seen = ring->memory, &host = ring->on_host;
    EXPECT(shifted(seen.wqes, host.wqes) && shifted(seen.cqes, host.cqes));
    EXPECT(shifted(seen.record, host.record) && shifted(seen.cq_record, host.cq_record));
    EXPECT(shifted(seen.doorbell, host.doorbell) && shifted(seen.results, host.results));

    job.word = 7;
    job.until([&] { return ring->connected(); });
    Wqe wqe = Wqe::fetch_add(job.target, 0);
    wqe.set_result_address({reinterpret_cast<u64>(seen.results + seen.depth), seen.result_key});
    const u64 doorbell = Ring::write(host, 0, wqe, 0);
    store(host.record, doorbell_record(doorbell)), store(host.doorbell, doorbell);
    job.until([&] { return load(reinterpret_cast<u64*>(host.results + host.depth)) == 7; });
  }
}

// A kernel may never poll its CQ, so the link must find the failure.
void failed_kernel_wqe() {
  Job job(DoorbellMode::Gpu);
  const auto ring = job.caller->open_ring(1, 8, gpu());
  job.until([&] { return ring->connected(); });
  const RingMemory& host = ring->on_host;
  ++job.target.key;
  const u64 doorbell = Ring::write(host, 0, Wqe::write_inline(job.target, &job.word, sizeof job.word), 0);
  store(host.record, doorbell_record(doorbell)), store(host.doorbell, doorbell);
  const std::string error = error_of([&] { job.until([] { return false; }); });
  EXPECT(contains(error, "to PE 1 failed: remote access") && contains(error, "vendor syndrome 0x"));
}

// The fake device has no GPU here, so a dma-buf is checked on its way in, and registered as host memory.
void gpu_memory() {
  std::vector<char> memory(3 * getpagesize());
  static bool takes_dma_buf = true;
  const u64 page = getpagesize();
  char* const address = memory.data() + page - reinterpret_cast<u64>(memory.data()) % page + page - 8;
  const auto link = open_verbs({0, 1, kSecret}, choice());
  const auto real = std::exchange(
      verbs::reg_dmabuf_mr,
      [](ibv_pd* pd, uint64_t offset, size_t bytes, uint64_t iova, int fd, int access) -> ibv_mr* {
        EXPECT(fd == driver.descriptor && driver.exported + offset == iova);
        if (!takes_dma_buf) return errno = EOPNOTSUPP, nullptr;
        return verbs::reg_mr(pd, reinterpret_cast<void*>(iova), bytes, iova, access);
      });
  const auto route = [&](const char* name) {
    const Registration* made = link->register_memory(address, 16, true, gpu().get());
    return made && made->remote.base == reinterpret_cast<u64>(address) && contains(link->describe(), name);
  };
  EXPECT(route("by dma-buf") && driver.exported % page == 0 && driver.exported_bytes == 2 * page);
  EXPECT(close(driver.descriptor) == -1);
  takes_dma_buf = false;
  EXPECT(route("by peer memory") && close(driver.descriptor) == -1);
  driver.has_dma_buf = false;
  EXPECT(route("by peer memory"));

  char* const unreachable = reinterpret_cast<char*>(page);
  EXPECT(!link->register_memory(unreachable, 16, true, gpu().get()) &&
         contains(link->describe(), "out of the NIC's"));
  Job job;
  EXPECT(contains(error_of([&] { job.caller->register_memory(unreachable, 16, true, gpu().get()); }),
                  "nvidia-peermem"));
  verbs::reg_dmabuf_mr = real;
}

// Some NICs take less inline than we ask for.
void little_inline() {
  static const auto real = verbs::create_qp;
  verbs::create_qp = [](ibv_pd* pd, ibv_qp_init_attr* shape) {
    return shape->cap.max_inline_data > 48 ? (errno = EINVAL, nullptr) : real(pd, shape);
  };
  char memory[128] = {42};
  const auto link = open_verbs({0, 1, kSecret}, choice());
  link->set_peer_addresses({link->local_address()});
  const Registration* keys = link->register_memory(memory, sizeof memory, true, nullptr);
  const Work work{Work::Kind::Write, 0, 0, memory, keys, 64, keys->remote.base + 64, keys->remote.key};
  std::vector<Event> events;
  bool started = false;
  for (const u64 limit = clock_ns() + kTimeoutNs; events.empty(); link->poll(events)) {
    started = started || link->start(work);
    EXPECT(clock_ns() < limit);
  }
  EXPECT(events[0].syndrome == Syndrome::None && memory[64] == 42);
  verbs::create_qp = real;
}

void count_queue_pairs() {
  verbs::load_verbs(), verbs::load_mlx5();
  static const auto create = verbs::create_qp;
  static const auto create_ring = verbs::dv_create_qp;
  static const auto destroy = verbs::destroy_qp;
  verbs::create_qp = [](auto... arguments) { return ++queue_pairs, create(arguments...); };
  verbs::dv_create_qp = [](auto... arguments) { return ++queue_pairs, create_ring(arguments...); };
  verbs::destroy_qp = [](ibv_qp* qp) { return --queue_pairs, destroy(qp); };
}

#define CHECK(name) {#name, name}
const std::map<std::string, void (*)()> kChecks = {
    CHECK(host_rings),        CHECK(many_rings),
    CHECK(hanging_up),        CHECK(another_job_is_not_answered),
    CHECK(gpu_rings),         CHECK(relayed_rings),
    CHECK(gpu_addresses),     CHECK(gpu_memory),
    CHECK(little_inline),     CHECK(distinct_registers),
    CHECK(failed_kernel_wqe),
};

}  // namespace

int main(int count, char** arguments) try {
  const std::set<std::string> wanted(arguments + 1, arguments + count);
  count_queue_pairs();
  for (const auto& [name, check] : kChecks) {
    if (!wanted.empty() && !wanted.contains(name)) continue;
    driver = {};
    check();
    EXPECT(!queue_pairs && driver.pinned.empty());
    std::puts(name.c_str());
  }
} catch (const Error& error) {
  std::fprintf(stderr, "%s: %s\n", error.kind == ErrorKind::Memory ? "Memory" : "Error", error.what());
  return 2;
}
