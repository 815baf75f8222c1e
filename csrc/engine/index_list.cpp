#include "index_list.h"

#include <algorithm>
#include <cstring>

namespace pyshmem::core {
namespace {

u32 offset_in(const char* record) {
  u32 offset;
  std::memcpy(&offset, record, sizeof offset);
  return offset;
}

}  // namespace

bool ListFormat::covers(u64 address, std::span<const char> records) const {
  u32 furthest = 0, bits = u32(address);
  for (size_t at = 0, step = record_bytes(); at < records.size(); at += step) {
    const u32 offset = offset_in(&records[at]);
    furthest = std::max(furthest, offset), bits |= offset;
  }
  return furthest <= span - run && !(access().is_atomic() && bits % width_of(access().word));
}

void execute_list(const ListFormat& format, char* base, std::span<const char> records, char* results) {
  const u64 step = format.record_bytes(), total = records.size() / step;
  char* addresses[Scatter::kBlock];
  for (u64 first = 0; first < total; first += Scatter::kBlock) {
    const size_t count = std::min<u64>(Scatter::kBlock, total - first);
    const char *record = &records[first * step], *values = record + sizeof(u32);
    for (size_t i = 0; i < count; ++i) addresses[i] = base + offset_in(record + i * step);
    access_runs(format.access(), {{addresses, count},
                                  format.run,
                                  {values, step},
                                  {values + format.run, step},
                                  results + format.result_bytes(first * step)});
  }
}

}  // namespace pyshmem::core
