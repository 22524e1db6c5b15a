"""Writes an experiment's table of runs, and its summary of each point's best rate."""

import csv
import math
import statistics
from pathlib import Path

from experiments.labels import series
from experiments.rates import Point, points_of
from experiments.runs import Run


def cell(value: object) -> object:
    if isinstance(value, float) and math.isnan(value):
        return None
    # The quote keeps a spreadsheet from reading text as a formula.
    return f"'{value}" if isinstance(value, str) and not value[:1].isalnum() else value


def write_table(runs: list[Run], path: Path) -> None:
    rows = [
        {
            "sweep": run.sweep,
            "valid_nll": run.nll,
            "valid_nll_baseline": run.final("valid_nll_baseline"),
            "source_gain": run.source_gain,
            "bleu": run.bleu,
            "best_rate": rate == point.best_rate,
            "best_at_edge": rate == point.best_rate and point.at_edge,
            "diverged": run.diverged,
            "seconds": run.metrics[-1]["seconds"],
            "bubble": statistics.mean(line["bubble"] for line in run.metrics),
            **run.settings,
        }
        for point in points_of(runs)
        for rate, seeds in point.by_rate.items()
        for run in seeds
    ]
    with path.open("w", newline="", encoding="utf-8") as file:
        table = csv.DictWriter(file, list(dict.fromkeys(key for row in rows for key in row)))
        table.writeheader()
        table.writerows({key: cell(value) for key, value in row.items()} for row in rows)


def describe(point: Point) -> str:
    best = point.best
    if any(run.diverged for run in best):
        return "diverged at every rate"
    parts = [f"{statistics.fmean(run.nll for run in best):.3f} nats"]
    if not math.isnan(gain := statistics.fmean(run.source_gain for run in best)):
        parts.append(f"source gain {gain:.2f}")
    if scores := [run.bleu for run in best if run.bleu is not None]:
        parts.append(f"{statistics.fmean(scores):.1f} BLEU")
    rates = len(point.by_rate)
    choice = f"the best of {rates} rates" if rates > 1 else "the only rate tried"
    edge = ", AT THE EDGE of the sweep" if point.at_edge else ""
    return f"{', '.join(parts)} at {point.best_rate:g}, {choice}{edge}"


def summary(runs: list[Run]) -> list[str]:
    return [
        f"{name}: {describe(point)}"
        for name, its in series(runs).items()
        for point in points_of(its)
    ]
