"""The symmetric memory that exchanges pass through, and the protocol of a round.

Every PE has an outbox slot and an inbox slot for each peer. In a round, a PE

1. packs its messages, and invites the peers it expects one from, which tells them that their slot is free;
2. puts each message, with a signal, once it is invited to;
3. waits for the signals of the messages it expects, and unpacks them.

A flag has one writer, who sets it to the number of the round, so flags are never reset. No step waits for
a later step of a peer, and nothing is left in flight after a round.
"""

import numpy

import pyshmem as shmem
from pyshmem.ops._exchange_plan import Box, ExchangePlan, Round
from pyshmem.ops._local import Array


class Workspace:
    """Allocated once, collectively, and never moved."""

    def __init__(self, slot: int, device: str) -> None:
        n = shmem.n_pes()
        self.slot = slot
        self.outbox, self.inbox = shmem.empty((2, n, slot), numpy.uint8, device=device)
        self.invited, self.arrived = shmem.zeros((2, n), numpy.uint64, device=device)


class HostWorkspace(Workspace):
    def __init__(self, slot: int) -> None:
        super().__init__(slot, "cpu")
        self._epoch = 0

    def run(self, plan: ExchangePlan, part: Array, result: Array) -> None:
        if result is not part:
            copy_boxes(result, part, plan.own)
        for round_ in plan.rounds:
            copy_boxes(self.outbox, part, round_.pack)
            self._swap(round_)
            copy_boxes(result, self.inbox, round_.unpack)

    def _swap(self, round_: Round) -> None:
        me, n = shmem.my_pe(), shmem.n_pes()
        peers = [(me + step) % n for step in range(1, n)]  # staggered, so that no PE is everyone's first
        self._epoch += 1
        for pe in peers:
            if round_.receiving[pe]:
                shmem.atomic_set(self.invited[me : me + 1], self._epoch, pe)
        for pe in peers:
            if size := round_.sending[pe]:
                shmem.signal_wait_until(self.invited[pe : pe + 1], ">=", self._epoch)
                target, source = self.inbox[me, :size], self.outbox[pe, :size]
                shmem.put_signal(target, source, pe, self.arrived[me : me + 1], self._epoch, shmem.SIGNAL_SET)
        for pe in peers:
            if round_.receiving[pe]:
                shmem.signal_wait_until(self.arrived[pe : pe + 1], ">=", self._epoch)


def copy_boxes(target: Array, source: Array, boxes: list[Box]) -> None:
    def lines(array: Array, offset: int, pitch: int, box: Box) -> Array:
        data = array.reshape(-1).view(numpy.uint8)
        return numpy.ndarray((box.height, box.width), numpy.uint8, data, offset, (pitch, 1))

    for box in boxes:
        lines(target, box.target, box.target_pitch, box)[...] = lines(
            source, box.source, box.source_pitch, box
        )
