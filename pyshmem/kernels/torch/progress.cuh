// Tagged sends and receives between GPUs, for the PyTorch backend.
//
// A message is cut into a part for each lane. A lane has one block at a time, and runs the whole protocol:
//
//   1. A receive writes a request into a ring in its sender's memory.
//   2. The sender empties the ring, and pairs its oldest send for a key with the oldest such request.
//   3. It streams the part through slots in the receiver's memory, which the receiver empties and releases.
//
// Only what has been asked for is sent, so a slot can always be emptied, and no message holds up another. Any
// launch takes steps for all messages. The first thread keeps the books, and the block copies.
#pragma once

#include "torch/message_table.cuh"

namespace pyshmem::core {

// _gpu_mailboxes.py has these too.
constexpr u32 kLanes = 8, kThreads = 256, kSlots = 2;
constexpr u64 kLaneBytes = 2340 << 10, kLinkBytes = 4352;
constexpr u32 kRequests = 128;  // in a ring
constexpr u64 kHelpIdleNs = 300'000, kHelpNs = 2'000'000;
constexpr u64 kNever = ~u64{0};
constexpr u64 kWithdrawn = ~u64{0};  // in place of a request's size

struct Lane {
  u32 lock;
  u32 pending;  // of this PE's own messages
  int next_pe;  // The links take turns.
  bool overflowed;
  MessageTable table;
};

// A ticket is the receive's entry, under a count that tells it from that entry's other uses. A piece's label
// is its ticket, over the low bits of its number on the link.
constexpr u64 kTicketBits = 48;
__device__ u64 label_for(u64 ticket, u64 piece) { return ticket << 16 | u16(piece + 1); }

struct Request {
  Envelope envelope;
  u64 ticket;
};

// What a lane has for one peer.
struct Link {
  // The peer writes these.
  Request requests[kRequests];
  u64 requested;       // how many requests it has written
  u64 credited;        // how many of ours it has read, in steps of half a ring
  u64 labels[kSlots];  // of the pieces in its slots
  u64 released;        // how many of our pieces it has taken
  // These are our own.
  u64 asked, read, sent, taken;
  Queue asking;   // the receives and withdrawals that await room in its ring
  Queue sending;  // the sends that have been paired
};

static_assert(sizeof(Lane) <= kLaneBytes && sizeof(Link) <= kLinkBytes);

// What the kernels and the host tell each other, in its memory.
struct Status {
  unsigned char busy[kLanes];
  u64 overflowed;
  u64 mismatched, pe;
  Envelope sent, expected;
  u64 marked;  // the number of the latest mark that the host has launched
};

struct Mailboxes {
  char *lanes, *links;
  char* slots;  // for each sender and lane; after them, each lane's own, from which a NIC can read
  u64 slot_bytes;
  Status* status;
};

// The threads that move messages. An attending block has one more warp, which must not hold up their barrier.
struct Workers {
  __device__ static u32 rank() { return threadIdx.x; }
  __device__ static u32 size() { return kThreads; }
  __device__ static void sync() { asm volatile("barrier.sync 1, %0;" : : "n"(kThreads) : "memory"); }

  __device__ static bool all(bool value) {
    u32 result;
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %1, 0; barrier.red.and.pred p, 1, %2, p; selp.u32 %0, 1, 0, p; }"
        : "=r"(result)
        : "r"(u32{value}), "n"(kThreads)
        : "memory");
    return result;
  }
};

__device__ Lane& lane_of(const Mailboxes& boxes, u32 number) {
  return *reinterpret_cast<Lane*>(boxes.lanes + number * kLaneBytes);
}

__device__ void copy_piece(char* to, const char* from, u64 bytes) {
  const u64 bits = reinterpret_cast<u64>(to) | reinterpret_cast<u64>(from) | 16;
  const u32 align = bits & -bits;
  const u64 most = bytes / align * align;
  copy(align, to, from, most, threadIdx.x, kThreads);
  if (most + threadIdx.x < bytes) to[most + threadIdx.x] = __ldcg(from + most + threadIdx.x);
  Workers::sync();
}

__device__ void tell_host(unsigned char* byte, bool value) {
  *static_cast<volatile unsigned char*>(byte) = value;
}

class Progress {
 public:
  __device__ Progress(const DeviceHandle& handle, const Mailboxes& boxes, u32 lane)
      : handle_(handle),
        ctx_(handle),
        guard_(&handle.state->guard),
        boxes_(boxes),
        lane_number_(lane),
        lane_(lane_of(boxes, lane)),
        table_(lane_.table) {}

