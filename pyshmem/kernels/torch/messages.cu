// Tagged sends and receives between GPUs, for the PyTorch backend.
//
// A message is cut into a part for each lane. A lane is one block's, and runs the whole protocol by itself:
//
//   1. A receive writes a request into its sender's memory.
//   2. The sender pairs its oldest send for that key with the oldest such request.
//   3. It streams the part through slots in the receiver's memory, which the receiver empties and releases.
//
// Only what has been asked for is sent, so a slot can always be emptied, and no message holds up another. A
// lane's pending messages are in a table, and any launch takes steps for all of them. Thread i looks after
// entry i.
#include <pyshmem/device.cuh>

using namespace pyshmem;
using namespace pyshmem::core;

namespace {

// _gpu_messages.py has these too.
constexpr u32 kLanes = 8, kEntries = 256, kSlots = 2;
constexpr u64 kLaneBytes = 20 << 10, kLinkBytes = 9 << 10;
enum class Action : int { Post, Wait, Help };

constexpr u64 kHelpIdleNs = 300'000, kHelpNs = 2'000'000;
constexpr u32 kNone = ~0u;
constexpr u64 kNever = ~u64{0};

struct Envelope {
  u64 key, bytes, dtype;
};

struct Message {
  u64 number;
  Envelope envelope;
  char* data;
  unsigned char* finished;  // in host memory, a byte for each lane; null in a graph
  u64 pe, is_send;
};

enum class State : unsigned char { Free, Receiving, Unpaired, Sending, Refused };

struct Entry {
  u64 number, age;
  Envelope envelope;
  char* data;
  unsigned char* finished;
  u64 moved;  // bytes of this lane's part
  u64 seen;   // how many requests an unpaired send has searched
  u16 pe;
  u16 partner;  // the entry of a send's receive
  State state;
};

struct Lane {
  u32 lock;
  u64 posted;
  Entry entries[kEntries - 1];
};

struct Request {
  Envelope envelope;
  u64 age;  // 0: none
};

// What a lane has for one peer.
struct Link {
  // The peer writes these.
  Request requests[kEntries];  // by its entry
  u64 requested;               // how many it has made
  u64 filled[kSlots];  // the number of the slot's piece, times kEntries, plus the entry that it is for
  u64 released;        // how many of our pieces it has taken
  // These are our own counts.
  u64 asked, sent, taken;
};

static_assert(sizeof(Lane) <= kLaneBytes && sizeof(Link) <= kLinkBytes);

struct Mismatch {
  u64 found, pe;
  Envelope sent, expected;
};

struct Mailboxes {
  char *lanes, *links;
  char* slots;  // for each sender and lane; after them, each lane's own, from which a NIC can read
  u64 slot_bytes;
  Mismatch* mismatch;  // in host memory
};

// Returns to every thread the thread with the least age, or kNone if all pass kNever.
__device__ u32 oldest(u64 age) {
  __shared__ unsigned long long least;
  __syncthreads();
  if (threadIdx.x == 0) least = kNever;
  __syncthreads();
  if (age != kNever) atomicMin(&least, age * kEntries + threadIdx.x);
  __syncthreads();
  return least == kNever ? kNone : least % kEntries;
}

__device__ void copy_piece(char* to, const char* from, u64 bytes) {
  const u64 bits = reinterpret_cast<u64>(to) | reinterpret_cast<u64>(from) | 16;
  const u32 align = bits & -bits;
  const u64 most = bytes / align * align;
  copy(align, to, from, most, threadIdx.x, blockDim.x);
  if (most + threadIdx.x < bytes) to[most + threadIdx.x] = __ldcg(from + most + threadIdx.x);
  __syncthreads();
}

// The whole block makes each call.
class Progress {
 public:
  __device__ Progress(const DeviceHandle& handle, const Mailboxes& boxes)
      : ctx_(handle),
        guard_(&handle.state->guard),
        boxes_(boxes),
        lane_(*reinterpret_cast<Lane*>(boxes.lanes + blockIdx.x * kLaneBytes)) {}

  // Waits only if the table is full.
  __device__ void post(const Message& message) {
    run(int(message.pe), kNever, [&] {
      const u32 index = oldest(has_entry() && own().state == State::Free ? 0 : kNever);
      if (threadIdx.x == index) enter(message);
      return index != kNone;
    });
  }

  __device__ void wait(u64 number) {
    run(ctx_.my_pe(), kNever, [&] { return !__syncthreads_or(is_pending() && own().number == number); });
  }

