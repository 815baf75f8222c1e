"""Tagged sends and receives of CPU tensors.

A message that fits one frame goes at once, and waits at its receiver if it is early. A longer one is offered,
and follows when a receive has accepted it. So a frame can always be taken from its ring, and no message holds
up another. A thread that waits moves all messages along, and while none does, a thread of ours does.
"""

import collections
import itertools
import threading
import time
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch

from pyshmem import _core
from pyshmem._base.raw_arrays import host_array
from pyshmem._runtime.job import Job, failing_job_on_error
from pyshmem.torch._host_links import Bytes, Header, Link, Rings
from pyshmem.torch._messages import Envelope, Route, describe_mismatch
from pyshmem.torch._operands import Operands
from pyshmem.torch._work import Drive, HostWork, Timeout, timed_out

_WHOLE, _OFFER, _ACCEPT, _PART = range(4)  # the kinds of frame
_NOTHING = numpy.empty(0, numpy.uint8)
_MIN_PAUSE_SECONDS, _MAX_PAUSE_SECONDS = 5e-5, 2e-3


class _Message(HostWork):
    """A send or a receive."""

    def __init__(
        self, name: str, tensors: list[torch.Tensor], operands: Operands, route: Route, drive: Drive
    ) -> None:
        super().__init__(tensors, drive)
        (tensor,) = operands.outputs or operands.inputs
        self.name, self.operands, self.route = name, operands, route
        self.peers = route.peers  # A match narrows these to one.
        self.envelope = Envelope.of(tensor, route)
        size = self.envelope.size
        self.data = host_array(tensor, tensor.data_ptr(), size, (size,), _NOTHING.dtype, 0, (1,))

    def _source_rank(self) -> int:
        return self.route.pes.index(self.peers[0])

    source_rank = _source_rank


@dataclass
class _Peer:
    link: Link
    # The frames that await room, each with the send that it completes.
    outbox: collections.deque[tuple[Header, Bytes, _Message | None]] = field(
        default_factory=collections.deque
    )
    offered: dict[int, _Message] = field(default_factory=dict)  # sends, by number
    accepted: dict[int, _Message] = field(default_factory=dict)  # receives, by the number of their send


