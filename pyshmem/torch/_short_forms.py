"""The second signatures of a group's methods, such as `group.reduce(tensor, 0)`, with PyTorch's names.

Each function returns the arguments of the method's first signature.
"""

import datetime
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.distributed import ReduceOp

from pyshmem.torch._work import Timeout

Tensors = list[Tensor]
Arguments = tuple[Any, ...]
Method = Callable[..., Any]

_SUM = ReduceOp(ReduceOp.SUM)


class Options(NamedTuple):
    """It stands for any of PyTorch's classes of options, and has their defaults."""

    reduceOp: ReduceOp = _SUM
    rootRank: int = 0
    asyncOp: bool = True
    timeout: datetime.timedelta = datetime.timedelta(0)


def accepting(short_form: Callable[..., Arguments], *, always: bool = False) -> Callable[[Method], Method]:
    """A call without options is in the short form if it passes a tensor outside a list, or else `always`."""

    def decorate(method: Method) -> Method:
        @functools.wraps(method)
        def call(group: Any, *args: Any, **keywords: Any) -> Any:
            has_options = "opts" in keywords or (args and hasattr(args[-1], "asyncOp"))
            if not has_options and (always or _has_tensor(*args, *keywords.values())):
                return method(group, *short_form(*args, **keywords))
            return method(group, *args, **keywords)

        return call

    return decorate


def allreduce(
    tensors: Tensors | Tensor | None = None, op: Any = _SUM, timeout: Timeout = None, *, tensor: Any = None
) -> Arguments:
    given = tensor if tensors is None else tensors
    return [given] if isinstance(given, Tensor) else given, _reducing(op)


def reduce(tensor: Tensor, root: int, op: Any = _SUM, timeout: Timeout = None) -> Arguments:
    return [tensor], _reducing(op)._replace(rootRank=root)


def broadcast(tensor: Tensor, root: int, timeout: Timeout = None) -> Arguments:
    return [tensor], Options(rootRank=root)


def allgather(output_tensors: Tensors, input_tensor: Tensor, timeout: Timeout = None) -> Arguments:
    return [output_tensors], [input_tensor]


def gather(output_tensors: Tensors, input_tensor: Tensor, root: int, timeout: Timeout = None) -> Arguments:
    return [output_tensors], [input_tensor], Options(rootRank=root)


def scatter(output_tensor: Tensor, input_tensors: Tensors, root: int, timeout: Timeout = None) -> Arguments:
    return [output_tensor], [input_tensors], Options(rootRank=root)


def reduce_scatter(output: Tensor, input: Tensors, op: Any = _SUM, timeout: Timeout = None) -> Arguments:
    return [output], [input], _reducing(op)


def all_to_all_single(
    output: Tensor,
    input: Tensor,
    output_split_sizes: list[int],
    input_split_sizes: list[int],
    timeout: Timeout = None,
) -> Arguments:
    return output, input, output_split_sizes, input_split_sizes


def barrier(timeout: Timeout = None) -> Arguments:
    return ()


def _has_tensor(*values: Any) -> bool:
    return any(isinstance(value, Tensor) for value in values)


def _reducing(op: Any) -> Options:
    return Options(op if type(op) is ReduceOp else ReduceOp(op))
