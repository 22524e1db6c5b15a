"""Draws each kind of experiment. A line is a mean over seeds, and its band is their range.

The figure `rates` shows every rate, and the others show each point at its best.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from experiments.labels import depth_name, series, swept_stack
from experiments.rates import at_best_rates, group, points_of
from experiments.runs import Run


class Measure(NamedTuple):
    name: str
    of: Callable[[Run], float]  # NaN where it was not measured.


LOSS = Measure("validation loss, nats", lambda run: run.nll)
GAIN = Measure("source gain, nats", lambda run: run.source_gain)
BLEU = Measure("validation sacreBLEU", lambda run: math.nan if run.bleu is None else run.bleu)
# The keys of a validation that can be drawn over time.
CURVES = (("valid_nll", LOSS.name), ("source_gain", GAIN.name))


def measured(runs: list[Run]) -> list[Measure]:
    return [LOSS, *(m for m in (GAIN, BLEU) if not all(math.isnan(m.of(run)) for run in runs))]


def plain(text: str) -> str:
    return text.replace("$", r"\$")  # Or it would start a formula.


def panels(rows: int, columns: int) -> tuple[Figure, list[list[Axes]]]:
    figure = Figure(figsize=(4 * columns, 2.8 * rows + 0.9), layout="constrained")
    return figure, [list(row) for row in figure.subplots(rows, columns, squeeze=False)]


def legend_below(axes: Axes) -> None:
    # Named in full, since a legend left to itself drops labels that start with an underscore.
    lines = [line for line in axes.get_lines() if line.get_gid()]
    labels = [plain(str(line.get_gid())) for line in lines]
    columns = 3 if max(map(len, labels), default=0) < 14 else 1
    slanted = any(label.get_rotation() for label in axes.get_xticklabels())
    anchor = (0.5, -0.4 if slanted else -0.24)
    axes.legend(
        lines, labels, ncols=columns, frameon=False, loc="upper center", bbox_to_anchor=anchor
    )


def band(axes: Axes, seeds_at: Mapping[float, Sequence[float]], label: str) -> None:
    """A diverged seed leaves a gap."""
    x = sorted(seeds_at)
    marker = "o" if len(x) < 10 else ""
    means = [numpy.mean(seeds_at[at]) for at in x]
    (line,) = axes.plot(x, means, marker=marker, markersize=4, gid=label)
    low, high = ([bound(seeds_at[at]) for at in x] for bound in (numpy.min, numpy.max))
    axes.fill_between(x, low, high, color=line.get_color(), alpha=0.2, linewidth=0)


def against(axes: Axes, runs: list[Run], measure: Measure, depth: bool) -> None:
    """Draws against the depth or else the rate."""

    stack = swept_stack(runs)

    def x_of(run: Run) -> float:
        return run.depth[stack] if depth else run.rate

    for label, its in series(runs, across_depths=depth).items():
        seeds_at = {x: list(map(measure.of, seeds)) for x, seeds in group(its, x_of).items()}
        band(axes, seeds_at, label)
        for point in [] if depth else points_of(its):
            best = numpy.mean(seeds_at[point.best_rate])
            colour = axes.get_lines()[-1].get_color()
            axes.plot(point.best_rate, best, marker="*", markersize=12, color=colour)
    ticks = sorted(set(map(x_of, runs)))
    axes.set(ylabel=measure.name, xlabel="layers a stack" if depth else "learning rate")
    if ticks[0] > 0:
        axes.set_xscale("log")
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks], rotation=0 if len(ticks) < 6 else 45)
    axes.xaxis.set_minor_locator(NullLocator())


def over_time(axes: Axes, runs: list[Run], key: str, name: str, clock: str) -> None:
    """Draws a key of the validations against `clock`, which is "step" or "seconds"."""
    for label, seeds in series(runs).items():
        seeds_at = {
            float(numpy.mean([line[clock] for line in lines])): [
                math.nan if line.get(key) is None else line[key] for line in lines
            ]
            for lines in zip(*(run.validations for run in seeds), strict=False)
        }
        band(axes, seeds_at, label)
    axes.set(xlabel=clock, ylabel=name)


def by_depths(runs: list[Run]) -> tuple[dict[str, list[Run]], list[Run]]:
    """The sweeps over several depths, and the runs of the others."""
    sweeps = group(runs, lambda run: run.sweep)
    several = {name: its for name, its in sweeps.items() if len(group(its, depth_name)) > 1}
    return several, [run for run in runs if run.sweep not in several]


def draw_sweeps(rows: list[list[Axes]], sweeps: dict[str, list[Run]], depth: bool) -> None:
    """A column for each sweep, and a row for each measure."""
    for column, (name, its) in enumerate(sweeps.items()):
        for row, measure in zip(rows, (LOSS, GAIN), strict=False):
            row[column].sharey(row[0])
            against(row[column], its, measure, depth)
        rows[0][column].set_title(plain(name))
        legend_below(rows[-1][column])


def rates(runs: list[Run]) -> Figure:
    sweeps = group(runs, lambda run: run.sweep)
    figure, rows = panels(1 + (GAIN in measured(runs)), len(sweeps))
    draw_sweeps(rows, sweeps, depth=False)
    return figure


def stability(runs: list[Run]) -> Figure:
    """Sweeps of depths stand side by side, and the others share a last column of curves."""
    sweeps, others = by_depths(at_best_rates(runs))
    figure, rows = panels(1 + (GAIN in measured(runs)), len(sweeps) + bool(others))
    draw_sweeps(rows, sweeps, depth=True)
    if others:
        for row, curve in zip(rows, CURVES, strict=False):
            over_time(row[-1], others, *curve, "step")
        rows[0][-1].set_title(f"{', '.join(group(others, depth_name))} layers")
        legend_below(rows[-1][-1])
    return figure


def quality(runs: list[Run]) -> Figure:
    measures = measured(runs)
    figure, (row,) = panels(1, len(measures))
    for axes, measure in zip(row, measures, strict=True):
        against(axes, at_best_rates(runs), measure, depth=True)
    legend_below(row[0])
    return figure


def curves(runs: list[Run]) -> Figure:
    views = [(*CURVES[0], "step"), (*CURVES[0], "seconds")]
    if GAIN in measured(runs):
        views.append((*CURVES[1], "step"))
    figure, (row,) = panels(1, len(views))
    for axes, view in zip(row, views, strict=True):
        over_time(axes, at_best_rates(runs), *view)
    legend_below(row[0])
    return figure


def draw_updates(axes: Axes, runs: list[Run], title: str) -> None:
    for label, seeds in series(runs).items():
        moments = zip(*(run.probes for run in seeds), strict=False)
        band(axes, {at[0]["step"]: [p["model_update"] for p in at] for at in moments}, label)
    axes.set(xlabel="step", ylabel="model update", title=plain(title))
    legend_below(axes)


def draw_layers(axes: Axes, runs: list[Run], key: str) -> None:
    for label, seeds in series(runs).items():
        stack = "decoder" if seeds[0].depth[1] > 0 else "encoder"
        # ReZero has no LayerNorm, and a run that diverged at once has no probes.
        last = [run.probes[-1][stack] for run in seeds if run.probes]
        layers = zip(*(probe[key] for probe in last if key in probe), strict=True)
        values = (numpy.array(layer, dtype=float).tolist() for layer in layers)
        band(axes, dict(enumerate(values, 1)), label)
        axes.set(xlabel=f"{stack} layer", ylabel=key, title="At the last step")


def update(runs: list[Run]) -> Figure:
    """Above, sweeps of depths as in the paper's Figure 5; below, the others as in its Figure 4."""
    several, others = by_depths(at_best_rates(runs))
    figure, rows = panels(bool(several) + bool(others), max(len(several), 3 if others else 0))
    for axes, (name, its) in zip(rows[0], several.items(), strict=False):
        axes.sharey(rows[0][0])
        draw_updates(axes, its, name)
    if others:
        draw_updates(rows[-1][0], others, f"{', '.join(group(others, depth_name))} layers")
        draw_layers(rows[-1][1], others, "norm_input")
        draw_layers(rows[-1][2], others, "grad_norm")
        rows[-1][2].set_yscale("log")
    for axes in figure.axes:
        axes.set_visible(axes.has_data())
    return figure


FIGURES = {draw.__name__: draw for draw in (rates, stability, update, quality, curves)}
