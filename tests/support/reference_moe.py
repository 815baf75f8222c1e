"""What a dispatch and a combine must give, worked out in one process from every rank's operands."""

import numpy


def experts_of(rank, n, n_experts):
    return numpy.array_split(numpy.arange(n_experts), n)[rank].tolist()


def batch_of(experts, rows, ids):
    """The rows that these experts get, and their offsets. `rows` and `ids` have an array for each rank."""
    pieces = [
        [theirs[numpy.nonzero(chosen == e)[0]] for theirs, chosen in zip(rows, ids, strict=True)]
        for e in experts
    ]
    counts = [sum(map(len, of_expert)) for of_expert in pieces]
    return numpy.concatenate([rows[0][:0], *(p for of_expert in pieces for p in of_expert)]), numpy.cumsum(
        [0, *counts]
    )


def expert_output(expert, rows, dtype):
    """Any function that tells the experts apart. `expert` is a number for each row."""
    return (rows.astype("float32") * (expert[:, None] % 7 + 1) + expert[:, None] / 8).astype(dtype)


def combined(x, ids, weights, dtype):
    """Every product and sum is rounded to float32 or wider, in the order of the choices."""
    wide = numpy.promote_types("float32" if numpy.dtype(dtype).itemsize < 4 else dtype, "float32")
    total = numpy.zeros(x.shape, wide)
    for k in range(ids.shape[1]):
        chosen = ids[:, k] >= 0
        term = expert_output(ids[chosen, k], x[chosen], dtype).astype(wide)
        total[chosen] += term if weights is None else weights[chosen, k, None].astype(wide) * term
    return total.astype(dtype)
