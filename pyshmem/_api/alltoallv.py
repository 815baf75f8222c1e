"""An all-to-all exchange of any numbers of rows."""

import math
import sys
from typing import Any

import numpy

from pyshmem import _core
from pyshmem._api.teams import TEAM_WORLD, Team, require_team
from pyshmem._base.observers import observed
from pyshmem._base.operands import Array, as_array, exports_memory, on_gpu, require_array
from pyshmem._base.tensors import is_tensor
from pyshmem._cuda.capture import keep
from pyshmem._cuda.gpu import current_gpu, gpu_if_started
from pyshmem._cuda.staging import HOST, dense_copy, device_of
from pyshmem._runtime.job import current_job


@observed
def alltoallv(
    target: Array, source: Array, counts: Any, team: Team | None = None, *, expected: Any = None
) -> Any:
    """Sends the next `counts[j]` rows of `source` to rank j, and fills the front of `target` in rank order.

    Returns the counts received as int64: a tensor if `counts` is one, and on the device where `counts` is.
    Collective. With `counts` on the GPU, the host waits for nothing and a CUDA graph can capture the call.
    Nor does it wait with counts on the host, if `expected` gives those to be received. The job fails
    with MismatchError if they differ.
    """
    members = (TEAM_WORLD if team is None else require_team(team))._member().pes
    try:
        target_shape, source_shape = _shape(target, "target"), _shape(source, "source")
        if target_shape[1:] != source_shape[1:]:
            raise ValueError(
                f"the source has rows of shape {source_shape[1:]}, and the target of {target_shape[1:]}"
            )
        given = _vector(counts, "counts", len(members))
        if on_gpu(given) and expected is None and device_of(given) == _device_of_call(target, team):
            sent, received = _on_gpu(counts, given)
        else:
            sent = _on_host(given, "counts", source_shape[0], "source")
            received = numpy.empty_like(sent)
        if expected is not None:
            expected = _on_host(
                _vector(expected, "expected", len(members)), "expected", target_shape[0], "target"
            )
    except (TypeError, ValueError):
        _core.refuse_collective("alltoallv", team, target, source)
        raise
    row = math.prod(source_shape[1:])
    _core.alltoallv(target, source, target_shape[0], source_shape[0], row, sent, received, expected, team)
    if is_tensor(counts):
        return sys.modules["torch"].as_tensor(received, device=counts.device)
    return dense_copy(received, device_of(given)) if on_gpu(given) and not on_gpu(received) else received


def _shape(operand: Any, role: str) -> tuple[int, ...]:
    shape = tuple((operand if is_tensor(operand) else require_array(operand, role)).shape)
    if not shape:
        raise ValueError(f"the {role} of alltoallv has no axis, and so no rows")
    return shape


def _vector(counts: Any, name: str, members: int) -> Array:
    array = as_array(counts) if exports_memory(counts) else numpy.asarray(counts)
    if array.shape != (members,):
        raise ValueError(f"{name} must have one entry for each of the {members} PEs, not shape {array.shape}")
    if array.dtype.kind not in "iu":
        raise TypeError(f"{name} must be integers, not {array.dtype}")
    return array


def _device_of_call(target: Any, team: Team | None) -> int:
    """As the core decides: only the whole job can start using the GPU."""
    if not (target.is_cuda if is_tensor(target) else on_gpu(require_array(target, "target"))):
        return HOST
    gpu = current_gpu() if team in (None, TEAM_WORLD) else gpu_if_started(current_job())
    return gpu.ordinal if gpu else HOST


def _on_gpu(counts: Any, array: Array) -> tuple[Any, Any]:
    """Returns the counts as the kernel takes them, and room for those received, from the caller's library."""
    if is_tensor(counts):
        sent = counts.long().contiguous()
        return sent, sent.new_empty(sent.shape)
    with array.device:
        sent = keep(array.astype(numpy.int64, order="C", copy=False))
        return sent, keep(numpy.empty_like(sent))  # NumPy dispatches to CuPy for its arrays.


def _on_host(array: Array, name: str, rows: int, role: str) -> numpy.ndarray[Any, Any]:
    values = (dense_copy(array, HOST) if on_gpu(array) else array).tolist()
    if min(values) < 0:
        raise ValueError(f"{name} has the negative entry {min(values)}")
    if sum(values) > rows:
        raise ValueError(f"{name} adds up to {sum(values)} rows, but the {role} has {rows}")
    return numpy.array(values, numpy.int64)
