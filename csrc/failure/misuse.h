// Formats the message for what a kernel's checks found under PYSHMEM_CHECK.
#pragma once

#include <pyshmem/detail/debug/live_arrays.h>

#include "csrc/common/error.h"

namespace pyshmem::core {

inline std::string describe(const Misuse& misuse, int me, int pe, int pes) {
  const auto triple = [](const u32* v) { return text("(", v[0], ", ", v[1], ", ", v[2], ")"); };
  const auto pointer = [](u64 address) { return reinterpret_cast<const void*>(address); };
  const std::string who = text(misuse.call, " in a kernel on PE ", me, ", block ", triple(misuse.block),
                               ", thread ", triple(misuse.thread));
  if (misuse.fault == Misuse::Fault::Pe)
    return text(who, ", named PE ", pe, ", but the job has ", pes, " PEs");
  if (misuse.fault == Misuse::Fault::Length) {
    return text(who, ": its ", misuse.role, " has ", misuse.count, " elements, where the call takes ",
                misuse.array.bytes);
  }

  const std::string operand = text(who, ", for PE ", pe, ": its ", misuse.role, ", ", i64(misuse.count),
                                   " x ", misuse.element_bytes, " bytes at ", pointer(misuse.address), ", ");
  if (misuse.fault == Misuse::Fault::Alignment) return operand + "is misaligned";
  if (misuse.fault == Misuse::Fault::Heap) return operand + "is not within the symmetric GPU heap";

  const Span& array = misuse.array;
  const std::string named = text("array of ", array.bytes, " bytes at ", pointer(array.address));
  if (array.contains({misuse.address, 1})) return text(operand, "overruns the symmetric ", named);
  return text(operand, "is in no live symmetric array: it was freed",
              array.address ? ", or lies past the end of the " + named : "");
}

}  // namespace pyshmem::core
