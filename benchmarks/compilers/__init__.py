"""Kernels in Python: Triton and Numba."""
