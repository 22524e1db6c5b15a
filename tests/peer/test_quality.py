"""Validation's scores are sacreBLEU's, and samples follow the model's own distribution."""

import collections
import random
import string

import peer
import sacrebleu
import sentencepiece
import torch
from harness import Case
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

CONFIG = """
model { encoder_layers: 1 decoder_layers: 1 hidden: 32 ffn: 32 heads: 2 dropout: 0 }
train { steps: 500 microbatches: 2 microbatch_tokens: 128 precision: "fp32" validate_every: 500 }
optimizer { lr: 0.01 warmup_steps: 100 }
runtime { device: "cpu" peak_tflops: 0.1 threads: 1 }
"""
# Each language's ten words, with the marks that BLEU's tokeniser treats apart.
WORDS = {
    "en": "one two three four five six seven eight nine ten",
    "de": "größe, 1,5 3-mal &amp; (zwei) Ende. &quot;x <skipped> a/b 2.",
    "fr": "l'été où\u00a0? «\u202fmot\u202f» ... 10\u2009000 a-b c;d é. .5 x,y",
    "cs": "žluťoučký kůň, úpěl ďábelské ódy. [a] b_c 7,- `d` <i>e</i>",
    "ru": "один два, три. четыре пять! шесть? семь 8-й №9 десять",
    "zh": "一 二三 四。 五六七 八 九十 百 千万 猫 狗",
}


class QualityTest(Case):
    config = CONFIG

    @classmethod
    def fill_folder(cls):
        (cls.folder / "config.txtpb").write_text(cls.config)

    def test_chrf_and_bleu_are_sacrebleus_and_tensorboard_shows_samples(self):
        draw = random.Random(1)
        for name, count in (("train", 400), ("valid", 40)):
            lines = [draw.choices(range(10), k=draw.randint(1, 7)) for _ in range(count)]
            for language, words in WORDS.items():
                gap = "" if language == "zh" else " "
                texts = [gap.join(words.split(" ")[i] for i in line) for line in lines]
                if name == "valid":
                    texts[1] += "\u0df4\u0df3"  # The vocabulary has neither piece.
                (self.folder / f"{name}.{language}").write_text("\n".join(texts) + "\n")
        targets = list(WORDS)[1:]
        self.prepare(
            "data",
            "--langs=" + ",".join(f"en-{to}" for to in targets),
            "--vocab_size=200",
            "--both_directions",
        )
        self.train("run", "train.valid_beam=2", ranks=2)
        line = self.lines("run")[-1]
        for source, to in [*(("en", to) for to in targets), ("ru", "en")]:
            translate = ["translate", "--model=run", "--beam=2", f"--input=valid.{source}"]
            found = self.deeppipe(*translate, f"--to={to}").stdout.splitlines()
            references = [(self.folder / f"valid.{to}").read_text().splitlines()]
            pair = f"{source}-{to}"
            chrf = sacrebleu.corpus_chrf(found, references).score
            self.assertAlmostEqual(line["valid_chrf_by_pair"][pair], chrf, delta=1e-9, msg=pair)
            self.assertTrue(10 < chrf < 100)
            bleu = None if to == "zh" else sacrebleu.corpus_bleu(found, references).score
            self.assertAlmostEqual(line["valid_bleu_by_pair"].get(pair), bleu, delta=1e-9, msg=pair)
        self.assertAlmostEqual(line["valid_chrf"], sum(line["valid_chrf_by_pair"].values()) / 10)
        events = EventAccumulator(str(self.folder / "run/tensorboard")).Reload()
        self.assertIn("translations/ru-en", events.PluginTagToContent("text"))
        shown = events.Tensors("translations/ru-en")[-1].tensor_proto.string_val[0].decode()
        self.assertIn(f"    Model      {found[0]}\n    Reference  {references[0][0]}\n", shown)

    @torch.no_grad()
    def test_samples_from_several_slices_have_the_nucleus_distribution(self):
        draw = random.Random(1)
        words = ["".join(draw.choices(string.ascii_lowercase, k=5)) for _ in range(12000)]
        for language in ("xx", "yy"):
            text = "".join(" ".join(draw.choices(words, k=5)) + "\n" for _ in range(6000))
            (self.folder / f"many.{language}").write_text(text)
        self.deeppipe("prepare", "--train=many", "--langs=xx-yy", "--vocab_size=9000", "--out=many")
        self.train("wide", "--data=many", "train.steps=0", "model.share_embeddings=false")
        folder = self.export("wide").parent
        pieces = sentencepiece.SentencePieceProcessor(str(folder / "spm.model"))
        logits = peer.load(folder)(peer.make_batch([([*pieces.encode("abc"), 2], [2])]))[0, 0]
        logits[2] = -torch.inf  # No translation is empty.
        for top_p in (1, 0.6):
            ranked, ids = (logits.double() / 0.4).softmax(0).sort(descending=True)
            ranked[ranked.cumsum(0) - ranked >= top_p] = 0
            expected = collections.Counter()
            for piece, share in zip(ids.tolist(), (ranked / ranked.sum()).tolist(), strict=True):
                expected[pieces.decode([piece]).strip()] += 4000 * share
            flags = ["--nbest=4000", "--max_tokens=2", "--temperature=0.4", f"--top_p={top_p}"]
            printed = self.deeppipe("translate", "--model=wide", *flags, stdin="abc").stdout
            found = collections.Counter(row.split("\t")[2] for row in printed.splitlines())
            common = [text for text in expected if expected[text] > 15]
            self.assertGreater(len(common), 10)
            squares = [(found[text] - expected[text]) ** 2 / expected[text] for text in common]
            self.assertLess(sum(squares), len(common) + 4 * (2 * len(common)) ** 0.5)
            self.assertTrue(top_p == 1 or all(expected[text] > 0 for text in found))
