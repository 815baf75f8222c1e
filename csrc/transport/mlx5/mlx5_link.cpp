// The link for ConnectX NICs, which read the rings that host threads and kernels fill.
#include "csrc/transport/verbs/library.h"

#ifdef PYSHMEM_HAS_VERBS
#include <algorithm>

#include "cq_watch.h"
#include "csrc/transport/verbs/rdma_link.h"
#include "dc_target.h"
#include "doorbells.h"
#include "queues.h"

namespace pyshmem::core::mlx5 {
namespace {

constexpr u64 kRelayNs = 200'000;  // A kernel's doorbell wakes no thread.

class Mlx5Link final : public verbs::RdmaLink {
 public:
  Mlx5Link(const JobIdentity& identity, const VerbsChoice& choice, DoorbellMode doorbell_mode,
           u32 dc_initiators)
      : RdmaLink(identity, choice, true),
        doorbells_(doorbell_mode),
        registers_{register_of(connector_.ud_endpoint().qp())} {
    traits_.shared_rings = dc_initiators;
    if (dc_initiators) dc_target_.emplace(port_, completions_.cq(), make_receives(), identity.secret);
  }

  std::string describe() const override {
    const std::string ringer = doorbells_.describe();
    return text(RdmaLink::describe(), dc_target_ ? ", DC" : "", ringer.empty() ? "" : ", ", ringer);
  }

  // With DC, the target's address follows the port's.
  std::string local_address() const override {
    if (!dc_target_) return RdmaLink::local_address();
    const DcTarget::Address target = dc_target_->address();
    return RdmaLink::local_address().append(reinterpret_cast<const char*>(&target), sizeof target);
  }

  void set_peer_addresses(const std::vector<std::string>& addresses) override {
    if (!dc_target_) return RdmaLink::set_peer_addresses(addresses);
    std::vector<std::string> ports;
    std::vector<DcTarget::Address> targets;
    for (const std::string& address : addresses) {
      ports.push_back(address.substr(0, sizeof(verbs::UdAddress)));
      address.copy(reinterpret_cast<char*>(&targets.emplace_back()), sizeof(DcTarget::Address),
                   ports.back().size());
    }
    RdmaLink::set_peer_addresses(ports);
    dc_target_->set_peers(connector_.ud_endpoint(), targets);
  }

  const Registration* register_memory(char* address, u64 bytes, bool remotely_accessible,
                                      const cuda::Device* gpu) override {
    if (const Registration* registration =
            RdmaLink::register_memory(address, bytes, remotely_accessible, gpu))
      return registration;
    throw_error(
        ErrorKind::Transport, port_.name(), " cannot reach GPU memory (", memory_registry_.gpu_error(),
        "). Use NVIDIA's open kernel modules on Linux 5.12 or later, or load nvidia-peermem, or use the ",
        "verbs transport, which can stage through the host");
  }

  bool start(const Work&) override {
    throw_error(ErrorKind::Transport, "an mlx5 link takes work only in rings");
  }

  bool poll(std::vector<Event>&) override {
    const bool relayed = doorbells_.relay();
    cq_watch_.poll();
    return progress([](const ibv_wc&) {}) || relayed;
  }

  WaitHint prepare_wait() override {
    const WaitHint hint = RdmaLink::prepare_wait();
    return {hint.fd, smaller(hint.max_ns, doorbells_.relaying() ? kRelayNs : cq_watch_.ns_until_poll())};
  }

  std::unique_ptr<NicRing> open_ring(int pe, u32 depth, std::shared_ptr<cuda::Device> gpu) override {
    depth = std::bit_ceil(std::max(depth, kMinDepth));
    if (const u32 at_most = smaller(kMaxDepth, port_.max_requests()); depth > at_most) {
      throw_error(ErrorKind::Value, "a ring on ", port_.name(), " holds at most ", at_most, " blocks, not ",
                  depth);
    }
    return std::make_unique<Mlx5Ring>(*this, pe, depth, gpu.get());
  }

