"""Studies that train: their losses are `train`'s, at the best rate, whatever interrupts them."""

import csv
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

from documents import LLAMA, DocumentCase, toy_answers
from harness import Case, command, wait_until

HERE = Path(__file__).resolve().parent
EXAMPLES = HERE.parents[1] / "examples"
BASE = f"data: 'data' base {{ {LLAMA} }}"


class Studies:
    def study(self, out, sweep, *flags, head=BASE, **options):
        (self.folder / f"{out}.txtpb").write_text(f"{head} sweeps {{ train: true {sweep} }}")
        self.log = self.deeppipe(*self.studying(out), *flags, **options).stderr
        with (self.folder / out / "results.csv").open(newline="") as file:
            return list(csv.DictReader(file))

    def studying(self, out):
        return "study", f"--config={out}.txtpb", f"--out={out}"

    def trained(self):
        return self.log.count(": validation loss")

    def plot(self, out):
        return set(ElementTree.parse(self.folder / out / "sweep1.svg").getroot().itertext())


class LanguageModelTest(DocumentCase, Studies):
    def test_a_point_has_the_losses_of_train_and_evaluate_on_any_layout_and_keeps_its_config(self):
        shutil.copy(EXAMPLES / "clusters/h100.txtpb", self.folder / "h100")
        sweep = "cluster: 'h100' norm: 'mhc' ranks: 4 schedule: 'gpipe' lr: 0.01 seed: 7"
        (priced,) = self.study("priced", sweep + " measure: false")
        simulated, row = self.study("one", sweep + " skipped_spans: 2")
        self.assertEqual(priced["device_hours"], simulated["device_hours"])
        self.assertIn('"gpipe"', (self.folder / "one" / row["config"]).read_text())
        self.assertEqual("fewer devices" in row["note"], int(row["devices"]) < 4)
        self.train("alone", "model.norm=mhc", "optimizer.lr=0.01", "train.seed=7")
        self.deeppipe("train", f"--config=one/{row['config']}", "--data=data", "--out=again")
        for run in ("alone", "again"):
            self.assertEqual(float(row["valid_nll"]), self.lines(run)[-1]["valid_nll"])
        self.assertEqual((row["norm"], row["lr"], row["seed"]), ("mhc", "0.01", "7"))
        skipped = self.evaluate("alone", "data", "--skip_layers=2-3")["valid_nll"]
        self.assertRegex(row["valid_nll_without_layers"], rf"^\[0-1:\S+ 2-3:{skipped:.6g}]$")
        flops = float(row["flops_per_token"])
        self.assertAlmostEqual(flops / float(simulated["flops_per_token"]), 1, delta=1e-5)
        self.assertAlmostEqual(flops / int(row["parameters"]) / 6, 1.3, delta=0.4)
        hours = 4 * 4 * float(simulated["step_seconds"]) / 3600
        self.assertAlmostEqual(float(simulated["device_hours"]) / hours, 1, delta=1e-4)
        self.assertEqual((simulated["valid_nll"], simulated["devices"]), ("", "4"))
        self.assertFalse(list((self.folder / "one").rglob("shard-*")))
        titles = {"Simulated GPU-hours for one run", "Loss added by a skip, 5 layers"}
        self.assertLessEqual(titles | {"arithmetic of the run, FLOP"}, self.plot("one"))

    def test_rates_go_beyond_an_edge_and_deeper_models_take_the_best_of_the_seeds_mean(self):
        sweep = "depth: [1, 2] tune_depth: 1 lr: [0.0001, 0.001] seed: [1, 2] skipped_spans: 0"
        self.assertEqual(self.study("edge", sweep, "--part=1/6")[0]["source"], "pending")
        self.assertEqual(self.trained(), 1)
        rows = self.study("edge", sweep)
        sums = {}
        for row in rows[:-2]:
            sums[float(row["lr"])] = sums.get(float(row["lr"]), 0) + float(
                row["valid_nll"] or "inf"
            )
        best = min(sums, key=sums.get)
        self.assertTrue(0.001 < best < max(sums), sums)
        self.assertEqual({float(row["lr"]) for row in rows if row["best_lr"] == "true"}, {best})
        self.assertEqual(
            [(row["depth"], row["seed"]) for row in rows[-2:]], [("2", "1"), ("2", "2")]
        )
        self.assertNotIn("at the edge", (self.folder / "edge/report.html").read_text())
        self.assertEqual(len(self.study("edge", sweep + " extra_rates: 0")), 6)
        self.assertIn("at the edge", (self.folder / "edge/report.html").read_text())

    def test_a_killed_study_goes_on_from_a_checkpoint_to_the_same_losses(self):
        sweep = "base { train { steps: 60 checkpoint_every: 5 } } seed: [1, 2] skipped_spans: 0"
        whole = self.study("whole", sweep)
        shutil.copy(self.folder / "whole.txtpb", self.folder / "killed.txtpb")
        (mine := self.folder / "killed/runs/notes.txt").parent.mkdir(parents=True)
        mine.write_text("mine")
        with subprocess.Popen(command(self.studying("killed"), 1), cwd=self.folder) as job:
            wait_until(lambda: list(mine.parent.glob("*/run/checkpoints/step*")), "a checkpoint")
            job.kill()
        rows = self.study("killed", sweep)
        for key in ("valid_nll", "tokens"):
            self.assertEqual([row[key] for row in rows], [row[key] for row in whole])
        self.assertEqual(mine.read_text(), "mine")

    def test_a_trial_is_reused_only_while_its_inputs_stay_the_same(self):
        def trained(sweep="", head=BASE, data="own"):
            self.rows = self.study(
                "reuse", f"skipped_spans: 0 {sweep}", f"--data={data}", head=head
            )
            return self.trained()

        self.prepare_records("own", toy_answers(30, 1), toy_answers(5, 2))
        self.assertEqual([trained(), trained("name: 'renamed' seed: 1")], [1, 0])
        shutil.copy(HERE / "trial_v1.txtpb", next((self.folder / "reuse/trials").iterdir()))
        self.assertEqual((trained(), self.rows[0]["valid_nll"]), (0, "1.25"))
        self.assertEqual(trained(head=BASE + " keep_models: true"), 1)
        self.assertTrue(list((self.folder / "reuse").rglob("shard-*")))
        for train, valid in ((1, 3), (4, 3)):
            shutil.rmtree(self.folder / "own")
            self.prepare_records("own", toy_answers(30, train), toy_answers(5, valid))
            self.assertEqual(trained(), 1)
        self.assertEqual(
            trained("vary { key: 'train.data_weights' values: ['1,2', '2,1'] }", data="own,data"), 2
        )
        weights = "base { train { data_weights: [2, 1] } }"
        head = BASE.replace("steps: 4", "steps: 4 data_weights: [1, 5]")
        self.assertEqual(trained(weights, head, data="own,data"), 0)
        for steps in (1, 2):
            self.train("start", f"train.steps={steps}")
            self.assertEqual(trained("base { train { init_from: 'start' } } depth: 7"), 1)

    def test_a_run_that_diverges_is_a_result_and_names_stay_text(self):
        name = "=<script>x</script>"
        keys = "vary { key: 'optimizer.weight_decay' values: ['0', '1e30'] }"
        sweep = f"name: '{name}' base {{ train {{ steps: 9 save: false }} }} {keys}"
        rows = self.study("wild", sweep)
        self.assertEqual([row["source"] for row in rows], ["measured", "diverged"])
        self.assertEqual((rows[1]["sweep"], rows[1]["valid_nll"]), ("'" + name, ""))
        self.assertLessEqual({name, "optimizer.weight_decay=1e30"}, self.plot("wild"))
        self.assertNotRegex(
            (self.folder / "wild/report.html").read_text(), '<script|[ ,"]-?(nan|inf)'
        )

    def test_what_would_be_ignored_or_cannot_be_judged_is_refused_before_anything_runs(self):
        self.prepare_records("unjudged", toy_answers(9, 1))
        for sweep, word, *flags in (
            ("lr: 0.1", "train: true"),
            ("train: true", "prepared corpus", "--data=synthetic"),
            ("train: true", "--valid", "--data=unjudged"),
            ("train: true base { train { validate_every: 0 } }", "validate_every"),
            ("train: true depth: 9 tune_depth: 4", "tune_depth"),
            ("train: true seed: [1, 1]", "twice"),
            ("train: true devices: 2 best_split: true", "cluster"),
            ("norm: 'layer'", "model.norm"),
            ("vary { key: 'optimizer.rate' values: '1' }", "optimizer.rate"),
            ("vary { key: 'train.seed' values: '1' }", "`seed`"),
            ("hold: 'parameters' vary { key: 'model.heads' values: '2' }", "already"),
            ("width: 32 vary { key: 'model.hidden' values: '8' }", "already"),
        ):
            (self.folder / "wrong.txtpb").write_text(f"{BASE} sweeps {{ {sweep} }}")
            self.assert_refused([*self.studying("wrong"), *flags], word)
        self.assertFalse((self.folder / "wrong").exists())

    def test_the_answers_of_the_task_of_hops_are_all_that_counts(self):
        script = [
            sys.executable,
            EXAMPLES / "recipes/hops.py",
            "hops",
            "--documents=50",
            "--names=12",
        ]
        flags = subprocess.check_output(script, cwd=self.folder, text=True).split()
        self.deeppipe("prepare", *flags, "--out=hops.data")
        self.train("hopped", "--data=hops.data", "train.steps=1")
        self.assertEqual(self.lines("hopped")[-1]["valid_tokens"], 12 * 1000)
        words = memoryview((self.folder / "hops/train.bin").read_bytes()[1024:]).cast("I")
        tokens = [word & 0xFFFF for word in words[:60]]
        following = dict(zip(tokens[:24:2], tokens[1:24:2], strict=True))
        for hops, name, answer in zip(tokens[24::3], tokens[25::3], tokens[26::3], strict=True):
            path = [name]
            for _ in range(hops):
                path.append(following[path[-1]])
            self.assertEqual(path[-1], answer)


