"""The C++ kernels: loading them, and planning and making a call."""
