"""Imports numba.cuda under any NumPy."""

import numpy

vars(numpy).setdefault("row_stack", numpy.vstack)  # numba-cuda 0.30 needs this name, which NumPy 2.5 dropped.

from numba import config, cuda  # noqa: E402

config.CUDA_LOW_OCCUPANCY_WARNINGS = cuda.config.CUDA_LOW_OCCUPANCY_WARNINGS = False
