// The Python module. It links neither torch nor OpenMP, and uses only Python's stable ABI.
#pragma once

#include <Python.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include "affine.h"
#include "edge.h"
#include "extreme.h"
#include "losses.h"
#include "moments.h"
#include "norm.h"
#include "product.h"
#include "scan.h"
#include "schedule.h"
#include "softmax.h"
#include "sum.h"
#include "top.h"

namespace ml {

struct NamedKernel {
  const char* name;
  void (*run)(const Job&);
};

constexpr NamedKernel kKernels[] = {
    {"sum", run<Sum<Identity>>},
    {"sum_backward", run<SumBackward<Identity>>},
    {"total_weight", run<TotalWeight>},
    {"loss", run<Sum<PointwiseLoss>>},
    {"loss_backward", run<SumBackward<PointwiseLoss>>},
    {"variance", run<Variance>},
    {"variance_backward", run<VarianceBackward>},
    {"normalise", run<Normalise>},
    {"normalise_backward", run<NormaliseBackward>},
    {"extreme", run<Extreme>},
    {"extreme_backward", run<ExtremeBackward>},
    {"locate_extreme", run<LocateExtreme>},
    {"edge", run_shape<Edge, Shape::kRows>},
    {"edge_backward", run_shape<EdgeBackward, Shape::kRows>},
    {"softmax", run<Softmax>},
    {"log_softmax", run<LogSoftmax>},
    {"softmax_backward", run<SoftmaxBackward>},
    {"logsumexp", run<LogSumExp>},
    {"negative_log_likelihood", run_shape<NegativeLogLikelihood, Shape::kRun>},
    {"fill", run_shape<Fill, Shape::kRun>},
    {"affine", run_shape<Affine, Shape::kRun>},
    {"products", run<Products>},
    {"norm", run<Norm>},
    {"norm_backward", run<NormBackward>},
    {"product", run<Product>},
    {"product_backward", run<ProductBackward>},
    {"running_sum", run<Scan<RunningSum>>},
    {"hold", run<Scan<Hold>>},
    {"collect", run<Scan<Collect>>},
    {"locate_top", run<LocateTop>},
};

// A large result is fresh memory, and faulting it in 4 KiB at a time takes longer than the kernel.
inline void ask_for_huge_pages([[maybe_unused]] char* start, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  if (bytes < (1 << 22)) return;
  const auto page = static_cast<uintptr_t>(getpagesize());
  const uintptr_t skipped = -reinterpret_cast<uintptr_t>(start) % page;
  madvise(start + skipped, (bytes - skipped) / page * page, MADV_HUGEPAGE);
#endif
}

// run(plan, threads, options, *addresses) -> fault. Absent operands have no address.
inline PyObject* run_kernel(PyObject* /*module*/, PyObject* const* arguments, Py_ssize_t count) {
  constexpr Py_ssize_t kFirstAddress = 3;
  if (count < kFirstAddress || PyBytes_Size(arguments[0]) != sizeof(Plan)) {
    PyErr_SetString(PyExc_RuntimeError,
                    "The kernels are out of date. Install masked_layers again.");
    return nullptr;
  }
  const Plan& plan = *reinterpret_cast<const Plan*>(PyBytes_AsString(arguments[0]));
  std::atomic<Fault> fault = kNoFault;
  Job job(plan, fault);
  if (pool.run_team != nullptr) job.threads = static_cast<int>(PyLong_AsLong(arguments[1]));
  for (Py_ssize_t i = 0; i < std::min<Py_ssize_t>(kOptions, PyTuple_Size(arguments[2])); ++i) {
    job.options[i] = PyFloat_AsDouble(PyTuple_GetItem(arguments[2], i));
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
    kKernels[plan.kernel].run(job);
  } catch (const std::bad_alloc&) {
    is_out_of_memory = true;
  }
  PyEval_RestoreThread(released);
  return is_out_of_memory ? PyErr_NoMemory() : PyLong_FromLong(fault);
}

inline PyObject* kernel_names(PyObject* /*module*/, PyObject* /*nothing*/) {
  PyObject* const names = PyTuple_New(std::size(kKernels));
  for (size_t i = 0; names != nullptr && i < std::size(kKernels); ++i) {
    PyTuple_SetItem(names, static_cast<Py_ssize_t>(i), PyUnicode_FromString(kKernels[i].name));
  }
  return names;
}

// use_pool(address of GOMP_parallel, address of omp_get_thread_num)
inline PyObject* use_pool(PyObject* /*module*/, PyObject* arguments) {
  PyObject* run_team = nullptr;
  PyObject* thread_number = nullptr;
  if (PyArg_ParseTuple(arguments, "OO", &run_team, &thread_number) == 0) return nullptr;
  pool = {reinterpret_cast<decltype(pool.run_team)>(PyLong_AsVoidPtr(run_team)),
          reinterpret_cast<decltype(pool.thread_number)>(PyLong_AsVoidPtr(thread_number))};
  // The pool's threads do not exist in a forked child, which would wait for them forever.
  pthread_atfork(nullptr, nullptr, [] { pool = {}; });
  return PyErr_Occurred() != nullptr ? nullptr : Py_BuildValue("");
}

inline PyObject* create_module(const char* name) {
  static PyMethodDef methods[] = {
      {"run", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(run_kernel)),
       METH_FASTCALL, nullptr},
      {"kernel_names", kernel_names, METH_NOARGS, nullptr},
      {"use_pool", use_pool, METH_VARARGS, nullptr},
      {},
  };
  static PyModuleDef definition = {
      PyModuleDef_HEAD_INIT, name, nullptr, -1, methods, nullptr, nullptr, nullptr, nullptr};
  return PyModule_Create(&definition);
}

}  // namespace ml
