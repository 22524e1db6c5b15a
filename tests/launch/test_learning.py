"""Whether a run learns at depth, and whether it says so when it does not."""

import itertools
import math
import re
import shutil
import statistics

from harness import NORMS, Case, read_tensors

SEPARATE = "model.share_embeddings=false"
SMALL_STEPS = ("train.microbatches=1", "model.attention_dropout=0", "runtime.threads=1")


def depth(encoder, decoder):
    return f"model.encoder_layers={encoder}", f"model.decoder_layers={decoder}"


class StartTest(Case):
    def first_excess(self, *keys):
        """How far the first loss lies above that of a uniform guess."""
        shutil.rmtree(self.folder / "first", ignore_errors=True)
        shape = ("model.hidden=512", "model.heads=8", "train.steps=1", "train.save=false")
        self.train("first", *shape, "train.validate_every=0", "train.microbatches=2", *keys)
        return self.lines("first")[0]["nll"] - math.log(80)

    def test_every_new_model_starts_near_a_uniform_guess(self):
        for norm, block in itertools.product(NORMS, ("deepnet", "llama")):
            for keys in (depth(1, 2), depth(0, 1), depth(1, 0), (*depth(0, 1), SEPARATE)):
                excess = self.first_excess(f"model.norm={norm}", f"model.block={block}", *keys)
                self.assertLess(abs(excess), 1, (norm, block, keys))

    def test_the_papers_start_echoes_its_input(self):
        self.assertGreater(self.first_excess(*depth(0, 1), "model.start=paper"), 5)
        self.train("paper", "model.start=paper", "train.steps=0")
        for name, (_, values) in read_tensors(self.export("paper")).items():
            if name.endswith("norm.weight"):
                self.assertEqual(set(values), {1})
            if "embed" in name:
                self.assertAlmostEqual(statistics.pvariance(values) * 24, 1, delta=0.1)

    def test_only_the_last_gain_has_signs_also_after_growth(self):
        self.train("small", *depth(2, 2), "train.steps=0")
        self.train("grown", *depth(3, 7), "train.init_from=small", "train.steps=0")
        signed = [
            name
            for name, (_, values) in read_tensors(self.export("grown")).items()
            if name.endswith("norm.weight") and min(values) < 0
        ]
        self.assertEqual(signed, ["decoder.layers.6.final_layer_norm.weight"])


class RateTest(Case):
    def first_moves(self, run, *keys):
        """Adam's first step moves a weight by its rate. Returns each tensor's, as a share of lr."""
        keys = (*keys, "optimizer.weight_decay=0", "optimizer.eps=1e-20")
        self.train(run, *keys, "train.steps=0")
        before = read_tensors(self.export(run))
        self.train(run, *keys, "train.steps=1")
        return {
            name: max(abs(new - old) for new, old in zip(values, before[name][1], strict=True))
            / 0.003
            for name, (_, values) in read_tensors(self.export(run)).items()
        }

    def test_each_norm_scales_each_parameter_as_the_manual_says(self):
        powers = {
            "deepnorm": (1, 0.5),
            "post_ln_init": (1, 0.5),
            "post_ln": (1, 1),
            "pre_ln": (1, 1),
            "rezero": (0.5, 0.5),
            "sandwich": (1, 0.5),
            "keel": (1, 0),
            **dict.fromkeys(("ihc", "mhc", "attn_res"), (1, 1)),
        }
        for norm in NORMS:
            stream, branch = powers[norm]
            for name, move in self.first_moves(norm, f"model.norm={norm}", *depth(24, 9)).items():
                if ".layers." not in name or re.search("[qk]_proj|_streams|_sources", name):
                    power = 0
                elif norm in ("sandwich", "keel") and re.search("(attn|final)_layer_norm", name):
                    power = stream if norm == "keel" and ".0.self_attn" in name else branch
                elif re.search(r"layer_norm|gate|(out_proj|fc2)\.bias", name):
                    power = stream
                else:
                    power = branch
                # A shut gate or zero query lets no gradient in, and softmax ignores the keys' bias.
                if (
                    re.search("rezero|streams|sources", norm + name) and move == 0
                ) or name.endswith("k_proj.bias"):
                    continue
                ratio = 6 / (24 if name.startswith("encoder") else 9)
                self.assertAlmostEqual(move, ratio**power, delta=1e-3, msg=(norm, name))

    def test_plain_adam_and_six_layers_scale_nothing(self):
        plain = self.first_moves("plain", *depth(0, 24), "optimizer.depth_scaled_lr=false")
        for name, move in [*plain.items(), *self.first_moves("six", *depth(2, 6)).items()]:
            if not name.endswith("k_proj.bias"):
                self.assertAlmostEqual(move, 1, delta=1e-3, msg=name)

    def test_the_defaults_warm_up_and_clip_and_the_rate_falls_with_the_width(self):
        for hidden, encoder, rate in ((32, 1, 2e-3), (64, 1, 2e-3), (256, 1, 5e-4), (256, 0, 1e-3)):
            keys = (f"model.hidden={hidden}", *depth(encoder, 1), "train.steps=1")
            self.deeppipe("train", "--data=data", f"--out={(run := f'w{hidden}-{encoder}')}", *keys)
            self.assertAlmostEqual(self.lines(run)[0]["lr"], rate / 200, places=12)
            self.assertIn("clip_norm: 1\n", (self.folder / run / "config.txtpb").read_text())

    def test_a_short_run_under_a_falling_schedule_reaches_its_rate_and_falls(self):
        keys = (*depth(1, 1), "train.steps=10", "optimizer.schedule=cosine", "train.save=false")
        self.deeppipe("train", "--data=data", "--out=short", *keys)
        rates = [line["lr"] for line in self.lines("short")]
        self.assertEqual(rates[4], 0.002)
        self.assertLess(rates[-1], 0.0002)

    def test_the_log_says_which_tensors_train_more_slowly(self):
        log = self.train("said", "model.norm=pre_ln", *depth(6, 60), "train.steps=0").stderr
        self.assertRegex(log, "decoder's .* matrices train at 0.1 of that")
        self.assertNotIn("encoder's", log)

    def test_the_first_step_moves_a_deep_model_no_further_than_a_shallow_one(self):
        def update(norm, layers):
            keys = ("train.steps=1", "train.probe_every=1", "train.save=false", "optimizer.lr=1e-4")
            run = f"moved_{norm}{layers}"
            self.train(run, f"model.norm={norm}", *depth(layers, layers), *keys, *SMALL_STEPS)
            return self.lines(run, "probes.jsonl")[0]["model_update"]

        for norm, layers in (("deepnorm", 500), ("pre_ln", 100), ("rezero", 100)):
            with self.subTest(norm):
                self.assertLess(update(norm, layers), 1.5 * update(norm, 6))


