"""A file for each primitive, with its options, its reference, its kernels and its gradient."""
