// pyshmem's host calls on the CPU heap, for C, C++ and Cython. There is nothing to link.
//
// Compile with `pyshmem.get_include()` on the include path, and call pyshmem_import() once. Any thread may
// then make these calls, with or without the GIL. Each has the meaning and the checks of its namesake in
// Python, on the default context. It returns -1 on failure, with Python's exception set. A thread that Python
// does not know has nowhere to keep an exception, so there a failure fails the job.
#ifndef PYSHMEM_HOST_H
#define PYSHMEM_HOST_H

#include <Python.h>

// An array as NumPy describes one.
typedef struct pyshmem_array {
  void* data;
  const long* shape;
  const long* strides;  // in bytes; null for C order
  int ndim;
  int itemsize;
  char kind;  // NumPy's: 'b', 'i', 'u', 'f' or 'c', and 'V' for anything else
  char read_only;
} pyshmem_array;

// One element at `data`. As the source of a put, it fills the target.
static inline pyshmem_array pyshmem_element(const void* data, char kind, int itemsize) {
  const pyshmem_array array = {(void*)data, NULL, NULL, 0, itemsize, kind, 0};
  return array;
}

// `*count` adjacent elements at `data`. The count must outlive the result.
static inline pyshmem_array pyshmem_vector(const void* data, const long* count, char kind, int itemsize) {
  const pyshmem_array array = {(void*)data, count, NULL, 1, itemsize, kind, 0};
  return array;
}

enum { PYSHMEM_CMP_EQ, PYSHMEM_CMP_NE, PYSHMEM_CMP_GT, PYSHMEM_CMP_GE, PYSHMEM_CMP_LT, PYSHMEM_CMP_LE };
enum { PYSHMEM_SIGNAL_SET, PYSHMEM_SIGNAL_ADD };
enum {
  PYSHMEM_ATOMIC_FETCH,
  PYSHMEM_ATOMIC_SWAP,
  PYSHMEM_ATOMIC_COMPARE_SWAP,
  PYSHMEM_ATOMIC_ADD,
  PYSHMEM_ATOMIC_AND,
  PYSHMEM_ATOMIC_OR,
  PYSHMEM_ATOMIC_XOR,
  PYSHMEM_ATOMIC_MIN,
  PYSHMEM_ATOMIC_MAX
};

// The forms of a wait or test on many variables. Adding PYSHMEM_VECTOR gives each variable its own value.
enum { PYSHMEM_ALL, PYSHMEM_ANY, PYSHMEM_SOME, PYSHMEM_VECTOR = 4 };

// What an _nbi call returns in place of 0 if its local operand is in use until the next quiet.
enum { PYSHMEM_PENDING = 1 };

// A `size` may be null. Each `value`, `cond`, `old` and `seen` is an element of the target's own type.
typedef struct pyshmem_api {
  size_t bytes;  // of this table, which later versions only add to

  int (*my_pe)(void);
  int (*n_pes)(void);

  int (*put)(const pyshmem_array* target, const pyshmem_array* source, long pe, const long* size, int nbi);
  int (*get)(const pyshmem_array* target, const pyshmem_array* source, long pe, const long* size, int nbi);
  int (*put_signal)(const pyshmem_array* target, const pyshmem_array* source, long pe,
                    const pyshmem_array* signal, const void* value, int sigop, const long* size, int nbi);

  // With a null `old`, it fetches nothing. `cond` and `value` may be null if `op` has no use for them.
  int (*atomic)(int op, const pyshmem_array* target, const void* cond, const void* value, long pe, void* old);
  int (*atomic_nbi)(int op, const pyshmem_array* target, const void* cond, const void* value, long pe,
                    const pyshmem_array* fetch);

  int (*wait_until)(const pyshmem_array* ivar, int cmp, const void* value);
  int (*test)(const pyshmem_array* ivar, int cmp, const void* value);  // returns 1 or 0
  int (*signal_wait_until)(const pyshmem_array* signal, int cmp, const void* value, void* seen);
  int (*signal_fetch)(const pyshmem_array* signal, void* seen);

  // These take the GIL for each poll. `status` may be null. PYSHMEM_ALL returns 1 if all have met the
  // condition, or else 0. The other forms return how many `indices` they stored: at most one, or one for each
  // variable.
  int (*wait_until_many)(int form, const pyshmem_array* ivars, int cmp, const pyshmem_array* values,
                         const pyshmem_array* status, long* indices);
  int (*test_many)(int form, const pyshmem_array* ivars, int cmp, const pyshmem_array* values,
                   const pyshmem_array* status, long* indices);

  int (*fence)(void);
  int (*quiet)(void);
  int (*barrier_all)(void);

  // The rest is for compilers, such as Numba, whose programs cannot see to these things themselves.

  // Takes one number in another type, as a call in Python would. It may be rounded, but not otherwise change.
  int (*convert)(const pyshmem_array* to, const pyshmem_array* from);
  // Calls `release(owner)` once this thread's pending calls are complete. The owner holds about `bytes`.
  int (*release_after_quiet)(void (*release)(void*), void* owner, long bytes);
  // Clears Python's exception, and keeps it until `pyshmem._core.raise_kept_error` is called.
  int (*keep_error)(void);
} pyshmem_api;

// Needs the GIL. Returns null on failure, with Python's exception set.
static inline const pyshmem_api* pyshmem_import(void) {
  const pyshmem_api* api;
  PyObject* module = PyImport_ImportModule("pyshmem._public");
  if (!module) return NULL;
  Py_DECREF(module);
  api = (const pyshmem_api*)PyCapsule_Import("pyshmem._core.host_api", 0);
  if (!api || api->bytes >= sizeof *api) return api;
  PyErr_SetString(PyExc_ImportError, "this extension was compiled for a later version of pyshmem");
  return NULL;
}

#endif
