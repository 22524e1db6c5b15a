"""Names runs by what sets them apart, for legends and reports."""

from collections.abc import Sequence

from experiments.points import RATE, SEED
from experiments.rates import group, without
from experiments.runs import Run

DEPTH_KEYS = ("layers", "model.encoder_layers", "model.decoder_layers")


def depth_name(run: Run) -> str:
    return "+".join(str(layers) for layers in run.depth if layers > 0)


def swept_stack(runs: Sequence[Run]) -> int:
    """The stack whose depth goes on a plot's axis: 0 for the encoder, or 1 for the decoder."""
    encoders, decoders = ({run.depth[stack] for run in runs} for stack in (0, 1))
    return 1 if len(decoders) > 1 or encoders == {0} else 0


def series(runs: Sequence[Run], across_depths: bool = False) -> dict[str, list[Run]]:
    """Groups runs that differ only in seed and rate, and in depth too if `across_depths`."""
    several_sweeps = len(group(runs, lambda run: run.sweep)) > 1
    stack = swept_stack(runs)
    named: dict[str, list[Run]] = {}
    for sweep, its in group(runs, lambda run: run.sweep).items():
        several_depths = not across_depths and len(group(its, depth_name)) > 1
        # Where both stacks are swept apart, the axis alone does not tell the models apart.
        crossed = across_depths and len(group(its, depth_name)) > len({r.depth[stack] for r in its})
        settings = [dict(without(run.settings, RATE, SEED, *DEPTH_KEYS)) for run in its]
        keys = sorted({key for one in settings for key in one})
        varied = [key for key in keys if len({one.get(key) for one in settings}) > 1]
        for run, own in zip(its, settings, strict=True):
            parts = [depth_name(run)] if several_depths else []
            parts += [f"{run.depth[0]} encoder layers"] if crossed else []
            parts += [
                str(own[key]) if key == "model.norm" else f"{key}={own[key]}"
                for key in varied
                if key in own
            ]
            if several_sweeps or not parts:
                parts.insert(0, sweep)
            named.setdefault(", ".join(parts), []).append(run)
    return named