class ShippedTest(Case, Studies):
    def test_a_translator_has_its_source_gain(self):
        (row,) = self.study(
            "pairs", "skipped_spans: 0", head=f"data: 'data' base {{ {self.config} }}"
        )
        self.train("alone")
        self.assertEqual(float(row["source_gain"]), self.lines("alone")[-1]["source_gain"])
        self.assertIn("Source gain, nats", self.plot("pairs"))

    def test_every_study_of_quality_is_accepted(self):
        lines = ("--train=train.txt", "--valid=valid.txt", "--vocab_size=300")
        for side in ("train", "valid"):
            shutil.copy(self.folder / f"{side}.en", self.folder / f"{side}.txt")
        self.deeppipe("prepare", "--documents", *lines, "--out=text")
        files = [EXAMPLES / "studies/first.txtpb", *EXAMPLES.glob("studies/quality/*.txtpb")]
        for file in files:
            data = "text" if "encoder_layers: 0" in file.read_text() else "data"
            flags = (f"--config={file}", f"--data={data}", f"--out={file.stem}")
            self.deeppipe("study", *flags, "--part=9999/10000")
            self.assertIn("pending", (self.folder / file.stem / "results.csv").read_text())
        for file in EXAMPLES.glob("studies/paper_*.txtpb"):
            self.deeppipe("study", f"--config={file}", f"--out={file.stem}", "--part=0/10000")
            self.assertIn("simulated", (self.folder / file.stem / "results.csv").read_text())
