"""Measures how long a checkpoint holds training up, on two ranks and the deep shape.

A run saves every ten steps. A save costs the wall time of the five steps after it, less that of the
next five; so it includes what the background writer takes from the cores.
"""

import argparse
import datetime
import re
import statistics
import subprocess
import tempfile
from pathlib import Path

HALF = 5
DEEP = ["model.encoder_layers=500", "model.decoder_layers=500", "runtime.device=cpu"]
STEP_LINE = re.compile(r"^I(\S+ \S+) .*\] step \d+:", re.MULTILINE)


def step_ends(deeppipe: str, folder: Path, saves: int) -> list[float]:
    """In seconds, from the end of the step that is saved first."""
    with tempfile.TemporaryDirectory(dir=folder) as run:
        keys = [f"train.steps={2 * HALF * (saves + 1)}", f"train.checkpoint_every={2 * HALF}"]
        train = [deeppipe, "train", "--data=synthetic", f"--out={run}", "train.keep_checkpoints=1"]
        subprocess.run(["mpirun", "-n", "2", *train, *DEEP, *keys], check=True, capture_output=True)
        stamps = STEP_LINE.findall(Path(run, "logs/rank-0.log").read_text())[2 * HALF - 1 :]
    return [datetime.datetime.strptime(stamp, "%Y%m%d %H:%M:%S.%f").timestamp() for stamp in stamps]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--deeppipe", default="build/deeppipe")
    parser.add_argument("--folder", type=Path, default=Path("."), help="on the disk to be measured")
    parser.add_argument("--saves", type=int, default=9)
    options = parser.parse_args()
    ends = step_ends(options.deeppipe, options.folder, options.saves)[::HALF]
    saving = [b - a for a, b in zip(ends[:-1:2], ends[1::2], strict=True)]
    plain = [b - a for a, b in zip(ends[1::2], ends[2::2], strict=True)]
    costs = [HALF * (a / b - 1) for a, b in zip(saving, plain, strict=True)]
    print(f"A step takes {statistics.median(plain) / HALF:.2f} s.")
    print(f"Each save added, in steps: {' '.join(f'{cost:.2f}' for cost in costs)}")
    print(f"Median: {statistics.median(costs):.2f} of a step")


if __name__ == "__main__":
    main()
