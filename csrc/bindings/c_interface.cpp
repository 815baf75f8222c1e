// The usual calls are made here, without the GIL. Any other is declined, having done nothing, and is made in
// Python instead. So errors, the checker, the tracer and order with the GPU have one implementation.
#include "c_interface.h"

#include <limits>
#include <thread>

#include "c_callers.h"
#include "csrc/common/waiters.h"

namespace pyshmem::core {
namespace {

static_assert(PYSHMEM_CMP_LE == int(Cmp::Le) && PYSHMEM_SIGNAL_ADD == int(Signal::Add) &&
              PYSHMEM_ATOMIC_MAX == int(Atomic::Max));

constexpr int kFailed = -1, kDeclined = -2;

struct LongWait {};

// Releases the GIL, if its thread has it, once the call proves slow.
class CWait final : public WaitContext {
 public:
  CWait(const char* name, Job& job) : WaitContext(name, job.health, job.context.path.progress()) {
    job.health.activity().enter(name);
  }
  CWait(const CWait&) = delete;
  ~CWait() {
    if (thread_) PyEval_RestoreThread(thread_);
  }

  void before_blocking() override {
    if (!thread_ && PyGILState_Check()) thread_ = PyEval_SaveThread();
  }
  // Python's call takes over, since it runs signal handlers and knows what other threads there are.
  void check_interrupt() override { throw LongWait{}; }