class ReportTest(Case):
    pairs = 400

    def nats(self, run, source, target):
        score = self.deeppipe("score", f"--model={run}", f"--src={source}", f"--tgt={target}")
        rows = [line.split("\t") for line in score.stdout.splitlines()]
        return abs(sum(float(row[0]) for row in rows)) / sum(int(row[1]) for row in rows)

    def test_the_source_gain_is_what_exchanged_sources_cost_on_any_layout(self):
        sources, targets = (
            (self.folder / f"valid.{side}").read_text().splitlines(keepends=True)[:2]
            for side in ("de", "en")
        )
        (self.folder / "two.de").write_text("".join(sources))
        (self.folder / "wrong.de").write_text("".join(reversed(sources)))
        (self.folder / "two.en").write_text("".join(targets))
        self.prepare("two", "--langs=de-en", "--valid=two")
        keys = ("--data=two", *depth(1, 2), "train.steps=320")
        log = self.train("gain", *keys).stderr
        last = self.lines("gain")[-1]
        expected = self.nats("gain", "wrong.de", "two.en") - self.nats("gain", "two.de", "two.en")
        self.assertGreater(expected, 0.1)
        self.assertAlmostEqual(last["source_gain"], expected, delta=1e-4)
        self.assertIn(f"(piece counts {last['valid_nll_baseline']:.4f})  source gain", log)
        self.assertNotIn("stalled", log)
        self.train("spread", *keys, ranks=2)
        self.assertEqual(self.lines("spread")[-1]["source_gain"], last["source_gain"])

    def test_only_a_translator_has_a_source_gain_and_only_text_a_baseline(self):
        self.train("alone", *depth(0, 2))
        last = self.lines("alone")[-1]
        self.assertNotIn("source_gain", last)
        self.assertLess(last["nll_baseline"], math.log(80))
        self.train("noise", "--data=synthetic")
        self.assertNotIn("nll_baseline", self.lines("noise")[-1])

    def test_deep_post_ln_is_called_stalled_once_and_the_watch_survives_a_resume(self):
        keys = ("model.norm=post_ln", *depth(24, 24), *SMALL_STEPS)
        self.assertNotIn("stalled", self.train("post", *keys, "train.steps=250").stderr)
        log = self.train("post", *keys, "train.steps=350", ranks=2).stderr
        self.assertEqual(log.count("stalled"), 1, log)
        self.assertIn("model.norm=deepnorm", log)

    def test_a_translator_that_cannot_use_its_source_is_called_stalled_without_validation(self):
        lines = (self.folder / "train.en").read_text().splitlines(keepends=True)
        (self.folder / "blind.en").write_text("".join(lines))
        (self.folder / "blind.de").write_text("der Hund.\n" * len(lines))
        self.deeppipe("prepare", "--train=blind", "--langs=de-en", "--vocab_size=80", "--out=blind")
        keys = ("--data=blind", *depth(1, 1), "train.steps=320", *SMALL_STEPS)
        log = self.train("ignoring", *keys, ranks=2).stderr
        self.assertEqual(log.count("stalled"), 1, log)
        self.assertIn("ignores its source", log)
