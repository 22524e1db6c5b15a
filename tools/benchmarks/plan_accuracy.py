"""Holds `plan`'s predictions against `train`'s measurements, on two ranks.

The two commands alternate, because a machine's speed drifts. Each figure is a median over the runs.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
from pathlib import Path
from typing import Any

# Encoder layers, decoder layers, hidden, ffn, heads, pieces, micro-batches, their tokens.
SHAPES = [
    (500, 500, 64, 128, 2, 8000, 8, 256),
    (50, 50, 128, 512, 4, 8000, 8, 256),
    (6, 6, 512, 2048, 8, 8000, 8, 256),
    (150, 30, 80, 200, 2, 8000, 6, 256),
    (7, 40, 192, 384, 6, 16000, 5, 384),
    (0, 90, 96, 384, 4, 4000, 12, 128),
    (12, 3, 256, 1024, 4, 32000, 4, 512),
]
UNEVEN = SHAPES[3]
# Shapes with further keys. The first has a head that `auto` splits.
KEYED = [
    ((2, 2, 128, 512, 4, 128000, 8, 256), []),
    ((50, 50, 128, 512, 4, 8000, 8, 256), ["pipeline.data_parallel=2"]),
    ((12, 12, 128, 512, 4, 8000, 4, 1024), ["train.sequence_tokens=1000"]),
]
KEYS = [f"model.{key}" for key in ("encoder_layers", "decoder_layers", "hidden", "ffn", "heads")]
KEYS += ["model.vocab_size", "train.microbatches", "train.microbatch_tokens"]
TIMED_SECONDS = 3


def keys(shape: tuple[int, ...]) -> list[str]:
    pairs = zip(KEYS, shape, strict=True)
    return [*(f"{key}={value}" for key, value in pairs), "train.save=false", "runtime.device=cpu"]


def train(deeppipe: str, arguments: list[str], step_seconds: float) -> list[dict[str, Any]]:
    """The metrics after the first step, which touches the memory for the first time."""
    steps = 1 + max(2, round(TIMED_SECONDS / step_seconds))
    with tempfile.TemporaryDirectory() as run:
        command = [deeppipe, "train", "--data=synthetic", f"--out={run}", f"train.steps={steps}"]
        launcher = ["mpirun", "-n", "2"]
        subprocess.run([*launcher, *command, *arguments], check=True, capture_output=True)
        lines = Path(run, "metrics.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines[1:]]


def median(lines: list[dict[str, Any]], key: str) -> float:
    return float(statistics.median(line[key] for line in lines))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--deeppipe", default="build/deeppipe")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--first", type=int, default=0, help="how many models to pass over")
    options = parser.parse_args()
    print("| Model | Pieces | Micro-batches | Step, s | Predicted / measured | The same, memory |")
    print("|---|---|---|---|---|---|")
    for shape, more in [*((shape, []) for shape in SHAPES), *KEYED][options.first :]:
        rows = []
        for _ in range(options.runs):
            command = [options.deeppipe, "plan", "--ranks=2", "--json", *keys(shape), *more]
            plan = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
            lines = train(options.deeppipe, keys(shape) + more, plan["step_seconds"])
            step = median(lines, "step_seconds")
            memory = max(plan["peak_bytes"]) / lines[-1]["memory_bytes"]
            rows.append({"step": step, "time": plan["step_seconds"] / step, "memory": memory})
        figures = " | ".join(f"{median(rows, key):.3f}" for key in rows[0])
        model = " ".join(["{}+{} at {}/{}/{}".format(*shape), *more])
        print(f"| {model} |", "{:,} | {} of {} |".format(*shape[5:]), figures, "|", flush=True)
    bubbles: dict[str, list[dict[str, Any]]] = {"auto": [], "1f1b": []}
    for _ in range(options.runs):
        for schedule, steps in bubbles.items():
            steps += train(options.deeppipe, [*keys(UNEVEN), f"pipeline.schedule={schedule}"], 1)
    for schedule, steps in bubbles.items():
        print(f"Bubble of {schedule} on {UNEVEN[0]}+{UNEVEN[1]}: {median(steps, 'bubble'):.1%}")


if __name__ == "__main__":
    main()
