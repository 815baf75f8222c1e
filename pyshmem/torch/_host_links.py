"""Ordered streams of frames from each PE to each, through rings of fixed size in the CPU heap."""

import struct
from typing import Any, NamedTuple

import numpy

import pyshmem as shmem

Bytes = numpy.ndarray[Any, Any]

_SLOTS = 4
_HEADER, _HEADER_BYTES = struct.Struct("6q"), 64
# The rings from all PEs share this much, unless that would make their slots too small.
_TOTAL_BYTES, _MIN_PAYLOAD_BYTES, _MAX_PAYLOAD_BYTES = 16 << 20, 4 << 10, 256 << 10
_WORDS_PER_LINE = 8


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
            list(slots[:, :_HEADER_BYTES]), list(slots[:, _HEADER_BYTES:]), list(signals), signals[_SLOTS]
        )


class _End(NamedTuple):
    headers: list[Bytes]
    payloads: list[Bytes]
    # Puts land in any order, so each slot counts its own arrivals: a header and a payload for each frame.
    arrivals: list[Bytes]
    released: Bytes  # how many frames the writer has taken from its own ring


class Link:
    """This PE's two streams with one peer. No call waits for the peer."""

    def __init__(self, rings: Rings, me: int, peer: int) -> None:
        self._peer, self._outgoing, self._incoming = peer, rings.end_for(me), rings.end_for(peer)
        self._sent = self._received = 0

    def has_room(self) -> bool:
        return self._sent - shmem.signal_fetch(self._incoming.released) < _SLOTS

    def send(self, header: Header, payload: Bytes) -> None:
        end, slot, peer = self._outgoing, self._sent % _SLOTS, self._peer
        shmem.put_signal(end.payloads[slot], payload, peer, end.arrivals[slot], 1, shmem.SIGNAL_ADD)
        shmem.put_signal(
            end.headers[slot], _HEADER.pack(*header), peer, end.arrivals[slot], 1, shmem.SIGNAL_ADD
        )
        self._sent += 1

    def peek(self) -> tuple[Header, Bytes] | None:
        """Returns the next frame's header and its whole slot, which stay valid until `release`."""
        end, (lap, slot) = self._incoming, divmod(self._received, _SLOTS)
        if shmem.signal_fetch(end.arrivals[slot]) < 2 * (lap + 1):
            return None
        return Header(*_HEADER.unpack_from(end.headers[slot].data)), end.payloads[slot]

    def release(self) -> None:
        self._received += 1
        shmem.atomic_inc(self._outgoing.released, self._peer)
