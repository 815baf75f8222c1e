"""PyTorch's collectives, made of the core's.

Each function takes a team, contiguous outputs and inputs, and the call's options. It checks them, and returns
what makes the call, so that bad arguments raise at once even if the call is to run later.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import numpy
import torch
from torch.distributed import ReduceOp

import pyshmem as shmem
from pyshmem import _core
from pyshmem._base import types
from pyshmem.torch._operands import FLOAT_DTYPES, INTEGER_DTYPES, copy, movable

Tensors = Sequence[torch.Tensor]

# Lists of tensors pass through a buffer of this size. It is no power of two, so few lengths divide by it.
STAGING_BYTES = 15 << 20

_NUMBERS = INTEGER_DTYPES | FLOAT_DTYPES
_FRACTIONS = {*FLOAT_DTYPES, torch.complex32, torch.complex64, torch.complex128}
_SPARSE_DTYPES = (_NUMBERS | _FRACTIONS) - {torch.uint16, torch.uint32, torch.uint64, torch.complex32}
_OPERATIONS = {  # the core's name for each, and its dtypes
    ReduceOp.SUM: ("sum", INTEGER_DTYPES | _FRACTIONS),
    ReduceOp.AVG: ("avg", _FRACTIONS),
    ReduceOp.RedOpType.PREMUL_SUM: ("sum", FLOAT_DTYPES),
    ReduceOp.PRODUCT: ("prod", _NUMBERS),
    ReduceOp.MIN: ("min", _NUMBERS),
    ReduceOp.MAX: ("max", _NUMBERS),
    ReduceOp.BAND: ("and", INTEGER_DTYPES),
    ReduceOp.BOR: ("or", INTEGER_DTYPES),
    ReduceOp.BXOR: ("xor", INTEGER_DTYPES),
}


class Collective(NamedTuple):
    run: Callable[[], None]
    terms: str  # all that the ranks must agree on, in the program's words


class _Reduction(NamedTuple):
    name: types.ReduceOp
    factor: Any  # what each rank multiplies its values by first, or None
    label: str  # PyTorch's name for it

    @classmethod
    def of(cls, op: ReduceOp, dtype: torch.dtype) -> "_Reduction":
        reduction = _plain_reduction(op.op.value, dtype)
        return (
            reduction._replace(factor=op.__getstate__()[1]) if reduction.label == "PREMUL_SUM" else reduction
        )

    def scaled(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if self.factor is None else (tensor * self.factor).to(tensor.dtype)


@functools.cache  # Each use of PyTorch's enumeration takes a microsecond.
def _plain_reduction(code: int, dtype: torch.dtype) -> _Reduction:
    kind = ReduceOp.RedOpType(code)
    name, dtypes = _OPERATIONS.get(kind, ("", ()))
    if dtype not in dtypes:
        raise TypeError(f"the backend 'pyshmem' has no ReduceOp.{kind.name} for {dtype}")
    return _Reduction(cast(types.ReduceOp, name), None, kind.name)


def all_reduce(team: shmem.Team, tensors: Tensors, _: Tensors, op: ReduceOp) -> Collective:
    reductions = [(_real(tensor), _Reduction.of(op, tensor.dtype)) for tensor in tensors]

    def run() -> None:
        for tensor, (name, factor, _label) in reductions:
            if factor is not None:
                with torch.inference_mode():
                    tensor.mul_(factor)
            shmem.reduce(tensor, tensor, name, None, team)

    return Collective(run, _terms(tensors, reductions[0][1] if tensors else None))


@functools.lru_cache(maxsize=1024)
def plain_all_reduce(code: int, dtype: torch.dtype, count: int) -> tuple[types.ReduceOp, str] | None:
    """The operation and the terms, if `all_reduce` of such a tensor is nothing but the core's call."""
    kind = ReduceOp.RedOpType(code)
    if dtype.is_complex or kind.name == "PREMUL_SUM" or dtype not in _OPERATIONS.get(kind, ("", ()))[1]:
        return None
    reduction = _plain_reduction(code, dtype)
    return reduction.name, _terms([torch.empty(count, dtype=dtype, device="meta")], reduction)


