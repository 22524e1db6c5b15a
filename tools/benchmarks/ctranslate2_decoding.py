"""Compares deeppipe's decoder with CTranslate2's, on the same weights and cores.

It counts the greedy translations that are equal in fp32. Then the engines take turns at a search,
and it prints Markdown rows of their times and BLEU. Every time includes loading the model, and
CTranslate2's is that of its best batch size and division of the cores.
"""

import argparse
import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import ctranslate2
import sentencepiece
from bleu_metric import bleu_metric
from text_files import read_lines, tidy_spaces

ROOT = Path(__file__).resolve().parents[2]
BATCHES = (32, 128)
CORES = len(os.sched_getaffinity(0))
MOST_PIECES = 100

Engine = Callable[[], list[str]]


def seconds(engine: Engine) -> float:
    start = time.perf_counter()
    engine()
    return time.perf_counter() - start


class Engines:
    """Both programs' translations of one text. CTranslate2's models go into `folder`."""

    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        self.options = options
        self.folder = folder
        self.lines = read_lines(options.input)[: options.lines]
        (folder / "input").write_text("".join(f"{line}\n" for line in self.lines), "utf-8")
        self.deeppipe("export", f"--out={folder / 'exported'}")
        convert = [sys.executable, f"{ROOT}/tools/to_ctranslate2.py", f"--model={folder}/exported"]
        for name, flags in (("fp32", []), ("int8", ["--quantization=int8"])):
            subprocess.run([*convert, f"--out={folder / name}", *flags], check=True)

    def deeppipe(self, *arguments: str) -> list[str]:
        weights = [f"--model={self.options.model}", f"--average={self.options.average}"]
        command = [self.options.deeppipe, *arguments, *weights]
        done = subprocess.run(command, encoding="utf-8", capture_output=True, check=False)
        if done.returncode != 0:
            sys.exit(done.stderr)
        return done.stdout.split("\n")[:-1]

    def ours(self, precision: str, beam: int) -> list[str]:
        search = [f"--beam={beam}", f"--max_tokens={MOST_PIECES + 1}", f"--to={self.options.to}"]
        keys = ["runtime.device=cpu", f"train.precision={precision}"]
        return self.deeppipe("translate", f"--input={self.folder / 'input'}", *search, *keys)

    def theirs(
        self, precision: str, beam: int, batch: int = BATCHES[0], threads: int = 1
    ) -> list[str]:
        model = self.folder / precision
        pieces = sentencepiece.SentencePieceProcessor(str(model / "spm.model"))
        tag = f"<2{self.options.to}>"
        tags = [tag] if pieces.id_to_piece(pieces.piece_to_id(tag)) == tag else []
        translator = ctranslate2.Translator(
            str(model), inter_threads=CORES // threads, intra_threads=threads
        )
        found = translator.translate_batch(
            [tags + source for source in pieces.encode(self.lines, out_type=str)],
            max_batch_size=batch,
            beam_size=beam,
            max_decoding_length=MOST_PIECES,
        )
        return [tidy_spaces(pieces.decode(one.hypotheses[0])) for one in found]


def compare(engines: Engines, options: argparse.Namespace) -> None:
    greedy = zip(engines.ours("fp32", 1), engines.theirs("fp32", 1), strict=True)
    equal = sum(ours == theirs for ours, theirs in greedy)
    print(f"In fp32, {equal} of {len(engines.lines)} greedy translations are equal.", flush=True)
    if options.runs == 0:
        return
    rows: dict[str, Engine] = {
        f"deeppipe, {precision}": functools.partial(engines.ours, precision, options.beam)
        for precision in ("fp32", "bf16")
    }
    for precision in ("fp32", "int8"):
        ways = [
            functools.partial(engines.theirs, precision, options.beam, batch, threads)
            for batch in BATCHES
            for threads in {1, CORES}
        ]
        rows[f"CTranslate2, {precision}"] = min(ways, key=seconds)
    turns = [[seconds(engine) for engine in rows.values()] for _ in range(options.runs)]
    references = read_lines(options.reference)[: options.lines]
    print("| Engine | Median seconds | BLEU |\n|---|---|---|")
    for (name, engine), times in zip(rows.items(), zip(*turns, strict=True), strict=True):
        bleu = bleu_metric(options.to).corpus_score(engine(), [references]).score
        print(f"| {name} | {statistics.median(times):.2f} | {bleu:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--deeppipe", default="build/deeppipe")
    parser.add_argument("--model", required=True, help="a run")
    parser.add_argument("--average", type=int, default=1, help="of this many checkpoints")
    parser.add_argument("--input", required=True, type=Path, help="clean sentences, one a line")
    parser.add_argument("--reference", required=True, type=Path, help="their translations")
    parser.add_argument("--to", required=True, help="the language of the translations")
    parser.add_argument("--lines", type=int, help="use only the first so many")
    parser.add_argument("--beam", type=int, default=5)
    parser.add_argument("--runs", type=int, default=3, help="with 0, it only counts")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        compare(Engines(options, Path(folder)), options)


if __name__ == "__main__":
    main()
