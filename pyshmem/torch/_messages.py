"""What sends and receives have in common on both devices."""

import zlib
from typing import NamedTuple, Self

import torch

_DTYPES = {
    dtype: zlib.crc32(str(dtype).encode()) for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)
}


class Envelope(NamedTuple):
    """A send matches the oldest receive with its key, and must then agree with it on the rest."""

    key: int  # the group and the tag
    size: int  # in bytes
    dtype: int  # a code that is the same in every process

    @classmethod
    def of(cls, tensor: torch.Tensor, group: int, tag: int) -> Self:
        if not -(2**31) <= tag < 2**31:
            raise ValueError(f"the tag {tag} does not fit in 32 bits")
        return cls(group << 32 | tag % 2**32, tensor.nbytes, _DTYPES[tensor.dtype])

    def contents(self) -> str:
        dtype = next(dtype for dtype, code in _DTYPES.items() if code == self.dtype)
        return f"{self.size // dtype.itemsize} elements of {dtype}"


def describe_mismatch(sender: int, sent: Envelope, receiver: int, expected: Envelope) -> str:
    tag = (sent.key + 2**31) % 2**32 - 2**31
    return (
        f"PE {sender} sends {sent.contents()} with tag {tag} to PE {receiver}, "
        f"which expects {expected.contents()}"
    )