 private:
  PyThreadState* thread_ = nullptr;
};

// Runs `f` with the GIL, and turns what it throws into Python's exception.
template <class F>
[[gnu::noinline, gnu::cold]] int with_gil(F f) {
  const bool known_to_python = PyGILState_GetThisThreadState();
  const nb::gil_scoped_acquire gil;
  if (PyErr_Occurred()) return kFailed;  // An earlier call's exception stands.
  try {
    return f();
  } catch (const Error& error) {
    set_python_error(error);
  } catch (nb::python_error& error) {
    error.restore();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  if (known_to_python) return kFailed;
  const nb::python_error error;
  const std::string what = text(type_name(error.value().ptr()), ": ", str(error.value()));
  if (Runtime* runtime = CurrentRuntime::if_any()) {
    Health& health = runtime->job.health;
    health.fail(ErrorKind::Kernel, text("a call in a compiled thread on PE ", health.me(), " raised ", what));
  } else {
    print_line("a call in a compiled thread raised " + what);
  }
  return kFailed;
}

template <class Native, class InPython>
[[gnu::always_inline]] inline int dispatch(Native native, InPython in_python) {
  try {
    CCaller& caller = CCaller::own();
    const CCaller::Use use(caller);
    if (Runtime* runtime = use.runtime()) [[likely]] {
      if (const int status = native(runtime->job, caller); status != kDeclined) [[likely]]
        return status;
    }
  } catch (const LongWait&) {
  } catch (const std::exception&) {
    return with_gil([thrown = std::current_exception()]() -> int { std::rethrow_exception(thrown); });
  }
  return with_gil(in_python);
}

// Whether the PE exists, and the call has no fenced calls on the GPU to wait for.
inline bool can_address(const Job& job, long pe) {
  return u64(pe) < u64(job.context.members.size) && !(job.gpu && job.gpu->path.log().fenced());
}

inline bool same_type(const pyshmem_array& a, const pyshmem_array& b) {
  return a.kind == b.kind && a.itemsize == b.itemsize;
}

// The number of elements, or 0 if the shape makes no sense.
inline u64 count_of(const pyshmem_array& array) {
  if (array.ndim == 1) return std::max(array.shape[0], 0l);
  i64 count = u32(array.ndim) <= NPY_MAXDIMS;
  for (int i = 0; count && i < array.ndim; ++i) {
    if (array.shape[i] < 0 || __builtin_mul_overflow(count, array.shape[i], &count)) return 0;
  }
  return count;
}

// The bytes of an array that has them, and that could fit in memory; otherwise 0.
inline u64 bytes_of(const pyshmem_array& array) {
  u64 bytes;
  return __builtin_mul_overflow(count_of(array), u64(array.itemsize), &bytes) || bytes >> 56 ? 0 : bytes;
}

// An optional would pass through memory, which costs a third of an atomic's time.
constexpr Word kNoWord = Word(~0u);

inline Word word_of(const pyshmem_array& array) {
  const bool wide = array.itemsize == 8;
  if (!wide && array.itemsize != 4) return kNoWord;
  if (array.kind == 'i') return wide ? Word::Int64 : Word::Int32;
  if (array.kind == 'u') return wide ? Word::Uint64 : Word::Uint32;
  if (array.kind == 'f') return wide ? Word::Float64 : Word::Float32;
  return kNoWord;
}

// The type of the operand, if it is one aligned word in a symmetric array.
[[gnu::always_inline]] inline Word symmetric_word(const Job& job, CCaller& caller,
                                                  const pyshmem_array& array) {
  const Word word = word_of(array);
  const char* address = static_cast<char*>(array.data);
  const bool valid = word != kNoWord && count_of(array) == 1 && !(u64(address) & (array.itemsize - 1)) &&
                     caller.within_array(job, address, address + array.itemsize);
  return valid ? word : kNoWord;
}

inline u64 bits_at(const void* value, Word word) {
  u64 bits = 0;
  if (value) width_of(word) == 8 ? std::memcpy(&bits, value, 8) : std::memcpy(&bits, value, 4);
  return bits;
}

inline void store_bits(void* to, u64 bits, Word word) {
  width_of(word) == 8 ? std::memcpy(to, &bits, 8) : std::memcpy(to, &bits, 4);
}

// ---- Put and get

struct ArrayView : View {
  explicit ArrayView(const pyshmem_array& array)
      : View{static_cast<char*>(array.data),
             array.ndim,
             array.shape,
             array.strides,
             u64(array.itemsize),
             count_of(array),
             true} {
    if (!array.strides) strides = c_strides_;
    long step = itemsize;
    for (int i = ndim - 1; i >= 0; step *= shape[i--]) {
      c_strides_[i] = step;
      contiguous &= shape[i] == 1 || strides[i] == step;
    }
  }
  ArrayView(const ArrayView&) = delete;

  // Whether each axis steps over all the shorter ones, in C's order or Fortran's, so that no elements
  // overlap.
  bool has_distinct_elements() const {
    const auto nested = [&](int first, int step) {
      u64 span = itemsize;
      for (int n = 0, i = first; n < ndim; ++n, i += step) {
        if (shape[i] > 1 && u64(std::abs(strides[i])) < span) return false;
        span += std::abs(strides[i]) * (shape[i] - 1);
      }
      return true;
    };
    return contiguous || nested(ndim - 1, -1) || nested(0, 1);
  }

 private:
  long c_strides_[NPY_MAXDIMS];
};

struct TransferCall {
  const char* name;
  Direction direction;
  const pyshmem_array &target, &source;
  long pe;
  const long* size;
  bool nbi;
  const SignalLaunch* signal;
};

[[gnu::noinline]] int transfer(Job& job, CCaller& caller, const TransferCall& call) {
  if (!can_address(job, call.pe) || call.target.read_only || !same_type(call.target, call.source) ||
      !bytes_of(call.target) || !bytes_of(call.source))
    return kDeclined;
  const ArrayView target(call.target), source(call.source);
  const bool put = call.direction == Direction::Put;
  const Heap& heap = *job.heap;
  HostPath& path = job.context.path;
  const int pe = call.pe;
  const auto there = (put ? target : source).extent(), here = (put ? source : target).extent();
  const bool overlap =
      heap.maps(pe) && here.low < heap.peer_ptr(pe, there.high) && heap.peer_ptr(pe, there.low) < here.high;
  if (overlap || !target.has_distinct_elements() || !caller.within_array(job, there.low, there.high))
    return kDeclined;

  const bool direct = path.direct(pe);
  Transfer transfer(call.direction, target, source, call.size ? std::optional<i64>(*call.size) : std::nullopt,
                    direct || path.by_nic() ? 0 : enough_runs(false));
  const bool local_is_free = direct || transfer.inlined();
  const u32 flags = call.nbi || local_is_free ? kSignalIfIdle : kAwait;
  caller.traffic[pe].add(call.direction, transfer.bytes);
  CWait waiter(call.name, job);
  if (transfer.bytes) path.transfer(waiter, transfer, pe, call.signal ? kDefer : flags);
  if (const SignalLaunch* signal = call.signal) {
    ++caller.traffic[pe].atomics;
    path.signal(waiter, signal->signal, signal->op, signal->value, pe, flags);
  }
  return call.nbi && !local_is_free ? PYSHMEM_PENDING : 0;
}

// A short copy between like vectors, or of one element, with a PE that loads and stores reach. It returns
// false, having done nothing, for any other case.
template <Direction Dir>
[[gnu::always_inline]] inline bool try_copy(const char* name, Job& job, CCaller& caller,
                                            const pyshmem_array& target, const pyshmem_array& source,
                                            long pe) {
  if (u32(target.ndim) > 1 || u32(source.ndim) > u32(target.ndim) || target.strides || source.strides ||
      target.read_only || !same_type(target, source) || !can_address(job, pe)) [[unlikely]]
    return false;
  const u64 count = target.ndim ? target.shape[0] : 1, bytes = count * u32(target.itemsize);
  char *into = static_cast<char*>(target.data), *out_of = static_cast<char*>(source.data);
  char*& remote = Dir == Direction::Put ? into : out_of;
  if (count != u64(source.ndim ? source.shape[0] : 1) || (count | bytes) >= WaitContext::kLongCopyBytes ||
      !bytes || !caller.within_recent_array(remote, remote + bytes) || caller.direct_offsets[pe] == kUnmapped)
      [[unlikely]]
    return false;
  remote += caller.direct_offsets[pe];
  Activity& activity = *caller.activity;
  if (bytes == 8) [[likely]] {
    copy_bytes(into, out_of, 8);
  } else {
    copy_bytes(into, out_of, bytes);
  }
  caller.traffic[pe].add(Dir, bytes);
  activity.enter(name);
  return true;
}

template <Direction Dir>
constexpr const char* name_of(bool nbi) {
  return Dir == Direction::Put ? (nbi ? "put_nbi" : "put") : (nbi ? "get_nbi" : "get");
}

template <Direction Dir>
[[gnu::noinline]] int any_put_or_get(const pyshmem_array* target, const pyshmem_array* source, long pe,
                                     const long* size, int nbi) {
  const char* name = name_of<Dir>(nbi);
  return dispatch(
      [&](Job& job, CCaller& caller) {
        return transfer(job, caller, {name, Dir, *target, *source, pe, size, bool(nbi), nullptr});
      },
      [=] { return in_python::transfer(name, *target, *source, pe, size); });
}

template <Direction Dir>
int put_or_get(const pyshmem_array* target, const pyshmem_array* source, long pe, const long* size, int nbi) {
  if (CCaller* caller = CCaller::own_if_cached(); caller && !size) [[likely]] {
    const CCaller::Use use(*caller);
    Runtime* runtime = use.runtime();
    if (runtime && try_copy<Dir>(name_of<Dir>(nbi), runtime->job, *caller, *target, *source, pe)) [[likely]]
      return 0;
  }
  return any_put_or_get<Dir>(target, source, pe, size, nbi);
}

int put_signal(const pyshmem_array* target, const pyshmem_array* source, long pe, const pyshmem_array* signal,
               const void* value, int sigop, const long* size, int nbi) {
  const char* name = nbi ? "put_signal_nbi" : "put_signal";
  return dispatch(
      [&](Job& job, CCaller& caller) {
        if (symmetric_word(job, caller, *signal) != Word::Uint64 || signal->read_only ||
            u32(sigop) > PYSHMEM_SIGNAL_ADD)
          return kDeclined;
        const SignalLaunch then{static_cast<u64*>(signal->data), bits_at(value, Word::Uint64), Signal(sigop),
                                int(pe)};
        HostPath& path = job.context.path;
        if (size || path.by_nic() || !try_copy<Direction::Put>(name, job, caller, *target, *source, pe))
          return transfer(job, caller, {name, Direction::Put, *target, *source, pe, size, bool(nbi), &then});
        path.signal_directly(then.signal, then.op, then.value, pe);
        return ++caller.traffic[pe].atomics, 0;
      },
      [=] { return in_python::put_signal(name, *target, *source, pe, *signal, value, sigop, size); });
}

// ---- Atomics

// By operation, without and with a result.
constexpr const char* kAtomicNames[][2] = {
    {nullptr, "atomic_fetch"},          {"atomic_set", "atomic_swap"},
    {nullptr, "atomic_compare_swap"},   {"atomic_add", "atomic_fetch_add"},
    {"atomic_and", "atomic_fetch_and"}, {"atomic_or", "atomic_fetch_or"},
    {"atomic_xor", "atomic_fetch_xor"}, {"atomic_min", "atomic_fetch_min"},
    {"atomic_max", "atomic_fetch_max"}};

[[gnu::noinline]] int post_any_atomic(const char* name, Job& job, char* word, const AtomicCall& atomic,
                                      int pe, void* result, bool nbi) {
  CWait waiter(name, job);
  HostPath& path = job.context.path;
  if (nbi) return path.fetch_nbi(waiter, word, atomic, pe, static_cast<char*>(result)) ? PYSHMEM_PENDING : 0;
  const u64 old = path.atomic(waiter, word, atomic, pe, result);
  if (result) store_bits(result, old, atomic.word);
  return 0;
}

[[gnu::always_inline]] inline int any_atomic(int number, const pyshmem_array* target, const void* cond,
                                             const void* value, long pe, void* old,
                                             const pyshmem_array* fetch) {
  const Atomic op = Atomic(number);
  const char* name = u32(number) < std::size(kAtomicNames) ? kAtomicNames[number][old || fetch] : nullptr;
  if (op != Atomic::CompareSwap) cond = nullptr;
  if (op == Atomic::Fetch) value = nullptr;
  if (!name || (op == Atomic::CompareSwap && !cond) || (op != Atomic::Fetch && !value)) {
    return with_gil([=]() -> int {
      throw_error(ErrorKind::Value, "atomic operation ", number, " does not exist, or lacks an operand");
    });
  }
  const auto native = [&](Job& job, CCaller& caller) __attribute__((always_inline)) {
    const Word word = symmetric_word(job, caller, *target);
    if (word == kNoWord || !can_address(job, pe) || target->read_only || (is_bitwise(op) && is_float(word)) ||
        (fetch && (fetch->read_only || !same_type(*fetch, *target) || count_of(*fetch) != 1)))
      return kDeclined;
    const AtomicCall atomic{op, word, bits_at(value, word), bits_at(cond, word)};
    void* const result = fetch ? fetch->data : old;
    // Programs repeat these in order to wait.
    const bool reads = !atomic.value && (op == Atomic::Add || op == Atomic::Or || op == Atomic::Xor);
    if (result && (op <= Atomic::CompareSwap || reads)) job.health.activity().begin_poll();
    ++caller.traffic[pe].atomics;
    char* const address = static_cast<char*>(target->data);
    if (!job.context.path.direct_atomics(pe))
      return post_any_atomic(name, job, address, atomic, pe, result, fetch);
    job.health.activity().enter(name);
    const u64 bits = processor_atomic(job.heap->peer_ptr(pe, address), atomic);
    if (result) store_bits(result, bits, word);
    return 0;
  };
  return dispatch(native, [=] {
    in_python::atomic(name, *target, cond, value, pe, old, fetch);
    return fetch ? PYSHMEM_PENDING : 0;
  });
}

int atomic(int op, const pyshmem_array* target, const void* cond, const void* value, long pe, void* old) {
  return any_atomic(op, target, cond, value, pe, old, nullptr);
}

int atomic_nbi(int op, const pyshmem_array* target, const void* cond, const void* value, long pe,
               const pyshmem_array* fetch) {
  return any_atomic(op, target, cond, value, pe, nullptr, fetch);
}

// ---- Ordering and waiting

enum class Polls { Once, UntilMet };

// A signal's calls have a `seen`.
int poll(const char* name, Polls polls, const pyshmem_array* ivar, int cmp, const void* value, void* seen) {
  const auto native = [&](Job& job, CCaller& caller) {
    const Word word = symmetric_word(job, caller, *ivar);
    if (word == kNoWord || u32(cmp) > PYSHMEM_CMP_LE || (seen && word != Word::Uint64)) return kDeclined;
    if (polls == Polls::Once) job.health.activity().begin_poll();
    CWait waiter(name, job);
    return with_type(word, [&]<class T>(T) {
      const T awaited = bit_cast<T>(bits_at(value, word));
      u64 bits;
      const auto met = [&] {
        bits = load_word(static_cast<char*>(ivar->data), sizeof(T));
        return holds(bit_cast<T>(bits), Cmp(cmp), awaited);
      };
      const bool at_once = met();
      if (!at_once && polls == Polls::UntilMet) waiter.wait_for_store(Awaited::Value, job.health.me(), met);
      if (seen) store_bits(seen, bits, word);
      return int(polls == Polls::Once && !seen && at_once);
    });
  };
  return dispatch(native, [=] { return in_python::wait(name, *ivar, cmp, value, seen); });
}

int wait_until(const pyshmem_array* ivar, int cmp, const void* value) {
  return poll("wait_until", Polls::UntilMet, ivar, cmp, value, nullptr);
}

int test(const pyshmem_array* ivar, int cmp, const void* value) {
  return poll("test", Polls::Once, ivar, cmp, value, nullptr);
}

int signal_wait_until(const pyshmem_array* signal, int cmp, const void* value, void* seen) {
  u64 unwanted;
  return poll("signal_wait_until", Polls::UntilMet, signal, cmp, value, seen ? seen : &unwanted);
}

int signal_fetch(const pyshmem_array* signal, void* seen) {
  return poll("signal_fetch", Polls::Once, signal, PYSHMEM_CMP_EQ, nullptr, seen);
}

template <Polls How>
int poll_many(int form, const pyshmem_array* ivars, int cmp, const pyshmem_array* values,
              const pyshmem_array* status, long* indices) {
  return with_gil([=] {
    return in_python::wait_many(How == Polls::Once ? "test" : "wait_until", form, *ivars, cmp, *values,
                                status, indices);
  });
}

int fence() {
  return dispatch(
      [](Job& job, CCaller&) {
        if (job.gpu || job.context.path.fence_needs_quiet()) return kDeclined;
        return job.context.path.fence(), 0;
      },
      [] { return in_python::call("fence"), 0; });
}

int after_completion(int status) {
  if (!status) CCaller::own().release_held();
  return status;
}

int quiet() {
  return after_completion(dispatch(
      [](Job& job, CCaller& caller) {
        if (job.gpu) return kDeclined;
        CWait waiter("quiet", job);
        job.context.path.quiet(waiter);
        return ++caller.quiets, 0;
      },
      [] { return in_python::call("quiet"), 0; }));
}

// The GIL guards a team's collectives, and the heap's upkeep that this one sees to.
int barrier_all() {
  return after_completion(with_gil([] { return in_python::call("barrier_all"), 0; }));
}

int my_pe() {
  return dispatch([](Job& job, CCaller&) { return job.health.me(); },
                  [] { return in_python::query("my_pe"); });
}

int n_pes() {
  return dispatch([](Job& job, CCaller&) { return job.health.pes(); },
                  [] { return in_python::query("n_pes"); });
}

// ---- For compilers

// Calls `f` with a zero of the array's C++ type. Returns false if it is no real number.
template <class F>
bool with_number(const pyshmem_array& array, F f) {
  if (const Word word = word_of(array); word != kNoWord) return with_type(word, f);
  if (array.kind == 'i') return array.itemsize == 2 ? f(short{}) : array.itemsize == 1 && f((signed char){});
  return array.kind == 'u' && (array.itemsize == 2 ? f(u16{}) : array.itemsize == 1 && f(u8{}));
}

template <class To, class From>
bool fits(From value) {
  using Limits = std::numeric_limits<To>;
  if constexpr (std::is_floating_point_v<To>) {
    return std::is_integral_v<From> || !std::isfinite(value) || std::abs(double(value)) <= Limits::max();
  } else if constexpr (std::is_integral_v<From>) {
    return std::in_range<To>(value);
  } else {
    return value >= double(Limits::min()) && value < double(Limits::max()) + 1 && From(To(value)) == value;
  }
}

int convert(const pyshmem_array* to, const pyshmem_array* from) {
  const bool converted = with_number(*from, [&]<class From>(From value) {
    std::memcpy(&value, from->data, sizeof value);
    return with_number(*to, [&]<class To>(To result) {
      return fits<To>(value) && (result = To(value), std::memcpy(to->data, &result, sizeof result));
    });
  });
  return converted ? 0 : with_gil([=] { return in_python::convert(*to, *from), 0; });
}

int release_after_quiet(void (*release)(void*), void* owner, long bytes) {
  return CCaller::own().hold({release, owner}, bytes) ? quiet() : 0;
}

int keep_error() {
  CCaller& caller = CCaller::own();
  const nb::gil_scoped_acquire gil;
  PyObject* error = PyErr_Occurred() ? nb::python_error().value().inc_ref().ptr() : nullptr;
  Py_XSETREF(caller.kept_error, error);
  return 0;
}

// ---- For a compiled loop that does nothing but read arrays, which is a wait if any of them is symmetric

// It starts as zeros, on the loop's stack.
struct LoopWait {
  u64 start, began;  // by this thread's clock, and by the job's
  PyObject* job;     // a reference to the runtime, once the wait is long
};

int end_loop(LoopWait* wait) {
  if (PyObject* const job = wait->job) {
    const nb::gil_scoped_acquire gil;
    nb::inst_ptr<Runtime>(job)->job.health.activity().end_wait();
    set_waiting(false);
    Py_DECREF(job);
  }
  *wait = {};
  return 0;
}

// Called in each turn, as `WaitContext::Spin::again` would be. Returns 1 if no array is symmetric.
int pause_loop(LoopWait* wait, const char* const* arrays, int count) {
  constexpr const char* kName = "a compiled loop";
  const u64 now = clock_ns();
  if (!wait->start) wait->start = now;
  const u64 waited = now - wait->start;
  if (waited < WaitContext::kSleepAfterNs)
    return waited < WaitContext::kYieldAfterNs ? cpu_relax() : back_off(), 0;
  return with_gil([=] {
    if (!wait->job) {
      Runtime* runtime = CurrentRuntime::if_any();
      const auto is_symmetric = [&](const char* array) { return runtime->job.heap->within_window(array); };
      if (!runtime || std::none_of(arrays, arrays + count, is_symmetric)) return 1;
      *wait = {wait->start, runtime->job.health.clock(), nb::find(runtime).release().ptr()};
      runtime->job.health.activity().begin_wait(now);
      set_waiting(true);
    }
    Health& health = nb::inst_ptr<Runtime>(wait->job)->job.health;
    PythonCall(kName, health).run([&](PythonCall& waiter) {
      waiter.check_interrupt();
      health.activity().wait(kName, wait->start, now);
      if (waited > kStalledNs && !waiter.multithreaded) health.activity().stall(now);
      if (health.overdue(wait->began)) health.time_out(kName, "a symmetric array to change", health.others());
      if (health.stopped()) health.raise();
      std::this_thread::sleep_for(std::chrono::nanoseconds(std::min(waited / 16, waiter.max_sleep_ns)));
    });
    return 0;
  });
}

void raise_kept_error() {
  const nb::object error = nb::steal(std::exchange(CCaller::own().kept_error, nullptr));
  if (!error) return void(CurrentRuntime::healthy());  // The failure was the job's.
  PyErr_SetObject(error.type().ptr(), error.ptr());
  throw nb::python_error();
}

constexpr pyshmem_api kApi{.bytes = sizeof(pyshmem_api),
                           .my_pe = my_pe,
                           .n_pes = n_pes,
                           .put = put_or_get<Direction::Put>,
                           .get = put_or_get<Direction::Get>,
                           .put_signal = put_signal,
                           .atomic = atomic,
                           .atomic_nbi = atomic_nbi,
                           .wait_until = wait_until,
                           .test = test,
                           .signal_wait_until = signal_wait_until,
                           .signal_fetch = signal_fetch,
                           .wait_until_many = poll_many<Polls::UntilMet>,
                           .test_many = poll_many<Polls::Once>,
                           .fence = fence,
                           .quiet = quiet,
                           .barrier_all = barrier_all,
                           .convert = convert,
                           .release_after_quiet = release_after_quiet,
                           .keep_error = keep_error};

}  // namespace

void bind_c_interface(nb::module_& module) {
  module.attr("host_api") = nb::capsule(&kApi, "pyshmem._core.host_api");
  module.attr("HOST_API_ADDRESS") = reinterpret_cast<u64>(&kApi);
  module.attr("PAUSE_LOOP_ADDRESS") = reinterpret_cast<u64>(&pause_loop);
  module.attr("END_LOOP_ADDRESS") = reinterpret_cast<u64>(&end_loop);
  module.def("raise_kept_error", raise_kept_error);
}

}  // namespace pyshmem::core
