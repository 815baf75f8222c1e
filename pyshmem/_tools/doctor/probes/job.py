"""Runs a job of one PE on the transport named: a put, a get and an atomic to itself."""

import json
import sys
from typing import Any, cast

import numpy

import pyshmem as shmem
from pyshmem._base.types import Transport
from pyshmem._runtime.job import current_job

WORDS = 1024  # too many to travel inside a WQE


def exercise() -> None:
    sent, fetched = numpy.arange(1, WORDS + 1), numpy.zeros(WORDS, "i8")
    words = shmem.zeros(WORDS, "i8", device="cpu")
    shmem.put(words, sent, 0)
    shmem.quiet()
    if not numpy.array_equal(words, sent):
        raise RuntimeError("a put delivered the wrong data")
    shmem.get(fetched, words, 0)
    if not numpy.array_equal(fetched, sent):
        raise RuntimeError("a get returned the wrong data")
    if (shmem.atomic_fetch_add(words[:1], 41, 0), shmem.atomic_fetch(words[:1], 0)) != (1, 42):
        raise RuntimeError("an atomic gave the wrong result")


def attempt(transport: str) -> dict[str, Any]:
    try:
        shmem.init(transport=cast(Transport, transport))
    except shmem.TransportError as error:
        return {"refusal": str(error)}
    link = current_job().runtime.link_description
    exercise()
    shmem.finalize()
    return {"link": link}


if __name__ == "__main__":
    try:
        print(json.dumps(attempt(sys.argv[1])))
    except Exception as error:
        print(json.dumps({"error": f"{type(error).__name__}: {error}"}))
