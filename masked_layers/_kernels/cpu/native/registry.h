// The kernels by name. Each primitive's file adds its own while the module loads.
#pragma once

#include <vector>

#include "job.h"

// Declares a kernel's options. Python passes them by these names.
#define ML_OPTIONS(Name, ...)                           \
  struct Name {                                         \
    double __VA_ARGS__;                                 \
    static constexpr const char* kNames = #__VA_ARGS__; \
  }

namespace ml {

struct NoOptions {
  static constexpr const char* kNames = "";
};

struct NamedKernel {
  const char* name;
  const char* options;
  void (*run)(const Job&);
};

std::vector<NamedKernel>& kernels();

template <class Options = NoOptions>
struct Registered {
  Registered(const char* name, void (*run)(const Job&)) noexcept {
    kernels().push_back({name, Options::kNames, run});
  }
};

}  // namespace ml
