// The network back end against a peer that we play by hand, over the sockets of a local link.
#include <sys/socket.h>

#include <cstring>
#include <random>

#include "csrc/transport/links.h"
#include "csrc/transport/network.h"
#include "engine_fixture.h"
#include "expect.h"

using namespace pyshmem::core;
using Kind = Request::Kind;
using Bytes = std::vector<char>;

namespace {

constexpr u64 kSecret = 0x0123456789abcdef;

template <class T>
void append(Bytes& bytes, const T& value) {
  bytes.resize(bytes.size() + sizeof value);
  std::memcpy(&bytes.back() + 1 - sizeof value, &value, sizeof value);
}

struct Harness {
  Harness() {
    EXPECT(!socketpair(AF_UNIX, SOCK_DGRAM, 0, in) && !socketpair(AF_UNIX, SOCK_DGRAM, 0, out));
    network.emplace(open_local(in[0], {{0, out[0]}}), JobIdentity{0, 1, kSecret}, pe.health, heap.regions,
                    loopback);
  }

  // Sends a message, and returns what comes back, if anything does.
  Bytes exchange(const Bytes& message) {
    EXPECT(send(in[1], message.data(), message.size(), 0) == ssize_t(message.size()));
    while (network->poll(waiter)) {
    }
    return receive();
  }

  Bytes receive() {
    Bytes bytes(kMessageBytes);
    bytes.resize(std::max<ssize_t>(0, recv(out[1], bytes.data(), bytes.size(), MSG_DONTWAIT)));
    return bytes;
  }

  bool untouched() const { return heap.bytes == Bytes(TestHeap::kBytes); }

