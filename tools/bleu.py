"""Scores a translation in two ways, with sacreBLEU's own code and signatures.

The first is cased sacreBLEU. The second is that of most Multi30k papers: both sides are
lower-cased, and then normalised and tokenised as Moses does. The two are not comparable.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

from bleu_metric import bleu_metric
from sacrebleu.metrics.bleu import BLEU
from sacremoses import MosesPunctNormalizer, MosesTokenizer
from text_files import read_lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("reference", type=Path, help="plain or gzipped")
    parser.add_argument("--lang", required=True, help="of both files")
    options = parser.parse_args()
    output, reference = read_lines(options.output), read_lines(options.reference)
    if len(output) != len(reference):
        parser.error(f"the output has {len(output)} lines, and the reference {len(reference)}")
    normalizer, tokenizer = MosesPunctNormalizer(options.lang), MosesTokenizer(options.lang)

    def moses(lines: list[str]) -> list[str]:
        return [tokenizer.tokenize(normalizer.normalize(s.lower()), return_str=True) for s in lines]

    cased = bleu_metric(options.lang)
    metrics: list[tuple[str, BLEU, Callable[[list[str]], list[str]]]] = [("Cased", cased, list)]
    # Moses splits at spaces, as 13a does, so it suits only the languages that 13a suits.
    if cased.tokenizer_signature == "13a":
        metrics.append(("Tokenised and lower-cased", BLEU(tokenize="none", force=True), moses))
    for name, metric, convert in metrics:
        score = metric.corpus_score(convert(output), [convert(reference)]).score
        print(f"{name}: {score:.2f}  {metric.get_signature()}")


if __name__ == "__main__":
    main()
