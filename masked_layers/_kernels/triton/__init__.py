"""The Triton kernels. Only launch.py and plan.py can be imported without Triton."""
