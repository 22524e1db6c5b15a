"""Chooses sacreBLEU's tokeniser for a language. Its usual one needs spaces between words."""

import re

from sacrebleu.metrics.bleu import BLEU

CHINESE = {"zh", "zho", "cmn", "yue"}
# sacreBLEU's own tokenisers for Japanese and Korean need MeCab, so those go by characters too.
BY_CHARACTERS = {"ja", "jpn", "ko", "kor", "th", "tha", "lo", "lao", "km", "khm", "my", "mya", "bo"}


def bleu_metric(language: str) -> BLEU:
    code = re.split("[-_]", language.lower())[0]
    return BLEU(tokenize="zh" if code in CHINESE else "char" if code in BY_CHARACTERS else "13a")
