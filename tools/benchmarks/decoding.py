"""Times greedy translation by deeppipe and by torchscale, on the same weights and cores.

deeppipe's time is its whole process, start-up included. torchscale's leaves out imports and
loading, and is its best over precisions and batch sizes.
"""

import argparse
import itertools
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import peer
import peer_decoding
import sentencepiece
import torch
from text_files import read_lines

BATCHES = (64, 256)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--deeppipe", default="build/deeppipe")
    parser.add_argument("--model", required=True, help="a run with one target language")
    parser.add_argument("--input", required=True, type=Path, help="clean sentences, one a line")
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(len(os.sched_getaffinity(0)))

    def deeppipe(*arguments: str) -> list[str]:
        command = [options.deeppipe, *arguments, f"--model={options.model}"]
        return subprocess.check_output(command, encoding="utf-8").split("\n")[:-1]

    with tempfile.TemporaryDirectory() as folder:
        deeppipe("export", f"--out={folder}")
        model = peer.load(Path(folder))
        vocabulary = sentencepiece.SentencePieceProcessor(f"{folder}/spm.model")
    lines = read_lines(options.input)
    translate = ["translate", f"--input={options.input}", "--beam=1", "runtime.device=cpu"]

    def peer_seconds(batch: int, bf16: bool) -> float:
        start = time.perf_counter()
        with torch.autocast("cpu", dtype=torch.bfloat16, enabled=bf16):
            peer_decoding.translate(model, vocabulary, lines, batch)
        return time.perf_counter() - start

    ours = deeppipe(*translate, "train.precision=fp32")
    theirs = peer_decoding.translate(model, vocabulary, lines, BATCHES[0])
    equal = sum(a == b for a, b in zip(ours, theirs, strict=True))
    print(f"In fp32, {equal} of {len(lines)} translations are equal.")
    batch, bf16 = min(itertools.product(BATCHES, (False, True)), key=lambda s: peer_seconds(*s))
    print(f"torchscale is fastest with batches of {batch} in {'bf16' if bf16 else 'fp32'}.")
    ratios = []
    for _ in range(options.runs):
        start = time.perf_counter()
        deeppipe(*translate)
        seconds = time.perf_counter() - start, peer_seconds(batch, bf16)
        ratios.append(seconds[1] / seconds[0])
        print(f"deeppipe {seconds[0]:.2f} s, torchscale {seconds[1]:.2f} s: {ratios[-1]:.2f}x")
    print(f"Median: {statistics.median(ratios):.2f}x")


if __name__ == "__main__":
    main()
