// An extension in C, as a user would write one, for tests/jobs/test_c_interface.py.
#include <pthread.h>
#include <pyshmem/host.h>

static const pyshmem_api* shmem;

// Sends the first half of `rows` into the right neighbour's second half, and takes a ticket from PE 0.
static PyObject* ring(PyObject* module, PyObject* args) {
  Py_buffer rows, words;
  if (!PyArg_ParseTuple(args, "w*w*", &rows, &words)) return NULL;
  const long count = rows.len / 16;
  const unsigned long one = 1;
  unsigned long ticket, seen;
  const pyshmem_array source = pyshmem_vector(rows.buf, &count, 'f', 8);
  const pyshmem_array target = pyshmem_vector((double*)rows.buf + count, &count, 'f', 8);
  const pyshmem_array arrived = pyshmem_element(words.buf, 'u', 8);
  const pyshmem_array tickets = pyshmem_element((unsigned long*)words.buf + 1, 'u', 8);

  PyThreadState* thread = PyEval_SaveThread();
  const int right = (shmem->my_pe() + 1) % shmem->n_pes();
  const int failed =
      shmem->put_signal(&target, &source, right, &arrived, &one, PYSHMEM_SIGNAL_ADD, NULL, 0) ||
      shmem->signal_wait_until(&arrived, PYSHMEM_CMP_GE, &one, &seen) ||
      shmem->atomic(PYSHMEM_ATOMIC_ADD, &tickets, NULL, &one, 0, &ticket) || shmem->barrier_all();
  PyEval_RestoreThread(thread);
  PyBuffer_Release(&rows);
  PyBuffer_Release(&words);
  return failed ? NULL : Py_BuildValue("kk", seen, ticket);
}

struct Increments {
  void* word;
  long pe;
};

static void* increment(void* argument) {
  const struct Increments* increments = argument;
  const pyshmem_array word = pyshmem_element(increments->word, 'u', 8);
  const unsigned long one = 1;
  for (int i = 0; i < 100 && !shmem->atomic(PYSHMEM_ATOMIC_ADD, &word, NULL, &one, increments->pe, NULL);
       ++i) {
  }
  return NULL;
}

// Four threads that Python does not know each add 100 to PE `pe`'s word.
static PyObject* add_in_threads(PyObject* module, PyObject* args) {
  Py_buffer word;
  long pe;
  if (!PyArg_ParseTuple(args, "w*l", &word, &pe)) return NULL;
  struct Increments increments = {word.buf, pe};
  pthread_t threads[4];
  PyThreadState* thread = PyEval_SaveThread();
  for (int i = 0; i < 4; ++i) pthread_create(&threads[i], NULL, increment, &increments);
  for (int i = 0; i < 4; ++i) pthread_join(threads[i], NULL);
  PyEval_RestoreThread(thread);
  PyBuffer_Release(&word);
  Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"ring", ring, METH_VARARGS}, {"add_in_threads", add_in_threads, METH_VARARGS}, {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "c_extension", NULL, -1, methods};

PyMODINIT_FUNC PyInit_c_extension(void) {
  return (shmem = pyshmem_import()) ? PyModule_Create(&definition) : NULL;
}
