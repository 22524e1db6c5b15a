"""Times torchscale's training steps, in a process that has nothing else in its memory."""

import contextlib
import ctypes
import dataclasses
import multiprocessing
import random
import resource
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection

import peer
import torch

LABEL_SMOOTHING = 0.1


@dataclasses.dataclass(frozen=True)
class Timing:
    """One run of either system."""

    tokens_per_second: float
    peak_bytes: int


@dataclasses.dataclass(frozen=True)
class Job:
    """What the peer trains."""

    shape: peer.Shape
    batches: list[list[peer.Pair]]
    device: str
    threads: int
    bf16: bool


def sorted_batches(pairs: Sequence[peer.Pair], target_tokens: int) -> list[list[peer.Pair]]:
    """Full batches of pairs of like length, which need the least padding, in a shuffled order."""
    batches: list[list[peer.Pair]] = [[]]
    used = 0
    for pair in sorted(pairs, key=lambda pair: (len(pair[1]), len(pair[0]))):
        if used + len(pair[1]) > target_tokens:
            batches.append([])
            used = 0
        batches[-1].append(pair)
        used += len(pair[1])
    full = batches[:-1] or batches
    random.Random(1).shuffle(full)
    return full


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


def _keep_freed_memory() -> None:
    """Spares PyTorch the page faults of taking its activations from the system at every step."""
    trim_threshold, most_mappings = -1, -4  # glibc's M_TRIM_THRESHOLD and M_MMAP_MAX.
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(trim_threshold, -1)
    mallopt(most_mappings, 0)


def _serve(job: Job, connection: Connection) -> None:
    """Answers each count of steps with their Timing."""
    _keep_freed_memory()
    torch.set_num_threads(job.threads)
    torch.set_flush_denormal(True)
    torch.set_float32_matmul_precision("high" if job.device == "cuda" else "highest")
    # A default device slows every operation down, so it ends before the timing starts.
    with torch.device(job.device):
        model = peer.Peer(job.shape).train()
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.98), fused=True)
    done = 0
    while steps := connection.recv():
        with torch.device(job.device):
            batches = [
                peer.make_batch(job.batches[(done + i) % len(job.batches)]) for i in range(steps)
            ]
        done += steps
        start = time.perf_counter()
        for batch in batches:
            with torch.autocast(job.device, torch.bfloat16, enabled=job.bf16):
                loss = model.loss(batch, LABEL_SMOOTHING)
            torch.autograd.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        if job.device == "cuda":
            torch.cuda.synchronize()
            peak = torch.cuda.max_memory_reserved()
        else:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        tokens = sum(batch.target_tokens for batch in batches)
        connection.send(Timing(tokens / (time.perf_counter() - start), peak))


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
            raise SystemExit("torchscale died; on the deep shape it needs about 17 GiB") from None
        return timing

    try:
        yield run
    finally:
        process.kill()
        process.join()
