"""How the PEs of a running job tell each other of new memory and devices."""

import json
from typing import Any

import numpy

from . import _core


def gather(value: Any) -> list[Any]:
    """Every PE's JSON value. A collective of the world team."""
    text = numpy.frombuffer(json.dumps(value).encode() + b",", numpy.uint8)
    total = numpy.array([text.size])
    _core.reduce(total, total)
    texts = numpy.empty(total[0], numpy.uint8)
    _core.collect(texts, text)
    values: list[Any] = json.loads(b"[" + texts[:-1].tobytes() + b"]")
    return values
