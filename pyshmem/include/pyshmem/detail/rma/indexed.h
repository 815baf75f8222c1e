// An access by index: get_at, put_at or an atomic_*_at. Each item names one row of a table, on one member of
// a team. An atomic acts on every word of the row.
#pragma once

#include <pyshmem/detail/collectives/team.h>
#include <pyshmem/detail/platform/word.h>
#include <pyshmem/detail/rma/strided.h>

namespace pyshmem::core {

// What is done to the bytes that an item names.
struct Access {
  enum class Kind : u32 { Get, Put, Update, FetchUpdate };

  Kind kind;
  Atomic op = Atomic::Fetch;  // Only atomics have this and `word`.
  Word word = Word::Int32;

  PYSHMEM_FN bool is_atomic() const { return kind >= Kind::Update; }
  PYSHMEM_FN bool fetches() const { return kind == Kind::Get || kind == Kind::FetchUpdate; }
  PYSHMEM_FN bool compares() const { return op == Atomic::CompareSwap; }

  // The bits of the value with which an update changes nothing. For a sum of floats, that is -0.
  PYSHMEM_FN u64 identity() const {
    const u64 sign = u64{1} << (8 * width_of(word) - 1), ones = sign | (sign - 1);
    const u64 infinity = word == Word::Float32 ? u64{0xff} << 23 : u64{0x7ff} << 52;
    const bool is_signed = word == Word::Int32 || word == Word::Int64;
    if (op == Atomic::Min) return is_float(word) ? infinity : is_signed ? sign - 1 : ones;
    if (op == Atomic::Max) return is_float(word) ? sign | infinity : is_signed ? sign : 0;
    return op == Atomic::And ? ones : is_float(word) ? sign : 0;
  }
};

// An integer for each item.
struct Integers {
  const void* data;  // null: all are `one`
  Word type;
  i64 one;

  PYSHMEM_FN i64 operator[](u64 i) const {
    if (!data) return one;
    if (width_of(type) == 8) return static_cast<const i64*>(data)[i];
    return type == Word::Int32 ? i64{static_cast<const int*>(data)[i]}
                               : i64{static_cast<const u32*>(data)[i]};
  }
};

// A row for each item, back to back.
struct ItemRows {
  const char* data;  // null: their bytes are those of `fill`, over and over
  u64 fill;
};

struct IndexedCall {
  Access access;
  Strided table;  // this PE's copy
  u64 rows, row_bytes;
  Members members;
  u64 count;  // of items
  Integers indices, ranks;
  ItemRows values, conds;
  char* results;  // a row for each item, if the access fetches

  // Negative indices count from the end. The result is valid if it is below `rows`.
  PYSHMEM_FN u64 row_of(i64 index) const {
    return index + (index < 0 && indices.type != Word::Uint64 ? rows : 0);
  }
  PYSHMEM_FN bool is_member(i64 rank) const { return u64(rank) < u64(members.size); }

  // The rows of all members that the call may name are numbered in one sequence.
  PYSHMEM_FN u64 owners() const { return ranks.data ? members.size : 1; }
  PYSHMEM_FN u64 owner_of(i64 rank) const { return ranks.data ? rank : 0; }
  PYSHMEM_FN int rank_of(u64 owner) const { return int(ranks.data ? owner : ranks.one); }
  PYSHMEM_FN u64 key(u64 item) const { return owner_of(ranks[item]) * rows + row_of(indices[item]); }

  // The longest stretch into which every row divides, with no gap inside one.
  PYSHMEM_FN u64 run() const {
    u64 divisor = row_bytes;
    for (u64 rest = table.rank ? table.run : 0; rest;) {
      const u64 remainder = divisor % rest;
      divisor = rest, rest = remainder;
    }
    return divisor;
  }
};

// A hash table in which the items of a put claim their rows, so that one of any duplicates writes the whole
// row. It starts as zeros.
struct Claims {
  u64* slots;  // 1 + an item
  u32 bits;

  PYSHMEM_FN static u32 bits_for(u64 items) {
    u32 bits = 1;
    while (u64{1} << bits < 2 * items) ++bits;
    return bits;
  }

  // Whether no other item has claimed this one's row. The table is at most half full, so the search ends.
  PYSHMEM_FN bool claim(const IndexedCall& call, u64 item) const {
    constexpr u64 kGoldenRatio = 0x9e3779b97f4a7c15;
    const u64 key = call.key(item), mask = (u64{1} << bits) - 1;
    for (u64 slot = key * kGoldenRatio >> (64 - bits);; slot = (slot + 1) & mask) {
      if (!load_local(slots + slot) && compare_swap(slots + slot, 0, item + 1)) return true;
      if (call.key(load_local(slots + slot) - 1) == key) return false;
    }
  }
};

}  // namespace pyshmem::core
