"""The tensors within a split model, which know that they are parts, and show the shape of the whole.

Each of PyTorch's functions on one is replaced by ours, allowed because it keeps to a row, or refused. So a
model's functional calls are covered as its layers are, and so is a layer that a checkpoint runs again.
"""

import functools
import re
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from pyshmem.torch._ops.part_backward import call_end, why_backward_is_wrong
from pyshmem.torch._ops.rows import parts_of, take_rows
from pyshmem.torch._ops.split import Split

# What replaces a function whose first argument is a part, by its name. `part_rules` fills this.
RULES: dict[str, Callable[..., Any]] = {}

# These treat each element by itself, although PyTorch does not tag them so.
_ELEMENTWISE = {
    *("type", "float", "double", "half", "bfloat16", "cpu", "cuda", "contiguous", "detach"),
    *("data", "requires_grad_", "copy", "fill", "zero", "hardswish", "softsign", "relu6", "expand_as"),
    *("hardsigmoid", "leaky_relu", "elu", "selu", "celu", "mish", "softplus", "hardtanh", "threshold"),
    *("log_sigmoid", "multiply", "divide", "truediv", "rtruediv", "rdiv", "radd", "rmul", "rsub", "rpow"),
    *("invert", "and", "or", "clone"),
    *("empty_like", "zeros_like", "ones_like", "full_like"),
}
# These work along the axes that they are given. Each has the position of that argument, and its default.
_ALONG_AXES = {
    **dict.fromkeys(["cat", "concat"], (1, 0)),
    **dict.fromkeys(["chunk", "split"], (2, 0)),
    **dict.fromkeys(["softmax", "log_softmax", "cumsum", "narrow"], (1, None)),
    "glu": (1, -1),
    "normalize": (2, 1),
}
# These give no part, or are autograd's business.
_UNCHANGED = {
    *("_backward_hooks", "grad_fn", "_base", "retain_grad", "as_subclass", "requires_grad"),
    *("new_tensor", "new_empty", "new_zeros", "new_ones", "new_full", "record_stream"),
}
# These give no tensor, but read all the elements.
_READING = {"equal", "allclose", "item", "tolist", "numpy", "__array__", "__dlpack__", "__bool__"}
_SPANNING_ROWS = re.compile(r"conv\dd|pool\dd|(batch|group|instance)_norm|^pad$")
_BACKWARD_PASSES = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_SYNONYMS = {"axis": "dim", "keepdims": "keepdim"}  # of NumPy's, which PyTorch takes too


class UnsplittableError(ValueError):
    """A call would be wrong on a part."""


class Part(Tensor):  # type: ignore[misc]
    split_: Split

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), keywords: Any = None) -> Any:
        if function in _BACKWARD_PASSES:
            return _backward_pass(function, args, keywords or {})
        with torch._C.DisableTorchFunctionSubclass():
            result = _apply(
                function, args, {_SYNONYMS.get(key, key): value for key, value in (keywords or {}).items()}
            )
        name = name_of(function)
        is_gathered = name in RULES and isinstance(result, Tensor) and not isinstance(result, Part)
        if reason := why_backward_is_wrong(is_gathered or bool(_SPANNING_ROWS.search(name))):
            raise UnsplittableError(reason)
        if is_gathered and result.grad_fn and (end := call_end.get()):
            result.grad_fn.register_prehook(lambda _: None if end.is_set() else _refuse_inner_gradient())
        return result

    # PyTorch 2.13's compiler recurses without end on the inherited forms of these.
    def __iadd__(self, other: Any) -> Any:
        return self.add_(other)

    def __isub__(self, other: Any) -> Any:
        return self.sub_(other)

    def __imul__(self, other: Any) -> Any:
        return self.mul_(other)

    def __itruediv__(self, other: Any) -> Any:
        return self.div_(other)


torch._dynamo.config.nontraceable_tensor_subclasses.add(Part)


def as_part(x: Tensor, split: Split) -> Tensor:
    """Changes the tensor's class. With a view, autograd would copy for each operation in place."""
    x.__class__ = Part
    x.split_ = split
    return x


def plain(x: Tensor) -> Tensor:
    with torch._C.DisableTorchFunctionSubclass():
        return x.as_subclass(Tensor)


def name_of(function: Any) -> str:
    name: str = function.__name__
    return str(function.__self__.__name__) if name in ("__get__", "__set__") else name


def is_in_a_backward_pass() -> bool:
    """A checkpoint that runs again does not count."""
    return torch._C._current_graph_task_id() >= 0 and not torch.is_grad_enabled()


def axes_of(axes: Any, ndim: int) -> list[int]:
    """As in PyTorch's reductions, no axes means all."""
    return [axis % ndim for axis in ([axes] if isinstance(axes, int) else axes or range(ndim))]


