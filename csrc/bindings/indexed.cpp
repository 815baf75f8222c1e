// The compiled half of get_at, put_at and the atomic_*_at calls.
#include "csrc/rma/host/indexed.h"

#include <algorithm>

#include "handles.h"
#include "operand.h"

namespace pyshmem::core {
namespace {

using Kind = Access::Kind;

struct Variant {
  const char* name;
  Kind kind;
  Atomic op = Atomic::Fetch;
};

constexpr Variant kVariants[] = {
    {"get_at", Kind::Get},
    {"put_at", Kind::Put},
    {"atomic_add_at", Kind::Update, Atomic::Add},
    {"atomic_min_at", Kind::Update, Atomic::Min},
    {"atomic_max_at", Kind::Update, Atomic::Max},
    {"atomic_and_at", Kind::Update, Atomic::And},
    {"atomic_or_at", Kind::Update, Atomic::Or},
    {"atomic_xor_at", Kind::Update, Atomic::Xor},
    {"atomic_fetch_add_at", Kind::FetchUpdate, Atomic::Add},
    {"atomic_swap_at", Kind::FetchUpdate, Atomic::Swap},
    {"atomic_compare_swap_at", Kind::FetchUpdate, Atomic::CompareSwap},
};

Access check_table(const Job& job, const Variant& variant, const Operand& table, const char* role) {
  Access access{variant.kind, variant.op};
  if (access.is_atomic()) access.word = table.require_word(variant.name);
  if (is_bitwise(access.op) && is_float(access.word))
    throw_error(ErrorKind::Type, variant.name, " does not exist for dtype ", table.dtype_text());
  symmetric_heap(job, table, role);
  if (access.kind != Kind::Get) table.require_writable();
  u64 bits = reinterpret_cast<u64>(table.view.data);
  for (int axis = 0; axis < table.view.ndim; ++axis)
    bits |= table.view.shape[axis] > 1 ? table.view.strides[axis] : 0;
  if (access.is_atomic() && bits % width_of(access.word))
    throw_error(ErrorKind::Value, "the target of ", variant.name, " is misaligned");
  return access;
}

// Words must be aligned too. Elements of other sizes are only copied.
bool is_dense(const Operand& operand) {
  const View& view = operand.view;
  const bool is_word = view.itemsize == 4 || view.itemsize == 8;
  return view.contiguous && !(is_word && reinterpret_cast<u64>(view.data) % view.itemsize);
}

// The call itself, or another PE, could change a symmetric operand while the table is being written.
bool is_private(const Job& job, const Operand& operand) {
  const Heap* heap = !operand.on_gpu ? job.heap.get() : job.gpu ? job.gpu->context.heap.get() : nullptr;
  return !heap || !operand.view.count || !heap->within_window(operand.view.data);
}

// Takes the operands that need no conversion: those that are contiguous and aligned, beside the table, and of
// the full shape. Each `take` returns whether its operand is one.
class PlainOperands {
 public:
  PlainOperands(const Job& job, const Operand& table, int axes, IndexedCall& call)
      : job_(job), table_(table), axes_(axes), call_(call) {}

  bool take_indices(nb::handle object) {
    if (axes_ > table_.view.ndim) return false;
    const Operand indices(object.ptr(), "indices");
    const long* const table_shape = table_.view.shape;
    index_axes_ = indices.view.ndim;
    shape.assign(indices.view.shape, indices.view.shape + index_axes_);
    shape.insert(shape.end(), table_shape + axes_, table_shape + table_.view.ndim);
    call_.count = indices.view.count;
    call_.rows = 1, call_.row_bytes = table_.view.itemsize;
    for (int axis = 0; axis < table_.view.ndim; ++axis)
      (axis < axes_ ? call_.rows : call_.row_bytes) *= table_shape[axis];
    return take(indices, call_.indices);
  }

  bool take_ranks(nb::handle object) {
    if (!PyLong_Check(object.ptr())) return take(Operand(object.ptr(), "pe"), call_.ranks);
    call_.ranks = {nullptr, Word::Int64, member(call_.members, object.ptr())};
    return true;
  }

  bool take_rows(nb::handle object, ItemRows& rows) {
    const Operand given(object.ptr(), table_);
    given.require_dtype_of(table_);
    const u64 size = given.view.itemsize;
    if (given.on_gpu || given.view.ndim || !size || sizeof rows.fill % size) {
      rows.data = given.view.data;
      return is_plain(given, shape.size());
    }
    for (u64 byte = 0; byte < sizeof rows.fill; byte += size)
      std::memcpy(reinterpret_cast<char*>(&rows.fill) + byte, given.view.data, size);
    return true;
  }

  std::vector<long> shape;  // of the values and the results
  nb::list used;            // what owns the operands' memory

 private:
  bool take(const Operand& given, Integers& integers) {
    if (!PyTypeNum_ISINTEGER(given.dtype->type_num) || !PyArray_ISNBO(given.dtype->byteorder) ||
        given.view.itemsize < 4) {
      return false;
    }
    integers = {given.view.data, given.require_word("an index"), 0};
    return is_plain(given, index_axes_);
  }

