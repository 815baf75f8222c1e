import math

import pyshmem as shmem
from tests.spmd import helpers


def axpy(grid, block, args):
    y, x, a, n = args
    y[:n] += a * x[:n]


def census(grid, block, args):
    (seen,) = args
    seen[0] += math.prod(grid)
    seen[1:] = (*grid, 1, 1)[:3]


def mix(grid, block, args):
    new, last = args
    new[1:-1] = 3 * last[:-2] + 5 * last[1:-1] + 7 * last[2:] + 1


def kernel(device, twin):
    return twin if device == "cpu" else helpers.kernel("commands.cu", twin.__name__)


def recorded(device, record):
    commands = shmem.CommandBuffer(device=device)
    record(commands)
    commands.end()
    return commands


def new_stream(device):
    return None if device == "cpu" else __import__("cupy").cuda.Stream(non_blocking=True)
