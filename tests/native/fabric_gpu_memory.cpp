// Prints a fabric link's description, whether it registers GPU memory, and whether it counts on the order of
// writes. It runs on fabric_shim.cpp.
#include <cstdio>

#include "csrc/transport/links.h"

using namespace pyshmem::core;

// A link needs only a GPU's ordinal.
cuda::Device::Device(int ordinal) : ordinal_(ordinal) {}
cuda::Device::~Device() = default;

int main() {
  static char memory[4096];
  const cuda::Device gpu(0);
  const std::unique_ptr<Link> link = open_fabric({0, 1, 1}, {"", ""});
  std::puts(link->describe().c_str());
  std::puts(link->register_memory(memory, sizeof memory, true, &gpu) ? "registered" : "staged");
  std::puts(link->traits().orders_after_writes ? "ordered" : "unordered");
}
