#!/usr/bin/env python3
"""Times deeppipe and each peer in turn, on the same cores and corpus, and prints Markdown rows.

Example: .venv/bin/python tools/benchmarks/training.py --train=multi30k/train deep middle wide

A shape is a name, or is written out as ENCODER+DECODER:HIDDEN/FFN/HEADS, such as 18+18:512/2048/8.
Besides the shapes, `ranks` compares the ranks with one single-threaded rank on the deep shape, and
`depth` compares whole runs of 1,000 and 10,000 layers.
"""

import argparse
import dataclasses
import itertools
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import peer
import peer_training
import sentencepiece
import timed_peer
from text_files import read_lines, side
from timed_peer import Timing

ROOT = Path(__file__).resolve().parents[2]
SHAPES = {
    "deep": peer.Shape(500, 500, 64, 128, 2),
    "middle": peer.Shape(50, 50, 128, 512, 4),
    "wide": peer.Shape(6, 6, 512, 2048, 8),
    "width96": peer.Shape(60, 60, 96, 384, 4),
    "width192": peer.Shape(18, 18, 192, 768, 4),
    "uneven": peer.Shape(150, 30, 80, 200, 2),
    "long": peer.Shape(24, 24, 128, 512, 4),
}
OTHER_EXPERIMENTS = ("ranks", "depth")
LONG_SENTENCE = 200  # The tokens that `long` joins sentences up to.
DROPOUT = 0.1
PEERS = {
    "cpu": [peer_training.TORCHSCALE, "eager", "bucketed"],
    "cuda": [peer_training.TORCHSCALE, "bucketed", "varlen", "flex"],
}
AVX2_ONLY = {
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}
# Runs one rank, and appends its peak resident KiB to a file.
MEASURE_RANK = """import resource, subprocess, sys
status = subprocess.call(sys.argv[2:], close_fds=False)
with open(sys.argv[1], "a") as file:
    print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=file)
sys.exit(status)"""


@dataclasses.dataclass(frozen=True)
class Corpus:
    """The same pairs for both systems."""

    folder: Path
    pairs: list[peer.Pair]
    vocab_size: int


@dataclasses.dataclass(frozen=True)
class Run(Timing):
    """One run of deeppipe."""

    wall_seconds: float


@dataclasses.dataclass(frozen=True)
class Match:
    """Runs of deeppipe and of one peer, taken in turn."""

    job: timed_peer.Job
    ours: list[Run]
    theirs: list[Timing]

    def cells(self) -> list[str]:
        """The ratio is of our median to the peer's fastest run."""
        return [
            f"{self.job.name}, {'bf16' if self.job.bf16 else 'fp32'}",
            speed(self.ours),
            speed(self.theirs),
            f"{median(self.ours) / fastest(self.theirs):.2f}x",
            f"{gibibytes(self.ours):.2f}",
            f"{gibibytes(self.theirs):.2f}",
        ]


def gpu_bytes_in_use() -> int:
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return sum(map(int, subprocess.check_output(query).split())) << 20


def median(timings: Sequence[Timing]) -> float:
    return statistics.median(timing.tokens_per_second for timing in timings)


def fastest(timings: Sequence[Timing]) -> float:
    return max(timing.tokens_per_second for timing in timings)


def speed(timings: Sequence[Timing]) -> str:
    rates = [timing.tokens_per_second for timing in timings]
    return f"{median(timings):,.0f} ({min(rates):,.0f} to {max(rates):,.0f})"


def gibibytes(timings: Sequence[Timing]) -> float:
    return max(timing.peak_bytes for timing in timings) / 2**30


def describe(shape: peer.Shape) -> str:
    return (
        f"{shape.encoder_layers}+{shape.decoder_layers} at {shape.hidden}/{shape.ffn}/{shape.heads}"
    )


def shape_of(name: str) -> peer.Shape:
    if name in SHAPES:
        return SHAPES[name]
    size = r"([1-9]\d*)"
    if not (match := re.fullmatch(rf"{size}\+{size}:{size}/{size}/{size}", name)):
        known = ", ".join([*SHAPES, *OTHER_EXPERIMENTS])
        raise argparse.ArgumentTypeError(f"{name} is not one of {known}, nor like 6+6:64/128/2")
    encoder, decoder, hidden, ffn, heads = map(int, match.groups())
    return peer.Shape(encoder, decoder, hidden, ffn, heads)


def experiment(name: str) -> str:
    if name not in OTHER_EXPERIMENTS:
        shape_of(name)
    return name


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


