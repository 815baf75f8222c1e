"""Dispatch and combine for mixtures of experts, on the CPU and the GPU."""

from pyshmem.moe._dispatcher import Batch, Dispatcher, Pending

__all__ = ["Batch", "Dispatcher", "Pending"]
