// The messages that one lane of messages.cu has under way. One thread at a time uses it, and no call takes
// longer for the number of messages. All zeros is an empty table.
#pragma once

#include <pyshmem/device.cuh>

namespace pyshmem::core {

using Index = u16;  // of an entry; 0 is none

struct Envelope {
  u64 key, bytes, dtype;
};

struct Message {
  u64 number;
  Envelope envelope;
  char* data;
  unsigned char* finished;  // in host memory, a byte for each lane; null in a graph
};

enum class Role : unsigned char {
  Free,
  Send,
  Receive,       // whose request has yet to be written
  AskedReceive,  // whose request has been
  Withdrawal,    // of such a request, which has yet to be written
  Request,       // of a peer's, for which there is no send yet
};

struct Entry {
  Message message;
  u64 moved;   // bytes of this lane's part
  u64 ticket;  // names a receive to its sender
  u16 pe;
  Index next, next_by_number;
  Role role;
};

struct Queue {
  Index first, last;
};

class MessageTable {
 public:
  static constexpr u32 kEntries = 1 << 15;  // as in _gpu_mailboxes.py

  __device__ Entry& operator[](Index index) { return entries_[index]; }

  // Returns 0 if the table is full.
  __device__ Index add(Role role, int pe, const Message& message, u64 ticket = 0) {
    Index index = free_;
    if (index)
      free_ = entries_[index].next;
    else if (used_ + 1 < kEntries)
      index = ++used_;
    if (index) entries_[index] = {message, 0, ticket, u16(pe), 0, 0, role};
    return index;
  }

  __device__ void release(Index index) {
    entries_[index].role = Role::Free;
    entries_[index].next = free_;
    free_ = index;
  }

  // An entry is in one queue at most, besides those by number.
  template <Index Entry::* next = &Entry::next>
  __device__ void push(Queue& queue, Index index) {
    entries_[index].*next = 0;
    (queue.last ? entries_[queue.last].*next : queue.first) = index;
    queue.last = index;
  }

  template <Index Entry::* next = &Entry::next>
  __device__ void remove(Queue& queue, Index index) {
    Index before = 0;
    for (Index at = queue.first; at != index; at = entries_[at].*next) before = at;
    (before ? entries_[before].*next : queue.first) = entries_[index].*next;
    if (queue.last == index) queue.last = before;
  }

  template <Index Entry::* next = &Entry::next, class Holds>
  __device__ Index find(const Queue& queue, Holds holds) const {
    Index index = queue.first;
    while (index && !holds(entries_[index])) index = entries_[index].*next;
    return index;
  }

  // Holds, oldest first, the sends for this peer and key that have no request, or else the requests that have
  // no send. Other keys share it.
  __device__ Queue& unpaired(int pe, u64 key) {
    constexpr u64 kGolden = 0x9e3779b97f4a7c15;
    return unpaired_[(key + pe * kGolden) * kGolden >> (64 - kBucketBits)];
  }

  // This PE's own messages are found by number, from their posting until they are complete.
  __device__ void list(Index index) { push<&Entry::next_by_number>(bucket_of(index), index); }
  __device__ void unlist(Index index) { remove<&Entry::next_by_number>(bucket_of(index), index); }
  __device__ Index listed(u64 number) const {
    return find<&Entry::next_by_number>(by_number_[number % kBuckets],
                                        [&](const Entry& entry) { return entry.message.number == number; });
  }

 private:
  static constexpr u32 kBucketBits = 12, kBuckets = 1 << kBucketBits;

  __device__ Queue& bucket_of(Index index) { return by_number_[entries_[index].message.number % kBuckets]; }

  Index free_, used_;
  Queue unpaired_[kBuckets], by_number_[kBuckets];
  Entry entries_[kEntries];
};

}  // namespace pyshmem::core
