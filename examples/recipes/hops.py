#!/usr/bin/env python3
"""Writes token files of a task that needs depth, and prints the flags for `deeppipe prepare`.

A document lists the edges of a cycle of names, in random order. Questions then give a number of
hops and a name, and the answer is the name that many hops on. Only the answers count in the loss.
The task follows Depo, from part 4 of Allen-Zhu's "Physics of Language Models".
"""

import argparse
import array
import random
import shlex
import struct
from pathlib import Path

HEADER_BYTES = 1024
UNSCORED, ENDS_CONVERSATION = 1 << 31, 1 << 29  # As docs/formats.md has them.
TOKENS = 64  # In a document.


def document(draw: random.Random, names: int, hops: int) -> list[int]:
    """Token 0 ends a text, tokens 1 to `hops` ask for that many, and the names follow."""
    cycle = draw.sample(range(hops + 1, hops + 1 + names), names)
    tokens = []
    for place in draw.sample(range(names), names):
        tokens += [cycle[place] | UNSCORED, cycle[(place + 1) % names] | UNSCORED]
    for place in draw.sample(range(names), min(names, (TOKENS - len(tokens)) // 3)):
        count = draw.randint(1, hops)
        tokens += [count | UNSCORED, cycle[place] | UNSCORED, cycle[(place + count) % names]]
    tokens[-1] |= ENDS_CONVERSATION
    return tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a new folder")
    parser.add_argument("--names", type=int, default=6, choices=range(3, 25), metavar="3..24")
    parser.add_argument("--hops", type=int, default=3, help="the most that a question asks for")
    parser.add_argument("--documents", type=int, default=150_000)
    options = parser.parse_args()
    if not 0 < options.hops < options.names or options.documents < 1:
        parser.error("there must be a document, a hop, and more names than hops")
    if options.out.exists():
        parser.error(f"{options.out} exists; name a new folder")
    options.out.mkdir(parents=True)
    flags = ["--tokens", "--eos=0", f"--vocab_size={1 + options.hops + options.names}"]
    for subset, count in (("train", options.documents), ("valid", 1000)):
        draw = random.Random(subset)
        tokens = array.array("I")
        for _ in range(count):
            tokens.extend(document(draw, options.names, options.hops))
        header = struct.pack("<4s2i", b"DPMT", 1, len(tokens)).ljust(HEADER_BYTES, b"\0")
        (options.out / f"{subset}.bin").write_bytes(header + tokens.tobytes())
        flags.append(f"--{subset}={options.out / subset}.bin")
    print(shlex.join(flags))


if __name__ == "__main__":
    main()
