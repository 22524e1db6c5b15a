"""Times a peer's training steps, in a process that has nothing else in its memory."""

import contextlib
import ctypes
import dataclasses
import itertools
import multiprocessing
import resource
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection

import peer
import peer_training
import torch

DISTINCT_BATCHES = 16


@dataclasses.dataclass(frozen=True)
class Timing:
    """One run of either system."""

    tokens_per_second: float
    peak_bytes: int


@dataclasses.dataclass(frozen=True)
class Job:
    """What the peer trains."""

    name: str  # One of peer_training.PEERS.
    shape: peer.Shape
    pairs: list[peer.Pair]
    microbatch_tokens: int
    microbatches: int  # In a step.
    device: str
    threads: int
    bf16: bool


def bf16_slowdown() -> float:
    """How many times as long a small matrix product takes on this CPU in bf16 as in fp32."""

    def seconds(dtype: torch.dtype) -> float:
        matrix = torch.randn(256, 256).to(dtype)
        times = []
        for _ in range(5):
            start = time.perf_counter()
            torch.mm(matrix, matrix)
            times.append(time.perf_counter() - start)
        return min(times)

    return seconds(torch.bfloat16) / seconds(torch.float32)


def keep_freed_memory() -> None:
    """Spares PyTorch the page faults of taking its activations from the system at every step."""
    trim_threshold, most_mappings = -1, -4  # glibc's M_TRIM_THRESHOLD and M_MMAP_MAX.
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(trim_threshold, -1)
    mallopt(most_mappings, 0)


def _serve(job: Job, connection: Connection) -> None:
    """Answers each count of steps with their Timing."""
    keep_freed_memory()
    torch.set_num_threads(job.threads)
    torch.set_flush_denormal(True)
    torch.set_float32_matmul_precision("high" if job.device == "cuda" else "highest")
    trainer = peer_training.Trainer(job.name, job.shape, job.device, job.bf16)
    passes = itertools.cycle(trainer.passes(job.pairs, job.microbatch_tokens, DISTINCT_BATCHES))
    while count := connection.recv():
        steps = [list(itertools.islice(passes, job.microbatches)) for _ in range(count)]
        rate = trainer.tokens_per_second(steps)
        if job.device == "cuda":
            peak = torch.cuda.max_memory_reserved()
        else:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        connection.send(Timing(rate, peak))


@contextlib.contextmanager
def start(job: Job) -> Iterator[Callable[[int], Timing]]:
    """Gives a function that times a number of steps. The peer sleeps between calls."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(job, theirs))
    process.start()
    theirs.close()

    def run(steps: int) -> Timing:
        try:
            ours.send(steps)
            timing: Timing = ours.recv()
        except (EOFError, ConnectionError):
            process.join()
            raise SystemExit(
                f"{job.name} died with status {process.exitcode}. A status of -9 usually means too "
                "little memory, and torchscale needs 17 GiB for the deep shape."
            ) from None
        return timing

    try:
        yield run
    finally:
        process.kill()
        process.join()