 private:
  // Unmapping memory from a GPU waits for its kernels, which may be waiting for this link to be polled. So
  // a mapped arena is kept for the next ring of its depth.
  class ArenaLease {
   public:
    ArenaLease(Mlx5Link& link, u32 depth, bool for_kernels) : spares_(link.spare_arenas_[depth]) {
      if (for_kernels && !spares_.empty()) {
        arena_ = std::move(spares_.back());
        spares_.pop_back();
        arena_->reset();
      } else {
        arena_ = std::make_unique<Arena>(Queues::max_bytes(depth));
      }
    }
    ~ArenaLease() {
      if (arena_->mapped()) spares_.push_back(std::move(arena_));
    }

    Arena& operator*() const { return *arena_; }
    Arena* operator->() const { return arena_.get(); }

   private:
    std::vector<std::unique_ptr<Arena>>& spares_;
    std::unique_ptr<Arena> arena_;
  };

  class Mlx5Ring final : public NicRing {
   public:
    Mlx5Ring(Mlx5Link& link, int pe, u32 depth, cuda::Device* gpu)
        : link_(link),
          arena_(link, depth, gpu),
          queues_(link.port_, *arena_, depth, pe == kAnyPe, link.registers_) {
      on_host = queues_.memory();
      on_host.pe = pe;
      if (pe == kAnyPe) on_host.address = link.dc_target_.value().address_vectors();
      const u64 result_bytes = (on_host.depth + 1) * sizeof(Segment);
      on_host.results = take<Segment>(result_bytes);
      memory = gpu ? map_for_gpu(*gpu) : on_host;
      results_ = verbs::register_host(link.port_, on_host.results, result_bytes, memory.results);
      memory.result_key = on_host.result_key = results_->lkey;
      if (pe == kAnyPe) {
        link.port_.activate_dc_initiator(queues_.qp());
      } else {
        connection_ = &link.connector_.connect(queues_.qp(), pe);
      }
      if (proxy_) link.doorbells_.add(proxy_, queues_.memory());
      if (gpu) link.cq_watch_.add(on_host);
    }

    ~Mlx5Ring() override {
      link_.cq_watch_.remove(on_host);
      if (proxy_) link_.doorbells_.remove(proxy_);
      if (connection_) link_.connector_.disconnect(*connection_);
    }

    bool connected() const override { return !connection_ || connection_->connected; }

   private:
    template <class T>
    T* take(u64 bytes) {
      char* taken = arena_->take(bytes, 128);
      if (!taken) throw_error(ErrorKind::Memory, "libmlx5 has left no room for the rest of a ring");
      return reinterpret_cast<T*>(taken);
    }

    RingMemory map_for_gpu(cuda::Device& gpu) {
      auto* proxy = take<Doorbells::Proxy>(sizeof(Doorbells::Proxy));  // always, so arenas keep one size
      arena_->map_into(gpu);
      u64* doorbell = link_.doorbells_.map(on_host.doorbell, gpu);
      if (!doorbell) {
        proxy_ = proxy;
        on_host.record = &proxy->record;
        on_host.doorbell = &proxy->doorbell;
      }
      RingMemory seen = on_host;
      seen.wqes = arena_->poster_address(seen.wqes);
      seen.cqes = arena_->poster_address(seen.cqes);
      seen.record = arena_->poster_address(seen.record);
      seen.cq_record = arena_->poster_address(seen.cq_record);
      seen.results = arena_->poster_address(seen.results);
      seen.doorbell = doorbell ? doorbell : arena_->poster_address(seen.doorbell);
      return seen;
    }

    Mlx5Link& link_;
    ArenaLease arena_;
    verbs::Owned<ibv_mr> results_;
    Queues queues_;
    const Doorbells::Proxy* proxy_ = nullptr;
    const verbs::Connector::Connection* connection_ = nullptr;  // A DC initiator needs none.
  };

  Doorbells doorbells_;
  CqWatch cq_watch_;
  Registers registers_;
  std::optional<DcTarget> dc_target_;
  std::map<u32, std::vector<std::unique_ptr<Arena>>> spare_arenas_;  // by depth
};

}  // namespace
}  // namespace pyshmem::core::mlx5

namespace pyshmem::core {

std::unique_ptr<Link> open_mlx5(const JobIdentity& identity, const VerbsChoice& choice,
                                DoorbellMode doorbell_mode, u32 dc_initiators) {
  return std::make_unique<mlx5::Mlx5Link>(identity, choice, doorbell_mode, dc_initiators);
}

}  // namespace pyshmem::core
#endif
