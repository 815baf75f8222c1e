// The engine's back end over a link. It launches this PE's requests, and answers its peers' messages.
#pragma once

#include <array>
#include <deque>
#include <mutex>
#include <utility>

#include "csrc/engine/engine.h"
#include "csrc/engine/loopback.h"
#include "message.h"
#include "pages.h"

namespace pyshmem::core {

class NetworkBatch;

// How the link reaches one chunk of a peer's heap.
struct RemoteRegion {
  RemoteKey remote{};
  bool registered = false;   // If not, transfers go as messages to its owner's engine.
  bool needs_flush = false;  // Running kernels see a NIC's writes only after a flush.
};

class Network final : public Pollable {
 public:
  // `own` carries out requests on this PE's memory.
  Network(std::unique_ptr<Link> link, const JobIdentity& identity, Health& health, const Regions& regions,
          Loopback& own);

  const Link::Traits traits;

  // Runs `f` with sole use of the link.
  template <class F>
  auto with_link(F f) {
    const std::lock_guard lock(mutex_);
    if (!link_) health_.raise();
    return f(*link_);
  }

  // Records every PE's chunk with this key's number. `own` is null if this PE's is not registered.
  void add_chunk(u32 key, const Registration* own, std::vector<RemoteRegion> remote_regions);
  // Forgets those chunks, and deregisters this PE's.
  void remove_chunk(u32 key);

  std::shared_ptr<NicRing> open_ring(int pe, u32 depth, std::shared_ptr<cuda::Device> gpu);

  std::unique_ptr<InFlightBatch> launch(int pe, std::span<Request> requests);
  bool poll(WaitContext& waiter) override;
  WaitHint prepare_wait() override;

 private:
  friend class NetworkBatch;

  // Replies have buffers of their own, so that two PEs' requests cannot keep each other's replies from
  // leaving. The first tickets go with the buffers of the same numbers.
  static constexpr u32 kReplies = 8, kFixed = kReceives + kReplies, kBuffers = kFixed + 32;

  using Buffers = std::array<std::array<char, kMessageBytes>, kBuffers>;

  // Where part of a read or of a list's results, or an atomic's old value, belongs.
  struct Delivery {
    Request* request;
    u32 offset, bytes;
  };

  // One posted operation. Each ticket from kFixed on has one.
  struct WorkRequest {
    Work work;
    NetworkBatch* batch = nullptr;  // null once the batch no longer needs it
    char* buffer = nullptr;
    bool posted = false, awaiting_reply = false;
    bool wants_reply = false;
    std::vector<Delivery> deliveries;
    std::vector<Request*> carried;  // the requests in a message, if arrivals are traced
  };

  struct Chunk {
    const Registration* own = nullptr;
    std::vector<RemoteRegion> remote_regions;
  };

  struct Reply {
    int pe;
    std::vector<char> bytes;
  };

  // A peer's request, which holds its receive buffer until it has been carried out.
  struct Inbound {
    u32 ticket;
    MessageHeader header;
    std::vector<char> reply;
    MessageHandler handler;
  };

  // Returns null while all tickets or buffers are in use.
  WorkRequest* allocate_work_request(NetworkBatch& batch, bool buffered);
  void release(WorkRequest& wr);
  void on_event(WaitContext& waiter, const Event& event);
  // Returns whether the buffer is free again.
  bool on_message(WaitContext& waiter, u32 ticket, std::span<char> message);
  bool advance_inbound(WaitContext& waiter);
  void queue_reply(Inbound& inbound, Syndrome syndrome);
  void send_waiting();
  void fail(const Error& error);
  void close_link();

  char* buffer(u32 number) const { return (*buffers_)[number].data(); }
  const Chunk& chunk_of(const Region& region) const { return chunks_[region.key % Regions::kSlots]; }
  RemoteRegion remote_region(int pe, const Region& region) const;

  const JobIdentity identity_;
  Health& health_;
  const Regions& regions_;
  Loopback& own_;

  std::mutex mutex_;  // for all that follows
  const Pages<Buffers> buffers_ = map_pages<Buffers>();
  std::unique_ptr<Link> link_;                  // null after `close_link`
  const Registration* registration_ = nullptr;  // covers the buffers
  std::array<Chunk, Regions::kSlots> chunks_;
  bool needs_flush_ = false;  // for this PE's GPU

  std::array<WorkRequest, kTickets> work_requests_;
  std::vector<u32> free_tickets_, free_replies_, unposted_receives_;
  std::vector<char*> free_buffers_;
  std::deque<Reply> outbox_;
  // A large reply in new memory costs more in page faults than in copies.
  std::vector<std::vector<char>> spare_replies_;
  Inbound newest_;
  std::deque<Inbound> on_gpu_;  // They share the GPU's copies, and end in order.
  std::vector<Event> events_;
};

}  // namespace pyshmem::core