  // It ends soon, so that nothing which waits for running kernels can wait for a peer.
  __device__ void help() {
    const u64 start = clock_ns();
    run(ctx_.my_pe(), kHelpIdleNs,
        [&] { return !__syncthreads_or(is_pending()) || __syncthreads_or(clock_ns() - start > kHelpNs); });
  }

 private:
  // Takes steps until `done`, or until the job fails or none has been possible for `idle_ns`.
  template <class Done>
  __device__ void run(int pe, u64 idle_ns, Done done) {
    for (;;) {
      SpinGuard::Spin spin(guard_, Awaited::Value, pe);
      const u64 start = clock_ns();
      for (bool stepped = false; !stepped;) {
        // Launches on other streams use the lane too.
        if (by_leader<Block>([&] { return try_lock(&lane_.lock); })) {
          const bool finished = done();
          stepped = !finished && step();
          __syncthreads();
          if (threadIdx.x == 0) unlock(&lane_.lock);
          if (finished) return;
        }
        const bool goes_on = by_leader<Block>([&] {
          back_off();  // This gives those launches their turn.
          return stepped ? guard_->cached_ok() : (spin.again() && clock_ns() - start < idle_ns);
        });
        if (!goes_on) return;
      }
    }
  }

  __device__ bool has_entry() const { return threadIdx.x < kEntries - 1; }
  __device__ Entry& own() const { return lane_.entries[threadIdx.x]; }
  __device__ bool is_pending() const { return has_entry() && own().state != State::Free; }

  __device__ Link& link(int pe) const {
    return *reinterpret_cast<Link*>(boxes_.links + (pe * kLanes + blockIdx.x) * kLinkBytes);
  }

  __device__ char* slot(int sender, u64 piece) const {
    return boxes_.slots + ((sender * kLanes + blockIdx.x) * kSlots + piece % kSlots) * boxes_.slot_bytes;
  }

  // The entry's next piece is from `begin` to `end` of its message, and this lane's part ends at `limit`.
  struct Piece {
    u64 begin, end, limit;
  };

  __device__ Piece next_piece(const Entry& entry) const {
    const u64 bytes = entry.envelope.bytes, part = (bytes + kLanes * 16 - 1) / (kLanes * 16) * 16;
    const u64 limit = smaller(bytes, (blockIdx.x + 1) * part);
    const u64 begin = smaller(bytes, blockIdx.x * part) + entry.moved;
    return {begin, smaller(limit, begin + boxes_.slot_bytes), limit};
  }

  // One thread.
  __device__ void enter(const Message& message) {
    const int pe = int(message.pe);
    const State state = message.is_send ? State::Unpaired : State::Receiving;
    own() = {
        message.number, ++lane_.posted, message.envelope, message.data, message.finished, 0, 0, u16(pe), 0,
        state};
    if (message.is_send) return;
    Link& there = link(ctx_.my_pe());
    Request& request = there.requests[threadIdx.x];
    const u64 age = ++link(pe).asked;
    ctx_.p(&request.envelope.key, message.envelope.key, pe);
    ctx_.p(&request.envelope.bytes, message.envelope.bytes, pe);
    ctx_.p(&request.envelope.dtype, message.envelope.dtype, pe);
    ctx_.p(&request.age, age, pe);
    ctx_.fence();
    ctx_.signal(&there.requested, 1, Signal::Add, pe);
  }

  // Takes one step for the oldest message that can. Returns whether there was one.
  __device__ bool step() {
    const u32 index = oldest(is_pending() && is_ready(own()) ? own().age : kNever);
    if (index == kNone) return false;
    const Entry entry = lane_.entries[index];
    if (entry.state == State::Unpaired) pair(index, entry);
    if (entry.state == State::Sending) send(index, entry);
    if (entry.state == State::Receiving) receive(index, entry);
    return true;
  }

  // These loads only hint. The step acquires what they saw.
  __device__ bool is_ready(const Entry& entry) const {
    const Link& peer = link(entry.pe);
    if (entry.state == State::Unpaired) return load(&peer.requested) > entry.seen;
    if (entry.state == State::Sending) return load(&peer.released) + kSlots > peer.sent;
    return entry.state == State::Receiving &&
           load(&peer.filled[peer.taken % kSlots]) == (peer.taken + 1) * kEntries + threadIdx.x;
  }

