"""Finds where a split model uses a part out of sight of `Part`, which would make it wrong unnoticed.

Only PyTorch's dispatcher sees such calls. Watching it is slow, so only a model's first calls are audited.
"""

import inspect
import itertools
import traceback
from types import FrameType
from typing import Any

import torch
from torch._C import _autograd
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from pyshmem.torch._ops.parts import Part, UnsplittableError, plain

_PART_CALL = "__torch_function__"
_FUNCTION_CALL = torch.autograd.Function.apply.__func__.__code__
_DISPATCHING = (__name__, "torch._compile", "torch._dynamo.eval_frame")


class Audit(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._has_backward = torch.is_grad_enabled()
        # The methods' objects that led to each. TorchScript would swallow the message of an error at once.
        self.untracked_calls: list[list[object]] = []

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), keywords: Any = None) -> Any:
        spans_ranks = operator.namespace == "pyshmem"
        if spans_ranks or any(isinstance(leaf, Part) for leaf in pytree.tree_leaves((args, keywords))):
            self._check(operator.__name__.partition(".")[0], spans_ranks)
        with torch._C.DisableTorchFunctionSubclass():
            return operator(*args, **keywords or {})

    def _check(self, name: str, spans_ranks: bool) -> None:
        stack = traceback.walk_stack(inspect.currentframe())
        frames = [frame for frame, _ in stack if frame.f_globals.get("__name__") not in _DISPATCHING]
        callers = list(itertools.dropwhile(lambda frame: not _is_of_a_part(frame), frames))
        if not callers and not spans_ranks and not (name in ("alias", "detach") and _only_keeps(frames)):
            self.untracked_calls.append([frame.f_locals.get("self") for frame in reversed(frames)])
        if not callers or not self._has_backward:
            return
        functions = [frame.f_locals["cls"].__name__ for frame in callers if frame.f_code is _FUNCTION_CALL]
        # A reentrant checkpoint's backward pass calls the same layers again. Several libraries have one.
        others = [function for function in functions if "checkpoint" not in function.lower()]
        if spans_ranks and others:
            raise UnsplittableError(
                f"{others[0]} reads other ranks' rows, but its backward would see only this rank's gradients"
            )
        if _checkpoint_is_hooked(reentrant=len(others) < len(functions)):
            raise UnsplittableError(
                "a checkpoint within a non-reentrant one, or within hooks such as save_on_cpu, "
                "would run again on copies, and take them for the whole"
            )


def _is_of_a_part(frame: FrameType) -> bool:
    return frame.f_code.co_name == _PART_CALL and frame.f_globals["__name__"] == Part.__module__


def _only_keeps(frames: list[FrameType]) -> bool:
    """Autograd detaches what it saves. TorchScript detaches its inputs too, but then computes on them."""
    return frames[0].f_code in (_FUNCTION_CALL, plain.__code__) or any(
        frame.f_code.co_name == "save_inputs" for frame in frames[:2]
    )


def _checkpoint_is_hooked(reentrant: bool) -> bool:
    """Whether hooks get the inputs of the checkpoint that is running. A non-reentrant one adds its own."""
    top = _autograd._top_saved_tensors_default_hooks(True)
    if reentrant or not top or top[0].__module__ != "torch.utils.checkpoint":
        return reentrant and bool(top)
    _autograd._pop_saved_tensors_default_hooks()
    below = _autograd._top_saved_tensors_default_hooks(True)
    _autograd._push_saved_tensors_default_hooks(*top)
    return bool(below)
