// The arguments that all attention kernels take.
#pragma once

constexpr int kNoKey = 0x7fffffff;

struct Span {
  int start, stop;  // both zero if empty

  __device__ bool contains(int key) const { return start <= key && key < stop; }
  __device__ int next(int key) const { return key < stop ? max(start, key) : kNoKey; }
};

// The keys that one query sees.
struct alignas(16) Spans {
  Span a, b;

  __device__ bool contains(int key) const { return a.contains(key) || b.contains(key); }
  __device__ int next(int key) const { return min(a.next(key), b.next(key)); }

  // The first key from `key` on that the query does not see.
  __device__ int next_hidden(int key) const {
    if (a.contains(key)) key = a.stop;
    if (b.contains(key)) key = b.stop;
    return a.contains(key) ? a.stop : key;
  }
};

// Says which keys each query sees, so that the host plans nothing for a plain or a causal mask.
struct Mask {
  Spans all;           // of every query, if there is no table
  const Spans* table;  // of each query
  int first_key;       // its position in those spans
  int causal_stop;     // Query i sees no key from i + causal_stop on.

  __device__ Spans spans_of(int query, int keys) const {
    const Spans given = table ? table[query] : all;
    const int stop = min(long{query} + causal_stop, long{keys});
    const auto clipped = [&](Span span) {
      span = {max(span.start - first_key, 0), min(span.stop - first_key, stop)};
      return span.start < span.stop ? span : Span{};
    };
    return {clipped(given.a), clipped(given.b)};
  }
};

// An array of [tokens, heads] or [tokens, heads, width], with strides in elements.
template <class Value>
struct Heads {
  Value* data;
  long token_stride, head_stride;

  __device__ Value* at(long token, long head) const {
    return data + token * token_stride + head * head_stride;
  }
};

// The same with a leading axis.
template <class Value>
struct Batch {
  Heads<Value> first;
  long entry_stride;

  __device__ Value* at(long entry, long token, long head) const {
    return first.at(token, head) + entry * entry_stride;
  }
};

// A row's log-sum-exp is peak + log(total). A result that is to be merged keeps the two apart, since beside a
// very large peak the logarithm would be rounded away.
template <class Real>
__device__ inline void store_lse(Real* to, Real peak, Real total, bool apart) {
  to[0] = apart ? peak : peak + log(total);
  if (apart) to[1] = total;
}

struct Grouping {
  int size, skipped;

  __device__ int key_head(int head) const { return (head + skipped) / size; }
  // At the ends, this may be a head that another PE has.
  __device__ int query_head(int key_head, int member) const { return key_head * size + member - skipped; }
};
