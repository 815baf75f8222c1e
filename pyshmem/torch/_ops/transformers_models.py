"""Refuses the models of Transformers in which anything but attention depends on other ranks' tokens."""

import inspect
from typing import Any

import torch
from torch import nn

_ATTENTION_LAYERS = {"full_attention", "sliding_attention"}
_LENGTH_DEPENDENT_ROPES = {"dynamic", "longrope"}


class CallCheck:
    """A model's hook before each call. It hands the positions on to the attention, as a keyword."""

    def __init__(self, implementation: str) -> None:
        self._implementation, self._model_is_checked = implementation, False

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, model: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if model.config._attn_implementation != self._implementation or "pyshmem_positions" in keywords:
            return None
        if not self._model_is_checked and (reason := _why_unsplittable(model)):
            raise ValueError(f"{type(model).__name__} would be wrong on a stretch of its sequence: {reason}")
        self._model_is_checked = True
        if "position_ids" not in inspect.signature(model.forward).parameters:
            raise ValueError(f"{type(model).__name__} takes no position_ids, so its sequence cannot be split")
        if (positions := keywords.get("position_ids")) is None:
            raise ValueError(
                "pass position_ids=, with the positions that this rank's tokens have in the whole"
            )
        if not positions.numel():
            raise ValueError("Transformers needs at least one token on each rank")
        return args, keywords | {"pyshmem_positions": positions}


def _why_unsplittable(model: Any) -> str | None:
    config = model.config.get_text_config()
    if others := set(getattr(config, "layer_types", None) or ()) - _ATTENTION_LAYERS:
        return f"it has layers of the kind {min(others)!r}"
    if any(isinstance(module, nn.Conv1d | nn.RNNBase) for module in model.modules()):
        return "it has convolutional or recurrent layers"
    stacks = [m for m in model.modules() if isinstance(m, nn.ModuleList) and _attends(m)]
    if not stacks or not all(
        _attends(layer) for stack in stacks for layer in stack if len(stack) == config.num_hidden_layers
    ):
        return "not all its layers use the attention implementation"
    ropes = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    kinds = {str(rope.get("rope_type")) for rope in (ropes, *ropes.values()) if isinstance(rope, dict)}
    if found := kinds & _LENGTH_DEPENDENT_ROPES:
        return f"its rope_type, {min(found)!r}, would follow each rank's own length"
    if getattr(config, "attn_temperature_tuning", False):
        return "its attn_temperature_tuning would count from each rank's first token"
    return None


def _attends(layer: nn.Module) -> bool:
    """Transformers itself finds this out from a model's source."""
    forwards = (inspect.unwrap(type(module).forward) for module in layer.modules())
    return any(
        "ALL_ATTENTION_FUNCTIONS" in getattr(getattr(f, "__code__", None), "co_names", ()) for f in forwards
    )
