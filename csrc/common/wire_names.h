// The names of opcodes, syndromes and comparisons, for error messages and dumps.
#pragma once

#include <pyshmem/detail/mlx5/cqe.h>
#include <pyshmem/detail/mlx5/wqe.h>

#include "error.h"

namespace pyshmem::core {

// In the order of Cmp.
constexpr const char* kCmpSymbols[] = {"==", "!=", ">", ">=", "<", "<="};

inline const char* name_of(Opcode opcode) {
  switch (opcode) {
    case Opcode::Nop:
      return "nop";
    case Opcode::Write:
      return "write";
    case Opcode::WriteImmediate:
      return "write_imm";
    case Opcode::Read:
      return "read";
    case Opcode::CompareSwap:
      return "compare_swap";
    case Opcode::FetchAdd:
      return "fetch_add";
    case Opcode::MaskedSwap:
      return "masked_compare_swap";
    case Opcode::MaskedAdd:
      return "masked_fetch_add";
    case Opcode::Dump:
      return "dump";
    case Opcode::StridedWrite:
      return "strided_write";
    case Opcode::StridedRead:
      return "strided_read";
    case Opcode::TypedAtomic:
      return "typed_atomic";
    case Opcode::PostedWrite:
      return "posted_write";
    case Opcode::Indexed:
      return "indexed";
  }
  return "WQE of unknown opcode";
}

inline const char* describe(Syndrome syndrome) {
  switch (syndrome) {
    case Syndrome::LocalLength:
      return "local length error";
    case Syndrome::LocalOperation:
      return "local QP operation error";
    case Syndrome::LocalProtection:
      return "local protection error";
    case Syndrome::Flushed:
      return "work request flushed";
    case Syndrome::WindowBind:
      return "memory window bind error";
    case Syndrome::BadResponse:
      return "bad response";
    case Syndrome::LocalAccess:
      return "local access error";
    case Syndrome::RemoteInvalidRequest:
      return "remote invalid request";
    case Syndrome::RemoteAccess:
      return "remote access error";
    case Syndrome::RemoteOperation:
      return "remote operation error";
    case Syndrome::RetriesExhausted:
      return "retries exhausted";
    case Syndrome::ReceiverNotReady:
      return "receiver-not-ready retries exhausted";
    case Syndrome::RemoteAbort:
      return "aborted by the peer";
    default:
      return "general error";
  }
}

// Takes the detail of a Cause::Completion. Only a NIC gives a vendor syndrome.
inline std::string describe_failure(u64 detail) {
  const u32 syndrome = detail & 0xff, vendor = detail >> 16 & 0xff;
  return text(describe(Syndrome(syndrome)), " (syndrome 0x", std::hex, syndrome,
              vendor ? text(", vendor syndrome 0x", std::hex, vendor) : "", ")");
}

}  // namespace pyshmem::core
