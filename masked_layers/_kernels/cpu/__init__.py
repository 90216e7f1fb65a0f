"""The C++ kernels: loading them, planning a call, and each primitive in their terms."""
