"""Times `prepare` on 1 and 10 million pairs, and the start of training on them.

The text is made of the given corpus's words, so that it has real lengths and pieces.
"""

import argparse
import os
import random
import subprocess
import tempfile
import time
from pathlib import Path

from text_files import read_lines, side

LANGUAGES = ("de", "en")


def read_sentences(prefix: str, language: str) -> list[list[str]]:
    return [line.split() for line in read_lines(side(prefix, language))]


def write_side(sentences: list[list[str]], count: int, path: Path) -> None:
    """Each line is the first half of one sentence and the second half of another."""
    heads = [" ".join(words[: len(words) // 2]) + " " for words in sentences]
    tails = [" ".join(words[len(words) // 2 :]) + "\n" for words in sentences]
    draw = random.Random(1)
    with path.open("w", encoding="utf-8") as file:
        for done in range(0, count, len(heads)):
            shift = draw.randrange(len(tails))
            file.writelines(map(str.__add__, heads[: count - done], tails[shift:] + tails[:shift]))


def measure(command: list[str], folder: str) -> tuple[float, float, float]:
    """Seconds, CPU seconds and peak MiB."""
    start = time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        if status != 0:
            log.seek(0)
            raise SystemExit(log.read())
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train", required=True, help="reads PREFIX.de and PREFIX.en, or .gz")
    parser.add_argument("--deeppipe", type=Path, default=Path("build/deeppipe"))
    parser.add_argument("--pairs", type=int, nargs="+", default=[1_000_000, 10_000_000])
    arguments = parser.parse_args()
    binary = str(arguments.deeppipe.resolve())
    commands = {
        "prepare": [binary, "prepare", "--train=text", "--langs=de-en", "--out=data"],
        "one step": [binary, "train", "--data=data", "--out=run", "train.steps=1"],
    }
    for count in arguments.pairs:
        with tempfile.TemporaryDirectory() as folder:
            for language in LANGUAGES:
                sentences = read_sentences(arguments.train, language)
                write_side(sentences, count, Path(folder, f"text.{language}"))
            for name, command in commands.items():
                seconds, cpu, mib = measure(command, folder)
                figures = f"{seconds:6.1f} s, {cpu:6.1f} s of CPU, {mib:5.0f} MiB"
                print(f"{count:>10} pairs, {name:<8} {figures}", flush=True)


if __name__ == "__main__":
    main()
