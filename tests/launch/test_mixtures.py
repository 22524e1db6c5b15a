"""Several corpora train by their weights, and `evaluate` measures a model on any of them."""

import json
import random

from documents import DocumentCase, random_documents, toy_answers, toy_documents
from harness import NORMS, Case, read_tensors
from layouts import CHUNKS, SEED, draw_layout, draw_slices
from toy_corpus import toy_pairs, write_pairs

LAYERS = 5
MIXED = "--data=data,more,asked"
SMALL = ("model.decoder_layers=1", "train.sequence_tokens=32", "train.microbatch_tokens=64")


def shares(lines):
    totals = [sum(own) for own in zip(*(line["tokens_by_data"] for line in lines), strict=True)]
    return [total / sum(totals) for total in totals]


class MixtureTest(DocumentCase):
    @classmethod
    def fill_folder(cls):
        super().fill_folder()
        cls.prepare_records("more", [{"text": text} for text in toy_documents(7, 3)])
        cls.prepare_records("asked", toy_answers(40, 1), toy_answers(9, 2))

    def test_shares_follow_the_weights_and_the_log_foretells_the_epochs(self):
        keys = [MIXED, *SMALL, "train.microbatches=2", "train.data_weights=7,1,2"]
        log = self.train("shares", *keys, "train.steps=200").stderr
        lines = self.lines("shares")
        for share, wanted in zip(shares(lines), (0.7, 0.1, 0.2), strict=True):
            self.assertAlmostEqual(share / wanted, 1, delta=0.02)
        self.assertTrue(all(sum(line["tokens_by_data"]) == line["target_tokens"] for line in lines))
        epoch = sum(count for _, count in self.scores("shares", "--tgt=asked.jsonl"))
        foretold = float(
            log.partition("asked gives 20% of the tokens")[2].split("about ")[1].split()[0]
        )
        self.assertAlmostEqual(sum(o["tokens_by_data"][2] for o in lines) / epoch / foretold, 1, 1)
        own = [self.evaluate("shares", data)["valid_nll"] for data in ("data", "asked")]
        self.assertEqual(lines[-1]["valid_nll_by_data"], [own[0], None, own[1]])

    def test_drawn_layouts_and_resumes_keep_the_bits_of_mixtures_masks_and_muon(self):
        draw = random.Random(SEED)
        for number, schedule in enumerate(CHUNKS):
            replicas = 2 if number % 3 == 0 else 1
            keys = [
                *draw.choice([[MIXED, "train.data_weights=1,2,3"], [MIXED], ["--data=asked"]]),
                *(draw_slices(draw, 24, 3) if number % 2 else []),
                *draw.choice([[], ["model.head_dim=10", "model.qkv_bias=true"]]),
                f"optimizer.kind={'adamw' if number == 5 else 'muon'}",
                f"model.norm={draw.choice(NORMS)}",
                f"train.precision={draw.choice(['fp32', 'bf16'])}",
                f"pipeline.data_parallel={replicas}",
            ]
            self.train(f"alone{number}", *keys, ranks=replicas)
            ranks = 2 if replicas > 1 else 3
            layouts = [draw_layout(draw, one, ranks, LAYERS) for one in (schedule, "auto")]
            with self.subTest(keys=keys, layouts=layouts):
                run = f"spread{number}"
                self.train(run, *keys, *layouts[0], "train.steps=2", ranks=ranks * replicas)
                self.train(run, *keys, *layouts[1], ranks=ranks * replicas)
                self.assert_same(run, f"alone{number}")
                self.assertEqual(*(self.lines(r)[-1]["valid_nll"] for r in (run, f"alone{number}")))

    def test_a_resume_adds_a_corpus_and_changes_weights_with_its_moments_and_its_place(self):
        keys = ["train.microbatches=1", "train.microbatch_tokens=110"]
        self.train("plain", *keys)
        self.train("anneal", *keys, "train.steps=2")
        self.train("anneal", "--data=asked,data", "train.data_weights=0,1", *keys)
        self.assert_same("anneal", "plain")
        self.train("anneal", "--data=data,asked", *keys, "train.steps=5")
        self.assertEqual(self.lines("anneal")[-1]["tokens_by_data"], [110, 0])
        self.assert_refused(self.training("anneal", MIXED), "the run's train.data_weights", "3")
        self.assert_refused(self.training("anneal"), "all 2 of its corpora")
        self.train("anneal", MIXED, "train.data_weights=0,3,1", *keys, "train.steps=60")
        for share, wanted in zip(shares(self.lines("anneal")[5:]), (0, 0.75, 0.25), strict=True):
            self.assertAlmostEqual(share, wanted, delta=0.02)
        self.assert_refused(self.training("anneal", MIXED, "optimizer.kind=muon"), "optimizer.kind")

    def test_bad_weights_and_corpora_that_do_not_match_are_refused(self):
        self.prepare_tokens("ids", random_documents([9], 340), 340)
        self.prepare_tokens("wider", random_documents([8], 340), 341)
        for keys, word in [
            ([MIXED, "train.data_weights=1,2"], "one for each"),
            (["train.data_weights=1,2"], "one for each"),
            ([MIXED, "train.data_weights=0,0,0"], "is 0"),
            ([MIXED, "train.data_weights=1,-1,1"], "at least 0"),
            ([MIXED, "train.data_weights=1,nan,1"], "finite"),
            ([MIXED, "train.epochs=1"], "train.steps"),
            (["--data=data,./data"], "same training text"),
            (["--data=data,"], "empty name"),
            (["--data=data,absent"], "absent"),
            (["--data=data,ids"], "another vocabulary"),
            (["--data=ids,wider"], "341"),
        ]:
            with self.subTest(keys):
                self.assert_refused(self.training("refused", *keys), word)

    def test_evaluate_repeats_a_validation_and_a_tuning_starts_with_one(self):
        self.train("run", "train.steps=8")
        last = {key: value for key, value in self.lines("run")[-1].items() if "valid" in key}
        self.assertEqual(self.evaluate("run", "data", ranks=3), {"step": 8, **last})
        log = self.train("tuned", "--data=asked", "train.init_from=run", "train.steps=2").stderr
        self.assertIn("step 0  valid nll", log)
        self.assertEqual([line["step"] for line in self.lines("tuned")], [1, 2])
        before = self.evaluate("run", "asked")["valid_nll"]
        self.assertEqual(self.lines("tuned")[0]["initial_valid_nll"], before)
        self.prepare_tokens("other", random_documents([9], 340), 340)
        for flags, word in [
            (["--data=more"], "--valid"),
            (["--data=other"], "another vocabulary"),
            (["--data=data", "optimizer.lr=1"], "would ignore"),
            (["--data=data", "--skip_layers=3-5"], "0 to 4"),
            (["--data=data", "--skip_layers=3-2"], "first layer"),
        ]:
            self.assert_refused(["evaluate", "--model=run", *flags], word)

    def test_growth_copies_runs_of_layers_and_skipping_the_copies_gives_the_old_loss(self):
        self.train("small", "model.norm=pre_ln")
        old = read_tensors(self.export("small"))
        keys = ["train.init_from=small", "train.growth=copy", "train.steps=0"]
        for sources in ([0, 1, 2, 3, 1, 2, 3, 4], [0, 1, 2, 3, 4] * 3):
            self.train(run := f"copy{len(sources)}", *keys, f"model.decoder_layers={len(sources)}")
            new, name = (
                read_tensors(self.export(run)),
                "decoder.layers.{}.ffn.up_proj.weight".format,
            )
            self.assertTrue(
                [new[name(i)] for i in range(len(sources))] == [old[name(i)] for i in sources]
            )
        loss = self.evaluate("small", "data")["valid_nll"]
        self.assertNotEqual(self.evaluate("copy8", "data")["valid_nll"], loss)
        self.assertEqual(
            self.evaluate("copy8", "data", "--skip_layers=4-6", ranks=2)["valid_nll"], loss
        )

    def test_added_tokens_need_their_key_and_start_as_the_mean_of_the_old(self):
        self.prepare_tokens("few", random_documents([30], 20), 20)
        self.prepare_tokens("grown", random_documents([30], 23), 23)
        self.train("few.run", "--data=few")
        keys = ["--data=grown", "train.init_from=few.run", "train.steps=0"]
        self.assert_refused(self.training("grown.run", *keys), "model.vocab_size=23")
        self.train("grown.run", *keys, "model.vocab_size=23")
        old, new = (
            read_tensors(self.export(run))["decoder.embed_tokens.weight"][1]
            for run in ("few.run", "grown.run")
        )
        self.assertEqual(new[: len(old)], old)
        self.assertAlmostEqual(new[-1], sum(old[23::24]) / 20, places=6)

    def test_a_checkpoint_holds_only_the_moments_that_exist_as_plan_says(self):
        def size(run):
            return sum(
                path.stat().st_size for path in self.folder.glob(f"{run}/checkpoints/*/shard*")
            )

        self.train("adamw", "train.steps=1")
        self.train("muon", "train.steps=1", "optimizer.kind=muon")
        tensors = read_tensors(weights := self.export("muon"))
        self.deeppipe("import", f"--from={weights.parent}", "--out=imported")
        matrices = sum(len(values) for name, (_, values) in tensors.items() if "_proj." in name)
        self.assertEqual([3 * size("imported"), size("muon") + 4 * matrices], [size("adamw")] * 2)
        self.train("imported", "optimizer.kind=muon")
        self.train("restarted", "optimizer.kind=muon", "train.init_from=muon")
        self.assert_same("imported", "restarted")


class SentenceMixtureTest(Case):
    def test_translators_mix_too_and_evaluate_translates_as_their_run_did(self):
        write_pairs(toy_pairs(50, random.Random(5)), self.folder / "news")
        flags = ["--train=news", "--valid=valid", "--langs=de-en", "--spm=data/spm.model"]
        self.deeppipe("prepare", *flags, "--out=news.data")
        keys = ["--data=data,news.data", "train.data_weights=1,3", "train.valid_beam=1"]
        self.train("run", *keys, "train.steps=40", "optimizer.kind=muon")
        self.assertAlmostEqual(shares(self.lines("run"))[0], 0.25, delta=0.01)
        printed = self.deeppipe("evaluate", "--model=run", keys[0], "--json", ranks=2).stdout
        figures = json.loads(printed)
        self.assertIn("valid_chrf", figures)
        self.assertEqual(figures, {key: self.lines("run")[-1][key] for key in figures})
