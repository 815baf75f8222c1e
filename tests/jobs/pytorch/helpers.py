import contextlib

import torch
from mpi4py import MPI

WORLD = MPI.COMM_WORLD  # Ranks hold each other back through this, out of the backend's sight.


def values(rank, shape, device, dtype=torch.float32, salt=0):
    """Any rank's input. The numbers are small and whole, so that their sums are exact in any order."""
    generator = torch.Generator().manual_seed(1000 * salt + rank)
    shape = (shape,) if isinstance(shape, int) else shape
    real, imaginary = torch.randint(0, 2 if dtype == torch.bool else 5, (2, *shape), generator=generator)
    return (real + 1j * imaginary if dtype.is_complex else real).to(dtype).to(device)


def blank(shape, device, dtype=torch.float32):
    return torch.full((shape,) if isinstance(shape, int) else shape, 99, device=device).to(dtype)


def strided(tensor):
    """The same values, with gaps between them and the axes in the other order."""
    room = tensor.new_zeros((*tensor.shape[::-1], 2))[..., 0]
    return room.permute(tuple(reversed(range(tensor.ndim)))).copy_(tensor)


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@contextlib.contextmanager
def ahead_of_others(rank=0):
    """`rank` runs the body to its end before any other begins it."""
    if WORLD.rank != rank:
        WORLD.Barrier()
    yield
    if WORLD.rank == rank:
        WORLD.Barrier()
