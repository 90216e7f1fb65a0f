// The Python module. It links neither torch nor OpenMP, and uses only Python's stable ABI.
#include <Python.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstddef>

#include "registry.h"
#include "threads.h"

namespace ml {

std::vector<NamedKernel>& kernels() {
  static std::vector<NamedKernel> all;
  return all;
}

namespace {

constexpr int kInterface = 2;  // raised whenever library.py has to ask in another way

struct Constant {
  const char* name;
  long long value;
};

#define ML_FIELD(name) \
  Constant { #name, offsetof(Plan, name) }
constexpr std::array kOffsets{
    ML_FIELD(kernel),        ML_FIELD(is_double),    ML_FIELD(reduces_columns),
    ML_FIELD(by_rank),       ML_FIELD(has_segments), ML_FIELD(is_plain),
    ML_FIELD(out_bytes),     ML_FIELD(piece_planes), ML_FIELD(piece_lines),
    ML_FIELD(piece_columns), ML_FIELD(dtype),        ML_FIELD(lines),
    ML_FIELD(columns),       ML_FIELD(kept),         ML_FIELD(planes),
};

constexpr Constant of(const char* name, Dtype dtype) {
  return {name, static_cast<long long>(dtype)};
}

// Python plans by the first three. A test compares the others with their twins in operands.py.
constexpr Constant kConstants[] = {
    {"plan_bytes", sizeof(Plan)},
    {"max_axes", kMaxAxes},
    {"ordered_piece", kOrderedPiece},
    {"X", kX},
    {"MASK", kMask},
    {"WEIGHTS", kWeights},
    {"OTHER", kOther},
    {"EXTRA", kExtra},
    {"GRAD", kGrad},
    {"OUT", kOut},
    {"SLOTS", kSlots},
    of("float32", Dtype::kFloat32),
    of("float64", Dtype::kFloat64),
    of("bfloat16", Dtype::kBFloat16),
    of("float16", Dtype::kFloat16),
    of("bool", Dtype::kBool),
    of("uint8", Dtype::kUInt8),
    of("int8", Dtype::kInt8),
    of("int16", Dtype::kInt16),
    of("int32", Dtype::kInt32),
    of("int64", Dtype::kInt64),
    of("absent", Dtype::kAbsent),
};

// A large result is fresh memory, and faulting it in 4 KiB at a time takes longer than the kernel.
void ask_for_huge_pages([[maybe_unused]] char* start, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  if (bytes < (1 << 22)) return;
  const auto page = static_cast<uintptr_t>(getpagesize());
  const uintptr_t skipped = -reinterpret_cast<uintptr_t>(start) % page;
  madvise(start + skipped, (bytes - skipped) / page * page, MADV_HUGEPAGE);
#endif
}

// run(plan, threads, options, *addresses) -> fault. Absent operands have no address.
PyObject* run_kernel(PyObject* /*module*/, PyObject* const* arguments, Py_ssize_t count) {
  constexpr Py_ssize_t kFirstAddress = 3;
  if (count < kFirstAddress || PyBytes_Size(arguments[0]) != sizeof(Plan)) {
    PyErr_SetString(PyExc_TypeError, "run takes a plan, threads, options and addresses.");
    return nullptr;
  }
  const Plan& plan = *reinterpret_cast<const Plan*>(PyBytes_AsString(arguments[0]));
  std::atomic<Fault> fault = kNoFault;
  Job job(plan, fault);
  if (pool.run_team != nullptr) job.threads = static_cast<int>(PyLong_AsLong(arguments[1]));
  for (Py_ssize_t i = 0; i < std::min<Py_ssize_t>(kOptions, PyTuple_Size(arguments[2])); ++i) {
    job.numbers[i] = PyFloat_AsDouble(PyTuple_GetItem(arguments[2], i));
  }
  Py_ssize_t next = kFirstAddress;
  for (int slot = 0; slot < kSlots; ++slot) {
    if (!job.has(static_cast<Slot>(slot))) continue;
    if (next < count) job.start[slot] = static_cast<char*>(PyLong_AsVoidPtr(arguments[next++]));
    if (job.start[slot] == nullptr) {
      PyErr_SetString(PyExc_RuntimeError, "A tensor's storage has been freed.");
    }
  }
  if (PyErr_Occurred() != nullptr) return nullptr;

  bool is_out_of_memory = false;
  PyThreadState* const released = PyEval_SaveThread();
  try {
    ask_for_huge_pages(job.start[kOut], plan.out_bytes);
    kernels()[plan.kernel].run(job);
  } catch (const std::bad_alloc&) {
    is_out_of_memory = true;
  }
  PyEval_RestoreThread(released);
  return is_out_of_memory ? PyErr_NoMemory() : PyLong_FromLong(fault);
}

// A tuple of pair(item) for each item.
template <class Items, class Pair>
PyObject* pairs(const Items& items, const Pair& pair) {
  PyObject* const listed = PyTuple_New(static_cast<Py_ssize_t>(std::size(items)));
  for (size_t i = 0; listed != nullptr && i < std::size(items); ++i) {
    PyTuple_SetItem(listed, static_cast<Py_ssize_t>(i), pair(items[i]));
  }
  return listed;
}

PyObject* with_name(const Constant& constant) {
  return Py_BuildValue("sL", constant.name, constant.value);
}

PyObject* list_kernels(PyObject* /*module*/, PyObject* /*nothing*/) {
  return pairs(kernels(), [](const NamedKernel& kernel) {
    return Py_BuildValue("ss", kernel.name, kernel.options);
  });
}
PyObject* list_offsets(PyObject* /*module*/, PyObject* /*nothing*/) {
  return pairs(kOffsets, with_name);
}
PyObject* list_constants(PyObject* /*module*/, PyObject* /*nothing*/) {
  return pairs(kConstants, with_name);
}

// use_pool(address of GOMP_parallel, address of omp_get_thread_num)
PyObject* use_pool(PyObject* /*module*/, PyObject* arguments) {
  PyObject* run_team = nullptr;
  PyObject* thread_number = nullptr;
  if (PyArg_ParseTuple(arguments, "OO", &run_team, &thread_number) == 0) return nullptr;
  pool = {reinterpret_cast<decltype(pool.run_team)>(PyLong_AsVoidPtr(run_team)),
          reinterpret_cast<decltype(pool.thread_number)>(PyLong_AsVoidPtr(thread_number))};
  // The pool's threads do not exist in a forked child, which would wait for them forever.
  pthread_atfork(nullptr, nullptr, [] { pool = {}; });
  return PyErr_Occurred() != nullptr ? nullptr : Py_BuildValue("");
}

PyObject* create_module(const char* name) {
  static PyMethodDef methods[] = {
      {"run", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(run_kernel)),
       METH_FASTCALL, nullptr},
      {"kernels", list_kernels, METH_NOARGS, nullptr},
      {"offsets", list_offsets, METH_NOARGS, nullptr},
      {"constants", list_constants, METH_NOARGS, nullptr},
      {"use_pool", use_pool, METH_VARARGS, nullptr},
      {},
  };
  static PyModuleDef definition = {
      PyModuleDef_HEAD_INIT, name, nullptr, -1, methods, nullptr, nullptr, nullptr, nullptr};
  PyObject* const module = PyModule_Create(&definition);
  if (module == nullptr) return nullptr;
#ifdef Py_GIL_DISABLED  // kernels share no state, and run without the GIL anyway
  PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED);
#endif
  PyModule_AddIntConstant(module, "interface", kInterface);
  return module;
}

}  // namespace
}  // namespace ml

// setup.py names the module after its instruction set.
PyMODINIT_FUNC ML_MODULE_INIT() { return ml::create_module("masked_layers_kernels"); }
