"""Times one peer on a GPU for `deeppipe verdict`, in bf16, at the batch size that suits it best.

Its sentences have the lengths of `--data=synthetic`. Status 77 says that it cannot run here.
"""

import argparse
import importlib.util
import itertools
import random
import sys

CANNOT_RUN = 77
try:
    import peer
    import peer_training
    import torch
except ImportError as error:
    print(error, file=sys.stderr)
    sys.exit(CANNOT_RUN)

TIMED_STEPS = 2
DISTINCT_BATCHES = 4
# The likeliest to be best come first, since the verdict may stop the script at any time.
BATCH_TOKENS = (8192, 16384, 4096)


def synthetic_pairs(count: int, vocab_size: int) -> list[peer.Pair]:
    below = random.Random(1).randrange
    pairs: list[peer.Pair] = []
    for _ in range(count):
        target = 4 + below(9) + below(9) + below(4) * below(5)
        source = max(target - 3 + below(7), 2)
        sides = [[below(3, vocab_size) for _ in range(length)] for length in (source, target)]
        pairs.append((sides[0], sides[1]))
    return pairs


def tokens_per_second(trainer: peer_training.Trainer, tokens: int, step_tokens: int) -> float:
    # Enough for batches of one length, which have the least padding.
    pairs = synthetic_pairs(2 * tokens, trainer.shape.vocab_size)
    passes = trainer.passes(pairs, tokens, DISTINCT_BATCHES)
    trainer.tokens_per_second([passes])
    step = list(itertools.islice(itertools.cycle(passes), max(step_tokens // tokens, 1)))
    rate = trainer.tokens_per_second([step] * TIMED_STEPS)
    if trainer.name != peer_training.TORCHSCALE:
        return rate
    # A default device sends every call through Python. Without one, torchscale copies a mask from
    # the host in every layer. The faster way counts.
    with torch.device(trainer.device):
        return max(rate, trainer.tokens_per_second([step]))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=peer_training.PEERS)
    for name in ("layers", "hidden", "ffn", "heads"):
        parser.add_argument(name, type=int)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--step_tokens", type=int, default=65536)
    parser.add_argument("--batch_tokens", type=int, nargs="+", default=BATCH_TOKENS)
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        print("PyTorch finds no GPU", file=sys.stderr)
        return CANNOT_RUN
    if options.peer == peer_training.TORCHSCALE and not importlib.util.find_spec("torchscale"):
        print("torchscale is not installed", file=sys.stderr)
        return CANNOT_RUN

    shape = peer.Shape(
        options.layers, options.layers, options.hidden, options.ffn, options.heads, dropout=0.1
    )
    trainer = peer_training.Trainer(options.peer, shape, options.device, bf16=True)
    best = 0.0
    for tokens in options.batch_tokens:
        try:
            rate = tokens_per_second(trainer, tokens, options.step_tokens)
        except torch.OutOfMemoryError:
            print(f"batches of {tokens} do not fit", file=sys.stderr)
            continue
        best = max(best, rate)
        print(f"batches of {tokens}: {rate:.0f} target tokens/s")
        print(f"best target tokens/s: {best:.1f}", flush=True)
    return 0 if best > 0 else CANNOT_RUN


if __name__ == "__main__":
    sys.exit(main())
