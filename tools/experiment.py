#!/usr/bin/env python3
"""Runs an experiment of examples/experiments/, and writes its plot and its table.

Example: .venv/bin/python tools/experiment.py examples/experiments/growth.toml \\
             --train=multi30k/train --valid=multi30k/val --out=growth

The same command resumes an interrupted experiment, and runs only the new points of an edited one.
"""

import argparse
import filecmp
import os
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import matplotlib
from experiments.figures import FIGURES
from experiments.points import Experiment, ExperimentError, read_experiment
from experiments.report import summary, write_table
from experiments.runs import Direction, Run, Runner
from text_files import side

ROOT = Path(__file__).resolve().parent.parent
RESULTS = ("results.csv", "plot.svg")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("experiment", type=Path)
    add("--train", required=True, help="the corpus's prefix, as `deeppipe prepare` takes it")
    add("--valid", required=True, help="the same, for validation")
    add("--langs", help="as `prepare` takes them, or `documents` (the file's `langs`, or de-en)")
    add("--out", required=True, type=Path, help="for this experiment and corpus alone")
    add("--deeppipe", default=str(ROOT / "build/deeppipe"))
    add("--launcher", default="mpirun -n", help="takes a number of ranks, as `srun --mpi=pmix -n`")
    add("--jobs", type=int, help="runs at once (as many as the cores have room for)")
    return parser.parse_args()


def bleu_directions(valid: str, langs: str) -> list[Direction]:
    directions = []
    for pair in langs.split(","):
        source, _, target = pair.partition("-")
        prefix = valid.replace("{pair}", pair)
        direction = Direction(side(prefix, source), side(prefix, target), target)
        if not (direction.source.exists() and direction.reference.exists()):
            raise ExperimentError(f"`bleu` needs {prefix}.{source} and {prefix}.{target}")
        directions.append(direction)
    return directions


def make_runner(options: argparse.Namespace, experiment: Experiment) -> Runner:
    langs = options.langs or experiment.langs
    translates = "-" in langs
    directions = bleu_directions(options.valid, langs) if experiment.bleu and translates else []
    # Preparing again mends an interrupted corpus, and shows whether the text has changed.
    data = options.out / "runs/data"
    corpus = [f"--train={options.train}", f"--valid={options.valid}", "--overwrite"]
    corpus += ["--documents" if langs == "documents" else f"--langs={langs}"]
    corpus += [f"--vocab_size={experiment.vocab_size}", f"--out={data}"]
    if subprocess.call([options.deeppipe, "prepare", *corpus]) != 0:
        raise ExperimentError("the corpus could not be prepared")
    ranks = experiment.ranks
    launcher = [*shlex.split(options.launcher), str(ranks)] if ranks > 1 else []
    return Runner([*launcher, options.deeppipe], data, translates, options.out, directions)


def run_all(experiment: Experiment, runner: Runner, jobs: int) -> list[Run]:
    wanted = experiment.points()
    # Sweeps may share a run, and two jobs must not train it at once.
    distinct = {runner.folder(settings): settings for _, settings in wanted}
    with ThreadPoolExecutor(jobs) as pool:
        for done, _ in enumerate(pool.map(runner.finish, distinct.values()), 1):
            print(f"{done} of {len(distinct)} runs are done", file=sys.stderr)
    return [runner.read(*point) for point in wanted]


def require_own(out: Path) -> None:
    """Each result is replaced only if it equals the copy that was kept of it."""
    for name in RESULTS:
        file, copy = out / name, out / "runs" / name
        if file.exists() and not (copy.exists() and filecmp.cmp(file, copy, shallow=False)):
            raise ExperimentError(f"{file} was not written by this script, or has changed; move it")


def main(options: argparse.Namespace) -> None:
    experiment = read_experiment(options.experiment)
    if experiment.figure not in FIGURES:
        raise ExperimentError(f"`figure` must be one of {', '.join(FIGURES)}")
    probed = all(settings.get("train.probe_every") for _, settings in experiment.points())
    if experiment.figure == "update" and not probed:
        raise ExperimentError("the figure `update` needs `train.probe_every`")
    require_own(options.out)
    jobs = options.jobs or max(1, len(os.sched_getaffinity(0)) // experiment.ranks)
    runs = run_all(experiment, make_runner(options, experiment), jobs)
    require_own(options.out)
    for name in RESULTS:
        (options.out / name).unlink(missing_ok=True)
    write_table(runs, options.out / "runs/results.csv")
    print("\n".join(summary(runs)))
    with matplotlib.rc_context({"svg.fonttype": "none", "font.size": 9}):
        figure = FIGURES[experiment.figure](runs)
        figure.savefig(options.out / "runs/plot.svg", metadata={"Date": None, "Creator": None})
    for name in RESULTS:
        shutil.copyfile(options.out / "runs" / name, options.out / name)
    print(f"Wrote {options.out / 'results.csv'} and {options.out / 'plot.svg'}")


if __name__ == "__main__":
    try:
        main(parse_options())
    except ExperimentError as error:
        print(f"experiment: {error}", file=sys.stderr)
        sys.exit(2)