  // One thread makes these two calls, and all the workers the others.
  __device__ void post(Role role, int pe, const Message& message) {
    if (lock()) enter(role, pe, message), unlock(&lane_.lock);
  }

  __device__ void withdraw(u64 number) {
    if (lock()) end_receive(table_.listed(number)), unlock(&lane_.lock);
  }

  // After an overflow the message may never have been entered, so this lasts until the host has failed the
  // job.
  __device__ void wait(int pe, u64 number) {
    run(pe, kNever, [&] { return !table_.listed(number) && !lane_.overflowed; });
  }

  // It ends soon, so that nothing which waits for running kernels can wait for a peer.
  __device__ void help() {
    const u64 start = clock_ns();
    run(ctx_.my_pe(), kHelpIdleNs, [&] { return !lane_.pending || clock_ns() - start > kHelpNs; });
  }

  // Serves all lanes until the launch has ended, or they have been idle for a while.
  template <class Ended>
  __device__ void attend(Ended ended) {
    run(ctx_.my_pe(), kHelpIdleNs, ended);
  }

 private:
  enum class Turn { Idle, Stepped, Done };

  // False if the job has failed.
  __device__ bool lock() {
    SpinGuard::Spin spin(guard_, Awaited::Value, ctx_.my_pe());
    while (!try_lock(&lane_.lock)) {
      if (!spin.again()) return false;
    }
    return true;
  }

  // Takes steps until the first thread finds `done`, and then returns true; or until the job fails or none
  // has been possible for `idle_ns`. A timeout names `pe`.
  template <class Done>
  __device__ bool run(int pe, u64 idle_ns, Done done) {
    for (u32 idle_turns = 0;;) {
      SpinGuard::Spin spin(guard_, Awaited::Value, pe);
      const u64 start = clock_ns();
      for (Turn turn = Turn::Idle; turn == Turn::Idle;) {
        turn = take_turn(done);
        if (turn == Turn::Done) return true;
        // Another lane's block may have left, while the peer that this one needs is waiting in that lane.
        // So a launch's blocks take turns to look into the other lanes.
        if (turn == Turn::Idle && ++idle_turns % gridDim.x == 0) {
          const u32 other = (lane_number_ + idle_turns / gridDim.x) % kLanes;
          turn = Progress(handle_, boxes_, other).take_turn([] { return false; });
        }
        const bool goes_on = by_leader<Workers>([&] {
          back_off();  // This gives other blocks their turn.
          return turn == Turn::Stepped ? guard_->cached_ok() : (spin.again() && clock_ns() - start < idle_ns);
        });
        if (!goes_on) return false;
      }
    }
  }

  template <class Done>
  __device__ Turn take_turn(Done done) {
    if (!by_leader<Workers>([&] { return try_lock(&lane_.lock); })) return Turn::Idle;
    const Turn turn = by_leader<Workers>(done) ? Turn::Done : step() ? Turn::Stepped : Turn::Idle;
    Workers::sync();
    if (threadIdx.x == 0) unlock(&lane_.lock);
    return turn;
  }

  __device__ Link& link(int pe) const {
    return *reinterpret_cast<Link*>(boxes_.links + (pe * kLanes + lane_number_) * kLinkBytes);
  }

  // The link that every peer has for this PE.
  __device__ Link& ours() const { return link(ctx_.my_pe()); }

  __device__ char* slot(int sender, u64 piece) const {
    return boxes_.slots + ((sender * kLanes + lane_number_) * kSlots + piece % kSlots) * boxes_.slot_bytes;
  }

  // These loads only hint. The steps acquire what they saw.
  __device__ static bool can_ask(const Link& peer) {
    return peer.asking.first && peer.asked - load(&peer.credited) < kRequests;
  }
  __device__ static bool can_read(const Link& peer) { return load(&peer.requested) > peer.read; }
  __device__ static bool can_send(const Link& peer) {
    return peer.sending.first && peer.sent - load(&peer.released) < kSlots;
  }
  __device__ static bool can_take(const Link& peer) {
    return u16(load(&peer.labels[peer.taken % kSlots])) == label_for(0, peer.taken);
  }

  // Serves the next link that is ready for a step. Returns whether there was one.
  __device__ __noinline__ bool step() {
    __shared__ int nearest;
    const int n = ctx_.n_pes(), first = lane_.next_pe;
    if (threadIdx.x == 0) nearest = n;
    Workers::sync();
    for (int i = threadIdx.x; i < n; i += kThreads) {
      const Link& peer = link((first + i) % n);
      if (can_ask(peer) | can_read(peer) | can_send(peer) | can_take(peer)) atomicMin(&nearest, i);
    }
    Workers::sync();
    if (nearest == n) return false;
    const int pe = (first + nearest) % n;
    const bool sends = by_leader<Workers>([&] {
      lane_.next_pe = (pe + 1) % n;
      ask(pe);
      read_requests(pe);
      return can_send(link(pe));
    });
    if (sends) send_piece(pe);
    if (by_leader<Workers>([&] { return can_take(link(pe)); })) take_piece(pe);
    return true;
  }

