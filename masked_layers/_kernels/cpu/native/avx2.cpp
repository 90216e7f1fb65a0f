// setup.py compiles this with the flags of its instruction set.
#include "module.h"

PyMODINIT_FUNC PyInit_avx2() { return ml::create_module("avx2"); }