  SinglePe pe{kTimeoutNs};
  WaitContext waiter{"a test", pe.health};
  TestHeap heap;
  Loopback loopback{heap.regions};
  int in[2], out[2];
  std::optional<Network> network;
};

Bytes request(Kind kind, KeyedAddress at, u32 bytes, u64 payload_words, u64 secret = kSecret) {
  Bytes message;
  append(message, MessageHeader{secret, 0, 77, false, Syndrome::None});
  append(message, MessageEntry{at.address, at.key, bytes, kind, 0, false});
  message.resize(message.size() + 8 * payload_words, 1);
  return message;
}

Syndrome verdict(const Bytes& reply) {
  MessageHeader header;
  EXPECT(reply.size() >= sizeof header);
  std::memcpy(&header, reply.data(), sizeof header);
  EXPECT(header.is_reply && header.ticket == 77);
  return header.syndrome;
}

void bad_requests() {
  Harness harness;
  const KeyedAddress good = harness.heap.remote(1024), last = harness.heap.remote(TestHeap::kBytes - 4);
  const auto answer = [&](const Bytes& message) { return verdict(harness.exchange(message)); };
  EXPECT(harness.exchange(request(Kind::Write, good, 8, 1, kSecret + 1)).empty());
  EXPECT(answer(request(Kind::Write, {good.address, good.key ^ 1 << 20}, 8, 1)) == Syndrome::RemoteAccess);
  EXPECT(answer(request(Kind::Write, {good.address, kProcessKey}, 8, 1)) == Syndrome::RemoteAccess);
  EXPECT(answer(request(Kind::Write, last, 8, 1)) == Syndrome::RemoteAccess);
  EXPECT(answer(request(Kind::Write, good, 16, 1)) == Syndrome::RemoteInvalidRequest);
  EXPECT(answer(request(Kind::Read, good, kMessageBytes, 0)) == Syndrome::RemoteInvalidRequest);
  EXPECT(answer(request(Kind::Atomic, good, 2, 5)) == Syndrome::RemoteInvalidRequest);
  EXPECT(answer(request(Kind::Atomic, harness.heap.remote(1028), 8, 5)) == Syndrome::RemoteInvalidRequest);

  // A list's first record is sound, and must not be carried out if its second is not.
  const auto list = [&](Access access, u32 span, u32 second) {
    Bytes message = request(Kind::Indexed, good, 16, 0);
    append(message, ListFormat(access, 4, span));
    append(message, std::array<u32, 4>{0, 1, second, 1});
    return message;
  };
  const Access put{Access::Kind::Put}, add{Access::Kind::Update, pyshmem::Atomic::Add};
  EXPECT(answer(list(put, 64, 61)) == Syndrome::RemoteInvalidRequest);
  EXPECT(answer(list(put, 64, ~0u)) == Syndrome::RemoteInvalidRequest);
  EXPECT(answer(list(put, TestHeap::kBytes, 8)) == Syndrome::RemoteAccess);
  EXPECT(answer(list(add, 64, 6)) == Syndrome::RemoteInvalidRequest);
  EXPECT(answer(list({Access::Kind::Update, pyshmem::Atomic::Xor, Word::Float32}, 64, 8)) ==
         Syndrome::RemoteInvalidRequest);

  // Whatever else a message says, a wrong key keeps it out.
  std::mt19937 random(1);
  for (int i = 0; i < 3000; ++i) {
    Bytes message = request(Kind(random() % 5), {good.address, good.key + 512}, random() % 64, random() % 9);
    message[sizeof(MessageHeader) - 8 + random() % 16] = random();
    message.resize(message.size() - random() % 3);
    harness.exchange(message);
  }
  EXPECT(harness.untouched() && !harness.pe.health.failed());
  EXPECT(answer(request(Kind::Write, good, 8, 1)) == Syndrome::None && harness.heap.bytes[1031] == 1);
  EXPECT(answer(list(add, 64, 60)) == Syndrome::None && harness.heap.bytes[1024 + 60] == 1);
}

// Requests before a bad one go, and none after it.
void bad_key_in_a_batch() {
  Harness harness;
  char word[8] = {1};
  const KeyedAddress good = harness.heap.remote(1024);
  const Request write{Kind::Write, false, 8, good, {word, nullptr}, {}, {}, 0};
  Request batch[] = {write, write, write};
  batch[1].remote.key ^= 1 << 20;
  batch[2].remote.address += 8;
  const auto in_flight = harness.network->launch(0, batch);
  EXPECT(!in_flight->advance(harness.waiter));
  EXPECT(harness.exchange(harness.exchange(harness.receive())).empty());
  const auto outcome = in_flight->advance(harness.waiter);
  EXPECT(outcome && outcome->completed == 1 && outcome->syndrome == Syndrome::RemoteAccess);
  EXPECT(harness.heap.bytes[1024] == 1 && harness.heap.bytes[1032] == 0);
}

// A reply that comes after its reader has given up, or is too short, lands nowhere.
void bad_replies() {
  Harness harness;
  harness.heap.bytes[1024] = 5;
  char word[8] = {};
  Request read[] = {{Kind::Read, false, 8, harness.heap.remote(1024), {word, nullptr}, {}, {}, 0}};
  EXPECT(!harness.network->launch(0, read)->advance(harness.waiter));
  harness.exchange(harness.exchange(harness.receive()));
  EXPECT(!word[0] && !harness.pe.health.failed());

  const auto in_flight = harness.network->launch(0, read);
  EXPECT(!in_flight->advance(harness.waiter));
  Bytes reply = harness.exchange(harness.receive());
  reply.pop_back();
  harness.exchange(reply);
  std::optional<Outcome> outcome;
  while (!(outcome = in_flight->advance(harness.waiter))) back_off();
  EXPECT(!word[0] && outcome->syndrome == Syndrome::BadResponse && harness.pe.health.failed());
}

// Only a GPU's back end would act on it, so no other test would miss it.
void a_fence_reaches_the_back_end() {
  struct FenceRecorder : Backend {
    Outcome execute(WaitContext&, int, std::span<Request> requests) override {
      for (const Request& request : requests) fences.push_back(request.fence);
      return {requests.size(), Syndrome::None};
    }
    std::vector<bool> fences;
  } recorder;
  Harness harness;
  char word[8] = {};
  const Request write{Kind::Write, false, 8, harness.heap.remote(1024), {word, nullptr}, {}, {}, 0};
  Request batch[] = {write, write, write};
  batch[1].fence = true;
  EXPECT(!harness.network->launch(0, batch)->advance(harness.waiter));
  Bytes message = harness.receive(), reply;
  MessageHandler().start(harness.waiter, recorder, std::span(message).subspan(sizeof(MessageHeader)), reply);
  EXPECT(recorder.fences == std::vector{false, true, false});
}

void a_fenced_write_sends_what_a_read_brought() {
  Harness harness;
  harness.heap.bytes[1024] = 5;
  char word[8] = {};
  Request batch[] = {{Kind::Read, false, 8, harness.heap.remote(1024), {word, nullptr}, {}, {}, 0},
                     {Kind::Write, true, 8, harness.heap.remote(2048), {word, nullptr}, {}, {}, 0}};
  const auto in_flight = harness.network->launch(0, batch);
  while (!in_flight->advance(harness.waiter)) harness.exchange(harness.exchange(harness.receive()));
  EXPECT(harness.heap.bytes[2048] == 5);
}

// Messages end in the middle of runs and of planes, and a read that overlaps follows the write.
void strides_cross_messages() {
  Harness harness;
  std::mt19937 random(2);
  for (int trial = 0; trial < 60; ++trial) {
    const u32 run = 1 + random() % (trial % 2 ? 20 : 9000), rows = 1 + random() % 7;
    const u32 row_pitch = run + random() % 3;
    const Strides strides{run, rows, row_pitch, rows * row_pitch + u32(random() % 5)};
    u32 bytes = run;
    while (strides.span(bytes + run) <= TestHeap::kBytes - 1024) bytes += run;
    Bytes first(bytes, 1), sent(bytes), seen(bytes), again(bytes), expected = harness.heap.bytes;
    for (u32 k = 0; k < bytes; ++k) {
      expected[1024 + k / run / rows * strides.plane_pitch + k / run % rows * row_pitch + k % run] = sent[k] =
          random();
    }
    const auto moving = [&](Kind kind, Bytes& packed) {
      return Request{kind, false, bytes,  harness.heap.remote(1024), {packed.data(), nullptr}, {}, {},
                     0,    {},    strides};
    };
    Request batch[] = {moving(Kind::Write, first), moving(Kind::Write, sent), moving(Kind::Read, seen),
                       moving(Kind::Read, again)};
    const auto in_flight = harness.network->launch(0, batch);
    std::optional<Outcome> outcome;
    while (!(outcome = in_flight->advance(harness.waiter))) {
      while (harness.network->poll(harness.waiter)) {
      }
      for (Bytes message = harness.receive(); !message.empty();) message = harness.exchange(message);
    }
    EXPECT(outcome->completed == 4 && harness.heap.bytes == expected && seen == sent && again == sent);
  }
}

// Posted writes are complete once sent, unless they share their message with something that is not.
void posted_writes_get_no_reply() {
  Harness harness;
  char word[8] = {1};
  Request posted{Kind::Write, false, 8, harness.heap.remote(1024), {word, nullptr}, {}, {}, 0},
      plain = posted;
  posted.posted = true;
  Request alone[] = {posted, posted}, mixed[] = {plain, posted};
  for (const std::span<Request> batch : {std::span(alone), std::span(mixed)}) {
    const bool answered = !batch[0].posted;
    const auto in_flight = harness.network->launch(0, batch);
    EXPECT(!in_flight->advance(harness.waiter));
    harness.network->poll(harness.waiter);
    EXPECT(in_flight->advance(harness.waiter).has_value() != answered);
    const Bytes reply = harness.exchange(harness.receive());
    EXPECT(reply.empty() != answered && std::exchange(harness.heap.bytes[1024], 0) == 1);
    if (answered) EXPECT(harness.exchange(reply).empty() && in_flight->advance(harness.waiter));
  }

  // With no reply to carry it, a refusal is the receiver's to report.
  Bytes message = request(Kind::Write, harness.heap.remote(TestHeap::kBytes - 4), 8, 1);
  std::memcpy(message.data() + offsetof(MessageHeader, ticket), &kNoReply, sizeof kNoReply);
  EXPECT(!harness.pe.health.failed() && harness.exchange(message).empty() && harness.pe.health.failed());
}

}  // namespace

int main() {
  bad_requests();
  bad_key_in_a_batch();
  bad_replies();
  posted_writes_get_no_reply();
  strides_cross_messages();
  a_fenced_write_sends_what_a_read_brought();
  a_fence_reaches_the_back_end();
  std::puts("passed");
}
