"""Refuses the models of Transformers in which anything but attention depends on other ranks' tokens."""

import dataclasses
import inspect
from typing import Any

import torch
from torch import Tensor, nn

_ATTENTION_LAYERS = {"full_attention", "sliding_attention"}
_LENGTH_DEPENDENT_ROPES = {"dynamic", "longrope"}
_MIXING_OPTIONS = {
    "attn_temperature_tuning": "count from each rank's first token",
    "token_dropout": "count only this rank's masked tokens",
    "trigram_input": "miss the neighbours of each rank's first and last token",
}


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
        signature = inspect.signature(model.forward)
        if "position_ids" not in signature.parameters:
            raise ValueError(f"{type(model).__name__} takes no position_ids, so its sequence cannot be split")
        if (positions := keywords.get("position_ids")) is None:
            raise ValueError(
                "pass position_ids=, with the positions that this rank's tokens have in the whole"
            )
        if not positions.numel():
            raise ValueError("Transformers needs at least one token on each rank")
        given = dict(zip(signature.parameters, args, strict=False)) | keywords
        if given.get("labels") is not None and "shift_labels" not in given and model.can_generate():
            raise ValueError(
                "the model would shift labels= within this rank's stretch: shift them before you split "
                "them, and then pass them as shift_labels= too, or compute the loss yourself"
            )
        return args, keywords | {
            "pyshmem_positions": positions,
            "pyshmem_may_pack": given.get("attention_mask") is None,  # as in Transformers
            "pyshmem_outermost": id(model),
        }


@torch.compiler.disable  # type: ignore[untyped-decorator]
def check_output(model: Any, args: tuple[Any, ...], keywords: dict[str, Any], output: Any) -> Any:
    """A model's hook after each call. Only results for each token are right on a stretch."""
    if keywords.get("pyshmem_outermost") != id(model):
        return None
    if getattr(output, "pooler_output", None) is not None:  # Models have one whether or not it is wanted.
        output = dataclasses.replace(output, pooler_output=None)
    results = output if isinstance(output, dict) else {f"result {i}": each for i, each in enumerate(output)}
    for name, result in results.items():
        if isinstance(result, Tensor) and (
            name == "aux_loss" or (result.ndim == 2 and result.is_floating_point())
        ):
            raise ValueError(
                f"{type(model).__name__} would be wrong on a stretch of its sequence: its {name} would "
                "cover only this rank's tokens"
            )
    return output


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
    for option, effect in _MIXING_OPTIONS.items():
        if getattr(config, option, False):
            return f"its {option} would {effect}"
    return None


def _attends(layer: nn.Module) -> bool:
    """Transformers itself finds this out from a model's source."""
    forwards = (inspect.unwrap(type(module).forward) for module in layer.modules())
    return any(
        "ALL_ATTENTION_FUNCTIONS" in getattr(getattr(f, "__code__", None), "co_names", ()) for f in forwards
    )
