"""Lists, samples, validation that translates, and patience."""

import random
import shutil

from harness import Case
from toy_corpus import toy_pairs, write_pairs

CONFIG = """
model { encoder_layers: 2 decoder_layers: 2 hidden: 24 ffn: 40 heads: 2 }
train { steps: 120 microbatches: 4 microbatch_tokens: 96 precision: "fp32" validate_every: 40 }
optimizer { lr: 0.01 warmup_steps: 30 }
runtime { device: "cpu" peak_tflops: 0.1 threads: 1 }
"""


class LoopTest(Case):
    config = CONFIG
    pairs = 300

    @classmethod
    def fill_folder(cls):
        super().fill_folder()
        cls.train("run")

    def translate(self, *flags, **options):
        return self.deeppipe("translate", "--model=run", "--input=valid.de", *flags, **options)

    def listed(self, *flags, **options):
        rows = [line.split("\t") for line in self.translate(*flags, **options).stdout.splitlines()]
        return [(int(line), float(score), text) for line, score, text in rows]

    def test_a_list_starts_with_the_translation_and_falls_in_score(self):
        rows = self.listed("--nbest=3", ranks=2)
        self.assertEqual([row[0] for row in rows], sorted([*range(1, 13)] * 3))
        self.assertEqual([row[2] for row in rows[::3]], self.translate().stdout.splitlines())
        self.assertEqual(rows, sorted(rows, key=lambda row: (row[0], -row[1])))
        self.assertGreater(len({row[2] for row in rows[:3]}), 1)

    def test_a_listed_score_is_the_log_probability_for_each_token(self):
        for flags in ([], ["--temperature=0.3"]):
            rows = self.listed("--nbest=1", *flags)
            (self.folder / "found").write_text("".join(row[2] + "\n" for row in rows))
            scored = self.deeppipe("score", "--model=run", "--src=valid.de", "--tgt=found").stdout
            means = [float(a) / int(b) for a, b in map(str.split, scored.splitlines())]
            # The search may spell a text in other pieces than the vocabulary would.
            close = [abs(row[1] - mean) < 1e-4 for row, mean in zip(rows, means, strict=True)]
            self.assertGreater(sum(close), 6, flags)

    def test_empty_and_split_lines_are_listed(self):
        sentence = "der Hund sieht das Buch. "
        for flags in ([], ["--temperature=1e-6"], ["--top_p=0.9"]):
            command = ["translate", "--model=run", *flags]
            printed = self.deeppipe(*command, "--nbest=5", stdin=f"\n{sentence * 12}")
            rows = [line.split("\t") for line in printed.stdout.splitlines()]
            self.assertEqual(rows[0], ["1", "0.000000", ""])
            self.assertEqual([row[0] for row in rows[1:]], ["2"] * 5)
            self.assertGreaterEqual(min(len(row[2].split()) for row in rows[1:]), 12)
            if "--top_p=0.9" not in flags:
                alone = self.deeppipe(*command, stdin=sentence).stdout.strip()
                self.assertEqual(rows[1][2], " ".join([alone] * 12))

    def test_samples_follow_the_seed_and_not_the_layout(self):
        flags = ["--temperature=1.2", "--top_p=0.9", "--nbest=3"]
        rows = self.listed(*flags)
        self.assertEqual(rows, self.listed(*flags, "train.microbatch_tokens=200", ranks=3))
        self.assertNotEqual(rows, self.listed(*flags, "--seed=2"))
        self.assertEqual(len({row[2] for row in rows[:3]}), 3)

    def test_the_narrowest_sampling_is_greedy(self):
        greedy = self.translate("--beam=1").stdout
        for flag in ("--temperature=0", "--temperature=1e-6", "--top_p=1e-9"):
            self.assertEqual(self.translate(flag).stdout, greedy, flag)

    def test_settings_are_reported_and_checked(self):
        self.assertIn("into en with step 120, in fp32: --beam=5", self.translate().stderr)
        self.assertIn("--top_p=0.5 --seed=1", self.translate("--top_p=0.5").stderr)
        for flags in ("--nbest=3 --beam=2", "--nbest=0", "--top_p=0", "--temperature=nan",
                      "--temperature=-1", "--top_p=0.5 --beam=2"):  # fmt: skip
            self.assert_refused(["translate", "--model=run", *flags.split()], flags.split("=")[0])

    def test_translating_changes_no_weight_and_does_not_follow_the_layout(self):
        def figures(run):
            return [(line["valid_chrf"], line["valid_bleu"]) for line in self.lines(run)[39::40]]

        self.train("alone", "train.valid_beam=2")
        self.train("spread", "train.valid_beam=2", "train.steps=80", ranks=3)
        self.train("spread", "pipeline.schedule=zb_v", ranks=2)
        self.assert_same("spread", "run")
        self.assertEqual(figures("spread"), figures("alone"))
        self.assertGreater(figures("alone")[-1][0], figures("alone")[0][0])
        replicas = ("train.valid_beam=2", "train.steps=40", "pipeline.data_parallel=2")
        self.train("two", *replicas, ranks=2)
        self.train("four", *replicas, ranks=4)
        self.assertEqual(figures("two"), figures("four"))

    def test_the_best_checkpoint_goes_by_the_chosen_figure(self):
        keys = ("train.steps=30", "train.validate_every=1", "train.keep_checkpoints=1")
        differs = []
        for figure in ("chrf", "bleu"):
            self.train(figure, *keys, f"train.best_by={figure}")
            lines = self.lines(figure)[1::2]
            best = min(lines, key=lambda line: (-line[f"valid_{figure}"], line["valid_nll"]))
            differs.append(best != min(lines, key=lambda line: line["valid_nll"]))
            export = self.deeppipe("export", f"--model={figure}", "--checkpoint=best", "--out=best")
            self.assertIn(f"step {best['step']} ", export.stderr)
        self.assertTrue(any(differs))

    def test_patience_ends_a_run_for_good_even_across_a_resume(self):
        keys = ("train.validate_every=1", "train.patience=2", "optimizer.lr=0.1")
        log = self.train("patient", *keys).stderr
        self.assertIn("train.patience has run out", log)
        losses = [line["valid_nll"] for line in self.lines("patient")]
        self.assertEqual(losses.index(min(losses)), len(losses) - 3)
        self.assertLess(len(losses), 120)
        self.train("unsaved", *keys, "train.save=false")
        self.assertEqual(len(self.lines("unsaved")), len(losses))
        self.train("resumed", *keys, f"train.steps={len(losses) - 1}")
        for _ in range(2):
            log = self.train("resumed", *keys, ranks=2).stderr
            self.assert_same("resumed", "patient")
        self.assertIn("raise train.patience", log)
        self.train("resumed", *keys, "train.patience=3")
        self.assertGreater(len(self.lines("resumed")), len(losses))

    def test_a_figure_that_validation_cannot_give_is_refused(self):
        self.assert_refused(
            self.training("no", "train.best_by=chrf", "model.encoder_layers=0"), "best_by"
        )
        for name in ("train", "valid"):
            shutil.copy(self.folder / f"{name}.en", self.folder / f"{name}.zh")
        self.prepare("chinese", "--langs=de-zh")
        self.assert_refused(
            self.training("no", "--data=chinese", "train.best_by=bleu"), "de-zh", "chrf"
        )

    def test_prepare_counts_repeats_and_leaks(self):
        pairs = sorted(set(toy_pairs(60, random.Random(5))))
        write_pairs([*pairs[:30], *pairs[:4], pairs[0]], self.folder / "seen")
        write_pairs([*pairs[27:40], pairs[39], pairs[27]], self.folder / "held")
        result = self.deeppipe(
            "prepare", "--train=seen", "--valid=held", "--langs=de-en", "--out=leaky"
        )
        self.assertIn("  5 repeat an earlier one\n", result.stdout)
        self.assertIn("  2 repeat an earlier one, and 4 are in training too\n", result.stdout)
        self.assertIn("training has 4 of the 15 pairs", result.stderr)

    def test_an_export_for_transformers_replaces_only_its_own_files(self):
        export = ["export", "--model=run", "--out=hub"]
        for flags in (["--format=transformers"], [], ["--format=transformers"]):
            self.deeppipe(*export, *flags)
            self.assertEqual((self.folder / "hub/spm.model").exists(), not flags)
            self.assertEqual((self.folder / "hub/tokenizer.json").exists(), bool(flags))
        for name in ("README.md", "config.json"):
            path = self.folder / "hub" / name
            before = path.read_text()
            path.write_text(before + " ")
            self.assert_refused([*export, "--format=transformers"], name)
            path.write_text(before)

    def test_half_precision_is_refused_for_a_deep_model(self):
        self.train("deep", "train.steps=0", "model.encoder_layers=300")
        export = ["export", "--model=deep", "--out=half"]
        for dtype in ("bf16", "fp16"):
            self.assert_refused(
                [*export, "--format=transformers", f"--dtype={dtype}"], "606 sublayers"
            )
        self.assert_refused([*export, "--dtype=bf16"], "--format=transformers")
        self.assertFalse((self.folder / "half").exists())