  // ---- Moving data

  // An entry's next piece is from `begin` to `end` of its message, and this lane's part ends at `limit`.
  struct Piece {
    u64 begin, end, limit;
  };

  __device__ Piece next_piece(const Entry& entry) const {
    const u64 bytes = entry.message.envelope.bytes, part = (bytes + kLanes * 16 - 1) / (kLanes * 16) * 16;
    const u64 limit = smaller(bytes, (lane_number_ + 1) * part);
    const u64 begin = smaller(bytes, lane_number_ * part) + entry.moved;
    return {begin, smaller(limit, begin + boxes_.slot_bytes), limit};
  }

  __device__ void send_piece(int pe) {
    Link& peer = link(pe);
    const u64 number = peer.sent;
    if (!ctx_.wait_until<Workers>(&peer.released, Cmp::Ge, number + 1 - smaller(number + 1, u64{kSlots})))
      return;
    const Index index = peer.sending.first;
    Entry& entry = table_[index];
    const Piece piece = next_piece(entry);
    const u64 bytes = piece.end - piece.begin, label = label_for(entry.ticket, number);
    u64* const labelled = &ours().labels[number % kSlots];
    char* const there = slot(ctx_.my_pe(), number);
    char* const mapped = ctx_.ptr(there, pe);
    char* const staged = slot(ctx_.n_pes(), 0);
    copy_piece(mapped ? mapped : staged, entry.message.data + piece.begin, bytes);
    if (mapped || !bytes) {
      ctx_.fence<Workers>();
      if (threadIdx.x == 0) ctx_.signal(labelled, label, Signal::Set, pe);
    } else {
      ctx_.put_signal<Workers>(there, staged, bytes, labelled, label, Signal::Set, pe);
    }
    if (threadIdx.x != 0) return;
    ++peer.sent, entry.moved += bytes;
    if (piece.end < piece.limit) return;  // Even an empty part has one piece.
    table_.remove(peer.sending, index);
    complete(index), table_.release(index);
  }

  // A piece for a receive that has been withdrawn is dropped.
  __device__ void take_piece(int pe) {
    Link& peer = link(pe);
    const u64 number = peer.taken, label = load(&peer.labels[number % kSlots]), ticket = label >> 16;
    if (!ctx_.wait_until<Workers>(&peer.labels[number % kSlots], Cmp::Eq, label)) return;
    const Index index = Index(ticket);
    Entry& entry = table_[index];
    const bool wanted = entry.role == Role::AskedReceive && entry.pe == pe && entry.ticket == ticket;
    const Piece piece = wanted ? next_piece(entry) : Piece{};
    copy_piece(entry.message.data + piece.begin, slot(pe, number), piece.end - piece.begin);
    if (threadIdx.x != 0) return;
    ctx_.fence();
    ctx_.signal(&ours().released, 1, Signal::Add, pe);
    ++peer.taken, entry.moved += piece.end - piece.begin;
    if (wanted && piece.end == piece.limit) complete(index), table_.release(index);
  }

  // ---- The books

  __device__ Index add(Role role, int pe, const Message& message, u64 ticket = 0) {
    const Index index = table_.add(role, pe, message, ticket);
    if (!index) lane_.overflowed = true, store(&boxes_.status->overflowed, u64{1});
    return index;
  }

  __device__ void enter(Role role, int pe, const Message& message) {
    const Index index = add(role, pe, message);
    if (!index) return;
    table_.list(index);
    if (!lane_.pending++) tell_host(&boxes_.status->busy[lane_number_], true);
    if (role == Role::Receive) {
      table_.push(link(pe).asking, index);
      ask(pe);
    } else if (const Index request = take_unpaired(Role::Request, pe, message.envelope.key)) {
      pair(index, {table_[request].message.envelope, table_[request].ticket});
      table_.release(request);
    } else {
      table_.push(table_.unpaired(pe, message.envelope.key), index);
    }
  }

  __device__ void complete(Index index) {
    table_.unlist(index);
    if (!--lane_.pending) tell_host(&boxes_.status->busy[lane_number_], false);
    unsigned char* const finished = table_[index].message.finished;
    if (!finished) return;
    fence(FenceScope::System);
    tell_host(finished + lane_number_, true);
  }

