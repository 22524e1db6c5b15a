"""Tells the demo's user how long training will take, and afterwards whether the model learnt.

Usage: report.py forecast RUN CONFIG [KEY=VALUE...]
           RUN has taken a few steps of that config.
       report.py verdict DEMO
           DEMO has model/, text/ and valid.out. The status is 1 if the model has not learnt.
"""

import json
import math
import re
import statistics
import sys
from pathlib import Path

SHOWN_SENTENCES = 4
# In nats a token. A model that ignores its source also gets far under the baseline.
LEAST_LEAD = 1.0
LEAST_SOURCE_GAIN = 1.0


def read_lines(path: Path) -> list[str]:
    return path.read_text(encoding="utf-8").split("\n")[:-1]


def read_steps(run: Path) -> list[dict[str, float]]:
    return [json.loads(line) for line in read_lines(run / "metrics.jsonl")]


def forecast(run: Path, config_file: Path, overrides: list[str]) -> None:
    config = dict(re.findall(r"(\w+)[:=] ?(\S+)", " ".join([config_file.read_text(), *overrides])))
    if "epochs" in config or config["validate_every"] == "0" or config.get("save") == "false":
        sys.exit("The demo needs a length in train.steps, and it must validate and save its model.")
    step_seconds = statistics.median(step["step_seconds"] for step in read_steps(run))
    minutes = int(config["steps"]) * step_seconds / 60
    layers = f"{config['encoder_layers']}+{config['decoder_layers']} layers"
    print(f"{config['steps']} steps of {layers} will take about {minutes:.1f} minutes here.")


def verdict(demo: Path) -> int:
    steps = read_steps(demo / "model")
    loss, baseline, gain = (
        math.nan if steps[-1].get(key) is None else steps[-1][key]
        for key in ("valid_nll", "valid_nll_baseline", "source_gain")
    )
    sources, references = (read_lines(demo / f"text/valid.{side}") for side in ("de", "en"))
    outputs = read_lines(demo / "valid.out")
    rows = list(zip(sources, outputs, references, strict=True))
    for source, output, reference in rows[:SHOWN_SENTENCES]:
        print(f"German     {source}\nModel      {output}\nReference  {reference}\n")
    exact = sum(output == reference for _, output, reference in rows)
    bubble = statistics.median(step["bubble"] for step in steps)
    print(f"Held-out loss  {loss:.2f} nats a token, where counting pieces gives {baseline:.2f}")
    print(f"Source gain    {gain:.2f} nats a token worse with the wrong sources")
    print(f"Exactly right  {exact} of {len(rows)} sentences that it never saw")
    print(f"Bubble         {bubble:.1%} of the pipeline's time was idle")
    if loss <= baseline - LEAST_LEAD and gain >= LEAST_SOURCE_GAIN:
        print("The model has learnt to translate.")
        return 0
    print(
        f"The model has not learnt to translate: that takes a loss {LEAST_LEAD:g} nat under the "
        f"piece counts', and a source gain of {LEAST_SOURCE_GAIN:g}."
    )
    return 1


if __name__ == "__main__":
    if sys.argv[1] == "forecast":
        forecast(Path(sys.argv[2]), Path(sys.argv[3]), sys.argv[4:])
    else:
        sys.exit(verdict(Path(sys.argv[2])))
