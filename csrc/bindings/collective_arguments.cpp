#include "collective_arguments.h"

#include <bit>

#include "call_alias.h"

namespace pyshmem::core {
namespace {

bool is_bfloat16(const PyArray_Descr* dtype) {
  return PyTypeNum_ISUSERDEF(dtype->type_num) &&
         std::string_view(dtype->typeobj->tp_name).ends_with("bfloat16");
}

std::optional<DataType> data_type_of(const PyArray_Descr* dtype) {
  const int type = dtype->type_num, width = std::countr_zero(u64(PyDataType_ELSIZE(dtype)));
  if (!PyArray_ISNBO(dtype->byteorder)) return {};
  if (PyTypeNum_ISSIGNED(type)) return DataType(int(DataType::Int8) + width);
  if (PyTypeNum_ISUNSIGNED(type) || type == NPY_BOOL) return DataType(int(DataType::Uint8) + width);
  constexpr std::pair<int, DataType> kOthers[] = {
      {NPY_DOUBLE, DataType::Float64},         {NPY_FLOAT, DataType::Float32},
      {NPY_HALF, DataType::Float16},           {NPY_CFLOAT, DataType::Complex64},
      {NPY_CDOUBLE, DataType::Complex128},     {NPY_LONGDOUBLE, DataType::LongDouble},
      {NPY_CLONGDOUBLE, DataType::LongComplex}};
  for (const auto& [theirs, ours] : kOthers) {
    if (type == theirs) return ours;
  }
  return is_bfloat16(dtype) ? std::optional(DataType::BFloat16) : std::nullopt;
}

Reduce operation(PyObject* op) {
  const bool is_text = PyUnicode_Check(op);
  for (const char* const& name : kReduceNames) {
    if (is_text && !PyUnicode_CompareWithASCIIString(op, name)) return Reduce(&name - kReduceNames);
  }
  throw_error(is_text ? ErrorKind::Value : ErrorKind::Type,
              "op must be 'sum', 'prod', 'min', 'max', 'and', 'or', 'xor' or 'avg', not ",
              nb::repr(op).c_str());
}

// Contiguous, and aligned as loops over its elements need.
bool dense(const Operand& operand) {
  const u64 alignment = std::min<u64>(operand.view.itemsize & -operand.view.itemsize, 16);
  return operand.view.contiguous && !(reinterpret_cast<u64>(operand.view.data) & (alignment - 1));
}

void copy_densely(Operand& operand, int gpu_ordinal) {
  operand.replace(StreamScope::staging().dense_copy(operand.array(), gpu_ordinal));
}

}  // namespace

PreparedCollective::PreparedCollective(Job& job, const Team& team, const char* name, Collective kind,
                                       const Signature& signature, const CollectiveArguments& given)
    : target(given.target, "target"),
      source(given.source, target),
      scope(target.libraries(job) | source.libraries(job)),
      call(kind, signature) {
  target.require_writable();
  source.require_dtype_of(target);
  if (PyDataType_REFCHK(target.dtype)) {
    throw_error(ErrorKind::Type, "dtype ", target.dtype_text(),
                " holds pointers, which mean nothing to another PE");
  }
  count(name, team.members.size, optional_size(given.size));
  if (given.root) {
    const i64 root = integer(given.root, "root");
    if (u64(root) >= u64(team.members.size)) {
      throw_error(ErrorKind::Value, "root ", root, " is out of range: the team has ", team.members.size,
                  " PEs");
    }
    call.root = int(root);
  }
  CallDetails& details = call.signature.details;
  details.count = kind == Collective::AllToAllV ? given.row_elements
                  : kind == Collective::Collect ? -1
                                                : i64(block_);
  details.root = call.root;
  details.itemsize = target.view.itemsize;
  details.kind = is_bfloat16(target.dtype) ? 'E' : target.dtype->kind;
  if (is_reduction(kind)) {
    const Reduce op = given.op ? operation(given.op) : given.default_op;
    details.op = int(op);
    choose_arithmetic(name, op, team.members.size);
  }
  // Kind and size do not tell byte orders, units of time or records apart.
  if (!PyTypeNum_ISNUMBER(target.dtype->type_num) || !PyArray_ISNBO(target.dtype->byteorder)) {
    if (details.kind != 'E') call.signature.fingerprint ^= Signature(target.dtype_text()).fingerprint;
  }
  call.signature.hash_details();
  if (kind != Collective::Collect) CallAlias::apply(call.signature);  // A collect reads its details.
  if (!dense(target) || !dense(source) || target.on_gpu || source.on_gpu) make_dense(job, team);
  separate(job, team.members.rank);
}

void PreparedCollective::count(const char* name, int members, const std::optional<i64>& size) {
  const Collective kind = call.kind;
  const bool gathers = is_uneven(kind) || kind == Collective::FCollect;
  const u64 sources = shape_of(kind).block_per_receiver ? members : 1;
  const u64 targets = shape_of(kind).block_per_sender ? members : 1;
  const u64 have = source.view.count, room = target.view.count;
  block_ = size ? *size : sources == 1 ? have : have / sources;
  source_count_ = block_ * sources;
  target_count_ = is_uneven(kind) ? room : block_ * targets;
  const bool fits = block_ <= have && source_count_ <= have && target_count_ <= room;
  if (fits && (size || (source_count_ == have && (gathers || target_count_ == room)))) return;
  throw_error(ErrorKind::Value, name, size ? text(" with size ", *size) : "", " on ", members,
              " PEs does not fit a source of ", have, " elements and a target of ", room);
}

void PreparedCollective::choose_arithmetic(const char* name, Reduce op, int members) {
  // As in NumPy, a sum of booleans is an OR. The other operations keep to 0 and 1 by themselves.
  const bool is_or = target.dtype->type_num == NPY_BOOL && op == Reduce::Sum;
  if (const auto data_type = data_type_of(target.dtype))
    call.reducer = Reducer(*data_type, is_or ? Reduce::Or : op, members);
  if (!call.reducer) {
    throw_error(ErrorKind::Type, name, " has no operation '", kReduceNames[int(op)], "' for dtype ",
                target.dtype_text());
  }
}

// The call runs where its target is. Only the whole job can start using the GPU, so until it has, other
// teams go through the host.
void PreparedCollective::make_dense(Job& job, const Team& team) {
  if (target.on_gpu && !job.gpu && &team == &job.world) StreamScope::staging().start_gpu();
  const int ordinal = target.on_gpu && job.gpu ? job.gpu->context.device->ordinal() : -1;
  const auto misplaced = [&](const Operand& operand) {
    return (operand.on_gpu ? operand.gpu_ordinal : -1) != ordinal;
  };
  if (!dense(source) || misplaced(source)) {
    source.materialize();
    copy_densely(source, ordinal);
  }
  if (!dense(target) || misplaced(target)) {
    original_target_ = target.array();
    copy_densely(target, ordinal);
  }
}

// The algorithms can work in place in the usual ways. Any other overlap needs a copy of the source.
void PreparedCollective::separate(const Job& job, int rank) {
  const Collective kind = call.kind;
  const u64 itemsize = target.view.itemsize, bytes = block_ * itemsize;
  char* const to = target.view.data;
  const i64 shift = source.view.data - to;
  const bool apart = shift >= i64(target_count_ * itemsize) || -shift >= i64(source_count_ * itemsize);
  const i64 own = rank * bytes, usual = kind == Collective::FCollect        ? own
                                        : kind == Collective::ReduceScatter ? -own
                                                                            : 0;
  if (!apart && (shift != usual || is_uneven(kind)))
    copy_densely(source, source.on_gpu ? source.gpu_ordinal : -1);

  // Peers cannot read an alltoall's source while its owner overwrites it.
  const bool clear = source.view.data != to || kind != Collective::AllToAll;
  const Heap* heap = target.on_gpu ? job.gpu->context.heap.get() : job.heap.get();
  const auto open = [&](const char* data, u64 count) {
    return clear && bytes > kNeverShared && heap->within_own_part(data) &&
           heap->within_array(data, data + count * itemsize);
  };
  call.operands = {to,
                   source.view.data,
                   bytes,
                   target.view.count * itemsize,
                   open(to, target_count_),
                   open(source.view.data, source_count_)};
}

void PreparedCollective::finish() const {
  if (!original_target_) return;
  StreamScope::staging().assign(original_target_, target.array(), target_count_);
}

}  // namespace pyshmem::core
