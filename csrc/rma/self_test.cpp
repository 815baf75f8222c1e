#include "self_test.h"

#include "host_layout.h"

namespace pyshmem::core {
namespace {

constexpr u32 kSelfTestDepth = 16;

// In the order of SelfTestStep.
constexpr const char* kStepNames[] = {"an inline write",
                                      "a write",
                                      "a read",
                                      "a fetch-add",
                                      "a compare-swap",
                                      "a 4-byte masked add",
                                      "a 4-byte masked swap",
                                      "an 8-byte masked add",
                                      "an 8-byte masked swap",
                                      "a transfer",
                                      "the consistency operation (DUMP)"};

std::string diagnose(const SelfTestMemory& outcome, bool by_kernel) {
  const DeviceError& device_error = outcome.device_error;
  const std::string values = text("0x", std::hex, outcome.found, " in place of 0x", outcome.expected);
  if (completion_overtook_data(outcome)) {
    return "completed before its data was visible; turn off PCIe relaxed ordering for the NIC (mlxconfig "
           "PCI_WR_ORDERING=0)";
  }
  if (outcome.returned) {
    const bool swapped = outcome.found == __builtin_bswap64(outcome.expected) ||
                         outcome.found == big_endian(u32(outcome.expected));
    return text("returned ", values, swapped ? ": the NIC's atomics use the other byte order" : "");
  }
  if (Cause(device_error.cause) == Cause::Completion) {
    const bool masked = outcome.step >= SelfTestStep::MaskedAdd4 && outcome.step <= SelfTestStep::MaskedSwap8;
    return text(
        "failed with ", describe_failure(device_error.detail),
        masked ? ": the NIC lacks masked atomics, or has them turned off; see PCI_ATOMIC_MODE in mlxconfig"
               : "");
  }
  if (Awaited(device_error.detail) == Awaited::Value) {
    return text("completed, but memory holds ", values,
                by_kernel ? ": the NIC's writes do not reach the GPU; check the IOMMU and PCIe ACS settings"
                          : ": the NIC's writes do not reach memory; check the IOMMU settings");
  }
  if (outcome.step != SelfTestStep::InlineWrite) return "never completed";
  return text("never completed: the NIC did not answer the doorbell",
              by_kernel ? "; try PYSHMEM_DOORBELL=cpu" : "");
}

}  // namespace

void check_self_test_result(const SelfTestMemory& outcome, const std::string& link, bool by_kernel) {
  if (outcome.step == SelfTestStep::Passed) return;
  throw_error(ErrorKind::Transport, "the mlx5 self-test failed on ", link, ": ",
              kStepNames[u32(outcome.step)], " from ", by_kernel ? "a kernel " : "the host ",
              diagnose(outcome, by_kernel),
              ". Name verbs in place of mlx5, to use the same NIC through its driver.");
}

void self_test_on_host(WaitContext& waiter, TransportManager& transport) {
  const auto queue = Queue::for_host(transport, transport.ring_peer(waiter.health.me()), kSelfTestDepth);
  const u64 start = clock_ns();
  waiter.wait(Awaited::Connection, waiter.health.me(),
              [&] { return queue->connected() || clock_ns() - start > kSelfTestTimeoutNs; });
  if (!queue->connected()) {
    throw_error(ErrorKind::Transport, "the mlx5 self-test failed on ", transport.describe(),
                ": the NIC cannot send a datagram to itself; check PYSHMEM_GID_INDEX and the port");
  }
  const Heap& heap = transport.cpu_heap();
  SelfTestMemory& memory = HostLayout::of(heap.base()).self_test;
  SelfTest(queue->ring(), waiter.health.me(), &heap.table(), &memory, kSelfTestTimeoutNs).run(false);
  check_self_test_result(memory, transport.describe(), false);
}

}  // namespace pyshmem::core
