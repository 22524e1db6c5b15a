"""Times torchscale on a GPU for `deeppipe verdict`, in bf16, at the batch size that suits it best.

Its sentences have the lengths of `--data=synthetic`. Status 77 says that it cannot run here.
"""

import argparse
import random
import sys
import time

CANNOT_RUN = 77
try:
    import peer
    import timed_peer
    import torch
    import torchscale  # noqa: F401
except ImportError as error:
    print(error, file=sys.stderr)
    sys.exit(CANNOT_RUN)

TIMED_STEPS = 3
BATCH_TOKENS = (2048, 4096, 6144, 8192, 12288, 16384)


def synthetic_pairs(count: int, vocab_size: int) -> list[peer.Pair]:
    below = random.Random(1).randrange
    pairs: list[peer.Pair] = []
    for _ in range(count):
        target = 4 + below(9) + below(9) + below(4) * below(5)
        source = max(target - 3 + below(7), 2)
        sides = [[below(3, vocab_size) for _ in range(length)] for length in (source, target)]
        pairs.append((sides[0], sides[1]))
    return pairs


def tokens_per_second(
    model: peer.Peer, optimizer: torch.optim.Optimizer, batches: list[peer.Batch], device: str
) -> float:
    start = time.perf_counter()
    for batch in batches:
        with torch.autocast(device, torch.bfloat16):
            loss = model.loss(batch, timed_peer.LABEL_SMOOTHING)
        torch.autograd.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
    loss.item()  # Waits for the device.
    return sum(batch.target_tokens for batch in batches) / (time.perf_counter() - start)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("layers", "hidden", "ffn", "heads"):
        parser.add_argument(name, type=int)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--batch_tokens", type=int, nargs="+", default=BATCH_TOKENS)
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        print("PyTorch finds no GPU", file=sys.stderr)
        return CANNOT_RUN

    torch.set_default_device(options.device)
    shape = peer.Shape(
        options.layers, options.layers, options.hidden, options.ffn, options.heads, dropout=0.1
    )
    model = peer.Peer(shape).train()
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.98), fused=True)
    # Enough for batches of one length, which have the least padding.
    pairs = synthetic_pairs(2 * max(options.batch_tokens), shape.vocab_size)
    rates = []
    for tokens in options.batch_tokens:
        chosen = timed_peer.sorted_batches(pairs, tokens)[:TIMED_STEPS]
        batches = [peer.make_batch(batch) for batch in chosen]
        try:
            tokens_per_second(model, optimizer, batches, options.device)
            # A default device sends every call through Python. Without one, torchscale copies a
            # mask from the host in every layer. The faster way counts.
            both = []
            for default in (None, options.device):
                torch.set_default_device(default)
                both.append(tokens_per_second(model, optimizer, batches, options.device))
        except torch.OutOfMemoryError:
            break
        rates.append(max(both))
        print(f"batches of {tokens}: {rates[-1]:.0f} target tokens/s", flush=True)
    if not rates:
        print("torchscale does not fit this GPU", file=sys.stderr)
        return CANNOT_RUN
    print(f"best target tokens/s: {max(rates):.1f}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
