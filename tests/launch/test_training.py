"""What a run reports, and the ways in which one can start."""

import json
import math

from harness import Case, read_tensors, write_tensors


class TrainingTest(Case):
    def test_the_layout_comes_before_step_1_and_each_rank_has_a_log(self):
        log = self.train("shown", ranks=2).stderr
        before, _, after = log.partition("step 1/4")
        for word in ("alpha", "beta", "parameters", "of memory", "rank 1"):
            self.assertIn(word, before)
        self.assertRegex(after, r"loss [\d.]+ +\d+ tokens/s +bubble [\d.]+% +\w+ left")
        self.assertNotIn("\r", log)
        self.assertIn("step 4", (self.folder / "shown/logs/rank-1.log").read_text())

    def test_the_learning_rate_follows_its_schedule(self):
        rates = {
            "constant": [0.5, 1, 1, 1],
            "inverse_sqrt": [0.5, 1, math.sqrt(2 / 3), math.sqrt(2 / 4)],
        }
        for schedule in (*rates, "cosine"):
            self.train(schedule, f"optimizer.schedule={schedule}", "optimizer.warmup_steps=2")
            actual = [line["lr"] / 0.003 for line in self.lines(schedule)]
            if schedule == "cosine":
                self.assertTrue(actual[0] < actual[1] >= actual[2] > actual[3] >= 0)
            for ours, expected in zip(actual, rates.get(schedule, []), strict=False):
                self.assertAlmostEqual(ours, expected)

    def test_every_epoch_sees_every_pair_once(self):
        self.train("epochs", "train.epochs=2")
        score = self.deeppipe("score", "--model=epochs", "--src=train.de", "--tgt=train.en").stdout
        tokens = sum(int(line.split("\t")[1]) for line in score.splitlines())
        for epoch in (1, 2):
            steps = [line for line in self.lines("epochs") if line["epoch"] == epoch]
            self.assertEqual(sum(line["target_tokens"] for line in steps), tokens)

    def test_a_run_by_epochs_ends_where_their_steps_do(self):
        # The cosine schedule counts the steps in advance, and the others find the end as they go.
        self.train("counted", "train.epochs=3", "optimizer.schedule=cosine")
        self.train("found", "train.epochs=1")
        self.train("found", "train.epochs=3")
        self.train("found", "train.epochs=3")
        epochs = [[line["epoch"] for line in self.lines(run)] for run in ("counted", "found")]
        self.assertEqual(*epochs)
        self.assertIn("valid_nll", self.lines("found")[-1])

    def test_pairs_too_long_are_counted_in_a_warning(self):
        log = self.train("short", "train.microbatch_tokens=36").stderr
        self.assertRegex(log, r"warning: skipping \d+ training pair\(s\), or [\d.]+%")

    def test_probes_change_no_byte_and_do_not_depend_on_the_layout(self):
        self.train("plain")
        self.train("probed", "train.probe_every=1")
        self.train("resumed", "train.probe_every=1", "train.steps=2", ranks=3)
        self.train("resumed", ranks=2)
        self.assert_same("resumed", "plain")
        probes = self.lines("resumed", "probes.jsonl")
        self.assertEqual(probes, self.lines("probed", "probes.jsonl"))
        self.assertTrue(0 < probes[0]["model_update"] < probes[3]["model_update"])
        norms = probes[0]["encoder"]["grad_norm"] + probes[0]["decoder"]["grad_norm"]
        self.assertEqual(len(norms), 11)
        self.assertTrue(0 < math.hypot(*norms) < self.lines("plain")[0]["grad_norm"])

    def test_an_average_is_the_mean(self):
        self.train("mean", "train.checkpoint_every=1")
        steps = [read_tensors(self.export(f"mean/checkpoints/step-0000000{i}")) for i in (2, 3, 4)]
        for name, (_, values) in read_tensors(self.export("mean", "--average=3")).items():
            for value, *terms in zip(values, *(step[name][1] for step in steps), strict=True):
                self.assertAlmostEqual(value, sum(terms) / 3, delta=1e-7 * abs(value))
        self.assert_refused(["export", "--model=mean", "--out=x", "--average=4"], "3 checkpoint")

    def test_an_import_exports_the_same_files_and_can_be_fine_tuned(self):
        self.train("origin")
        first = self.export("origin").parent
        self.deeppipe("import", "--from=origin.export", "--out=copy")
        second = self.export("copy").parent
        for name in ("model.safetensors", "config.json", "spm.model"):
            self.assertTrue((first / name).read_bytes() == (second / name).read_bytes(), name)
        self.assert_refused(["import", "--from=origin.export", "--out=origin"], "already")

        self.deeppipe(
            "prepare", "--train=valid", "--langs=de-en", "--spm=copy.export/spm.model", "--out=new"
        )
        tune = ["train", "--data=new", "--out=tuned", "train.init_from=copy"]
        self.deeppipe(*tune, "train.steps=0", ranks=2)
        self.assertTrue(read_tensors(self.export("tuned")) == read_tensors(self.export("origin")))
        self.deeppipe(*tune, "train.steps=1")

    def test_an_import_names_the_tensor_that_is_wrong(self):
        self.train("source", "train.steps=0")
        path = self.export("source")
        sound = read_tensors(path)
        name = "decoder.layers.1.ffn.fc1.weight"
        table = "decoder.output_projection.weight"
        cases = [
            ({key: value for key, value in sound.items() if key != name}, name),
            ({**sound, name: ([24, 40], sound[name][1])}, name, "[24, 40]", "[40, 24]"),
            ({**sound, "decoder.layers.6.ffn.fc1.weight": sound[name]}, "decoder.layers.6"),
            ({**sound, table: (sound[table][0], sound[table][1][::-1])}, table, "share_embeddings"),
        ]
        for tensors, *words in cases:
            write_tensors(path, tensors)
            self.assert_refused(["import", "--from=source.export", "--out=never"], *words)
        path.write_bytes(path.read_bytes()[:-1])
        self.assert_refused(["import", "--from=source.export", "--out=never"], "model.safetensors")
        config = path.with_name("config.json")
        config.write_text(config.read_text().replace('"heads"', '"num_heads"'))
        self.assert_refused(["import", "--from=source.export", "--out=never"], '"heads"')
        self.assertFalse((self.folder / "never").exists())

    def test_growth_spreads_the_old_layers_and_keeps_or_renews_the_constants(self):
        def alpha(run):
            return json.loads((self.export(run).parent / "config.json").read_text())[
                "decoder_alpha"
            ]

        shallow = ["model.encoder_layers=2", "model.decoder_layers=2"]
        self.train("fresh", "train.steps=0")
        self.train("small", *shallow)
        self.train("ready", *shallow, "model.norm_encoder_layers=5", "model.norm_decoder_layers=6")
        self.assertAlmostEqual(alpha("small"), 6**0.25)
        self.assertAlmostEqual(alpha("ready"), 18**0.25)
        fresh = read_tensors(self.export("fresh"))
        for origin in ("small", "ready"):
            self.train(f"{origin}-grown", f"train.init_from={origin}", "train.steps=0", ranks=2)
            self.assertAlmostEqual(alpha(f"{origin}-grown"), 18**0.25)
            old, new = (read_tensors(self.export(run)) for run in (origin, f"{origin}-grown"))
            name = "decoder.layers.{}.ffn.fc1.weight".format
            for layer in range(6):
                expected = old[name(layer // 3)] if layer % 3 == 2 else fresh[name(layer)]
                self.assertEqual(new[name(layer)], expected)
        self.assert_refused(self.training("never", "train.init_from=fresh", *shallow), "grow")
