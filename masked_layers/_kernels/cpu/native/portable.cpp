// setup.py compiles this with the flags of its instruction set.
#include "module.h"

PyMODINIT_FUNC PyInit_portable() { return ml::create_module("portable"); }
