"""Reads the rule of a model's mask from the functions that Transformers builds it of."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor


class Mask(NamedTuple):
    """What a model hands to its layers in place of a mask."""

    causal: bool = False
    window: int | None = None  # A query sees keys at less than this distance.
    is_packed: bool = False  # It keeps apart any documents that meet within this rank's stretch.
    is_known: bool = True

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"this model uses its mask's {name}, but pyshmem's attention makes no tensor of a mask, so the "
            "model's sequence cannot be split"
        )


@torch.compiler.disable  # type: ignore[untyped-decorator]
def make_mask(
    mask_function: Callable[..., Tensor],
    attention_mask: Tensor | None = None,
    allow_is_causal_skip: bool = True,
    allow_is_bidirectional_skip: bool = False,
    **_: Any,
) -> Tensor | Mask | None:
    """As for PyTorch's own attention, None leaves it to the layer to say whether it is causal."""
    if attention_mask is not None and not attention_mask.all():
        return attention_mask
    mask = _narrowed(Mask(), mask_function)
    may_skip = allow_is_causal_skip if mask.causal else allow_is_bidirectional_skip
    return None if may_skip and mask == Mask(mask.causal) else mask


def _narrowed(mask: Mask, function: Any) -> Mask:
    """What both `mask` and `function` let a query see. A function is known by the one that made it."""
    if not _is_of_transformers(function):
        return mask._replace(is_known=False)
    maker, given = function.__qualname__.partition(".")[0], inspect.getclosurevars(function).nonlocals
    match maker:
        case "bidirectional_mask_function":
            return mask
        case "causal_mask_function":
            return mask._replace(causal=True)
        case "sliding_window_overlay":
            return mask._replace(window=given["sliding_window"])
        case "sliding_window_bidirectional_overlay":
            return mask._replace(window=given["sliding_window"] + 1)
        case "packed_sequence_mask_function":
            return mask._replace(is_packed=True)
        case "remap_positions_for_packed_sequence":
            return _narrowed(mask, given["mask_function"])
        case "and_masks":
            for each in given["mask_functions"]:
                mask = _narrowed(mask, each)
            return mask
        case "or_masks" if all(map(_adds_nothing, given["mask_functions"][1:])):
            return _narrowed(mask, given["mask_functions"][0])
    return mask._replace(is_known=False)


def _is_of_transformers(function: Any) -> bool:
    return inspect.isfunction(function) and function.__module__ == "transformers.masking_utils"


def _adds_nothing(function: Any) -> bool:
    """A model for images and text lays its blocks over the mask even if there are none."""
    if not _is_of_transformers(function):
        return False
    blocks = inspect.getclosurevars(function).nonlocals.get("block_sequence_ids")
    return blocks is not None and bool(torch.all(blocks < 0))
