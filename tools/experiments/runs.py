"""Trains an experiment's runs with deeppipe, and reads what they leave."""

import dataclasses
import hashlib
import itertools
import json
import math
import re
import shutil
import statistics
import subprocess
from pathlib import Path
from typing import Any, NamedTuple

from bleu_metric import bleu_metric
from text_files import read_lines

from experiments.points import SHALLOW, ExperimentError, Settings, overrides

# It is part of each run's folder name. It rises when the same settings come to mean another run.
RUNS_VERSION = 5


@dataclasses.dataclass(frozen=True)
class Run:
    """One run of a sweep, with its lines of metrics.jsonl and probes.jsonl."""

    sweep: str
    settings: Settings
    depth: tuple[int, int]  # Of the encoder and the decoder.
    rate: float
    metrics: list[dict[str, Any]]
    probes: list[dict[str, Any]]
    diverged: bool
    bleu: float | None

    @property
    def validations(self) -> list[dict[str, Any]]:
        return [line for line in self.metrics if line.get("valid_nll") is not None]

    def final(self, key: str) -> float:
        """A figure of the last step. It is NaN if the run diverged, or has no such figure."""
        value = None if self.diverged else self.metrics[-1].get(key)
        return math.nan if value is None else float(value)

    @property
    def nll(self) -> float:
        return self.final("valid_nll")

    @property
    def source_gain(self) -> float:
        return self.final("source_gain")


class Direction(NamedTuple):
    """The validation text of one pair of languages."""

    source: Path
    reference: Path
    to: str


def read_json_lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def stored_numbers(run: Path, *keys: str) -> list[float]:
    """Keys of the config that a run stored, which has the defaults filled in."""
    config = dict(re.findall(r"(\w+): (\S+)", (run / "config.txtpb").read_text()))
    return [float(config[key]) for key in keys]


@dataclasses.dataclass(frozen=True)
class Runner:
    """Trains runs under `out`. A finished one is only read, and a broken one resumes."""

    launch: list[str]  # Up to and including the program.
    data: Path
    translates: bool
    out: Path
    bleu_directions: list[Direction]

    def deeppipe(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run([*self.launch, *arguments], capture_output=True, encoding="utf-8")

    def train(self, folder: Path, settings: Settings) -> bool:
        """False if the run diverged."""
        keys = overrides(settings, self.translates)
        result = self.deeppipe("train", f"--data={self.data}", f"--out={folder}", *keys)
        if result.returncode != 0 and "the gradient was not finite for" not in result.stderr:
            raise ExperimentError(f"{folder} failed:\n{result.stderr}")
        return result.returncode == 0

    def bleu(self, folder: Path) -> float | None:
        """The mean over the directions."""
        scores = []
        for source, reference, to in self.bleu_directions:
            result = self.deeppipe(
                "translate", f"--model={folder}", f"--input={source}", f"--to={to}"
            )
            if result.returncode != 0:
                raise ExperimentError(f"{folder} failed to translate:\n{result.stderr}")
            output = result.stdout.split("\n")[:-1]
            scores.append(bleu_metric(to).corpus_score(output, [read_lines(reference)]).score)
        return round(statistics.mean(scores), 2) if scores else None

    def phases(self, folder: Path, settings: Settings) -> list[tuple[Path, Settings]]:
        shallow = {k.removeprefix(SHALLOW): v for k, v in settings.items() if k.startswith(SHALLOW)}
        if not shallow:
            return [(folder / "run", settings)]
        rest = settings["train.steps"] - shallow["train.steps"]
        deep = {**settings, "train.steps": rest, "train.init_from": folder / "shallow"}
        deep.pop("model.start", None)
        return [(folder / "shallow", settings | shallow), (folder / "run", deep)]

    def folder(self, settings: Settings) -> Path:
        corpus = (self.data / "corpus.txtpb").read_text(encoding="utf-8")
        inputs = [RUNS_VERSION, corpus, bool(self.bleu_directions), settings]
        identity = json.dumps(inputs, sort_keys=True)
        return self.out / "runs" / hashlib.sha256(identity.encode()).hexdigest()[:12]

    def finish(self, settings: Settings) -> None:
        folder = self.folder(settings)
        outcome = folder / "outcome.json"
        if outcome.exists():
            return
        phases = self.phases(folder, settings)
        diverged = not all(self.train(*phase) for phase in phases)
        bleu = None if diverged else self.bleu(folder / "run")
        partial = outcome.with_suffix(".partial")
        partial.write_text(json.dumps({"diverged": diverged, "bleu": bleu}))
        partial.rename(outcome)
        for run, _ in phases:
            shutil.rmtree(run / "checkpoints", ignore_errors=True)

    def read(self, sweep: str, settings: Settings) -> Run:
        """Reads a finished run."""
        folder = self.folder(settings)
        begun = [run for run, _ in self.phases(folder, settings) if run.exists()]
        metrics = [line for run in begun for line in read_json_lines(run / "metrics.jsonl")]
        seconds = itertools.accumulate(line["step_seconds"] for line in metrics)
        for step, (line, elapsed) in enumerate(zip(metrics, seconds, strict=True), 1):
            line.update(step=step, seconds=elapsed)
        encoder, decoder, rate = stored_numbers(begun[-1], "encoder_layers", "decoder_layers", "lr")
        return Run(
            sweep=sweep,
            settings=settings,
            depth=(int(encoder), int(decoder)),
            rate=rate,
            metrics=metrics,
            probes=read_json_lines(folder / "run/probes.jsonl"),
            **json.loads((folder / "outcome.json").read_text()),
        )
