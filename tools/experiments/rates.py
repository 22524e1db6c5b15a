"""Finds each point's best learning rate, so that models are compared each at its own."""

import dataclasses
import math
import statistics
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

from experiments.points import RATE, SEED, Settings
from experiments.runs import Run

Key = TypeVar("Key", bound=Hashable)


def group(runs: Iterable[Run], key: Callable[[Run], Key]) -> dict[Key, list[Run]]:
    groups: dict[Key, list[Run]] = {}
    for run in runs:
        groups.setdefault(key(run), []).append(run)
    return groups


def without(settings: Settings, *keys: str) -> tuple[tuple[str, Hashable], ...]:
    return tuple(sorted((key, value) for key, value in settings.items() if key not in keys))


def mean_loss(seeds: list[Run]) -> float:
    """A rate at which any seed diverges is worse than all others."""
    loss = statistics.fmean(run.nll for run in seeds)
    return math.inf if math.isnan(loss) else loss


@dataclasses.dataclass(frozen=True)
class Point:
    """The runs of sweeps of one name that differ only in their rate and their seed."""

    by_rate: dict[float, list[Run]]

    @property
    def best_rate(self) -> float:
        return min(sorted(self.by_rate), key=lambda rate: mean_loss(self.by_rate[rate]))

    @property
    def best(self) -> list[Run]:
        return self.by_rate[self.best_rate]

    @property
    def at_edge(self) -> bool:
        """Whether rates were swept, and a better one may lie outside the sweep."""
        return len(self.by_rate) > 1 and self.best_rate in (min(self.by_rate), max(self.by_rate))


def points_of(runs: Iterable[Run]) -> list[Point]:
    points = group(runs, lambda run: (run.sweep, without(run.settings, RATE, SEED)))
    return [Point(group(its, lambda run: run.rate)) for its in points.values()]


def at_best_rates(runs: Iterable[Run]) -> list[Run]:
    return [run for point in points_of(runs) for run in point.best]
