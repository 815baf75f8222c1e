"""Work that is recorded once and replayed with one launch.

`buffer` checks each command and notes it as a call of an encoder's method. On the CPU, the encoder of `cpu`
does the work at each submit. On the GPU, that of `encoder` enqueues it once, while `gpu` captures a graph.
"""

from .buffer import CommandBuffer
from .events import Event
from .program import Submission
from .slots import Slot

__all__ = ["CommandBuffer", "Event", "Slot", "Submission"]
