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
#include "torch/message_table.cuh"

using namespace pyshmem;
using namespace pyshmem::core;

namespace {

// _gpu_mailboxes.py has these too.
constexpr u32 kLanes = 8, kThreads = 256, kSlots = 2;
constexpr u64 kLaneBytes = 2340 << 10, kLinkBytes = 4352;
enum class Action : int { Send, Receive, Withdraw, Mark, Wait, Help, Attend };

constexpr u32 kRequests = 128;  // in a ring
constexpr u64 kHelpIdleNs = 300'000, kHelpNs = 2'000'000, kMarkNs = 100'000'000;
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

struct Call {
  Mailboxes boxes;
  Action action;
  int pe;
  Envelope envelope;
  char* data;
  unsigned char* finished;
};

__device__ void copy_piece(char* to, const char* from, u64 bytes) {
  const u64 bits = reinterpret_cast<u64>(to) | reinterpret_cast<u64>(from) | 16;
  const u32 align = bits & -bits;
  const u64 most = bytes / align * align;
  copy(align, to, from, most, threadIdx.x, blockDim.x);
  if (most + threadIdx.x < bytes) to[most + threadIdx.x] = __ldcg(from + most + threadIdx.x);
  __syncthreads();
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
        lane_(*reinterpret_cast<Lane*>(boxes.lanes + lane * kLaneBytes)),
        table_(lane_.table) {}

  // One thread makes these three calls, and the whole block the others.
  __device__ void post(Role role, int pe, const Message& message) {
    if (lock()) enter(role, pe, message), unlock(&lane_.lock);
  }

  __device__ void withdraw(u64 number) {
    if (lock()) end_receive(table_.listed(number)), unlock(&lane_.lock);
  }

  __device__ void mark(const Message& message) {
    if (lock()) toggle_mark(message), unlock(&lane_.lock);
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

  // Lasts until the mark that follows a launch. The deadline is that launch's, whose error says more.
  // The host launches the mark after this, and cannot while another of its threads waits for all kernels.
  __device__ void attend(const Message& message) {
    const u64 start = clock_ns();
    const auto done = [&] {
      const bool abandoned = clock_ns() - start > kMarkNs && load(&boxes_.status->marked) < message.number;
      if (!abandoned && !table_.listed(message.number)) return false;
      return toggle_mark(message), true;
    };
    while (!run(ctx_.my_pe(), kHelpIdleNs, done) && by_leader<Block>([&] { return guard_->ok(); })) {
    }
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
        const bool goes_on = by_leader<Block>([&] {
          back_off();  // This gives other blocks their turn.
          return turn == Turn::Stepped ? guard_->cached_ok() : (spin.again() && clock_ns() - start < idle_ns);
        });
        if (!goes_on) return false;
      }
    }
  }

  template <class Done>
  __device__ Turn take_turn(Done done) {
    if (!by_leader<Block>([&] { return try_lock(&lane_.lock); })) return Turn::Idle;
    const Turn turn = by_leader<Block>(done) ? Turn::Done : step() ? Turn::Stepped : Turn::Idle;
    __syncthreads();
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
    __syncthreads();
    for (int i = threadIdx.x; i < n; i += kThreads) {
      const Link& peer = link((first + i) % n);
      if (can_ask(peer) | can_read(peer) | can_send(peer) | can_take(peer)) atomicMin(&nearest, i);
    }
    __syncthreads();
    if (nearest == n) return false;
    const int pe = (first + nearest) % n;
    const bool sends = by_leader<Block>([&] {
      lane_.next_pe = (pe + 1) % n;
      ask(pe);
      read_requests(pe);
      return can_send(link(pe));
    });
    if (sends) send_piece(pe);
    if (by_leader<Block>([&] { return can_take(link(pe)); })) take_piece(pe);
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
    if (!ctx_.wait_until<Block>(&peer.released, Cmp::Ge, number + 1 - smaller(number + 1, u64{kSlots})))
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
      ctx_.fence<Block>();
      if (threadIdx.x == 0) ctx_.signal(labelled, label, Signal::Set, pe);
    } else {
      ctx_.put_signal<Block>(there, staged, bytes, labelled, label, Signal::Set, pe);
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
    if (!ctx_.wait_until<Block>(&peer.labels[number % kSlots], Cmp::Eq, label)) return;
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

  // Of a mark and the launch that attends it, the first to end makes the entry and the second removes it.
  __device__ void toggle_mark(const Message& message) {
    if (const Index index = table_.listed(message.number)) return table_.unlist(index), table_.release(index);
    if (const Index index = add(Role::Mark, ctx_.my_pe(), message)) table_.list(index);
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

}  // namespace

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    messages(const __grid_constant__ DeviceHandle handle, const __grid_constant__ Call call, u64 number) {
  const Action action = call.action;
  const int pe = call.pe;
  const Message message{number, call.envelope, call.data, call.finished};
  Progress progress(handle, call.boxes, blockIdx.x);
  if (action == Action::Wait) return progress.wait(pe, message.number);
  if (action == Action::Help) return progress.help();
  if (action == Action::Attend) return progress.attend(message);
  if (threadIdx.x != 0) return;
  if (action == Action::Mark) return progress.mark(message);
  if (action == Action::Withdraw) return progress.withdraw(message.number);
  progress.post(action == Action::Send ? Role::Send : Role::Receive, pe, message);
}
