"""Queue pairs: the layer under put, get and atomics, for people who count doorbells."""

from ._queue_pair import QueuePair
from ._wqe import Wqe, decode_wqe

__all__ = ["QueuePair", "Wqe", "decode_wqe"]