  __device__ void end_receive(Index index) {
    if (!index) return;
    Entry& entry = table_[index];
    complete(index);
    if (entry.role == Role::Receive) {
      table_.remove(link(entry.pe).asking, index);
      table_.release(index);
    } else {
      entry.role = Role::Withdrawal, entry.message.envelope.bytes = kWithdrawn;
      table_.push(link(entry.pe).asking, index);
      ask(entry.pe);
    }
  }

  // Writes as many requests as the peer's ring has room for.
  __device__ __noinline__ void ask(int pe) {
    Link& peer = link(pe);
    if (!can_ask(peer)) return;
    const u64 before = peer.asked, credited = load(&peer.credited);
    if (credited && !ctx_.wait_until(&peer.credited, Cmp::Ge, credited)) return;
    for (; peer.asking.first && peer.asked - credited < kRequests; ++peer.asked) {
      const Index index = peer.asking.first;
      Entry& entry = table_[index];
      table_.remove(peer.asking, index);
      if (entry.role == Role::Receive)
        entry.role = Role::AskedReceive, entry.ticket = (peer.asked << 16 | index) % (u64{1} << kTicketBits);
      Request& request = ours().requests[peer.asked % kRequests];
      ctx_.p(&request.envelope.key, entry.message.envelope.key, pe);
      ctx_.p(&request.envelope.bytes, entry.message.envelope.bytes, pe);
      ctx_.p(&request.envelope.dtype, entry.message.envelope.dtype, pe);
      ctx_.p(&request.ticket, entry.ticket, pe);
      if (entry.role == Role::Withdrawal) table_.release(index);
    }
    ctx_.fence();
    ctx_.signal(&ours().requested, peer.asked - before, Signal::Add, pe);
  }

  __device__ void read_requests(int pe) {
    Link& peer = link(pe);
    const u64 requested = load(&peer.requested);
    if (requested == peer.read || !ctx_.wait_until(&peer.requested, Cmp::Ge, requested)) return;
    while (peer.read < requested) {
      const Request& in = peer.requests[peer.read % kRequests];
      accept(pe, {{load(&in.envelope.key), load(&in.envelope.bytes), load(&in.envelope.dtype)},
                  load(&in.ticket)});
      if (++peer.read % (kRequests / 2)) continue;
      ctx_.fence();
      ctx_.signal(&ours().credited, kRequests / 2, Signal::Add, pe);
    }
  }

  __device__ void accept(int pe, const Request& request) {
    Queue& unpaired = table_.unpaired(pe, request.envelope.key);
    if (request.envelope.bytes == kWithdrawn) {
      const Index index = table_.find(unpaired, [&](const Entry& entry) {
        return entry.role == Role::Request && entry.pe == pe && entry.ticket == request.ticket;
      });
      if (index) table_.remove(unpaired, index), table_.release(index);
    } else if (const Index send = take_unpaired(Role::Send, pe, request.envelope.key)) {
      pair(send, request);
    } else if (const Index index = add(Role::Request, pe, {0, request.envelope}, request.ticket)) {
      table_.push(unpaired, index);
    }
  }

  // A key's unpaired entries all have one role, so the oldest tells whether any has this one.
  __device__ Index take_unpaired(Role role, int pe, u64 key) {
    Queue& unpaired = table_.unpaired(pe, key);
    const Index index = table_.find(
        unpaired, [&](const Entry& entry) { return entry.pe == pe && entry.message.envelope.key == key; });
    if (!index || table_[index].role != role) return 0;
    table_.remove(unpaired, index);
    return index;
  }

  // After a disagreement the send stays pending, until the host has failed the job.
  __device__ void pair(Index index, const Request& request) {
    Entry& send = table_[index];
    const Envelope &sent = send.message.envelope, &expected = request.envelope;
    send.ticket = request.ticket;
    if (sent.bytes == expected.bytes && sent.dtype == expected.dtype)
      return table_.push(link(send.pe).sending, index);
    Status& status = *boxes_.status;
    if (lane_number_ || load(&status.mismatched)) return;
    status.pe = send.pe, status.sent = sent, status.expected = expected;
    fence(FenceScope::System);
    store(&status.mismatched, u64{1});
  }

  const DeviceHandle& handle_;
  const Ctx ctx_;
  SpinGuard* const guard_;
  const Mailboxes& boxes_;
  const u32 lane_number_;
  Lane& lane_;
  MessageTable& table_;
};

}  // namespace pyshmem::core