  bool is_plain(const Operand& given, size_t axes) {
    used.append(nb::handle(given.object));
    return given.on_gpu == table_.on_gpu && (!given.on_gpu || given.gpu_ordinal == table_.gpu_ordinal) &&
           is_dense(given) && (call_.access.kind == Kind::Get || is_private(job_, given)) &&
           std::ranges::equal(std::span(given.view.shape, given.view.ndim), std::span(shape).first(axes));
  }

  const Job& job_;
  const Operand& table_;
  const int axes_;
  IndexedCall& call_;
  size_t index_axes_ = 0;
};

void count_traffic(Traffic& traffic, Access access, u64 bytes) {
  if (access.is_atomic()) return void(traffic.atomics += bytes / width_of(access.word));
  traffic.add(access.kind == Kind::Get ? Direction::Get : Direction::Put, bytes);
}

void run_on_host(Runtime& runtime, Context& context, const char* name, const IndexedCall& call) {
  std::vector<u64> accessed;
  runtime.run_on_host(name, context,
                      [&](WaitContext& waiter) { accessed = access_by_index(waiter, context.path, call); });
  for (size_t rank = 0; rank < accessed.size(); ++rank)
    count_traffic(runtime.traffic[call.members.pe(rank)], call.access, accessed[rank]);
}

// Rings count the bytes that they carry. The host cannot see where an array of PEs sends the rest.
void run_on_gpu(Runtime& runtime, const char* name, const IndexedPlan& plan) {
  const IndexedCall& call = plan.launch.call;
  bool captured;
  runtime.run_on_stream(name, [&](WaitContext& waiter, StreamPath& path, cuda::Stream stream) {
    captured = path.access_by_index(waiter, stream, plan);
  });
  if (!call.ranks.data && !captured && (call.access.is_atomic() || !plan.posts))
    count_traffic(runtime.traffic[call.members.pe(call.ranks.one)], call.access, call.count * call.row_bytes);
}

// Returns NotImplemented, having done nothing, unless all operands are plain. The indices count the places on
// the table's first `axes` axes, in C order. `empty` takes the table, a shape and whether it wants bytes, and
// makes an array beside the table.
nb::object access_at(size_t number, nb::handle object, int axes, nb::handle indices, nb::handle conds,
                     nb::handle values, nb::handle ranks, nb::handle ctx, nb::handle empty) {
  const Variant& variant = kVariants[number % std::size(kVariants)];
  const CurrentRuntime runtime = CurrentRuntime::healthy();
  const auto context = choose_context(runtime->job, ctx.is_none() ? nullptr : ctx.ptr());
  const char* const role = variant.kind == Kind::Get ? "source" : "target";
  const Operand table(object.ptr(), role);
  IndexedCall call{};
  call.access = check_table(runtime->job, variant, table, role);
  call.table = flatten(table.view);
  call.members = context->members;
  PlainOperands operands(runtime->job, table, axes, call);
  if (indices.is_none() || !operands.take_indices(indices) || !operands.take_ranks(ranks) ||
      (call.access.compares() && !operands.take_rows(conds, call.conds)) ||
      (variant.kind != Kind::Get && !operands.take_rows(values, call.values))) {
    return nb::borrow(Py_NotImplemented);
  }

  nb::object result = nb::none();
  // New arrays come from pools that reuse memory in the stream's order. Keeping them for longer than the call
  // would pile them up while the host runs ahead.
  nb::list allocated;
  const auto allocate = [&](nb::object array) {
    allocated.append(array);
    return Operand(array.ptr(), "result").view.data;
  };
  if (call.access.fetches()) {
    nb::list shape;
    for (const long extent : operands.shape) shape.append(extent);
    call.results = allocate(result = empty(object, nb::tuple(shape), false));
  }
  if (!call.count) return result;

  const int pe = call.ranks.data ? -1 : call.members.pe(call.ranks.one);
  if (runtime->journal) runtime->journal->describe(pe, call.count * call.row_bytes);
  if (variant.op == Atomic::Swap || variant.op == Atomic::CompareSwap)
    runtime->job.health.activity().begin_poll();
  if (variant.kind != Kind::Get && (pe < 0 || pe == runtime->job.health.me())) table.note_write();
  if (!table.on_gpu) return run_on_host(*runtime, *context, variant.name, call), result;
  const auto temporary = [&](u64 bytes) { return allocate(empty(object, nb::make_tuple(bytes), true)); };
  run_on_gpu(*runtime, variant.name, IndexedPlan(runtime->job.gpu->context, call, temporary));
  runtime->keep_alive_for_streams(operands.used);
  return result;
}

}  // namespace

void bind_indexed(nb::module_& module) {
  nb::dict numbers;
  for (const Variant& variant : kVariants) numbers[variant.name] = &variant - kVariants;
  module.attr("INDEXED") = numbers;
  module.def("is_dense_and_private", [](nb::handle array) {
    const Operand operand(array.ptr(), "operand");
    return is_dense(operand) && is_private(CurrentRuntime()->job, operand);
  });
  const auto any = nb::arg().none();
  module.def("access_at", access_at, any, any, any, any, any, any, any, any, any);
}

}  // namespace pyshmem::core