def sparse_all_reduce(team: shmem.Team, tensors: Tensors, _: Tensors, op: ReduceOp) -> Collective:
    """Every rank gathers all entries, and adds up those that share an index."""
    tensor = _only(tensors)
    if op.op != ReduceOp.SUM or tensor.dtype not in _SPARSE_DTYPES:
        raise TypeError(f"the backend 'pyshmem' has no ReduceOp.{op.op.name} for sparse {tensor.dtype}")

    def run() -> None:
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            own = tensor.coalesce()
            counts = own.indices().new_empty(team.n_pes())
            shmem.fcollect(counts, counts.new_full((1,), own._nnz()), None, team)
            indices, values = (_all_rows(team, x, counts.tolist()) for x in (own.indices().t(), own.values()))
            total = torch.sparse_coo_tensor(indices.t(), values, own.shape, check_invariants=False)
            tensor.copy_(total.coalesce())

    return Collective(run, f"shape {tuple(tensor.shape)} of {tensor.dtype}, sparse_dim={tensor.sparse_dim()}")


def reduce(team: shmem.Team, tensors: Tensors, _: Tensors, op: ReduceOp, root: int) -> Collective:
    _check_root(team, root)
    reduction, tensor = _Reduction.of(op, tensors[0].dtype), _real(_only(tensors)).view(-1)
    return Collective(
        functools.partial(_reduce_to, team, tensor, tensor, reduction, root), _terms(tensors, reduction, root)
    )


def broadcast(team: shmem.Team, tensors: Tensors, _: Tensors, root: int) -> Collective:
    _check_root(team, root)
    tensor = movable(_only(tensors))
    return Collective(
        functools.partial(shmem.broadcast, tensor, tensor, root, None, team), _terms(tensors, root=root)
    )


def all_gather_single(team: shmem.Team, outputs: Tensors, inputs: Tensors) -> Collective:
    """Gathers each input into the output beside it."""
    for output, source in _pairs(outputs, inputs):
        _check_like(output, "the output", source, team.n_pes() * source.numel())

    def run() -> None:
        for output, source in zip(outputs, inputs, strict=True):
            shmem.fcollect(movable(output), movable(source), None, team)

    return Collective(run, _terms(inputs))


def all_gather(team: shmem.Team, outputs: Tensors, inputs: Tensors) -> Collective:
    """`outputs` has, for each input in turn, a tensor for each rank. Their lengths may differ."""
    n = team.n_pes()
    _check_count(outputs, "outputs", n * len(inputs))
    lists = [outputs[i * n : (i + 1) * n] for i in range(len(inputs))]
    for blocks, source in zip(lists, inputs, strict=True):
        _check_blocks(team, blocks, "output", source)

    def run() -> None:
        for blocks, source in zip(lists, inputs, strict=True):
            _all_gather_blocks(team, [_flat(block) for block in blocks], _flat(source))

    return Collective(run, _terms(outputs))


def reduce_scatter_single(team: shmem.Team, outputs: Tensors, inputs: Tensors, op: ReduceOp) -> Collective:
    """Reduces each input into the output beside it."""
    n = team.n_pes()
    for output, source in _pairs(outputs, inputs):
        _check_like(source, "the input", output, n * output.numel())
    reductions = [_Reduction.of(op, output.dtype) for output in outputs]

    def run() -> None:
        for output, source, reduction in zip(outputs, inputs, reductions, strict=True):
            if reduction.factor is None:
                shmem.reduce_scatter(_real(output), _real(source), reduction.name, None, team)
            else:
                _reduce_scatter_blocks(
                    team, output.view(-1), source.view(n, output.numel()).unbind(), reduction
                )

    return Collective(run, _terms(inputs, reductions[0] if inputs else None))


def reduce_scatter(team: shmem.Team, outputs: Tensors, inputs: Tensors, op: ReduceOp) -> Collective:
    """`inputs` has a tensor for each rank. Their lengths may differ."""
    _check_count(inputs, "inputs", team.n_pes())
    _check_blocks(team, inputs, "input", _only(outputs))
    reduction = _Reduction.of(op, outputs[0].dtype)
    output, *blocks = (_real(tensor).view(-1) for tensor in (*outputs, *inputs))
    return Collective(
        functools.partial(_reduce_scatter_blocks, team, output, blocks, reduction), _terms(inputs, reduction)
    )


def gather(team: shmem.Team, outputs: Tensors, inputs: Tensors, root: int) -> Collective:
    source, blocks = _check_rooted(team, root, inputs, outputs, "output")

    def run() -> None:
        for piece, at_root, to_root in _rooted_pieces(team, source, root):
            staged = source.new_empty(max(sum(at_root), 1))
            _exchange(team, staged, source[piece], to_root, at_root)
            for block, part in zip(blocks, staged.tensor_split(team.n_pes()), strict=False):
                copy(block[piece], part[: at_root[0]])

    return Collective(run, _terms(inputs, root=root))


