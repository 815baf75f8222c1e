"""Finds where compiled code uses a part out of sight of `Part`, and so takes it for the whole.

Only PyTorch's dispatcher sees such calls. Watching it is slow, so only a model's first calls are audited.
"""

import inspect
import traceback
from types import FrameType
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from pyshmem.torch._ops.part_backward import FUNCTION_CALL
from pyshmem.torch._ops.parts import Part, plain

_DISPATCHING = (__name__, "torch._compile", "torch._dynamo.eval_frame")


class Audit(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        # The objects whose methods led to the first such call. TorchScript would swallow an error's message.
        self.culprits: list[object] = []

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise torch.compile would give up for good on every function that runs meanwhile."""
        return True

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), keywords: Any = None) -> Any:
        if not self.culprits and any(isinstance(leaf, Part) for leaf in pytree.tree_leaves((args, keywords))):
            stack = traceback.walk_stack(inspect.currentframe())
            frames = [frame for frame, _ in stack if frame.f_globals.get("__name__") not in _DISPATCHING]
            if not any(map(_is_of_a_part, frames)) and not _only_keeps(operator, frames):
                self.culprits = [frame.f_locals.get("self") for frame in reversed(frames)]
        with torch._C.DisableTorchFunctionSubclass():
            return operator(*args, **keywords or {})


def _is_of_a_part(frame: FrameType) -> bool:
    return frame.f_code.co_name == "__torch_function__" and frame.f_globals["__name__"] == Part.__module__


def _only_keeps(operator: Any, frames: list[FrameType]) -> bool:
    """Autograd detaches what it saves. TorchScript detaches its inputs too, but then computes on them."""
    return operator in (torch.ops.aten.alias.default, torch.ops.aten.detach.default) and (
        frames[0].f_code in (FUNCTION_CALL, plain.__code__)
        or any(frame.f_code.co_name == "save_inputs" for frame in frames[:2])
    )
