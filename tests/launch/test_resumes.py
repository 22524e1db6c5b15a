"""A run does what was asked, and its record says what it did."""

import itertools
import shutil

from harness import Case, contents

SMALL = ("model.encoder_layers=1", "model.decoder_layers=1")


class ResumeTest(Case):
    def test_a_longer_cosine_ramps_to_its_new_curve_also_across_a_stop(self):
        keys = (*SMALL, "optimizer.schedule=cosine", "train.microbatches=1")
        self.train("whole", *keys, "train.steps=200")
        self.train("raised", *keys, "train.steps=50")
        self.train("raised", *keys, "train.steps=200", "runtime.time_limit_minutes=1e-9", status=75)
        self.train("raised", *keys, "train.steps=200")
        rates, curve = ([line["lr"] for line in self.lines(run)] for run in ("raised", "whole"))
        self.assertLess(
            max(after - before for before, after in itertools.pairwise(rates)), 0.02 * 0.003
        )
        self.assertEqual(rates[150:], curve[150:])

    def test_another_warm_up_or_schedule_does_not_make_the_rate_jump(self):
        for key in ("optimizer.warmup_steps=60", "optimizer.schedule=constant"):
            keys = (*SMALL, "optimizer.schedule=cosine", "train.microbatches=1")
            self.train(key, *keys, "train.steps=50")
            self.train(key, *keys, "train.steps=170", key)
            rates = [line["lr"] for line in self.lines(key)]
            self.assertLess(max(b - a for a, b in itertools.pairwise(rates)), 0.02 * 0.003)
        self.assertEqual(rates[-1], 0.003)

    def test_a_span_of_data_is_skipped_once(self):
        keys = (*SMALL, "train.microbatches=1", "optimizer.schedule=cosine", "train.epochs=2")

        def batches(run):
            return [(line["source_tokens"], line["target_tokens"]) for line in self.lines(run)]

        self.train("every", *keys)
        self.train("ahead", *keys, "train.skip_data_at=2", "train.skip_data_steps=3")
        self.assertEqual(batches("ahead"), batches("every")[:1] + batches("every")[4:])
        for more in ((), ("train.skip_data_steps=3",)):
            self.train("later", *keys, *more, "runtime.time_limit_minutes=1e-9", status=75)
        self.train("later", *keys, "train.skip_data_steps=3", ranks=2)
        self.assertEqual(batches("later"), batches("ahead"))
        self.assert_refused(
            self.training("later", *keys, "train.skip_data_steps=4"), "already past"
        )

    def test_a_changed_key_is_logged_with_its_step_unless_nothing_trains(self):
        self.train("logged")
        record = contents(self.folder / "logged")
        self.assertIn("no key changes", self.train("logged", "optimizer.lr=0.01").stderr)
        for name in ("config.txtpb", "metrics.jsonl"):
            path = self.folder / "logged" / name
            self.assertEqual(path.read_bytes(), record[path])
        log = self.train("logged", "optimizer.lr=0.01", "train.steps=6").stderr
        self.assertIn("optimizer.lr changes from 0.003 to 0.01 at step 5", log)
        changes = [line.get("changed_keys") for line in self.lines("logged")]
        changed = {
            "optimizer.lr": {"from": "0.003", "to": "0.01"},
            "train.steps": {"from": "4", "to": "6"},
        }
        self.assertEqual(changes, [None] * 4 + [changed, None])
        self.assert_refused(self.training("logged", "train.init_from=other"), "train.init_from")

    def test_arguments_mean_what_they_say(self):
        self.assert_refused(
            self.training("never", "train.epochs=1", "train.steps=400"), "leave one out"
        )
        self.train("padded", "model.encoder_layers=012", "train.steps=00", "pipeline.partition=018")
        self.assertIn("encoder_layers: 12", (self.folder / "padded/config.txtpb").read_text())
        (self.folder / "padded.txtpb").write_text("# 007\ntrain { steps: 0100 }")
        self.assert_refused(
            self.training("never", "--config=padded.txtpb"), "padded.txtpb:2", "zeros"
        )
        corpus = shutil.copytree(self.folder / "data", self.folder / "synthetic")
        self.addCleanup(shutil.rmtree, corpus)
        self.assert_refused(self.training("never", "--data=synthetic"), "./synthetic")
        self.train("named", "--data=./synthetic")

    def write_long(self, name, short_lines):
        for side in ("de", "en"):
            lines = (self.folder / f"train.{side}").read_text().splitlines()
            long = [" ".join(lines[first : first + 30]) for first in range(4)]
            (self.folder / f"{name}.{side}").write_text("\n".join(lines[:short_lines] + long))

    def test_by_default_no_example_is_too_long(self):
        self.write_long("long", 1)
        self.prepare("long", "--langs=de-en", "--train=long", "--valid=long")
        train = ("train", "--data=long", *SMALL, "train.steps=1", "train.microbatches=5")
        self.assertNotIn("skipping", self.deeppipe(*train, "--out=all").stderr)
        score = self.deeppipe("score", "--model=all", "--src=long.de", "--tgt=long.en").stdout
        tokens = [int(line.split()[1]) for line in score.splitlines()]
        self.assertGreater(max(tokens), 256)
        self.assertEqual(self.lines("all")[0]["target_tokens"], sum(tokens))
        self.assert_refused([*train, "--out=never", "train.microbatch_tokens=256"], "4 of the 5")

    def test_validation_covers_the_same_pairs_at_any_size_and_on_any_layout(self):
        self.write_long("mixed", 12)
        self.prepare("mixed", "--langs=de-en", "--valid=mixed")
        keys = ("--data=mixed", *SMALL, "optimizer.lr=0", "train.validate_every=1")
        self.train("sizes", *keys, "train.steps=1", "train.microbatch_tokens=2048")
        self.train("sizes", *keys, "train.steps=2")
        self.train("sizes", *keys, "train.steps=3", ranks=2)
        large, small, spread = (line["valid_nll"] for line in self.lines("sizes"))
        self.assertAlmostEqual(large, small, delta=1e-5)
        self.assertEqual(small, spread)

    def test_a_best_on_other_validation_text_is_not_compared_or_lost(self):
        self.prepare("other", "--langs=de-en", "--valid=train")
        keys = (*SMALL, "train.validate_every=1", "train.keep_checkpoints=1")
        self.train("texts", *keys, "train.steps=2")
        self.train("texts", *keys, "train.steps=4", "--data=other", "optimizer.lr=3")
        best = min(self.lines("texts")[2:], key=lambda line: line["valid_nll"])["step"]
        exported = self.deeppipe("export", "--model=texts", "--checkpoint=best", "--out=best")
        self.assertIn(f"exported step {best} ", exported.stderr)
        self.assertTrue((self.folder / "texts/checkpoints/step-00000002").is_dir())
