"""A window flows through the pipeline in slices."""

import json
import math
import random

from documents import DocumentCase
from harness import NORMS, read_tensors
from layouts import CHUNKS, SEED, draw_layout, draw_slices

LAYERS = 5
DEEPNET = ["model.block=deepnet", "model.kv_heads=4"]
DROPOUT = ["model.dropout=0.1", "model.attention_dropout=0.1"]
SLICED = ["train.microbatch_tokens=22", "train.microbatches=15"]


class SlicesTest(DocumentCase):
    def assert_follows(self, run, whole):
        for ours, theirs in zip(self.lines(run), self.lines(whole), strict=True):
            self.assertEqual(ours["target_tokens"], theirs["target_tokens"])
            for key in {"loss", "valid_nll"} & theirs.keys():
                self.assertAlmostEqual(ours[key], theirs[key], delta=1e-5, msg=key)

    def test_they_give_the_loss_and_the_raw_gradients_of_whole_windows(self):
        models = [
            (110, ["model.qk_norm=true"]),
            (110, [*DEEPNET, *DROPOUT, "model.activation=gelu"]),
            (420, ["model.norm=pre_ln", "model.dropout=0.1"]),
            (420, ["model.kv_heads=4", "model.hidden=64", "pipeline.recompute=true"]),
        ]
        for number, (window, keys) in enumerate(models):
            runs = {}
            for slices in (1, 2, 10):
                run = f"run{number}-{slices}"
                step = [f"train.sequence_tokens={window}", f"train.microbatches={3 * slices}"]
                step += [f"train.microbatch_tokens={window // slices}", "train.steps=1"]
                self.train(
                    run, *keys, *step, f"--gradients={run}.st", ranks=2 if slices == 2 else 1
                )
                runs[run] = read_tensors(self.folder / f"{run}.st")
            whole = runs.pop(f"run{number}-1")
            for run, gradients in runs.items():
                self.assert_follows(run, f"run{number}-1")
                for name, (_, expected) in whole.items():
                    # A key's bias has no gradient but rounding errors.
                    limit = 1e-8 if "k_proj.bias" in name else 1e-5 * math.hypot(*expected)
                    self.assertLessEqual(
                        math.dist(gradients[name][1], expected), limit, (run, name)
                    )

    def test_they_follow_whole_windows_through_the_short_steps_of_an_epochs_end(self):
        keys = [
            "train.epochs=1",
            "optimizer.lr=0",
            "train.sequence_tokens=480",
            "train.probe_every=1",
        ]
        self.train("whole", *keys, "train.microbatch_tokens=480", "train.microbatches=4")
        sliced = [
            "train.microbatch_tokens=60",
            "train.microbatches=32",
            "runtime.poison_slots=true",
        ]
        self.train("sliced", *keys, *sliced, "pipeline.data_parallel=2", ranks=4)
        self.assertIn(self.lines("whole")[-1]["target_tokens"] % 480, range(1, 420))
        self.assert_follows("sliced", "whole")
        ours, theirs = (
            self.lines(run, "probes.jsonl")[0]["decoder"] for run in ("sliced", "whole")
        )
        self.assertLess(math.dist(ours["attention_entropy"], theirs["attention_entropy"]), 1e-4)

    def test_drawn_slices_layouts_and_resumes_give_the_bytes_of_one_pipeline_rank(self):
        draw = random.Random(SEED)
        for number, schedule in enumerate(CHUNKS):
            replicas = 2 if number < 2 else 1
            keys = [
                *draw_slices(draw, draw.choice([24, 110, 420]), draw.randint(replicas, 3)),
                *draw.choice([[], DEEPNET, DROPOUT, ["model.kv_heads=1", "model.qk_norm=true"]]),
                f"model.norm={draw.choice(NORMS)}",
                f"train.precision={('fp32', 'bf16')[number % 2]}",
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

    def test_they_keep_their_bits_under_a_split_head_and_from_a_plan_file(self):
        keys = ["--data=synthetic", "model.vocab_size=17000", "train.steps=2", *SLICED]
        self.train("head", *keys)
        layout = draw_layout(random.Random(SEED), "zero_bubble", 3, LAYERS, slices=3)
        self.train("split", *keys, *layout, "pipeline.recompute=false", ranks=3)
        self.assert_same("split", "head")
        order = ["--ranks=2", "--microbatches=15", "--slices=5", "--attention=0.5", "--out=order"]
        self.assertIn("F2.4", self.deeppipe("simulate", *order, "--chunks=1").stdout)
        self.train("filed", *keys, "pipeline.plan=order", "--trace=filed.json", ranks=2)
        self.assert_same("filed", "head")
        self.assertIn('"F 2.4"', (self.folder / "filed.json").read_text())
        whole = self.training("refused", "train.microbatches=15", "pipeline.plan=order")
        self.assert_refused(whole, "windows of 5 slice(s)", ranks=2)

    def test_a_model_that_trained_on_them_scores_either_way_and_generates(self):
        self.train("scored", *SLICED)
        score = ["score", "--model=scored", "--tgt=valid.jsonl"]
        in_slices = self.deeppipe(*score, "train.microbatch_tokens=22").stdout
        self.assertEqual(
            self.deeppipe(*score, "train.microbatch_tokens=22", ranks=3).stdout, in_slices
        )
        for output in (in_slices, self.deeppipe(*score).stdout):
            rows = [line.split("\t") for line in output.splitlines()]
            nll = -sum(float(row[0]) for row in rows) / sum(int(row[1]) for row in rows)
            self.assertAlmostEqual(nll, self.lines("scored")[-1]["valid_nll"], places=5)
        text = self.deeppipe("generate", "--model=scored", "--prompt=def", "--max_tokens=40").stdout
        self.assertTrue(text.startswith("def"))

    def test_a_resume_may_begin_them_and_keeps_their_size_under_a_new_window(self):
        self.train("resumed", "train.steps=1")
        self.train("resumed", "train.steps=2", *SLICED)
        log = self.train(
            "resumed", "train.steps=3", "train.sequence_tokens=330", "train.microbatches=15"
        ).stderr
        self.assertIn("1 window(s) of 330 tokens, in 15 slices of 22", log)

    def test_plan_and_train_suggest_them_for_a_long_window(self):
        keys = [
            "--data=synthetic",
            "model.decoder_layers=24",
            "model.vocab_size=50",
            "train.microbatches=1",
        ]
        keys += ["train.sequence_tokens=2048", "train.microbatch_tokens=2048"]
        (self.folder / "cluster.txtpb").write_text('device: "cpu" devices_per_host: 2')
        plan = [
            "plan",
            "--config=config.txtpb",
            "--cluster=cluster.txtpb",
            "--ranks=2",
            "--json",
            *keys[1:],
        ]
        whole = json.loads(self.deeppipe(*plan).stdout)
        suggested = whole["suggestion"]
        self.assertEqual(suggested["microbatch_tokens"] * suggested["microbatches"], 2048)
        self.assertLess(suggested["step_seconds"], whole["step_seconds"] / 1.5)
        sliced = json.loads(self.deeppipe(*plan, *suggested["keys"].split()).stdout)
        self.assertEqual(sliced["slices"], suggested["microbatches"])
        self.assertEqual(sliced["step_seconds"], suggested["step_seconds"])
        log = self.train("advised", *keys, "train.steps=0", ranks=2).stderr
        self.assertRegex(
            log, r"faster .* train.microbatch_tokens=(256|512) train.microbatches=[48] "
        )

    def test_what_cannot_be_sliced_is_refused_with_its_cure(self):
        translator = ["--data=synthetic", "model.encoder_layers=2"]
        for keys, words in [
            (
                ["train.microbatch_tokens=22", "train.microbatches=8"],
                ["inside a window", "such as 10"],
            ),
            (["train.microbatch_tokens=20"], ["divisor", "such as 22"]),
            ([*SLICED, *translator], ["encoder", "train.microbatch_tokens=110"]),
            ([*SLICED, "model.encoder_layers=2", "model.decoder_layers=0"], ["encoder"]),
        ]:
            with self.subTest(keys):
                self.assert_refused(self.training("refused", *keys), *words)
