"""Draws layouts at random, for the tests that show that they change no bit."""

import itertools
import os

SEED = int(os.environ.get("LAYOUT_SEED", "1"))
CHUNKS = {
    "gpipe": [1],
    "1f1b": [1],
    "interleaved": [2, 3, 4],
    "zero_bubble": [1, 2, 3],
    "zb_v": [2],
    "auto": [1, 2, 3],
}


def draw_partition(draw, stages, layers, slices):
    """Cuts the chain of the embedding, the layers and the head's slices, inside the head too."""
    units = 1 + layers + slices
    inside_head = draw.sample(range(2 + layers, units), min(stages - 1, slices - 1, 1))
    others = [cut for cut in range(1, units) if cut not in inside_head]
    cuts = [0, *sorted(inside_head + draw.sample(others, stages - 1 - len(inside_head))), units]

    def shares(first, end):
        return [max(0, min(b, end) - max(a, first)) for a, b in itertools.pairwise(cuts)]

    return [
        "pipeline.partition=" + ",".join(map(str, shares(1, 1 + layers))),
        "pipeline.head_slices=" + ",".join(str(n) for n in shares(1 + layers, units) if n),
    ]


def draw_slices(draw, window, windows):
    """The keys of a step of that many windows, in slices of some size."""
    slices = draw.choice([n for n in range(2, 12) if window % n == 0])
    return [
        f"train.sequence_tokens={window}",
        f"train.microbatch_tokens={window // slices}",
        f"train.microbatches={windows * slices}",
    ]


def draw_layout(draw, schedule, ranks, layers, slices=1):
    """`ranks` are those of one pipeline. A head of several slices is always split."""
    chunks = draw.choice([n for n in CHUNKS[schedule] if n * ranks <= 1 + layers + slices])
    keys = [
        f"pipeline.schedule={schedule}",
        f"pipeline.chunks={chunks}",
        f"pipeline.recompute={draw.choice(['false', 'false', 'true'])}",
        f"runtime.threads={draw.randint(1, 2)}",
        "runtime.poison_slots=true",
    ]
    if slices > 1 or draw.random() < 0.5:
        keys += draw_partition(draw, chunks * ranks, layers, slices)
    return keys
