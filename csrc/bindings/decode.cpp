// The compiled half of pyshmem.qp.decode_wqe.
#include "csrc/engine/parser.h"
#include "python.h"

namespace pyshmem::core {
namespace {

constexpr const char* kAtomicNames[] = {"fetch", "swap", "compare_swap", "add", "and",
                                        "or",    "xor",  "min",          "max"};
constexpr const char* kWordNames[] = {"int32", "uint32", "float32", "int64", "uint64", "float64"};

nb::dict decode_wqe(nb::bytes data, bool dci) {
  ParsedWqe wqe{};
  const std::span bytes(static_cast<const u8*>(data.data()), data.size());
  if (const char* problem = parse(bytes, dci ? QpType::Dci : QpType::Rc, wqe)) {
    throw_error(ErrorKind::Value, "malformed WQE of ", bytes.size(), " bytes: ", problem);
  }
  const bool addressed = wqe.opcode != Opcode::Nop && wqe.opcode != Opcode::Dump;
  const bool typed = wqe.opcode == Opcode::TypedAtomic;
  const bool atomic = typed || (wqe.opcode >= Opcode::CompareSwap && wqe.opcode <= Opcode::MaskedAdd);
  const bool compares = typed ? Atomic(wqe.update.op) == Atomic::CompareSwap : atomic && !wqe.update.adds;
  const bool masked = atomic && !typed && wqe.opcode >= Opcode::MaskedSwap,
             with_data_segment = wqe.length && !wqe.inline_data;
  nb::dict out;
  const auto set = [&](const char* name, bool present, auto value) {
    out[name] = present ? nb::cast(value) : nb::none();
  };
  set("op", true, name_of(wqe.opcode));
  set("index", true, wqe.index);
  set("qpn", true, wqe.qpn);
  set("blocks", true, wqe.blocks);
  set("signaled", true, wqe.signaled);
  set("fence", true, wqe.fence);
  set("length", true, wqe.length);
  set("raddr", addressed, wqe.remote.address);
  set("rkey", addressed, wqe.remote.key);
  set("laddr", with_data_segment, wqe.local.address);
  set("lkey", with_data_segment, wqe.local.key);
  out["inline"] = wqe.inline_data ? nb::object(nb::bytes(wqe.inline_data, wqe.length)) : nb::none();
  set("immediate", wqe.opcode == Opcode::WriteImmediate, wqe.immediate);
  set("operand", atomic, wqe.update.operand);
  set("compare", compares, wqe.update.compare);
  set("mask", masked, wqe.update.mask);
  set("compare_mask", masked && !wqe.update.adds, wqe.update.compare_mask);
  set("dc_key", dci && addressed, wqe.dc_target.key);
  set("dctn", dci && addressed, wqe.dc_target.number);
  const auto [run, rows, row_pitch, plane_pitch] = wqe.strides;
  set("strides", run, nb::make_tuple(run, rows, row_pitch, plane_pitch));
  const Access listed = wqe.list.access();
  set("atomic", typed || listed.is_atomic(), kAtomicNames[typed ? wqe.update.op : u32(listed.op)]);
  set("dtype", typed || listed.is_atomic(), kWordNames[typed ? wqe.update.word : u32(listed.word)]);
  return out;
}

}  // namespace

void bind_decode(nb::module_& module) {
  module.def("decode_wqe", decode_wqe, nb::arg("data"), nb::arg("dci"));
}

}  // namespace pyshmem::core
