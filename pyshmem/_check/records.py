"""What a PE notes of its calls. Records travel as JSON, and start with a stamp and a kind."""

from typing import Any, NamedTuple

from pyshmem._check.regions import Area, Region

# (stamp, ISSUE, site, context, target PE, accesses)
# (stamp, OBSERVE, PE, array, region, condition): a wait, test or fetch ended, and may have seen writes there
# (stamp, FENCE, context)
# (stamp, QUIET, context or None for all, and the PEs if it completes only the calls to those)
# (stamp, SYNC, PEs): a team synchronised
# (stamp, LOCAL, site, accesses): by NumPy or a collective, to the PE's own memory. These do not travel.
# (stamp, SEND, PE, number), (stamp, RECEIVE, PE, the send's number): a PyTorch message began, or has arrived
ISSUE, OBSERVE, FENCE, QUIET, SYNC, LOCAL, SEND, RECEIVE = range(8)
Record = tuple[Any, ...]


class Condition(NamedTuple):
    """What the value that was seen satisfied."""

    comparison: int  # its number in Cmp
    value: int
    # For a wait that any high enough value ends:
    least: int | None = None  # the lowest that does
    reached: int = 0  # the word, just after the wait
    unsigned: bool = False


# How an access touches memory. A signal also announces the earlier accesses of its call. A hint stands for
# atomics at unknown places: it can be seen, and conflicts with nothing.
READ, FETCH, WRITE, UPDATE, SIGNAL, HINT = range(6)
WRITING = frozenset({WRITE, UPDATE, SIGNAL, HINT})
CONFLICTS = {
    READ: (WRITE, UPDATE, SIGNAL),
    FETCH: (WRITE,),
    WRITE: (READ, FETCH, WRITE, UPDATE, SIGNAL),
    UPDATE: (READ, WRITE),
    SIGNAL: (READ, WRITE),
    HINT: (),
}

# When an access ends: on return, at a quiet, or also once a write ordered behind it is observed.
ON_RETURN, ON_QUIET, ON_DELIVERY = range(3)


class Access(NamedTuple):
    mode: int
    ends: int
    pe: int  # whose memory
    array: int  # counts allocations, so an address that is used again is another place
    region: Area  # from the array's start
    value: int | None = None  # the word that it stores, if it stores one and that is known
    increment: int | None = None  # what it adds to a word, if that is known and not negative


def region_from(fields: list[Any]) -> Region:
    low, high, run, axes = fields
    return Region(low, high, run, tuple(map(tuple, axes)))