def scatter(team: shmem.Team, outputs: Tensors, inputs: Tensors, root: int) -> Collective:
    output, blocks = _check_rooted(team, root, outputs, inputs, "input")

    def run() -> None:
        for piece, at_root, from_root in _rooted_pieces(team, output, root):
            staged = _joined([block[piece] for block in blocks]) if blocks else output.new_empty(1)
            _exchange(team, output[piece], staged, at_root, from_root)

    return Collective(run, _terms(outputs, root=root))


def all_to_all_single(
    team: shmem.Team, outputs: Tensors, inputs: Tensors, output_rows: Sequence[int], input_rows: Sequence[int]
) -> Collective:
    (output,), (source,) = outputs, inputs
    even = not (len(output_rows) or len(input_rows))
    _check_like(output, "the output", source, (source if even else output).numel())
    expected, sent = _split(team, output, output_rows, "output"), _split(team, source, input_rows, "input")
    if even:
        return Collective(
            functools.partial(shmem.alltoall, movable(output), movable(source), None, team), _terms(inputs)
        )
    run = functools.partial(_exchange, team, _flat(output), _flat(source), sent, expected)
    return Collective(run, f"{source.dtype}, with split sizes")


def all_to_all(team: shmem.Team, outputs: Tensors, inputs: Tensors) -> Collective:
    """No rank knows the longest of the tensors, so they cannot go in an agreed number of pieces."""
    _check_count(outputs, "outputs", team.n_pes())
    _check_count(inputs, "inputs", team.n_pes())
    for tensor in (*outputs, *inputs):
        _check_like(tensor, "each tensor", inputs[0], tensor.numel())
    expected, sent = [t.numel() for t in outputs], [t.numel() for t in inputs]

    def run() -> None:
        source = _joined([_flat(tensor) for tensor in inputs])
        staged = source.new_empty(sum(expected))
        _exchange(team, staged, source, sent, expected)
        for output, part in zip(outputs, staged.split(expected), strict=True):
            copy(_flat(output), part)

    return Collective(run, str(inputs[0].dtype))


_dtype_name = functools.cache(str)


def _terms(tensors: Tensors, reduction: _Reduction | None = None, root: int | None = None) -> str:
    if len(tensors) == 1:
        terms = f"{tensors[0].numel()} elements of {_dtype_name(tensors[0].dtype)}"
    else:
        runs = itertools.groupby(tensors, lambda tensor: tensor.dtype)
        terms = " and ".join(f"{[t.numel() for t in run]} elements of {dtype}" for dtype, run in runs)
    if reduction:
        terms += f", op={reduction.label}"
    return terms if root is None else f"{terms}, root={root}"


# ---- Steps, on tensors of one axis


def _pieces(tensor: torch.Tensor, copies: int) -> Iterator[slice]:
    """Divides the tensor so that `copies` of a piece fit the staging buffer.

    An empty tensor has a piece too, since the ranks must still compare their calls.
    """
    step = STAGING_BYTES // copies // 16 * 16 // tensor.itemsize
    return (slice(start, min(start + step, len(tensor))) for start in range(0, len(tensor) or 1, step))


def _rooted_pieces(
    team: shmem.Team, own: torch.Tensor, root: int
) -> Iterator[tuple[slice, list[int], list[int]]]:
    """Yields each piece with this rank's counts: for its end as the root, and for its end as any member."""
    ranks, is_root = range(team.n_pes()), team.my_pe() == root
    for piece in _pieces(own, len(ranks)):
        length = piece.stop - piece.start
        yield piece, [length * is_root for _ in ranks], [length * (rank == root) for rank in ranks]


def _reduce_to(
    team: shmem.Team, output: torch.Tensor, source: torch.Tensor, reduction: _Reduction, root: int
) -> None:
    """The core's reductions have no root, so the other ranks discard their result."""
    for piece in _pieces(source, 1):
        target = output[piece] if team.my_pe() == root else torch.empty_like(source[piece])
        shmem.reduce(target, reduction.scaled(source[piece]), reduction.name, None, team)


def _all_gather_blocks(team: shmem.Team, blocks: Tensors, source: torch.Tensor) -> None:
    if any(len(block) != len(source) for block in blocks):
        for rank, block in enumerate(blocks):
            shmem.broadcast(block, source if rank == team.my_pe() else block, rank, None, team)
        return
    for piece in _pieces(source, len(blocks)):
        staged = source.new_empty(len(blocks), piece.stop - piece.start)
        shmem.fcollect(staged, source[piece], None, team)
        with torch.inference_mode():
            for block, part in zip(blocks, staged.unbind(), strict=True):
                block[piece] = part


