"""Ordered streams of frames from each PE to each, through rings of fixed size in the CPU heap."""

import struct
from typing import Any, NamedTuple

import numpy

import pyshmem as shmem
from pyshmem._runtime.job import Job

Bytes = numpy.ndarray[Any, Any]

_SLOTS = 4
_HEADER, _HEADER_BYTES = struct.Struct("6Q"), 64
# The rings from all PEs share this much, unless that would make their slots too small.
_TOTAL_BYTES, _MIN_PAYLOAD_BYTES, _MAX_PAYLOAD_BYTES = 16 << 20, 4 << 10, 256 << 10
_WORDS_PER_LINE = 8
# A copy of 64 KiB would release the GIL, which takes 5 ms to come back from a busy thread.
_DIRECT_PUT_BYTES = 60 << 10
_FRAME_UNITS = 1 << 20  # what the puts of one frame add to its slot's count


class Header(NamedTuple):
    kind: int
    number: int  # of the message, among its sender's
    offset: int  # of the payload, in the message
    key: int
    size: int
    dtype: int


class Rings:
    def __init__(self, n: int) -> None:
        """Collective."""
        share = _TOTAL_BYTES // (n * _SLOTS) // _MIN_PAYLOAD_BYTES * _MIN_PAYLOAD_BYTES
        self.payload_bytes = min(max(share, _MIN_PAYLOAD_BYTES), _MAX_PAYLOAD_BYTES)
        self._slots = shmem.empty((n, _SLOTS, _HEADER_BYTES + self.payload_bytes), "uint8")
        self._signals = shmem.zeros((n, _WORDS_PER_LINE, 1), "uint64")

    def end_for(self, pe: int) -> "_End":
        """The part of every PE's memory that `pe` writes to."""
        slots, signals = self._slots[pe], self._signals[pe]
        return _End(
            list(slots[:, :_HEADER_BYTES]),
            list(slots[:, _HEADER_BYTES:]),
            list(signals),
            *signals[_SLOTS : _SLOTS + 2],
        )

    def close(self, job: Job) -> None:
        """Tells every PE that no more frames will come from this one."""
        closed = self.end_for(job.me).closed
        job.runtime.quiet_host()
        for pe in range(job.n):
            shmem.atomic_set(closed, 1, pe)
        job.runtime.quiet_host()


class _End(NamedTuple):
    headers: list[Bytes]
    payloads: list[Bytes]
    # Puts land in any order, so each slot counts its own arrivals.
    arrivals: list[Bytes]
    released: Bytes  # how many frames the writer has taken from its own ring
    closed: Bytes  # whether it has sent its last


class Link:
    """This PE's two streams with one peer. No call waits for the peer."""

    def __init__(self, rings: Rings, me: int, peer: int, *, direct: bool) -> None:
        self._peer, self._outgoing, self._incoming = peer, rings.end_for(me), rings.end_for(peer)
        self._put_bytes = _DIRECT_PUT_BYTES if direct else rings.payload_bytes
        self._sent = self._received = 0

    def is_closed(self) -> bool:
        """Whether the peer has closed it. Its last frames may still be in the ring."""
        return bool(shmem.signal_fetch(self._incoming.closed))

    def has_room(self) -> bool:
        return self._sent - shmem.signal_fetch(self._incoming.released) < _SLOTS

    def send(self, header: Header, payload: Bytes) -> None:
        end, slot, peer = self._outgoing, self._sent % _SLOTS, self._peer
        count, room, units = end.arrivals[slot], end.payloads[slot], _FRAME_UNITS
        while len(payload) > self._put_bytes:
            shmem.put_signal(room, payload[: self._put_bytes], peer, count, 1, shmem.SIGNAL_ADD)
            room, payload, units = room[self._put_bytes :], payload[self._put_bytes :], units - 1
        shmem.put_signal(room, payload, peer, count, 1, shmem.SIGNAL_ADD)
        shmem.put_signal(end.headers[slot], _HEADER.pack(*header), peer, count, units - 1, shmem.SIGNAL_ADD)
        self._sent += 1

    def peek(self) -> tuple[Header, Bytes] | None:
        """Returns the next frame's header and its whole slot, which stay valid until `release`."""
        end, (lap, slot) = self._incoming, divmod(self._received, _SLOTS)
        if shmem.signal_fetch(end.arrivals[slot]) < _FRAME_UNITS * (lap + 1):
            return None
        return Header(*_HEADER.unpack_from(end.headers[slot].data)), end.payloads[slot]

    def release(self) -> None:
        self._received += 1
        shmem.atomic_inc(self._outgoing.released, self._peer)
