"""Times the training of Llama language models against transformers, on the same device.

Both programs take steps of whole sequences of random tokens, in turns. transformers runs eagerly
and with each layer compiled, and a ratio is to whichever was faster.
"""

import argparse
import contextlib
import dataclasses
import json
import math
import multiprocessing
import os
import resource
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import transformers
from timed_peer import Timing, bf16_slowdown, keep_freed_memory

CORES = len(os.sched_getaffinity(0))


@dataclasses.dataclass(frozen=True)
class Shape:
    decoder_layers: int
    hidden: int
    ffn: int
    heads: int
    kv_heads: int
    vocab_size: int = 4000


SHAPES = {
    "middle": Shape(24, 256, 688, 4, 4),
    "deep": Shape(200, 64, 176, 1, 1),
    "smollm2": Shape(30, 576, 1536, 9, 3, 49152),
    "gpu": Shape(48, 1024, 2816, 16, 16, 32000),
}


@dataclasses.dataclass(frozen=True)
class Layout:
    """How deeppipe uses the cores."""

    ranks: int
    recompute: bool = False


LAYOUTS = {"threads": Layout(1), "ranks": Layout(CORES), "recompute": Layout(1, recompute=True)}


def build_peer(shape: Shape, compiled: bool, device: str) -> Any:
    sizes = {
        "num_hidden_layers": shape.decoder_layers,
        "hidden_size": shape.hidden,
        "intermediate_size": shape.ffn,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "vocab_size": shape.vocab_size,
    }
    config = transformers.AutoConfig.for_model(
        "llama", tie_word_embeddings=True, use_cache=False, **sizes
    )
    model = transformers.AutoModelForCausalLM.from_config(config).to(device)
    if compiled:
        # Otherwise each layer's number would be a reason to compile it again.
        for layer in model.model.layers:
            layer.self_attn.layer_idx = 0
            layer.compile(dynamic=False)
        model.loss_function = torch.compile(model.loss_function, dynamic=False)
    return model


def serve(shape: Shape, compiled: bool, options: argparse.Namespace, pipe: Connection) -> None:
    """Answers each count of micro-batches with the Timing of a step that has that many."""
    on_gpu = options.device == "cuda"
    keep_freed_memory()
    torch.set_num_threads(CORES)
    torch.set_flush_denormal(True)
    bf16 = on_gpu or bf16_slowdown() < 1
    model = build_peer(shape, compiled, options.device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    while count := pipe.recv():
        start = time.perf_counter()
        step = (count, options.sequences, options.length)
        for ids in torch.randint(shape.vocab_size, step, device=options.device):
            with torch.autocast(options.device, torch.bfloat16, enabled=bf16):
                loss = model(input_ids=ids, labels=ids).loss
            (loss / count).backward()
        optimizer.step()
        optimizer.zero_grad()
        if on_gpu:
            torch.cuda.synchronize()
        rate = math.prod(step) / (time.perf_counter() - start)
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        pipe.send(Timing(rate, torch.cuda.max_memory_reserved() if on_gpu else resident))


@contextlib.contextmanager
def peer(
    shape: Shape, compiled: bool, options: argparse.Namespace
) -> Iterator[Callable[[], Timing]]:
    """Gives a function that times one step. The peer sleeps between calls."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=serve, args=(shape, compiled, options, theirs))
    process.start()
    theirs.close()

    def step(microbatches: int = options.microbatches) -> Timing:
        ours.send(microbatches)
        timing: Timing = ours.recv()
        return timing

    try:
        step(1)
        yield step
    finally:
        process.kill()
        process.join()


def time_ours(shape: Shape, layout: Layout, options: argparse.Namespace) -> Timing:
    keys = [f"model.{key}={value}" for key, value in dataclasses.asdict(shape).items()]
    keys += [
        "model.block=llama",
        "model.norm=pre_ln",
        "model.encoder_layers=0",
        "model.dropout=0",
        f"train.sequence_tokens={options.length}",
        f"train.microbatch_tokens={options.sequences * options.length}",
        f"train.microbatches={options.microbatches}",
        f"train.steps={options.steps}",
        "train.save=false",
        "train.label_smoothing=0",
        f"pipeline.recompute={str(layout.recompute).lower()}",
        f"runtime.device={options.device}",
        *options.key,
    ]
    launcher = ["mpirun", "-n", str(layout.ranks)] if layout.ranks > 1 else []
    with tempfile.TemporaryDirectory() as run:
        command = [*launcher, options.deeppipe, "train", "--data=synthetic", f"--out={run}", *keys]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode != 0:
            raise SystemExit(done.stderr)
        last = json.loads(Path(run, "metrics.jsonl").read_text().splitlines()[-1])
    return Timing(last["tokens_per_second"], layout.ranks * last["memory_bytes"])


def compare(name: str, options: argparse.Namespace) -> Iterator[list[str]]:
    """Gives the table's rows for one shape."""
    ours: dict[str, list[Timing]] = {layout: [] for layout in options.layouts}
    peers: dict[str, list[Timing]] = {"eager": [], "compiled": []}
    for kind, timings in peers.items():
        with peer(SHAPES[name], kind == "compiled", options) as step:
            for _ in range(options.runs):
                timings.append(step())
                for layout, own in ours.items():
                    own.append(time_ours(SHAPES[name], LAYOUTS[layout], options))
    fastest = {kind: max(one.tokens_per_second for one in own) for kind, own in peers.items()}
    best = max(fastest, key=fastest.__getitem__)
    for layout, timings in ours.items():
        rates = sorted(one.tokens_per_second for one in timings)
        median = statistics.median(rates)
        yield [
            name,
            layout,
            f"{median:.0f} ({rates[0]:.0f} to {rates[-1]:.0f})",
            *(f"{rate:.0f}" for rate in fastest.values()),
            f"{median / fastest[best]:.2f}x",
            *(
                f"{max(one.peak_bytes for one in own) / 2**30:.2f}"
                for own in (timings, peers[best])
            ),
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="+", choices=SHAPES)
    parser.add_argument("--deeppipe", default="build/deeppipe")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--length", type=int, default=2048, help="the tokens in a sequence")
    parser.add_argument("--sequences", type=int, default=1, help="in a micro-batch")
    parser.add_argument("--microbatches", type=int, default=4, help="in a step")
    parser.add_argument(
        "--layouts",
        nargs="+",
        choices=LAYOUTS,
        default=["threads"],
        help="one rank with all the cores, a rank for each core, or one rank that recomputes",
    )
    parser.add_argument("--runs", type=int, default=3, help="of each peer")
    parser.add_argument(
        "--steps", type=int, default=2, help="of a run of deeppipe; the last is timed"
    )
    parser.add_argument("--key", action="append", default=[], help="a key=value for deeppipe")
    options = parser.parse_args()
    if options.steps < 2:
        parser.error("give at least 2 steps, since the first one's memory lacks Adam's moments")
    print(
        "| Shape | Layout | deeppipe | Eager | Compiled | Ratio | Our GiB | The best peer's GiB |"
    )
    print("|---" * 8 + "|")
    for name in options.shapes:
        for cells in compare(name, options):
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
