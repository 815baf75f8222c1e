"""What sends and receives have in common on both devices."""

import zlib
from typing import NamedTuple, Self

import torch

DESTROYED = "the process group was destroyed before this message was complete"

_DTYPES = {
    dtype: zlib.crc32(str(dtype).encode()) for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)
}


class Route(NamedTuple):
    """Where a message goes to, or comes from."""

    pes: tuple[int, ...]  # the group's, by rank
    rank: int | None  # None: any member
    group: int  # a number on which the members agree, and which no other group of theirs has had
    tag: int

    @property
    def peers(self) -> tuple[int, ...]:
        return self.pes if self.rank is None else (self.pes[self.rank],)


class Envelope(NamedTuple):
    """A send matches the oldest receive with its key, and must then agree with it on the rest."""

    key: int  # the group and the tag
    size: int  # in bytes
    dtype: int  # a code that is the same in every process

    @classmethod
    def of(cls, tensor: torch.Tensor, route: Route) -> Self:
        return cls(route.group << 32 | route.tag % 2**32, tensor.nbytes, _DTYPES[tensor.dtype])

    def contents(self) -> str:
        dtype = next(dtype for dtype, code in _DTYPES.items() if code == self.dtype)
        return f"{self.size // dtype.itemsize} elements of {dtype}"


def describe_mismatch(sender: int, sent: Envelope, receiver: int, expected: Envelope) -> str:
    tag = (sent.key + 2**31) % 2**32 - 2**31
    return (
        f"PE {sender} sends {sent.contents()} with tag {tag} to PE {receiver}, "
        f"which expects {expected.contents()}"
    )
