"""The layout never changes the answer."""

import itertools
import random

from harness import Case, read_tensors
from layouts import CHUNKS, SEED, draw_layout

LAYERS = 11


class LayoutTest(Case):
    def test_drawn_layouts_and_resumes_give_the_bytes_of_one_rank(self):
        draw = random.Random(SEED)
        for precision in ("fp32", "bf16"):
            key = f"train.precision={precision}"
            self.train(precision, key)
            self.assertTrue(any(line["grad_norm"] > 0.5 for line in self.lines(precision)))
            # Every schedule twice and every count of ranks, paired at random.
            layouts = list(zip(draw.sample(list(CHUNKS) * 2, 12), itertools.cycle([2, 3, 4, 5, 1])))
            for number in range(6):
                run = f"{precision}-{number}"
                keys = []
                for steps in (draw.randint(1, 3), 4):
                    schedule, ranks = layouts.pop()
                    keys.append([ranks, *draw_layout(draw, schedule, ranks, LAYERS)])
                    self.train(run, key, f"train.steps={steps}", *keys[-1][1:], ranks=ranks)
                with self.subTest(precision=precision, layouts=keys):
                    self.assert_same(run, precision)
                    self.assertEqual(*(self.lines(r)[-1]["valid_nll"] for r in (run, precision)))

    def test_so_do_the_other_norms_and_architectures(self):
        models = [
            ["model.norm=pre_ln", "model.share_embeddings=false", "model.activation=gelu"],
            ["model.norm=rezero", "train.precision=bf16"],
            ["model.norm=post_ln", "model.encoder_layers=0", "model.decoder_layers=11"],
            ["model.norm=post_ln_init", "model.encoder_layers=11", "model.decoder_layers=0"],
        ]
        draw = random.Random(SEED)
        for number, keys in enumerate(models):
            layout = draw_layout(draw, draw.choice(list(CHUNKS)), 3, LAYERS)
            with self.subTest(keys=keys, layout=layout):
                self.train(f"alone{number}", *keys)
                self.train(f"spread{number}", *keys, *layout, ranks=3)
                self.assert_same(f"spread{number}", f"alone{number}")

    def test_threads_change_no_bit_of_large_products(self):
        keys = ["--data=synthetic", "model.encoder_layers=1", "model.decoder_layers=1"]
        keys += ["model.hidden=96", "model.vocab_size=600", "train.microbatch_tokens=2048"]
        keys += ["train.steps=1", "train.microbatches=2"]
        for precision in ("fp32", "bf16"):
            for threads in (1, 3):
                layout = [f"train.precision={precision}", f"runtime.threads={threads}"]
                self.train(f"large-{precision}-{threads}", *keys, *layout)
            self.assert_same(f"large-{precision}-1", f"large-{precision}-3")

    def test_raw_gradients_do_not_depend_on_the_pipeline(self):
        for ranks in (1, 3):
            self.train(f"raw{ranks}", "train.steps=1", f"--gradients=raw{ranks}.st", ranks=ranks)
        gradients = read_tensors(self.folder / "raw3.st")
        self.assertTrue(gradients == read_tensors(self.folder / "raw1.st"))
        del gradients["decoder.embed_tokens.weight"], gradients["decoder.output_projection.weight"]
        norm = sum(value**2 for _, values in gradients.values() for value in values) ** 0.5
        self.assertAlmostEqual(norm / self.lines("raw3")[0]["grad_norm"], 1, places=5)

    def test_replicas_follow_one_rank_and_ignore_the_rest_of_the_layout(self):
        self.train("single")
        for replicas, ranks in ((2, 4), (3, 6)):
            key = f"pipeline.data_parallel={replicas}"
            self.train(f"flat{replicas}", key, ranks=replicas)
            self.train(
                f"deep{replicas}", key, "train.steps=3", "pipeline.schedule=zb_v", ranks=ranks
            )
            self.train(f"deep{replicas}", key, "pipeline.recompute=true", ranks=replicas)
            self.assert_same(f"deep{replicas}", f"flat{replicas}")
            for ours, single in zip(
                self.lines(f"flat{replicas}"), self.lines("single"), strict=True
            ):
                for metric in ("loss", "grad_norm"):
                    self.assertAlmostEqual(ours[metric], single[metric], delta=1e-3)

    def test_scores_are_the_validations_on_any_ranks(self):
        self.train("scored")
        score = ["score", "--model=scored", "--src=valid.de", "--tgt=valid.en"]
        alone = self.deeppipe(*score).stdout
        self.assertEqual(self.deeppipe(*score, ranks=3).stdout, alone)
        rows = [line.split("\t") for line in alone.splitlines()]
        self.assertEqual(len(rows), 12)
        nll = -sum(float(row[0]) for row in rows) / sum(int(row[1]) for row in rows)
        self.assertAlmostEqual(nll, self.lines("scored")[-1]["valid_nll"], places=5)
