// Seeded traffic through the executor and the GPU copier, on a simulated driver, against a model that takes
// the requests one by one. Arguments: the kind of driver, and the number of rounds.
#include <pyshmem/detail/mlx5/verbs.h>

#include <numeric>
#include <string>

#include "csrc/engine/executor.h"
#include "csrc/engine/loopback.h"
#include "simulated_gpu.h"
#include "single_pe.h"

using namespace pyshmem;
using namespace pyshmem::core;
namespace gpu = simulated_gpu;

namespace {

constexpr u64 kGpuBytes = 6 << 20, kHostBytes = 64 << 10;
constexpr u32 kDepth = 1024, kGpuKey = 0x80000000 + kMaxChunks, kHostKey = 0x80000000;

using gpu::random_bits;

// The GPU's heap, and then the host's.
std::vector<char> memory(kGpuBytes + kHostBytes);
Regions regions(1);
SinglePe pe(20'000'000'000);

KeyedAddress keyed(u64 offset) {
  return {reinterpret_cast<u64>(&memory[offset]), offset < kGpuBytes ? kGpuKey : kHostKey};
}
u64 word_at(u64 offset) { return bit_cast<u64>(*reinterpret_cast<char (*)[8]>(&memory[offset])); }

// A PE's engine. It runs on the test's thread, whenever a post or a quiet waits.
struct Sender final : Progress {
  Sender() { loopback.serve_gpu(0); }

  void make_progress(WaitContext& waiter) override {
    for (Sender* sender : all) sender->executor.serve(waiter);
    for (u64 steps = random_bits() % 400; steps; --steps) gpu::step(), after_step();
  }

  void post(const Wqe& wqe, u32 flags) { EXPECT(queue.ring.post(&waiter, wqe, flags).ok); }
  void quiet() { EXPECT(queue.ring.quiet(&waiter)); }

  static inline std::vector<Sender*> all;
  static inline std::function<void()> after_step = [] {};

  Loopback loopback{regions};
  OwnedRing queue{kDepth, kDepth, 0x100, 65000};
  Executor executor{queue.ring.memory, 65000, 0, regions, loopback};
  WaitContext waiter{"a test", pe.health, this};
};

// Transfers of all shapes, and atomics, crowded into a `window` of each heap so that they overlap.
void overlapping(Sender& sender, u64 window) {
  constexpr u32 kCount = 600;
  std::vector<char> model = memory;
  std::vector<u64> olds(kCount), expected(kCount);
  const auto place = [&](u64 span, u64 alignment) {
    const bool on_host = span <= kHostBytes / 2 && random_bits() % 12 == 0;
    const u64 room = std::min(window, (on_host ? kHostBytes : kGpuBytes) - span);
    return (on_host ? kGpuBytes : 0) + random_bits() % room / alignment * alignment;
  };
  const u64 fence_odds = 1 + random_bits() % 200;
  for (u32 i = 0; i < kCount; ++i) {
    const u32 flags = (random_bits() % 8 ? kDefer : 0u) | (random_bits() % fence_odds ? 0u : kFence) |
                      (random_bits() % 16 ? 0u : kSignal);
    if (random_bits() % 4 == 0) {
      const u32 width = random_bits() % 2 ? 4 : 8;
      const u64 at = place(width, width), addend = random_bits() >> random_bits() % 64;
      Wqe wqe =
          Wqe::typed_atomic(keyed(at), {Atomic::Add, width == 4 ? Word::Uint32 : Word::Uint64, addend, 0});
      wqe.set_result_address({reinterpret_cast<u64>(&olds[i]), kProcessKey});
      std::memcpy(&expected[i], &model[at], width);
      const u64 sum = expected[i] + addend;
      std::memcpy(&model[at], &sum, width);
      sender.post(wqe, flags | kHasResultAddress);
      continue;
    }
    constexpr u32 kSizes[] = {1, 2, 3, 4, 8, 8, 8, 16, 24, 100, 512, 5000, 40'000};
    const u32 run = random_bits() % 400 ? kSizes[random_bits() % std::size(kSizes)] : 2'500'000;
    Strides strides{};
    u32 bytes = run;
    if (run < 1000 && random_bits() % 4 == 0) {
      const u32 rows = 1 + random_bits() % 9, pitch = run * (1 + random_bits() % 3);
      strides = {run, rows, pitch, pitch * u32(rows + random_bits() % 2) + (random_bits() % 2 ? 0 : run)};
      bytes *= 1 + random_bits() % 40;
    }
    const u64 span = strides.span(bytes), alignment = random_bits() % 4 ? 8 : 1;
    const u64 remote = place(span, alignment), local = place(bytes, alignment);
    if (local < remote + span && remote < local + bytes) continue;
    const bool writes = random_bits() % 3;
    for (u64 k = 0; k < bytes; k += run) {
      char *there = &model[remote + strides.offset(k)], *here = &model[local + k];
      std::memcpy(writes ? there : here, writes ? here : there, run);
    }
    sender.post(strides.run ? Wqe::strided(writes, keyed(remote), strides, keyed(local), bytes)
                            : Wqe::with_data_segment(writes ? Opcode::Write : Opcode::Read, keyed(remote),
                                                     keyed(local), bytes),
                flags);
  }
  sender.quiet();
  EXPECT(memory == model && olds == expected);
}

// A matrix's tiles in any order, with additions among them. They take a few calls of the driver, unless one
// more request lies across them, and must keep its place.
void tiled(Sender& sender, bool writes, bool flat, bool crossed) {
  constexpr u32 kRun = 256, kRows = 4, kTileBytes = kRun * kRows, kColumns = 4, kTiles = 400;
  constexpr u64 kMatrix = 8 * kTileBytes, kPacked = 512 << 10, kCounter = 1 << 20;
  const Strides strides = flat ? Strides{} : Strides{kRun, kRows, kColumns * kRun, 0};
  std::ranges::generate(std::span(reinterpret_cast<u64*>(memory.data()), kCounter / 8),
                        std::ref(random_bits));
  std::vector<char> model = memory;
  const auto transfer = [&](u64 remote, u64 local) {
    for (u64 k = 0; k < kTileBytes; k += kRun) {
      char *there = &model[remote + strides.offset(k)], *here = &model[local + k];
      std::memcpy(writes ? there : here, writes ? here : there, kRun);
    }
    const Opcode opcode = writes ? Opcode::Write : Opcode::Read;
    sender.post(flat ? Wqe::with_data_segment(opcode, keyed(remote), keyed(local), kTileBytes)
                     : Wqe::strided(writes, keyed(remote), strides, keyed(local), kTileBytes),
                kDefer);
  };
  const auto add = [&](u64 word) {
    ++*reinterpret_cast<u64*>(&model[word]);
    sender.post(Wqe::fetch_add(keyed(word), 1), kDefer);
  };
  std::vector<u64> tiles(kTiles);
  std::iota(tiles.begin(), tiles.end(), 0);
  std::ranges::shuffle(tiles, random_bits);

  const u64 calls = gpu::calls;
  for (u64 i = 0; i < kTiles; ++i) {
    const u64 tile = tiles[i], band = tile / kColumns * kColumns * kTileBytes;
    transfer(kMatrix + band + tile % kColumns * (flat ? kTileBytes : kRun), kPacked + tile * kTileBytes);
    if (i % 10 == 9) add(kCounter);
    if (!crossed || i != kTiles / 2) continue;
    const u64 step = random_bits() % 2 ? 8 : kRun,
              within = random_bits() % (kTiles * kTileBytes / step) * step;
    switch (random_bits() % 5) {
      case 0:
        transfer(kMatrix + within, kPacked + kTiles * kTileBytes);
        break;
      case 1:
        transfer(0, kPacked + within);
        break;
      case 2:
        transfer(0, kMatrix + within);
        break;
      default:
        add((random_bits() % 2 ? kMatrix : kPacked) + within);
    }
  }
  sender.quiet();
  EXPECT(memory == model && (crossed || gpu::calls - calls < kTiles / 4));
}

// Groups of scattered puts, each followed by a fenced flag or signal. None may be seen before its group.
void announced(Sender& sender, u64 round) {
  constexpr u64 kPuts = 800, kSlot = 256, kSource = kPuts * kSlot, kCounter = kSource + kSlot;
  const u64 group = 1 + random_bits() % 100, bytes = random_bits() % 2 ? 8 : kSlot,
            flag = random_bits() % 4 ? kCounter : kGpuBytes;
  std::vector<u64> slots(kPuts);
  std::iota(slots.begin(), slots.end(), 0);
  std::ranges::shuffle(slots, random_bits);
  std::memset(memory.data(), 0, kCounter + 8);
  std::memset(&memory[flag], 0, 8);
  std::memset(&memory[kSource], 1 + round % 255, kSlot);

  u64 verified = 0;
  Sender::after_step = [&] {
    for (; verified < word_at(flag) * group; ++verified)
      EXPECT(std::memcmp(&memory[slots[verified] * kSlot], &memory[kSource], bytes) == 0);
  };
  for (u64 i = 1; i <= kPuts; ++i) {
    sender.post(Wqe::write(keyed(slots[i - 1] * kSlot), keyed(kSource), bytes), kDefer);
    const u64 groups = i / group;
    if (i % group) continue;
    const Wqe ways[] = {Wqe::fetch_add(keyed(flag), 1), Wqe::write_inline(keyed(flag), &groups, 8),
                        atomic_wqe(keyed(flag), signal_call(Signal::Set, groups))};
    sender.post(ways[random_bits() % std::size(ways)], kFence);
  }
  sender.quiet();
  EXPECT(verified == kPuts / group * group);
  Sender::after_step = [] {};
}

// The peer copies a word the moment it lands. A fenced read of the copy must therefore find the new value.
void echoed(Sender& sender) {
  constexpr u64 kWord = 0, kEcho = 4096;
  Sender::after_step = [] { std::memcpy(&memory[kEcho], &memory[kWord], 8); };
  for (u64 value = 1; value <= 20; ++value) {
    u64 found = 0;
    sender.post(Wqe::write_inline(keyed(kWord), &value, 8), kDefer);
    sender.post(
        Wqe::with_data_segment(Opcode::Read, keyed(kEcho), {reinterpret_cast<u64>(&found), kProcessKey}, 8),
        kFence);
    sender.quiet();
    EXPECT(found == value);
  }
  Sender::after_step = [] {};
}

// Two engines add to the same words, and take a few calls of the driver for hundreds of them.
void contended(Sender& one, Sender& other) {
  constexpr u64 kAdds = 3000, kWords = 500;
  std::memset(memory.data(), 0, kWords * 64);
  std::vector<u64> counts(kWords);
  const u64 calls = gpu::calls;
  for (u64 i = 0; i < kAdds; ++i) {
    const u64 word = random_bits() % kWords;
    ++counts[word];
    (i % 2 ? one : other).post(Wqe::fetch_add(keyed(word * 64), 1), 0);
  }
  one.quiet(), other.quiet();
  for (u64 word = 0; word < kWords; ++word) EXPECT(word_at(word * 64) == counts[word]);
  EXPECT(!cuda::cuMemcpyBatchAsync_v2.unchecked || gpu::calls - calls < kAdds / 10);
}

// Additions to words a few apart take one download for many, and leave alone what is stored between them.
void neighbouring(Sender& sender) {
  constexpr u64 kAdds = 600;
  std::vector<u64> places(kAdds), expected(kAdds);
  for (u64 i = 0, at = 0; i < kAdds; ++i) {
    places[i] = at += 16 + 8 * (random_bits() % 300);
    expected[i] = word_at(at) + i;
  }
  u64 stores = 0;
  const u64 between = places[kAdds / 2] + 8, downloads = gpu::downloads;
  std::memset(&memory[between], 0, 8);
  Sender::after_step = [&] {
    EXPECT(word_at(between) == stores++);
    std::memcpy(&memory[between], &stores, 8);
  };
  for (u64 i = 0; i < kAdds; ++i) sender.post(Wqe::fetch_add(keyed(places[i]), i), kDefer);
  sender.quiet();
  Sender::after_step = [] {};
  for (u64 i = 0; i < kAdds; ++i) EXPECT(word_at(places[i]) == expected[i]);
  EXPECT(gpu::downloads > downloads && gpu::downloads - downloads < kAdds / 20);
}

// One engine sets a word while the other is between reading it and writing back a sum. That sum must not
// bring back the earlier setting.
void set_under_additions(Sender& setter, Sender& adder) {
  constexpr u64 kShift = 32;
  std::memset(memory.data(), 0, 8);
  for (u64 setting = 1; setting <= 10; ++setting) {
    adder.post(Wqe::fetch_add(keyed(0), 1), 0);
    adder.executor.serve(adder.waiter);
    for (int steps = 0; steps < 200; ++steps) gpu::step();
    setter.post(atomic_wqe(keyed(0), signal_call(Signal::Set, setting << kShift)), kFence);
    for (int steps = 0; steps < 200; ++steps) setter.executor.serve(setter.waiter), gpu::step();
    setter.quiet(), adder.quiet();
    EXPECT(word_at(0) == setting << kShift);
  }
}

// One slab of a long put comes down while another goes up.
void pipelined(Sender& sender) {
  constexpr u32 kBytes = kGpuBytes / 2;
  gpu::max_busy_streams = 0;
  for (int i = 0; i < 4; ++i) sender.post(Wqe::write(keyed(kBytes), keyed(0), kBytes), kDefer);
  sender.quiet();
  EXPECT(gpu::max_busy_streams > 1 && std::memcmp(&memory[0], &memory[kBytes], kBytes) == 0);
}

// What follows a refused request moves nothing, although earlier batches are still on their way.
void refused(Sender& sender) {
  const std::vector<char> before = memory;
  const u64 zero = 0;
  for (u64 i = 0; i < 900; ++i) {
    const KeyedAddress target =
        i == 400 ? KeyedAddress{keyed(0).address, kGpuKey + Regions::kSlots} : keyed(64 * i);
    sender.post(Wqe::write_inline(target, &zero, 8), 0);
  }
  EXPECT(!sender.queue.ring.quiet(&sender.waiter));
  EXPECT(word_at(64 * 399) == 0 &&
         std::equal(before.begin() + 64 * 400, before.end(), memory.begin() + 64 * 400));
}

}  // namespace

int main(int count, char** arguments) {
  EXPECT(count == 3);
  const std::string driver = arguments[1];
  gpu::install(driver == "mps", driver != "no-batches");
  regions.add(0, {keyed(0).address, kGpuBytes, &memory[0], true, kGpuKey});
  regions.add(0, {keyed(kGpuBytes).address, kHostBytes, &memory[kGpuBytes], false, kHostKey});
  Sender one, other;
  Sender::all = {&one, &other};
  const auto scramble = [] {
    std::ranges::generate(std::span(reinterpret_cast<u64*>(memory.data()), memory.size() / 8),
                          std::ref(random_bits));
  };

  for (u64 round = 0; round < std::stoull(arguments[2]); ++round) {
    scramble();
    overlapping(one, u64{256} << round % 4 * 5);
    for (int kind = 0; kind < 12; ++kind) tiled(one, kind & 1, kind & 2, kind >= 4);
    announced(one, round);
    announced(one, round + 1);
    echoed(one);
    contended(one, other);
    neighbouring(one);
    set_under_additions(one, other);
  }
  scramble();
  pipelined(one);
  refused(one);
  EXPECT((gpu::batches > 0) == (driver != "no-batches"));
  std::puts("passed");
}