def _backward_pass(function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """The checkpoints that it runs again need their parts to act as parts, so it is started without any."""
    if function is torch.autograd.grad:
        args, keywords = args[:1], keywords | {"inputs": args[1]}

    def edge(x: Tensor) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if function is not torch.autograd.grad:
                x.retain_grad()
            return torch.autograd.graph.get_gradient_edge(x)

    inputs = pytree.tree_leaves(keywords.get("inputs"))
    if call_end.get() and not (inputs and all(isinstance(x, Part) for x in inputs)):
        _refuse_inner_gradient()
    with torch.enable_grad():
        if "inputs" in keywords:
            keywords = keywords | {"inputs": pytree.tree_map_only(Part, edge, keywords["inputs"])}
        args, keywords = pytree.tree_map_only(Part, plain, (args, keywords))
    if (gradients := function(*args, **keywords)) is None:
        return None
    return tuple(map(gradient_of, inputs, gradients))


def _refuse_inner_gradient() -> NoReturn:
    """The model would expect one process's gradient, and get its share of that of all ranks' results."""
    raise UnsplittableError("a backward pass within the model's call must go from parts to parts")


def gradient_of(x: Any, gradient: Tensor | None) -> Tensor | None:
    """A part's gradient is a part too, so that no program takes it for the whole."""
    return as_part(plain(gradient), x.split_) if isinstance(x, Part) and gradient is not None else gradient


def _apply(function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    name = name_of(function)
    if name == "new_tensor" and any(isinstance(data, Part) for data in (*args[1:], *keywords.values())):
        raise UnsplittableError("new_tensor would take a part for the whole; use clone")
    if name in _UNCHANGED or getattr(function, "namespace", None) == "pyshmem":
        return function(*args, **keywords)
    if "input" in keywords:
        args = keywords.pop("input"), *args
    is_of_a_part = bool(args) and isinstance(args[0], Part)
    if is_of_a_part and name in RULES:
        return RULES[name](function, *args, **keywords)
    if not is_of_a_part and name in ("to", "type_as"):  # The part gives only a dtype and a device.
        return function(*args, **keywords)
    if name in _ALONG_AXES:
        position, default = _ALONG_AXES[name]
        axes = args[position] if position < len(args) else keywords.get("dim", default)
        return rowwise(function, args, keywords, [axes])
    if _is_elementwise(name) and (name != "where" or len(args) + len(keywords) > 1):
        return rowwise(function, args, keywords)
    refusal = UnsplittableError(f"{name} would be wrong on a part of the tensor")
    try:
        result = None if name in _READING else function(*args, **keywords)
    except RuntimeError as error:  # A shape that was worked out for the whole does not fit a part.
        raise refusal from error
    if result is None or any(isinstance(leaf, Tensor) for leaf in pytree.tree_leaves(result)):
        raise refusal
    return result  # a dtype, a device or the like


@functools.cache
def _is_elementwise(name: str) -> bool:
    """PyTorch tags each form of a function by itself."""
    stem = name.strip("_")
    packet: Any = getattr(torch.ops.aten, stem, None)
    forms = packet.overloads() if hasattr(packet, "overloads") else []
    is_tagged = any(torch.Tag.pointwise in getattr(packet, form).tags for form in forms)
    return name not in _READING and (is_tagged or name in _ELEMENTWISE or stem in _ELEMENTWISE)


def rowwise(
    function: Any, args: tuple[Any, ...], keywords: dict[str, Any], axes: list[int | None] | None = None
) -> Any:
    """A call that keeps the rows of its first part, and works along `axes`. There, None stands for all."""
    leaves, structure = pytree.tree_flatten((args, keywords))
    first = next(leaf for leaf in leaves if isinstance(leaf, Part))
    name, split, from_end = name_of(function), first.split_, first.split_.dim - first.ndim
    if any(split.dim in axes_of(axis, first.ndim) for axis in axes or ()):
        raise UnsplittableError(f"{name} along axis {split.dim} would be wrong on a part of it")
    for index, leaf in enumerate(leaves):
        if not isinstance(leaf, Part):
            leaves[index] = _own_rows(name, leaf, from_end, split)
        elif leaf.split_.dim - leaf.ndim != from_end or sum(leaf.split_.sizes) != sum(split.sizes):
            raise UnsplittableError(f"{name} would mix parts of different axes or lengths")
        elif leaf.split_.sizes != split.sizes:  # Two branches have placed the rows differently.
            leaves[index] = take_rows(plain(leaf), leaf.split_, parts_of(split.sizes))
    args, keywords = pytree.tree_unflatten(leaves, structure)
    result = function(*args, **keywords)
    if any(result is leaf for leaf in leaves if isinstance(leaf, Tensor) and not isinstance(leaf, Part)):
        if name != "expand_as":
            raise UnsplittableError(f"{name} would write a part into a tensor that is not split")
        result = result.view_as(result)
    return pytree.tree_map_only(Tensor, lambda y: as_part(y, split._replace(dim=y.ndim + from_end)), result)


def _own_rows(name: str, operand: Any, axis: int, split: Split) -> Any:
    """Cuts an operand that has all the rows, as a table of positions does."""
    if not isinstance(operand, Tensor) or operand.ndim < -axis or operand.shape[axis] == 1:
        return operand
    if is_in_a_backward_pass() and operand.shape[axis] == split.sizes[split.rank]:
        return operand  # Gradients are plain.
    if operand.shape[axis] != sum(split.sizes):
        raise UnsplittableError(
            f"{name} would mix a part of {sum(split.sizes)} rows with a plain tensor of {operand.shape[axis]}"
        )
    return split.own_share(operand, axis)
