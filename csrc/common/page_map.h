// Asks Linux what backs this process's pages. The file stays open, since opening it takes 5 us.
#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <cstdint>

namespace pyshmem::core {

class PageMap {
 public:
  PageMap() = default;
  PageMap(const PageMap&) = delete;
  ~PageMap() { close(fd_); }

  // Whether another address may show the same memory, as it can for a file's. True if that is not known.
  bool may_have_alias(const char* address) const {
    constexpr uint64_t kPresent = uint64_t{1} << 63, kFileOrShared = uint64_t{1} << 61;
    (void)*static_cast<const volatile char*>(address);  // Linux describes only a page that is present.
    uint64_t entry = 0;
    const bool known =
        pread(fd_, &entry, sizeof entry, uintptr_t(address) / getpagesize() * sizeof entry) > 0;
    return !known || (entry & (kPresent | kFileOrShared)) != kPresent;
  }

 private:
  const int fd_ = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
};

}  // namespace pyshmem::core
