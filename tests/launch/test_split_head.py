"""A head of several slices gives the same answers wherever its slices lie."""

import random
import string

from harness import Case
from layouts import CHUNKS, SEED, draw_layout

LAYERS = 4
SLICES = 3
SPREAD = ("pipeline.partition=0,4,0,0", "pipeline.head_slices=1,1,1")


class SplitHeadTest(Case):
    config = """
    model { encoder_layers: 2 decoder_layers: 2 hidden: 16 ffn: 16 heads: 2 }
    train { steps: 3 microbatches: 5 microbatch_tokens: 300 precision: "fp32" }
    optimizer { lr: 0.003 warmup_steps: 0 clip_norm: 0.5 weight_decay: 0.01 }
    runtime { device: "cpu" peak_tflops: 0.1 }
    """

    @classmethod
    def fill_folder(cls):
        (cls.folder / "config.txtpb").write_text(cls.config)
        draw = random.Random(1)
        words = ["".join(draw.choices(string.ascii_lowercase, k=5)) for _ in range(20000)]
        for name, lines in (("train", 9000), ("valid", 12)):
            for language in ("de", "en"):
                text = "".join(" ".join(draw.choices(words, k=5)) + "\n" for _ in range(lines))
                (cls.folder / f"{name}.{language}").write_text(text)
        cls.prepare("data", "--langs=de-en", "--vocab_size=16500")

    def test_drawn_layouts_with_replicas_and_resumes_give_equal_bytes(self):
        draw = random.Random(SEED)
        schedules = draw.sample(list(CHUNKS) * 2, 8)
        models = [
            ["train.precision=fp32"],
            ["train.precision=bf16", "model.norm=pre_ln"],
            ["model.encoder_layers=0", "model.decoder_layers=4", "model.share_embeddings=false"],
            ["train.precision=bf16"],
        ]
        for number, (model, replicas) in enumerate(zip(models, [1, 2, 2, 3], strict=True)):
            keys = [*model, f"pipeline.data_parallel={replicas}"]
            self.train(f"flat{number}", *keys, ranks=replicas)
            layouts = []
            for steps in (draw.randint(1, 2), 3):
                ranks = draw.randint(2, max(2, 4 // replicas))
                layouts.append(draw_layout(draw, schedules.pop(), ranks, LAYERS, SLICES))
                more = [f"train.steps={steps}", *layouts[-1]]
                self.train(f"split{number}", *keys, *more, ranks=ranks * replicas)
            with self.subTest(keys=keys, layouts=layouts):
                runs = (f"split{number}", f"flat{number}")
                self.assert_same(*runs)
                self.assertEqual(*(self.lines(run)[-1]["valid_nll"] for run in runs))

    def test_gradients_probes_scores_and_translations_are_one_ranks(self):
        self.train("alone", "--gradients=alone.st", "train.probe_every=3")
        log = self.train("spread", "--gradients=spread.st", "train.probe_every=3", *SPREAD, ranks=4)
        for held in ("the embedding", "0-3 + head slices 0", "head slices 2"):
            self.assertIn(held, log.stderr)
        for names in (("alone.st", "spread.st"), ("alone/probes.jsonl", "spread/probes.jsonl")):
            self.assertTrue(len({(self.folder / name).read_bytes() for name in names}) == 1)
        score = ["score", "--model=alone", "--src=valid.de", "--tgt=valid.en"]
        translate = ["translate", "--model=alone", "--input=valid.de", "--max_tokens=6"]
        for line in (score, translate, [*translate, "--top_p=0.3"]):
            alone = self.deeppipe(*line).stdout
            self.assertEqual(len(alone.splitlines()), 12)
            self.assertEqual(self.deeppipe(*line, *SPREAD, ranks=2).stdout, alone)

    def test_a_run_grows_from_slices_that_lie_elsewhere(self):
        self.train("small")
        grow = ("train.init_from=small", "model.decoder_layers=3", "train.steps=1")
        self.train("grown", *grow)
        self.train("grown-apart", *grow, "pipeline.partition=5,0,0", ranks=3)
        self.assert_same("grown-apart", "grown")
