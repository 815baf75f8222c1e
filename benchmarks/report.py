"""Measured rows, as a table and as JSON."""

import json
import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

Unit = Literal["us", "ms", "MiB", "% core", "GB/s", "M/s", "TFLOP/s"]
RATES = ("GB/s", "M/s", "TFLOP/s")  # where more is better

_COLUMNS = "{:<46} {:>6} {:>13} {:>13} {:<14} {:>7} {:>8} {}"
HEADING = _COLUMNS.format("case", "unit", "ours", "peer", "", "ratio", "target", "").rstrip()


@dataclass(frozen=True)
class Figure:
    samples: list[float]

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def spread(self) -> float:
        """Half the interquartile range, as a fraction of the median."""
        if len(self.samples) < 2 or self.median == 0:
            return 0.0
        low, _, high = statistics.quantiles(self.samples, method="inclusive")
        return (high - low) / 2 / self.median

    def __str__(self) -> str:
        value = f"{self.median:.0f}" if self.median >= 100 else f"{self.median:.3g}"
        return f"{value} ±{self.spread:3.0%}"


@dataclass(frozen=True)
class Row:
    name: str
    unit: Unit
    ours: Figure
    peer_name: str = ""
    peer: Figure | None = None
    speedup: float | None = None
    goal: float | None = None

    @property
    def ratio(self) -> float | None:
        """How many times as fast as the peer we are: above 1 is a win, whatever the unit."""
        if self.peer is None:
            return None
        ours, peer = self.ours.median, self.peer.median
        return ours / peer if self.unit in RATES else peer / ours

    @property
    def verdict(self) -> str:
        if self.goal is not None:
            met = self.ours.median >= self.goal if self.unit in RATES else self.ours.median <= self.goal
        elif self.speedup is None:
            return ""
        elif self.ratio is None:
            return "no peer"
        else:
            met = self.ratio >= self.speedup
        return "met" if met else "MISSED"

    def __str__(self) -> str:
        ratio = "" if self.ratio is None else f"{self.ratio:.2f}x"
        target = "" if self.speedup is None else f"{self.speedup:.3g}x"
        if self.goal is not None:
            target = f"{'>=' if self.unit in RATES else '<='} {self.goal:g}"
        figures = str(self.ours), str(self.peer or "")
        line = _COLUMNS.format(self.name, self.unit, *figures, self.peer_name, ratio, target, self.verdict)
        return line.rstrip()


def save(rows: Iterable[Row], path: Path) -> None:
    def figure(value: Figure | None) -> dict[str, object] | None:
        if value is None:
            return None
        return {"median": value.median, "spread": value.spread, "samples": value.samples}

    records = [
        vars(row)
        | {"ours": figure(row.ours), "peer": figure(row.peer), "ratio": row.ratio, "verdict": row.verdict}
        for row in rows
    ]
    path.write_text(json.dumps(records, indent=1) + "\n")


def load(path: Path) -> list[Row]:
    rows = []
    for record in json.loads(path.read_text()):
        del record["ratio"], record["verdict"]
        figures = {side: Figure(record[side]["samples"]) for side in ("ours", "peer") if record[side]}
        rows.append(Row(**record | figures))
    return rows