class HostMessages:
    def __init__(self, job: Job) -> None:
        """Collective."""
        self._job, self._rings = job, Rings(job.n)
        self._lock = threading.Lock()
        self._peers: dict[int, _Peer] = {}
        self._numbers = itertools.count()
        self._open: set[_Message] = set()
        self._completed: list[_Message] = []  # Their callbacks must run outside the lock.
        # By key, the oldest first: receives that await their message, and messages that await their receive.
        self._posted: dict[int, list[_Message]] = {}
        self._early: dict[int, list[tuple[int, Header, Bytes]]] = {}
        self._waiters: set[int] = set()
        self._wake, self._closed = threading.Event(), False
        self._thread: threading.Thread | None = None

    def send(self, tensors: list[torch.Tensor], route: Route) -> HostWork:
        operands = Operands((), tensors, tensors[0].device)
        send = _Message("send", tensors, operands, route, self._drive)
        operands.load()
        with self._lock:
            peer, number = self._peer(send.peers[0]), next(self._numbers)
            if send.envelope.size <= self._rings.payload_bytes:
                peer.outbox.append((Header(_WHOLE, number, 0, *send.envelope), send.data, send))
            else:
                peer.outbox.append((Header(_OFFER, number, 0, *send.envelope), _NOTHING, None))
                peer.offered[number] = send
            self._open.add(send)
        return self._begin(send)

    def receive(self, tensors: list[torch.Tensor], route: Route) -> HostWork:
        receive = _Message("recv", tensors, Operands(tensors, (), tensors[0].device), route, self._drive)
        key = receive.envelope.key
        with self._lock:
            self._open.add(receive)
            for index, (pe, header, payload) in enumerate(self._early.get(key, ())):
                if pe in receive.peers:
                    _remove(self._early, key, index)
                    self._match(receive, pe, header, payload)
                    break
            else:
                self._posted.setdefault(key, []).append(receive)
        return self._begin(receive)

    def close(self) -> None:
        self._closed = True
        self._wake.set()
        if self._thread:
            self._thread.join()
        self._abandon(RuntimeError("the process group was destroyed before this message was complete"))

    def _begin(self, message: _Message) -> _Message:
        self._progress()
        if not (message.is_completed() or self._wake.is_set()):
            with self._lock:
                if not self._thread:
                    self._thread = threading.Thread(target=self._serve, name="pyshmem-messages", daemon=True)
                    self._thread.start()
            self._wake.set()
        return message

    def _peer(self, pe: int) -> _Peer:
        if pe not in self._peers:
            self._peers[pe] = _Peer(Link(self._rings, self._job.me, pe))
        return self._peers[pe]

    # ---- Who makes progress

    def _drive(self, message: Any, timeout: Timeout) -> None:
        runtime, me = self._job.runtime, self._job.me
        deadline = time.monotonic() + timeout.total_seconds() if timeout else None
        others = [pe for pe in message.peers if pe != me]
        name = message.name + (f" with PE {others[0]}" if len(others) == 1 else "")

        def step() -> bool:
            # This is asked first, because what a PE has sent arrives before it leaves.
            deserted = others and all(map(runtime.has_left, others))
            if self._progress() or message not in self._open:
                return True
            if deserted:
                runtime.fail(f"PE {others[0]} left the job while PE {me} waited in {message.name}")
            if deadline and time.monotonic() > deadline:
                raise timed_out(timeout)
            return False

        self._waiters.add(threading.get_ident())
        try:
            while message in self._open:
                _core.poll(name, step, False)
        finally:
            self._waiters.discard(threading.get_ident())

    def _serve(self) -> None:
        """A put wakes nobody, so this polls, ever less often while nothing moves."""
        pause = _MIN_PAUSE_SECONDS
        while self._wake.wait() and not self._closed:
            time.sleep(pause)
            pause = min(2 * pause, _MAX_PAUSE_SECONDS)
            try:
                while not self._waiters and self._progress():
                    pause = _MIN_PAUSE_SECONDS
            except Exception as error:
                self._abandon(error)
            if not self._open:
                self._wake.clear()
                if self._open or self._closed:  # Either may have come just before the flag was cleared.
                    self._wake.set()

    def _abandon(self, error: Exception) -> None:
        with self._lock:
            messages, self._open = self._open, set()
        for message in messages:
            message.finish(error)

    # ---- The protocol

    def _progress(self) -> bool:
        """Moves the frames that can move now. Returns whether there were any."""
        try:
            with self._lock:
                peers = {pe for message in self._open for pe in message.peers}
                moved = [pe for pe in peers if self._exchange(pe)]
                completed, self._completed = self._completed, []
                self._open.difference_update(completed)
            for message in completed:
                message.operands.store()
                message.finish()
        except BaseException:
            with failing_job_on_error("send or recv"):  # Even Ctrl-C may have left a frame half taken.
                raise
        return bool(moved or completed)

    def _exchange(self, pe: int) -> bool:
        peer, moved = self._peer(pe), False
        while frame := peer.link.peek():
            self._take(pe, peer, *frame)
            peer.link.release()
            moved = True
            if self._completed:  # A peer that sends without pause must not keep us here.
                break
        while peer.outbox and peer.link.has_room():
            header, payload, send = peer.outbox.popleft()
            peer.link.send(header, payload)
            if send:
                self._completed.append(send)
            moved = True
        return moved

    def _take(self, pe: int, peer: _Peer, header: Header, slot: Bytes) -> None:
        step = self._rings.payload_bytes
        if header.kind == _PART:
            receive = peer.accepted[header.number]
            part = receive.data[header.offset : header.offset + step]
            part[:] = slot[: len(part)]
            if header.offset + step >= header.size:
                self._completed.append(peer.accepted.pop(header.number))
        elif header.kind == _ACCEPT:
            send = peer.offered.pop(header.number)
            for offset in range(0, header.size, step):
                part_header = Header(_PART, header.number, offset, *send.envelope)
                is_last = offset + step >= header.size
                peer.outbox.append(
                    (part_header, send.data[offset : offset + step], send if is_last else None)
                )
        else:
            payload = slot[: header.size] if header.kind == _WHOLE else _NOTHING
            for index, receive in enumerate(self._posted.get(header.key, ())):
                if pe in receive.peers:
                    _remove(self._posted, header.key, index)
                    return self._match(receive, pe, header, payload)
            self._early.setdefault(header.key, []).append((pe, header, payload.copy()))

    def _match(self, receive: _Message, pe: int, header: Header, payload: Bytes) -> None:
        if (sent := Envelope(header.key, header.size, header.dtype)) != receive.envelope:
            self._job.runtime.fail_with_mismatch(describe_mismatch(pe, sent, self._job.me, receive.envelope))
            self._job.runtime.check()
        receive.peers = (pe,)
        if header.kind == _WHOLE:
            receive.data[:] = payload
            self._completed.append(receive)
        else:
            peer = self._peer(pe)
            peer.accepted[header.number] = receive
            peer.outbox.appendleft((header._replace(kind=_ACCEPT), _NOTHING, None))  # ahead of our own parts


def _remove(lists: dict[int, list[Any]], key: int, index: int) -> None:
    del lists[key][index]
    if not lists[key]:
        del lists[key]