def _reduce_scatter_blocks(
    team: shmem.Team, output: torch.Tensor, blocks: Tensors, reduction: _Reduction
) -> None:
    if any(len(block) != len(output) for block in blocks):
        # The output may be one of the blocks, and must then be written last.
        aliased = any(block.data_ptr() == output.data_ptr() for block in blocks[team.my_pe() + 1 :])
        result = torch.empty_like(output) if aliased else output
        for rank, block in enumerate(blocks):
            _reduce_to(team, result, block, reduction, rank)
        return copy(output, result)
    for piece in _pieces(output, len(blocks)):
        staged = reduction.scaled(_joined([block[piece] for block in blocks]))
        shmem.reduce_scatter(output[piece], staged, reduction.name, None, team)


def _exchange(
    team: shmem.Team, output: torch.Tensor, source: torch.Tensor, sent: list[int], expected: list[int]
) -> None:
    if not output.is_cuda:
        shmem.alltoallv(output, source, sent, team, expected=expected)
        return
    # The public call is ordered with CuPy's default stream, which would keep it from overlapping.
    counts = numpy.array([sent, expected, expected], numpy.int64)
    _core.alltoallv(output, source, len(output), len(source), 1, counts[0], counts[1], counts[2], team)


def _all_rows(team: shmem.Team, rows: torch.Tensor, counts: list[int]) -> torch.Tensor:
    """Returns every rank's rows, in rank order. `counts` has their numbers."""
    gathered, width = rows.new_empty(sum(counts), *rows.shape[1:]), math.prod(rows.shape[1:])
    _all_gather_blocks(team, gathered.view(-1).split([n * width for n in counts]), rows.contiguous().view(-1))
    return gathered


def _joined(tensors: Tensors) -> torch.Tensor:
    """Without `out`, autocast would choose the dtype."""
    return torch.cat(tensors, out=tensors[0].new_empty(sum(map(len, tensors))))


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    return movable(tensor).view(-1)


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


# ---- Checks


def _only(tensors: Tensors) -> torch.Tensor:
    _check_count(tensors, "tensors", 1)
    return tensors[0]


def _pairs(outputs: Tensors, inputs: Tensors) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    _check_count(outputs, "outputs", len(inputs))
    return zip(outputs, inputs, strict=True)


def _check_count(tensors: Tensors, role: str, count: int) -> None:
    if len(tensors) != count:
        raise ValueError(f"the number of {role} must be {count}, not {len(tensors)}")


def _check_root(team: shmem.Team, root: int) -> None:
    if not 0 <= root < team.n_pes():
        raise ValueError(f"the root {root} is out of range: the group has {team.n_pes()} ranks")


def _check_like(tensor: torch.Tensor, role: str, other: torch.Tensor, count: int) -> None:
    if tensor.dtype != other.dtype:
        raise TypeError(f"{role} must have dtype {other.dtype}, not {tensor.dtype}")
    if tensor.numel() != count:
        raise ValueError(f"{role} must have {count} elements, not {tensor.numel()}")


def _check_blocks(team: shmem.Team, blocks: Tensors, role: str, own: torch.Tensor) -> None:
    for rank, block in enumerate(blocks):
        _check_like(block, f"{role} {rank}", own, (own if rank == team.my_pe() else block).numel())


def _check_rooted(
    team: shmem.Team, root: int, own: Tensors, blocks: Tensors, role: str
) -> tuple[torch.Tensor, Tensors]:
    """Returns this rank's tensor, and the root's list, with one axis each."""
    _check_root(team, root)
    _check_count(blocks, f"{role}s", team.n_pes() if team.my_pe() == root else 0)
    for rank, block in enumerate(blocks):
        _check_like(block, f"{role} {rank}", _only(own), own[0].numel())
    return _flat(_only(own)), [_flat(block) for block in blocks]


def _split(team: shmem.Team, tensor: torch.Tensor, rows: Sequence[int], role: str) -> list[int]:
    """Returns the number of elements for each rank. Without `rows`, the first axis is divided evenly."""
    n, total = team.n_pes(), len(tensor) if tensor.ndim else 1
    if not len(rows) and total % n:
        raise ValueError(f"the {total} rows of the {role} do not divide among {n} ranks")
    rows = [int(count) for count in rows] or [total // n] * n
    if len(rows) != n or min(rows) < 0 or sum(rows) != total:
        raise ValueError(
            f"the split sizes {rows} do not divide the {total} rows of the {role} among {n} ranks"
        )
    return [count * (tensor.numel() // max(total, 1)) for count in rows]