  __device__ void pair(u32 index, const Entry& entry) {
    __shared__ u64 requested;
    Link& peer = link(entry.pe);
    if (threadIdx.x == 0) requested = load(&peer.requested);
    __syncthreads();
    if (!ctx_.wait_until<Block>(&peer.requested, Cmp::Ge, requested)) return;

    // A later request may be only partly written.
    const Request* const mine = &peer.requests[threadIdx.x];
    const u64 age = load(&mine->age), key = entry.envelope.key;
    const u32 partner = oldest(age && age <= requested && load(&mine->envelope.key) == key ? age : kNever);
    // An older send may have searched just before the request came.
    const bool rivals =
        has_entry() && own().state == State::Unpaired && own().pe == entry.pe && own().envelope.key == key;
    const u32 sender = oldest(rivals ? own().age : kNever);
    if (partner == kNone) {
      if (threadIdx.x == index) own().seen = requested;
    } else if (threadIdx.x == sender) {
      accept(peer.requests[partner], partner);
    }
  }

  // One thread. After a disagreement the message stays pending, until the host has failed the job.
  __device__ void accept(Request& request, u32 partner) {
    const Envelope sent = own().envelope,
                   expected{sent.key, load(&request.envelope.bytes), load(&request.envelope.dtype)};
    const bool agree = sent.bytes == expected.bytes && sent.dtype == expected.dtype;
    store(&request.age, u64{0});
    fence(FenceScope::System);  // The peer writes the request again once it has the data.
    own().partner = partner;
    own().state = agree ? State::Sending : State::Refused;
    if (agree || blockIdx.x || load(&boxes_.mismatch->found)) return;
    *boxes_.mismatch = {0, own().pe, sent, expected};
    fence(FenceScope::System);
    store(&boxes_.mismatch->found, u64{1});
  }

  __device__ void send(u32 index, const Entry& entry) {
    const int pe = entry.pe, me = ctx_.my_pe();
    const u64 number = link(pe).sent;
    if (!ctx_.wait_until<Block>(&link(pe).released, Cmp::Ge, number + 1 - smaller(number + 1, u64{kSlots})))
      return;
    const Piece piece = next_piece(entry);
    const u64 bytes = piece.end - piece.begin, label = (number + 1) * kEntries + entry.partner;
    u64* const filled = &link(me).filled[number % kSlots];
    char* const mapped = ctx_.ptr(slot(me, number), pe);
    char* const staged = slot(ctx_.n_pes(), 0);
    copy_piece(mapped ? mapped : staged, entry.data + piece.begin, bytes);
    if (mapped || !bytes) {
      ctx_.fence<Block>();
      if (threadIdx.x == 0) ctx_.signal(filled, label, Signal::Set, pe);
    } else {
      ctx_.put_signal<Block>(slot(me, number), staged, bytes, filled, label, Signal::Set, pe);
    }
    if (threadIdx.x == index) ++link(pe).sent, advance(piece);
  }

  __device__ void receive(u32 index, const Entry& entry) {
    const int pe = entry.pe;
    const u64 number = link(pe).taken;
    if (!ctx_.wait_until<Block>(&link(pe).filled[number % kSlots], Cmp::Ge, (number + 1) * kEntries)) return;
    const Piece piece = next_piece(entry);
    copy_piece(entry.data + piece.begin, slot(pe, number), piece.end - piece.begin);
    if (threadIdx.x != index) return;
    ctx_.fence();
    ctx_.signal(&link(ctx_.my_pe()).released, 1, Signal::Add, pe);
    ++link(pe).taken, advance(piece);
  }

  // One thread. Even an empty part has one piece.
  __device__ void advance(const Piece& piece) {
    own().moved += piece.end - piece.begin;
    if (piece.end < piece.limit) return;
    own().state = State::Free;
    if (!own().finished) return;
    fence(FenceScope::System);
    *static_cast<volatile unsigned char*>(own().finished + blockIdx.x) = 1;
  }

  const Ctx ctx_;
  SpinGuard* const guard_;
  const Mailboxes& boxes_;
  Lane& lane_;
};

}  // namespace

extern "C" __global__ void __launch_bounds__(kEntries, 1)
    messages(DeviceHandle handle, const __grid_constant__ Mailboxes boxes, Action action,
             const __grid_constant__ Message message) {
  Progress progress(handle, boxes);
  if (action == Action::Post) progress.post(message);
  if (action == Action::Wait) progress.wait(message.number);
  if (action == Action::Help) progress.help();
}
