// Requests that their target's engine carries out, and its replies: atomics, memory that no NIC has
// registered, and small transfers where packing them together is cheaper.
//
// A message is a header and, in a request, an entry for each operation, followed by its Strides if it has
// any, and by a write's packed data, an atomic's Update, or a ListFormat and its records. A reply holds what
// they all fetch, in order. Every part is padded to 8 bytes. Numbers are in host order, which all PEs
// share. In a traced job, a reply that has room ends with the time at which the request had been carried out.
#pragma once

#include "csrc/engine/backend.h"
#include "link.h"

namespace pyshmem::core {

// Replaces the ticket in a request that holds only posted writes. It gets no reply.
constexpr u16 kNoReply = 0xffff;

struct MessageHeader {
  u64 secret;
  u32 from;
  u16 ticket;  // the request's
  bool is_reply;
  Syndrome syndrome;  // of a reply
};

struct MessageEntry {
  u64 address;
  u32 key, bytes;
  Request::Kind kind;
  u8 fence;
  u8 strided;
  u8 unused[5] = {};
};

constexpr u64 padded(u64 bytes) { return (bytes + 7) / 8 * 8; }

// What an operation adds to its request, and to the reply.
constexpr u64 entry_bytes(bool strided) { return sizeof(MessageEntry) + (strided ? sizeof(Strides) : 0); }
constexpr u64 request_bytes(Request::Kind kind, u64 bytes, bool strided) {
  return entry_bytes(strided) + (kind == Request::Kind::Write     ? padded(bytes)
                                 : kind == Request::Kind::Atomic  ? sizeof(Update)
                                 : kind == Request::Kind::Indexed ? sizeof(ListFormat) + padded(bytes)
                                                                  : 0);
}
inline u64 reply_bytes(const Request& request, u64 bytes) {
  if (request.kind == Request::Kind::Indexed) return padded(request.list.result_bytes(bytes));
  return request.kind == Request::Kind::Write ? 0 : padded(bytes);
}

// Whether a `Strides::piece` of the request has more than one run.
inline bool is_strided(const Request& request, u32 bytes) {
  return request.strides.run && bytes > request.strides.run;
}

// Writes the entry for such a piece, and returns where a write's data or a list's records go.
char* write_entry(char* at, const Request& request, u64 offset, u32 bytes);

// Carries out a request's entries on this PE, trusting none of their bytes.
class MessageHandler {
 public:
  // The results are appended to `reply`. Returns the outcome, unless the entries touch a GPU: then their
  // bytes and the reply's must stay where they are until `advance` has returned it.
  std::optional<Syndrome> start(WaitContext& waiter, Backend& backend, std::span<char> entries,
                                std::vector<char>& reply);
  std::optional<Syndrome> advance(WaitContext& waiter);

 private:
  bool parse(std::span<char> entries, std::vector<char>& reply);
  Syndrome finish(Outcome outcome);

  std::vector<Request> requests_;
  std::unique_ptr<InFlightBatch> in_flight_;
};

void append_time(std::vector<char>& reply);

}  // namespace pyshmem::core
