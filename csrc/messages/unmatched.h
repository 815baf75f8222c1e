// Receives that await their message, or messages that await their receive. The oldest is matched first.
#pragma once

#include <map>
#include <optional>

#include "message.h"

namespace pyshmem::core::messages {

template <class Item>
class Unmatched {
 public:
  void add(u64 key, int pe, Item item) { items_.emplace(Place{key, pe, next_age_++}, std::move(item)); }

  // kAnySource, here or in `add`, matches every PE.
  std::optional<Item> take(u64 key, int pe) {
    auto oldest = items_.end();
    // Each turn looks at the oldest item of one PE.
    for (int from = kAnySource;;) {
      const auto found = items_.lower_bound({key, from, 0});
      if (found == items_.end() || found->first.key != key) break;
      const int source = found->first.pe;
      const bool matches = pe == kAnySource || source == kAnySource || source == pe;
      if (matches && (oldest == items_.end() || found->first.age < oldest->first.age)) oldest = found;
      if (pe != kAnySource && source >= pe) break;
      from = pe == kAnySource ? source + 1 : pe;
    }
    if (oldest == items_.end()) return {};
    return std::move(items_.extract(oldest).mapped());
  }

  bool has(u64 key, int pe) const {
    const auto found = items_.lower_bound({key, pe, 0});
    return found != items_.end() && found->first.key == key && found->first.pe == pe;
  }

  std::vector<Item> take_group(u64 group) {
    std::vector<Item> taken;
    auto next = items_.lower_bound({group << 32, kAnySource, 0});
    for (; next != items_.end() && next->first.key >> 32 == group; next = items_.erase(next))
      taken.push_back(std::move(next->second));
    return taken;
  }

  void clear() { items_.clear(); }

 private:
  struct Place {
    u64 key;
    int pe;
    u64 age;

    auto operator<=>(const Place&) const = default;
  };

  std::map<Place, Item> items_;
  u64 next_age_ = 0;
};

}  // namespace pyshmem::core::messages
