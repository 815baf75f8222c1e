// Hopper's tensor memory accelerator, which copies tiles to and from shared memory, and the barriers that
// pace it.
#pragma once

__device__ inline unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// A phase ends once the expected threads and bytes have arrived.
class Barrier {
 public:
  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  __device__ void expect(int bytes) {
    asm volatile("mbarrier.expect_tx.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }

  __device__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }

  // Waits for the end of a phase with this parity. On a new barrier, an odd phase has just ended.
  __device__ void wait(unsigned parity) {
    asm volatile(
        "{ .reg .pred ended;\n"
        "again: mbarrier.try_wait.parity.shared.b64 ended, [%0], %1;\n"
        "@!ended bra again; }" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }

 private:
  unsigned long state_;
};

// Orders this thread's writes to shared memory before the accelerator's accesses.
__device__ inline void fence_for_tma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Starts to fill `to`. The caller has yet to arrive at the barrier.
template <class Array>
__device__ inline void load_bytes(Array& to, const void* from, Barrier& loaded) {
  loaded.expect(sizeof to);
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               :
               : "r"(shared_address(&to)), "l"(from), "n"(sizeof to), "r"(shared_address(&loaded))
               : "memory");
}

// Starts to add an array of floats to global memory, atomically.
template <class Array>
__device__ inline void add_floats(float* to, const Array& from) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;"
               :
               : "l"(to), "r"(shared_address(&from)), "n"(sizeof from)
               : "memory");
  asm volatile("cp.async.bulk.commit_group;");
}

// Waits until the accelerator has read all that this thread has given it to store or to add.
__device__ inline void await_reads() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// Where a tile starts.
struct Corner {
  int entry, token, head;
};

// A CUtensorMap of [entries, tokens, heads, width]. Loads past its edges give zeros, and stores do nothing.
struct alignas(64) TensorMap {
  char opaque[128];
};

// Rows of 16-bit elements, cut into panels of 64 columns. Within a panel, the 16-byte pieces of a row are
// permuted by the row's low bits, which spreads a column over the banks.
template <int kRows, int kColumns>
struct alignas(1024) Tile {
  static constexpr int kPanelColumns = 64, kRowBytes = 128, kPanelBytes = kRows * kRowBytes;

  char panels[kColumns / kPanelColumns][kPanelBytes];

  // Of the piece that starts at `column`.
  __device__ static constexpr int offset(int row, int column) {
    return column / kPanelColumns * kPanelBytes + row * kRowBytes + (column / 8 ^ row) % 8 * 16;
  }

  __device__ unsigned short& at(int row, int column) {
    return reinterpret_cast<unsigned short*>(panels[0] + offset(row, column))[column % 8];
  }

  // A warp writes 16 x 16 elements, which it holds as pairs in the order of wgmma's accumulators.
  __device__ void write(int row, int column, const unsigned (&pairs)[4]) {
    const int lane = threadIdx.x % 32;
    const unsigned address = shared_address(this) + offset(row + lane % 16, column + lane / 16 * 8);
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
                 "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
                 : "memory");
  }

  template <int kWidth = kColumns>
  __device__ void load(const TensorMap& map, Corner at, Barrier& loaded) {
    loaded.arrive_expecting(kWidth / kPanelColumns * kPanelBytes);
#pragma unroll
    for (int panel = 0; panel < kWidth / kPanelColumns; ++panel) {
      asm volatile(
          "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
          " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(shared_address(panels[panel])),
          "l"(&map), "r"(panel * kPanelColumns), "r"(at.head), "r"(at.token), "r"(at.entry),
          "r"(shared_address(&loaded))
          : "memory");
    }
  }

  // The tile is in use until `await_reads`.
  template <int kWidth = kColumns>
  __device__ void store(const TensorMap& map, Corner at) const {
#pragma unroll
    for (int panel = 0; panel < kWidth / kPanelColumns; ++panel) {
      asm volatile(
          "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];" ::"l"(&map),
          "r"(panel * kPanelColumns), "r"(at.head), "r"(at.token), "r"(at.entry),
          "r"(shared_address(panels[panel]))
          : "memory");
    }
    asm volatile("cp.async.bulk.commit_group;");
  }
};

// The barriers of a ring of buffers. Its users count the buffers that they have been through.
template <int kSlots>
struct Ring {
  Barrier filled[kSlots], freed[kSlots];

  __device__ void init(int readers, int writers = 1) {
    for (int slot = 0; slot < kSlots; ++slot) filled[slot].init(writers), freed[slot].init(readers);
  }

  __device__ int await_free(unsigned count) {
    freed[count % kSlots].wait(~(count / kSlots) & 1);
    return count % kSlots;
  }

  __device__ int await_filled(unsigned count) {
    filled[count % kSlots].wait(count / kSlots & 1);
    return count % kSlots;
  }

  __device__ void release(unsigned count) { freed[count % kSlots].arrive(); }
};