class Benchmark:
    """The experiments, which keep their files in `folder`."""

    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        self.options = options
        self.folder = folder
        self.corpus = self.prepare(options.train, "data")
        self.peer_precisions = (
            [options.peer_precision] if options.peer_precision else ["fp32", "bf16"]
        )
        if options.device == "cpu" and not options.peer_precision:
            slowdown = timed_peer.bf16_slowdown()
            if slowdown > 2:
                self.peer_precisions.remove("bf16")
                print(f"PyTorch's bf16 is left out: its GEMM takes {slowdown:.0f}x fp32's here.\n")

    def call(self, command: Sequence[object]) -> int:
        """Runs a command, and returns the most GPU memory that it added."""
        on_gpu = self.options.device == "cuda"
        before = peak = gpu_bytes_in_use() if on_gpu else 0
        log = self.folder / "log"
        with log.open("w") as output:
            process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output)
            while on_gpu and process.poll() is None:
                peak = max(peak, gpu_bytes_in_use())
                time.sleep(0.5)
            if process.wait() != 0:
                sys.exit(f"deeppipe failed:\n{log.read_text()}")
        return peak - before

    def prepare(self, prefix: str, name: str, *flags: str) -> Corpus:
        out = self.folder / name
        langs = self.options.langs
        self.call(
            [
                self.options.deeppipe,
                "prepare",
                f"--train={prefix}",
                f"--langs={langs}",
                f"--out={out}",
                *flags,
            ]
        )
        pieces = sentencepiece.SentencePieceProcessor(model_file=str(out / "spm.model"))
        texts = [read_lines(side(prefix, language)) for language in langs.split("-")]
        sides = [pieces.encode(text, add_eos=True) for text in texts]
        capacity = self.options.microbatch_tokens
        pairs = [pair for pair in zip(*sides, strict=True) if max(map(len, pair)) <= capacity]
        return Corpus(out, pairs, pieces.get_piece_size())

    def long_corpus(self) -> Corpus:
        """Consecutive sentences joined until the target has LONG_SENTENCE tokens."""
        model = self.corpus.folder / "spm.model"
        pieces = sentencepiece.SentencePieceProcessor(model_file=str(model))
        languages = self.options.langs.split("-")
        sides = [read_lines(side(self.options.train, language)) for language in languages]
        ends, tokens = [0], 0
        for end, target in enumerate(pieces.encode(sides[1]), 1):
            tokens += len(target)
            if tokens >= LONG_SENTENCE:
                ends.append(end)
                tokens = 0
        for language, lines in zip(languages, sides, strict=True):
            text = "".join(" ".join(lines[a:b]) + "\n" for a, b in itertools.pairwise(ends))
            (self.folder / f"joined.{language}").write_text(text, encoding="utf-8")
        return self.prepare(str(self.folder / "joined"), "long", f"--spm={model}")

    def train(self, shape: peer.Shape, corpus: Corpus, ranks: int, save: bool = False) -> Run:
        """The first step, which touches the memory for the first time, is left out of the rate."""
        options = self.options
        out = self.folder / "run"
        peaks = self.folder / "peaks"
        keys = ("encoder_layers", "decoder_layers", "hidden", "ffn", "heads")
        settings = {
            **{f"model.{key}": getattr(shape, key) for key in keys},
            "model.dropout": DROPOUT,
            "train.label_smoothing": peer_training.LABEL_SMOOTHING,
            "train.microbatch_tokens": options.microbatch_tokens,
            "train.microbatches": options.microbatches,
            "train.precision": "fp32" if options.avx2 else "auto",
            "train.steps": 1 + options.steps,
            "train.save": str(save).lower(),
            "train.validate_every": 0,
            "pipeline.schedule": "auto",
            "runtime.device": options.device,
            "runtime.threads": 1,
        }
        command = [
            *("bash", "-c", 'source "$0" && exec mpirun "$@"', ROOT / "launch/mpi_env.sh"),
            *("-n", ranks),
            *(sys.executable, "-S", "-c", MEASURE_RANK, peaks),
            *(options.deeppipe, "train", f"--data={corpus.folder}", f"--out={out}"),
            *(f"{key}={value}" for key, value in settings.items()),
            *options.set,
        ]
        start = time.perf_counter()
        gpu_bytes = self.call(command)
        wall_seconds = time.perf_counter() - start
        steps = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()[1:]]
        rate = sum(step["target_tokens"] for step in steps) / sum(
            step["step_seconds"] for step in steps
        )
        host_bytes = sum(map(int, peaks.read_text().split())) * 1024
        peaks.unlink()
        shutil.rmtree(out)
        return Run(rate, gpu_bytes if options.device == "cuda" else host_bytes, wall_seconds)

    def match(self, name: str, precision: str, shape: peer.Shape, corpus: Corpus) -> Match:
        options = self.options
        # On a CPU, PyTorch's cost for each call makes one large batch the fastest.
        joined = options.microbatches if options.device == "cpu" else 1
        job = timed_peer.Job(
            name=name,
            shape=shape,
            pairs=corpus.pairs,
            microbatch_tokens=options.microbatch_tokens * joined,
            microbatches=options.microbatches // joined,
            device=options.device,
            threads=options.ranks,
            bf16=precision == "bf16",
        )
        match = Match(job, [], [])
        with timed_peer.start(job) as time_peer:
            time_peer(1)
            for _ in range(options.runs):
                match.ours.append(self.train(shape, corpus, options.ranks))
                match.theirs.append(time_peer(options.steps))
        return match

    def against_peers(self, name: str) -> None:
        """Prints the peer that has the fastest run, and then torchscale."""
        corpus = self.long_corpus() if name == "long" else self.corpus
        shape = dataclasses.replace(shape_of(name), dropout=DROPOUT, vocab_size=corpus.vocab_size)
        entrants = itertools.product(self.options.peers, self.peer_precisions)
        matches = [self.match(rival, precision, shape, corpus) for rival, precision in entrants]
        matches.sort(key=lambda match: fastest(match.theirs), reverse=True)
        print_row(describe(shape), *matches[0].cells())
        torchscale = [match for match in matches if match.job.name == peer_training.TORCHSCALE]
        if torchscale and torchscale[0] is not matches[0]:
            print_row("", *torchscale[0].cells())

    def ranks(self) -> None:
        many, one = [], []
        for _ in range(self.options.runs):
            many.append(self.train(SHAPES["deep"], self.corpus, self.options.ranks))
            one.append(self.train(SHAPES["deep"], self.corpus, 1))
        print(f"\nTarget tokens/s on {describe(SHAPES['deep'])}:")
        print(f"- {self.options.ranks} ranks: {speed(many)}\n- one rank: {speed(one)}")
        print(f"- ratio: {median(many) / median(one):.2f}x")

    def depth(self) -> None:
        shapes = [peer.Shape(layers, layers, 32, 64, 1) for layers in (500, 5000)]
        runs: list[list[Run]] = [[], []]
        for _ in range(self.options.runs):
            for shape, series in zip(shapes, runs, strict=True):
                series.append(self.train(shape, self.corpus, self.options.ranks, save=True))
        seconds = [statistics.median(run.wall_seconds for run in series) for series in runs]
        print(f"\nA whole run of {1 + self.options.steps} steps, with start-up and a checkpoint:")
        for shape, wall, series in zip(shapes, seconds, runs, strict=True):
            print(f"- {describe(shape)}: {wall:.1f} s, {gibibytes(series):.2f} GiB")
        memory = gibibytes(runs[1]) / gibibytes(runs[0])
        print(f"- ratio: {seconds[1] / seconds[0]:.1f}x the time, {memory:.1f}x the memory")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("experiments", nargs="+", type=experiment, help=", ".join([*SHAPES, *OTHER_EXPERIMENTS]))
    add("--train", required=True, help="the corpus's prefix, as `deeppipe prepare` takes it")
    add("--langs", default="de-en", help="one pair of languages (de-en)")
    add("--deeppipe", type=Path, default=ROOT / "build/deeppipe")
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--ranks", type=positive, help="also the peer's threads (2 on a CPU, 1 on a GPU)")
    add("--runs", type=positive, default=5, help="of each system, in turn (5)")
    add("--steps", type=positive, help="timed in each run (1 on a CPU, 10 on a GPU)")
    add("--microbatch_tokens", type=positive, help="(256 on a CPU, 2048 on a GPU)")
    add("--microbatches", type=positive, default=8, help="(8)")
    add("--avx2", action="store_true", help="hold both systems to AVX2 and fp32")
    add("--peers", nargs="+", choices=peer_training.PEERS, help="(all that suit the device)")
    add("--peer_precision", choices=["fp32", "bf16"], help="(the better of both)")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="a config key of ours")
    options = parser.parse_args()
    if options.avx2:
        options.peer_precision = "fp32"
    options.peers = options.peers or PEERS[options.device]
    on_gpu = options.device == "cuda"
    options.ranks = options.ranks or (1 if on_gpu else 2)
    options.steps = options.steps or (10 if on_gpu else 1)
    options.microbatch_tokens = options.microbatch_tokens or (2048 if on_gpu else 256)
    if not options.deeppipe.is_file():
        parser.error(f"{options.deeppipe} does not exist: run tools/build.sh")
    if options.langs.count("-") != 1:
        parser.error("--langs must be one pair, such as de-en")
    return options


def main() -> None:
    options = parse_options()
    with tempfile.TemporaryDirectory(prefix="deeppipe-benchmark-") as folder:
        if options.avx2:
            # A compiled peer crashes on what an unrestricted run has left in PyTorch's cache.
            os.environ.update(AVX2_ONLY, TORCHINDUCTOR_CACHE_DIR=f"{folder}/compiled")
        benchmark = Benchmark(options, Path(folder))
        shapes = [name for name in options.experiments if name not in OTHER_EXPERIMENTS]
        if shapes:
            speeds = "Our target tokens/s", "The peer's", "Ratio to its fastest run"
            print_row("Shape", "Peer", *speeds, "Our GiB", "Its GiB")
            print_row(*["---"] * 7)
        for name in shapes:
            benchmark.against_peers(name)
        if "ranks" in options.experiments:
            benchmark.ranks()
        if "depth" in options.experiments:
            benchmark.depth()


if __name__ == "__main__":
    main()
