"""Training steps in each of the peers: torchscale, and our model in plain PyTorch."""

import functools
import itertools
import random
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import peer
import plain_batches
import plain_peer
import torch

LABEL_SMOOTHING = 0.1
TORCHSCALE = "torchscale"
# The plain model is `eager`, or is compiled and named after its attention.
PEERS = (TORCHSCALE, "eager", "bucketed", *plain_batches.PACKED_ATTENTION)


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


def full_groups(pairs: Sequence[peer.Pair], rows: int) -> Iterator[list[peer.Pair]]:
    """Consecutive pairs, until either side would pass `rows` tokens."""
    group: list[peer.Pair] = []
    sources = targets = 0
    for source, target in pairs:
        if max(sources + len(source), targets + len(target)) > rows:
            yield group
            group, sources, targets = [], 0, 0
        group.append((source, target))
        sources, targets = sources + len(source), targets + len(target)


class Pass(NamedTuple):
    """One micro-batch, forwards and backwards."""

    run: Callable[[], None]
    target_tokens: int


class Trainer:
    """One of PEERS with fused AdamW. The plain model replays CUDA graphs on a GPU."""

    def __init__(self, name: str, shape: peer.Shape, device: str, bf16: bool) -> None:
        self.name, self.shape, self.device, self.bf16 = name, shape, device, bf16
        self.uses_graphs = device == "cuda" and name != TORCHSCALE
        # A default device slows every operation down, so it ends before any timing starts.
        with torch.device(device):
            model: Any = (peer.Peer if name == TORCHSCALE else plain_peer.PlainPeer)(shape)
        self.model = model
        if name not in (TORCHSCALE, "eager"):
            self.model.compile_layers(dynamic=name == "bucketed")
        self.optimizer = torch.optim.AdamW(self.model.parameters(), betas=(0.9, 0.98), fused=True)

    def passes(self, pairs: Sequence[peer.Pair], tokens: int, count: int) -> list[Pass]:
        """Up to `count` micro-batches of `tokens`. The cost of making them is not the peer's."""
        with torch.device(self.device):
            batches = self._batches(pairs, tokens, count)
        runs: list[Callable[[], None]] = [functools.partial(self._run, one) for one in batches]
        if self.uses_graphs:
            runs = self._captured(runs)
        return [Pass(run, one.target_tokens) for run, one in zip(runs, batches, strict=True)]

    def tokens_per_second(self, steps: Sequence[Sequence[Pass]]) -> float:
        self._wait()
        start = time.perf_counter()
        for step in steps:
            for one in step:
                one.run()
            self.optimizer.step()
            # A graph adds into the gradients that it was captured with.
            self.optimizer.zero_grad(set_to_none=not self.uses_graphs)
        self._wait()
        seconds = time.perf_counter() - start
        return sum(one.target_tokens for step in steps for one in step) / seconds

    def _batches(self, pairs: Sequence[peer.Pair], tokens: int, count: int) -> Sequence[Any]:
        if self.name in plain_batches.PACKED_ATTENTION:
            groups = list(itertools.islice(full_groups(pairs, tokens), count))
            return plain_batches.packed_batches(groups, tokens, self.shape, self.name)
        groups = sorted_batches(pairs, tokens)[:count]
        if self.name == TORCHSCALE:
            return [peer.make_batch(group) for group in groups]
        return [plain_batches.padded_batch(group, self.shape) for group in groups]

    def _run(self, batch: Any) -> None:
        with torch.autocast(self.device, torch.bfloat16, self.bf16, cache_enabled=False):
            loss = self.model.loss(batch, LABEL_SMOOTHING)
        loss.backward()

    def _captured(self, runs: Sequence[Callable[[], None]]) -> list[Callable[[], None]]:
        """Graphs that share their memory. Compiling and allocating the gradients come first."""
        cuda: Any = torch.cuda
        stream, pool = cuda.Stream(), cuda.graph_pool_handle()
        self._wait()
        with cuda.stream(stream):
            for run in runs:
                run()
            self.optimizer.step()
        self._wait()
        replays: list[Callable[[], None]] = []
        for run in runs:
            graph = cuda.CUDAGraph()
            with cuda.graph(graph, pool, stream):
                run()
            # The graph reads the batch, which `run` keeps alive.
            replays.append(functools.partial(lambda graph, _: graph.replay(), graph, run))
        return replays

    def _wait(self) -> None:
        if self.device == "cuda":
            torch.cuda.synchronize()
