"""Reads an experiment's file, and lists the runs that it asks for."""

import dataclasses
import itertools
from pathlib import Path
from typing import Any

import tomllib

Settings = dict[str, Any]
RATE = "optimizer.lr"
SEED = "train.seed"
# A run of the shallow model comes first if a sweep has these. Its steps count in `train.steps`.
SHALLOW = "shallow."


class ExperimentError(Exception):
    """A fault in the experiment's file or corpus, or a run that failed."""


@dataclasses.dataclass(frozen=True)
class Experiment:
    figure: str
    sweeps: list[Settings]
    base: Settings = dataclasses.field(default_factory=dict)
    ranks: int = 1
    vocab_size: int = 8000
    langs: str = "de-en"
    bleu: bool = False

    def points(self) -> list[tuple[str, Settings]]:
        """Every combination of each sweep's lists, with the sweep's name."""
        found = []
        for number, sweep in enumerate(self.sweeps, 1):
            settings = flatten(self.base) | flatten(sweep)
            name = str(settings.pop("name", f"Sweep {number}"))
            axes = [value if isinstance(value, list) else [value] for value in settings.values()]
            for values in itertools.product(*axes):
                found.append((name, dict(zip(settings, values, strict=True))))
        return found


def read_experiment(path: Path) -> Experiment:
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise ExperimentError(f"{path}: {error}") from None
    known = [field.name for field in dataclasses.fields(Experiment)]
    if unknown := [key for key in table if key not in known]:
        raise ExperimentError(f"{path}: `{unknown[0]}` is not one of {', '.join(known)}")
    if "figure" not in table or not isinstance(table.get("sweeps"), list):
        raise ExperimentError(f"{path} needs a `figure` and at least one [[sweeps]]")
    experiment = Experiment(**table)
    if not experiment.points():
        raise ExperimentError(f"{path} asks for no runs")
    for name, settings in experiment.points():
        grows = any(key.startswith(SHALLOW) for key in settings)
        shallow_steps = settings.get("shallow.train.steps", 0)
        if grows and not 0 < shallow_steps < settings.get("train.steps", 0):
            raise ExperimentError(f"{name}: set `shallow.train.steps`, and `train.steps` above it")
        if "layers" in settings and "model.decoder_layers" in settings:
            raise ExperimentError(f"{name}: `layers` sets `model.decoder_layers`; leave one out")
        if settings.get("train.validate_every") == 0:
            raise ExperimentError(f"{name}: runs are compared by validation, so it cannot be off")
        if (grows or experiment.bleu) and settings.get("train.save") is False:
            raise ExperimentError(f"{name}: `bleu` and `shallow` need `train.save`")
    return experiment


def flatten(table: Settings, prefix: str = "") -> Settings:
    flat = {}
    for key, value in table.items():
        name = prefix + key
        flat.update(flatten(value, f"{name}.") if isinstance(value, dict) else {name: value})
    return flat


def overrides(settings: Settings, translates: bool) -> list[str]:
    """The settings as key=value arguments. `layers` stands for each stack that the corpus needs."""
    keys: Settings = {} if translates else {"model.encoder_layers": 0}
    if "layers" in settings:
        stacks = ("encoder", "decoder") if translates else ("decoder",)
        keys |= {f"model.{stack}_layers": settings["layers"] for stack in stacks}
    keys |= {k: v for k, v in settings.items() if k != "layers" and not k.startswith(SHALLOW)}
    return [f"{k}={str(v).lower() if isinstance(v, bool) else v}" for k, v in keys.items()]
