"""Compares the schedule `auto` with those that PyTorch's generators write, in simulation.

`deeppipe simulate` times each of PyTorch's orders. `auto` then gets the same ranks, chunks and peak
in flight, and its time is divided by that of PyTorch's best order within those limits.
"""

import argparse
import itertools
import json
import statistics
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from torch.distributed.pipelining._schedule_visualizer import get_schedule_ops

# Each generator, with the numbers of chunks that it takes.
GENERATORS = {
    "GPipe": [1],
    "1F1B": [1],
    "LoopedBFS": [2, 4],
    "Interleaved1F1B": [2, 4],
    "InterleavedZeroBubble": [2, 4],
    "ZBVZeroBubble": [2],
}
KINDS = {"FORWARD": "F", "BACKWARD_INPUT": "B", "BACKWARD_WEIGHT": "W", "FULL_BACKWARD": "BW"}
COSTS = ("1,1,1,0", "1,1.2,0.8,0.05")


class Timed(NamedTuple):
    chunks: int
    in_flight: float
    makespan: float


def plan_text(orders: list[list[Any]], microbatches: int) -> str:
    passes = [
        [action for action in order if action and action.computation_type.name in KINDS]
        for order in orders
    ]
    ranks = {action.stage_index: rank for rank, own in enumerate(passes) for action in own}
    lines = [f"microbatches: {microbatches}"]
    lines += [f"stages {{ rank: {ranks[stage]} }}" for stage in sorted(ranks)]
    # Each kind of pass takes its micro-batches in ascending order, as deeppipe requires. PyTorch's
    # LoopedBFS runs its backward passes the other way, which takes the same time.
    numbers: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)
    for own in passes:
        tasks = (
            f"kind: {KINDS[one.computation_type.name]} stage: {one.stage_index}" for one in own
        )
        actions = (f"actions {{ {task} microbatch: {next(numbers[task])} }}" for task in tasks)
        lines.append(f"ranks {{ {' '.join(actions)} }}")
    return "\n".join(lines)


def pytorchs_plans(ranks: int, microbatches: int) -> Iterator[tuple[str, int, str]]:
    for name, counts in GENERATORS.items():
        for chunks in counts:
            try:
                orders = get_schedule_ops(name, ranks, microbatches, chunks)
            except ValueError:
                continue  # PyTorch refuses many numbers of micro-batches.
            yield name, chunks, plan_text(orders, microbatches)


def simulate(deeppipe: Path, *flags: str) -> Any:
    """Gives nothing for an order that is refused."""
    done = subprocess.run([deeppipe, "simulate", "--json", *flags], capture_output=True, text=True)
    return json.loads(done.stdout) if done.returncode == 0 else None


def ratios(deeppipe: Path, ranks: int, microbatches: int, refused: set[str]) -> Iterator[float]:
    plans = list(pytorchs_plans(ranks, microbatches))
    for costs in (f"--costs={costs}" for costs in COSTS):
        theirs = []
        for name, chunks, text in plans:
            with tempfile.NamedTemporaryFile("w") as file:
                print(text, file=file, flush=True)
                if result := simulate(deeppipe, f"--plan={file.name}", costs):
                    theirs.append(Timed(chunks, result["peak_inflight"], result["makespan"]))
                else:
                    refused.add(name)
        for chunks, in_flight, _ in theirs:
            rivals = (one for one in theirs if one.chunks == chunks and one.in_flight <= in_flight)
            limits = [f"--chunks={chunks}", f"--max_inflight={in_flight}"]
            job = [f"--ranks={ranks}", f"--microbatches={microbatches}", costs]
            ours = simulate(deeppipe, "--schedule=auto", *job, *limits)["makespan"]
            yield ours / min(rival.makespan for rival in rivals)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--deeppipe", type=Path, default=Path("build/deeppipe"))
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 3, 4, 8, 16])
    options = parser.parse_args()
    refused: set[str] = set()
    found = [
        ratio
        for ranks, (times, more) in itertools.product(
            options.ranks, [(1, 0), (2, 0), (2, 1), (4, 0)]
        )
        for ratio in ratios(options.deeppipe, ranks, times * ranks + more, refused)
    ]
    print(f"{len(found)} cases: worst {max(found):.3f}", end=", ")
    print(f"mean {statistics.fmean(found):.3f}, best {min(found):.3f}")
    if refused:
        print(
            f"Left out, since deeppipe refuses some of their orders: {', '.join(sorted(refused))}"
        )


if __name__ == "__main__":
    main()
