"""NumPy's account of the atomics, for every language's tests."""

import numpy as np

UPDATES = {
    "set": lambda old, value: value,
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def operands(dtype, shape, seed):
    """Two arrays, which fill an integer's bits. Floats add up exactly."""
    random, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "f":
        return random.integers(-1000, 1000, (2, *shape)).astype(dtype) / dtype.type(8)
    return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, (2, *shape), dtype)


def expected(before, values):
    """Row i of the arrays is for the i-th update. Floats have no bitwise ones, and keep those rows."""
    after = before.copy()
    for i, update in enumerate(list(UPDATES.values())[: 4 if before.dtype.kind == "f" else None]):
        after[i] = update(before[i], values[i])
    return after
