"""pyshmem for PyTorch: the `torch.distributed` backend "pyshmem", and symmetric tensors.

Importing this registers the backend. `init_process_group("pyshmem")` then starts pyshmem, with ranks as PE
numbers.
"""

from pyshmem.torch import _group
from pyshmem.torch._tensors import empty, full, ones, zeros

__all__ = ["empty", "full", "ones", "zeros"]

_group.register()
