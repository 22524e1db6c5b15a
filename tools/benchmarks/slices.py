"""Trains a deep Llama on two ranks, on whole windows and on slices, beside `plan`'s predictions.

The sizes take turns, because a machine's speed drifts. Each figure is a median over the runs.
"""

import argparse
import json
import subprocess
from statistics import median

from plan_accuracy import train

WINDOW = 4096
MODEL = f"""model.block=llama model.encoder_layers=0 model.decoder_layers=200 model.hidden=64
    model.ffn=176 model.heads=1 model.dropout=0 train.sequence_tokens={WINDOW} train.save=false
    runtime.device=cpu"""


def measure(deeppipe: str, keys: list[str]) -> dict[str, float]:
    command = [deeppipe, "plan", "--ranks=2", "--json", *keys]
    plan = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    lines = train(deeppipe, keys, plan["step_seconds"])
    seconds = median(line["step_seconds"] for line in lines)
    return {
        "seconds": seconds,
        "bubble": median(line["bubble"] for line in lines),
        "activations": max(rank["activations"] for rank in plan["memory_parts"]) / 2**30,
        "memory": lines[-1]["memory_bytes"] / 2**30,
        "planned_time": plan["step_seconds"] / seconds,
        "planned_memory": max(plan["peak_bytes"]) / lines[-1]["memory_bytes"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--deeppipe", default="build/deeppipe")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--windows", type=int, nargs="+", default=[1, 4], help="in a step")
    parser.add_argument("--slices", type=int, nargs="+", default=[512], help="their tokens")
    parser.add_argument("keys", nargs="*", help="further keys, such as train.precision=fp32")
    options = parser.parse_args()
    print("| Windows | Micro-batch | Step, s | Speed-up | Bubble | Activations, GiB ", end="")
    print("| Memory, GiB | Predicted / measured time | The same, memory |\n" + "|---" * 9 + "|")
    for windows in options.windows:
        runs: dict[int, list[dict[str, float]]] = {size: [] for size in (WINDOW, *options.slices)}
        for _ in range(options.runs):
            for size, results in runs.items():
                step = [f"train.microbatch_tokens={size}"]
                step.append(f"train.microbatches={windows * WINDOW // size}")
                results.append(measure(options.deeppipe, [*MODEL.split(), *step, *options.keys]))
                results[-1]["speedup"] = runs[WINDOW][-1]["seconds"] / results[-1]["seconds"]
        for size, results in runs.items():
            row = "| {seconds:.2f} | {speedup:.2f} | {bubble:.0%} | {activations:.2f} "
            row += "| {memory:.2f} | {planned_time:.2f} | {planned_memory:.2f} |"
            medians = {key: median(result[key] for result in results) for key in results[0]}
            print(f"| {windows} | {size}", row.format(**medians), flush=True)


if __name__ == "__main__":
    main()
