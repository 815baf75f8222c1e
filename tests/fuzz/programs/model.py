"""Every PE's memory, in NumPy.

Local operands are parts of two arrays. `noise` never changes. `log` takes whatever a PE gets, fetches, loads
or is given by a collective, each in a new place, so one comparison checks a whole round of the program.
"""

import numpy

from tests.fuzz.programs.operations import View, typed

NOISE_BYTES, LOG_BYTES = 2 << 20, 12 << 20
FOLDS = {
    "add": numpy.add,
    "and": numpy.bitwise_and,
    "or": numpy.bitwise_or,
    "xor": numpy.bitwise_xor,
    "min": numpy.minimum,
    "max": numpy.maximum,
}
REDUCTIONS = {"sum": numpy.add, "prod": numpy.multiply} | {op: FOLDS[op] for op in FOLDS if op != "add"}


class Model:
    def __init__(self, pes, seed):
        self.random = numpy.random.default_rng(seed)
        self.noise = self.random_bytes(NOISE_BYTES)
        logs = numpy.full((pes, LOG_BYTES), 0, "u1")  # Unlike `zeros`, this takes its memory now.
        self.arrays = [{"noise": typed(self.noise), "log": typed(log)} for log in logs]
        self.logged = [0] * pes

    def random_bytes(self, size):
        return self.random.integers(0, 256, size, "u1")

    def log(self, pe, dtype, size, step=1):
        """A new place for `size` bytes of elements, `step` apart. A gap before it must stay zero."""
        low = (self.logged[pe] + 8) & ~7
        self.logged[pe] = high = low + size * abs(step)
        assert high <= LOG_BYTES
        return View("log", dtype, low, high, step)

    def clear_logs(self):
        for pe, arrays in enumerate(self.arrays):
            arrays["log"]["u1"][: self.logged[pe]] = self.logged[pe] = 0

    def assign(self, to_pe, target, from_pe, source):
        target = target.of(self.arrays[to_pe])
        target[...] = (
            source.of(self.arrays[from_pe]).reshape(target.shape) if type(source) is View else source
        )

    def atomic(self, pe, view, op, *operands):
        """Returns the old value."""
        word = view.of(self.arrays[pe])
        old = word.item()
        if op == "swap" or (op == "compare_swap" and old == operands[0]):
            word[0] = operands[-1]
        elif op in FOLDS or op == "inc":
            FOLDS.get(op, numpy.add)(word, *operands or [1], out=word)
        return old

    def collective(self, call, sources, argument):
        """What each member's target gets, given each one's source."""
        if call == "broadcast":
            return [sources[argument]] * len(sources)
        if call in ("collect", "fcollect"):
            return [numpy.concatenate(sources)] * len(sources)
        if call == "alltoall":
            blocks = numpy.reshape(sources, (len(sources), len(sources), -1))
            return [blocks[:, rank].ravel() for rank in range(len(sources))]
        if call in ("sum_inscan", "sum_exscan"):
            sums = numpy.cumsum(sources, axis=0, dtype=sources[0].dtype)
            return list(sums if call == "sum_inscan" else sums - sources)
        total = REDUCTIONS[argument].reduce(sources, dtype=sources[0].dtype)
        return numpy.split(total, len(sources)) if call == "reduce_scatter" else [total] * len(sources)
