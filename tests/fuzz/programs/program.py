"""Generates a program, a round at a time. Every PE works out all of it from the seed."""

from itertools import pairwise

import numpy

from tests.fuzz.programs.model import REDUCTIONS, Model
from tests.fuzz.programs.operations import HOST_CONTEXTS, KERNEL, OWN, REVERSED, WIDTHS, View, typed
from tests.fuzz.programs.script import Region, Script
from tests.fuzz.programs.traffic import CONTENDED, FLAGS_A_PAIR, TICKETS, Traffic

ROUND = 4000  # operations between two comparisons with the model
LOG_BUDGET = 2 << 20  # The rest of the log is for the step in hand and the round's last loads.
# `wide` has a chunk of the heap to itself, and a region across each edge between its granules.
GRANULE, WIDE_BYTES, WIDE_REGION = 2 << 20, 10 << 20, 520_000
ARRAYS = tuple("abcde")
COLLECTIVES = ("broadcast", "collect", "fcollect", "alltoall", "reduce", "reduce", "reduce_scatter")
COLLECTIVES += ("sum_inscan", "sum_exscan")


class Program(Traffic):
    def __init__(self, pes, seed):
        super().__init__(pes, seed, Model(pes, seed), Script(pes))
        self.team = []
        self.symmetric_locals = False
        self.regions = []
        self.allocate("flags", numpy.zeros((pes, 8 * pes * FLAGS_A_PAIR), "u1"))
        self.allocate("wide", self.model.random_bytes((pes, WIDE_BYTES)), GRANULE)
        self.wide_regions = [
            Region("wide", home, edge - WIDE_REGION // 2, edge + WIDE_REGION // 2)
            for home in range(pes)
            for edge in range(GRANULE, WIDE_BYTES, GRANULE)
        ]
        for name in ARRAYS:
            self.add_array(name)

    def next_round(self):
        """All PEs' operations. They leave the logs as the model has them, but for the tickets."""
        self.model.clear_logs()
        self.tickets = [[] for _ in range(self.pes)]
        self.symmetric_locals = self.roll() < 0.6
        self.everyone("choose_locals", self.symmetric_locals)
        self.allocate("contended", self.contended_words())
        self.split()
        end = self.script.number + ROUND
        while self.script.number < end and max(self.model.logged) < LOG_BUDGET:
            self.add_traffic()
            self.pick([self.collective] * 12 + [self.replace_array, self.renew_context, self.sync])()

        self.everyone("barrier_all")
        self.all_complete()
        for region in self.regions + self.wide_regions:
            self.load(region.home, View(region.array, "u1", region.low, region.high))
        for pe in range(self.pes):
            self.load(pe, View("contended", "u1", 0, TICKETS.high))
        self.everyone("free", "contended")
        operations, self.script.operations = self.script.operations, []
        return operations

    def everyone(self, call, *arguments):
        for pe in range(self.pes):
            self.script.add(pe, call, *arguments)

    def all_complete(self):
        """After a barrier, anyone may take any region."""
        for pe in range(self.pes):
            for ctx in HOST_CONTEXTS:
                self.script.note_complete(pe, ctx)
        for region in self.regions + self.wide_regions:
            region.holder, region.pending = None, []

    def add_traffic(self):
        """One-sided calls. Some PEs make theirs in a kernel, whose operands must be symmetric."""
        self.in_kernel = [self.symmetric_locals and self.roll() < 0.4 for _ in range(self.pes)]
        kernels = [pe for pe in range(self.pes) if self.in_kernel[pe]]
        for pe in kernels:
            self.quiet_host(pe)
        for _ in range(1 + self.below(40)):
            kind = self.roll()
            if kind < 0.1:
                self.contend()
            elif max(self.model.logged) < LOG_BUDGET:
                self.burst(self.pick(self.wide_regions if kind < 0.12 else self.regions))
        for pe in kernels:
            self.script.quiet(pe, KERNEL)
        self.in_kernel = [False] * self.pes

    def quiet_host(self, pe):
        for ctx in HOST_CONTEXTS:
            self.script.quiet(pe, ctx)

    def sync(self):
        for pe in range(self.pes):
            self.quiet_host(pe)
        self.everyone("sync_all")
        self.all_complete()

    def renew_context(self):
        pe, ctx = self.below(self.pes), self.pick((OWN, REVERSED))
        self.script.add(pe, "renew_context", ctx)
        self.script.note_complete(pe, ctx)

    def split(self):
        start, stride = self.below(self.pes), self.pick((1, 1, 2, -1))
        self.team = [*range(start, self.pes if stride > 0 else -1, stride)]
        self.everyone("split", start, stride, len(self.team))

    def collective(self):
        call, dtype, in_team = self.pick(COLLECTIVES), self.pick(("u1", "i2", "i4", "u8")), self.roll() < 0.5
        members = self.team if in_team else range(self.pes)
        n, width = len(members), WIDTHS[dtype]
        count = max(self.pick((1, 8, 16, 24, 256, 264, 3000, 3000, 40_000, 600_000 // n)) // width, 1)
        count *= n if call in ("alltoall", "reduce_scatter") else 1
        counts = [1 + self.below(count) if call == "collect" else count for _ in members]
        sources = [self.noise(dtype, count * width) for count in counts]
        argument = self.below(n) if call == "broadcast" else self.pick([*REDUCTIONS])
        results = self.model.collective(call, [s.of(self.model.arrays[0]) for s in sources], argument)
        extra = [argument] if call in ("broadcast", "reduce", "reduce_scatter") else []
        in_place = call in ("broadcast", "reduce", "alltoall") and self.roll() < 0.3
        for pe, source, result in zip(members, sources, results, strict=True):
            target = self.model.log(pe, dtype, result.nbytes)
            if in_place:
                self.copy(pe, target, source)
            self.script.add(pe, "collective", call, in_team, target, target if in_place else source, *extra)
            self.model.assign(pe, target, pe, result)

    def allocate(self, name, contents, align=None):
        for pe in range(self.pes):
            self.script.add(pe, "allocate", name, contents[pe].copy(), align)
            self.model.arrays[pe][name] = typed(contents[pe])

    def add_array(self, name):
        edges = sorted({0, *(8 + 8 * self.below(self.pick((40, 1000, 9000))) for _ in range(3))})
        self.allocate(name, self.model.random_bytes((self.pes, edges[-1])), self.pick((None, None, 4096)))
        self.regions += [Region(name, home, *ends) for home in range(self.pes) for ends in pairwise(edges)]

    def replace_array(self):
        """Frees an array or just drops it, once each PE has had a last look at its own."""
        name = self.pick(ARRAYS)
        for region in (region for region in self.regions if region.array == name):
            if region.holder is not None:
                self.hand_over(region, region.home, region.low, self.context(region.holder))
                self.script.order_access(region, region.low, region.high, None)
            self.load(region.home, View(name, "u1", region.low, region.high))
        self.regions = [region for region in self.regions if region.array != name]
        if self.roll() < 0.5:
            self.everyone("free", name)
            self.all_complete()
        else:
            self.everyone("drop", name)
        self.add_array(name)

    def contended_words(self):
        words = numpy.zeros((self.pes, TICKETS.high), "u1")
        for row in words:
            for index, (dtype, _) in enumerate(CONTENDED):
                row[8 * index :].view(dtype)[0] = self.number(dtype)
        return words
