"""Recognises the calls on a part whose backward pass would get plain tensors, and take them for the whole."""

import inspect
import threading
import traceback
from contextvars import ContextVar

import torch
from torch._C import _autograd

FUNCTION_CALL = torch.autograd.Function.apply.__func__.__code__

# While a split model is being called, this holds an event that is set as the call ends.
call_end: ContextVar[threading.Event | None] = ContextVar("call_end", default=None)


def end_call() -> None:
    if end := call_end.get():
        end.set()
        call_end.set(None)


def begin_call() -> None:
    """It ends a call that was interrupted, or that has called another split model."""
    end_call()
    call_end.set(threading.Event())


def why_backward_is_wrong(spans_rows: bool) -> str | None:
    """For the call on a part that is being made."""
    functions = _running_functions()
    if "BackwardHookFunction" in functions:
        return "its backward hook would get only this rank's rows; use Tensor.register_hook"
    # A reentrant checkpoint's backward pass calls the same layers again. Several libraries have one.
    others = [function for function in functions if "checkpoint" not in function.lower()]
    if spans_rows and others:
        return f"{others[0]} reads other ranks' rows, but its backward would see only this rank's gradients"
    if _checkpoint_is_hooked(reentrant=len(others) < len(functions)):
        return (
            "a checkpoint within a non-reentrant one, or within hooks such as save_on_cpu, would run again "
            "on copies, and take them for the whole"
        )
    return None


def _running_functions() -> list[str]:
    """The names of the autograd.Functions whose `forward` is running, which turns forward gradients off."""
    if torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled():
        return []
    stack = traceback.walk_stack(inspect.currentframe())
    return [frame.f_locals["cls"].__name__ for frame, _ in stack if frame.f_code is FUNCTION_CALL]


def _checkpoint_is_hooked(reentrant: bool) -> bool:
    """Whether hooks get the inputs of the checkpoint that is running. A non-reentrant one adds its own."""
    top = _autograd._top_saved_tensors_default_hooks(True)
    if reentrant or not top or not getattr(top[0], "__qualname__", "").startswith("_checkpoint_hook."):
        return reentrant and bool(top)
    _autograd._pop_saved_tensors_default_hooks()
    below = _autograd._top_saved_tensors_default_hooks(True)
    _autograd._push_saved_tensors_default_hooks(*top)
    return bool(below)
