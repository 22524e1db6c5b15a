"""Runs simulate, plan, profile and study as a user would."""

import codecs
import csv
import json
import re
import shlex
import shutil
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from harness import FolderCase

HERE = Path(__file__).resolve().parent
CLUSTER = HERE / "cluster_v1.txtpb"
H100 = HERE.parents[1] / "examples/clusters/h100.txtpb"
TINY = (
    "model.encoder_layers=3 model.decoder_layers=4 model.hidden=16 model.ffn=24 "
    "model.vocab_size=50 train.microbatch_tokens=48 train.microbatches=3"
)
PAPER = (
    "model.encoder_layers=500 model.decoder_layers=500 model.hidden=512 model.ffn=2048 "
    "model.heads=8 model.vocab_size=250000 train.microbatch_tokens=4096"
)


class CommandTest(FolderCase):
    folder_for_each_test = True

    @classmethod
    def fill_folder(cls) -> None:
        shutil.copy(CLUSTER, cls.folder / "cluster")
        shutil.copy(H100, cls.folder / "h100")

    def command(self, line: str, ranks: int = 1, status: int = 0) -> str:
        """Returns standard output, or standard error if the command is to fail."""
        done = self.deeppipe(*line.split(), ranks=ranks, status=status)
        return done.stderr if status else done.stdout

    def json(self, line: str) -> Any:
        return json.loads(self.command(line + " --json"))


class Simulate(CommandTest):
    def test_prints_the_order_and_times_it_again_from_its_file(self) -> None:
        result = self.json("simulate --schedule=1f1b --ranks=2 --microbatches=2 --out=order")
        self.assertEqual((result["makespan"], result["peak_inflight"]), (9, 2))
        self.assertEqual(result["order"][1], [["F", 1, 0], ["BW", 1, 0], ["F", 1, 1], ["BW", 1, 1]])
        self.assertEqual(self.json("simulate --plan=order --costs=2,2,2,1")["makespan"], 20)

    def test_reads_a_plan_of_version_1(self) -> None:
        shutil.copy(HERE / "plan_v1.txtpb", self.folder / "order")
        self.assertEqual(self.json("simulate --plan=order")["makespan"], 9)

    def test_draws_a_picture_and_spares_another_one(self) -> None:
        line = "simulate --schedule=1f1b --ranks=2 --microbatches=2 --trace=step.svg"
        for _ in range(2):
            self.command(line)
        picture = ElementTree.parse(self.folder / "step.svg").getroot()
        strokes = [path.get("d", "").count("M") for path in picture.findall("{*}path")]
        self.assertEqual(strokes, [4, 4])
        self.assertIn("rank 1", picture.itertext())
        (self.folder / "step.svg").write_text("<svg/>")
        self.assertIn("would be lost", self.command(line, status=2))

    def test_refuses_bad_flags(self) -> None:
        for flags, cause in {
            "--costs=1,1,1": "--costs",
            "--costs=1,nan,1,0": "--costs",
            "--costs=0,0,0,1": "--costs",
            "--schedule=zb": "zb_v",
            "--chunks=0": "--chunks",
            "--chunks=2000000000": "too many",
            "--max_inflight=0.5": "least that fits is 1",
            "--schedule=gpipe --max_inflight=4": "8 in flight",
            "--out=missing/order": "folder",
        }.items():
            line = f"simulate --ranks=4 --microbatches=8 {flags}"
            self.assertIn(cause, self.command(line, status=2))


class Plan(CommandTest):
    def test_meets_the_closed_form_on_round_costs(self) -> None:
        line = "plan --cluster=cluster --ranks=2 pipeline.schedule=1f1b pipeline.partition=6,6"
        result = self.json(line)
        self.assertAlmostEqual(result["step_seconds"], (8 + 1) * 6 * 3, places=3)
        self.assertAlmostEqual(result["bubble_parts"]["fill_and_drain"], 1 / 9, places=6)
        self.assertEqual(result["best_split"]["data_parallel"], 2)
        self.assertAlmostEqual(result["best_split"]["step_seconds"], 4 * 12 * 3, places=3)

    def test_replicas_share_the_optimizer_and_pay_for_the_exchange(self) -> None:
        line = f"plan --cluster=h100 {PAPER} pipeline.schedule=1f1b pipeline.recompute=true"
        one = self.json(f"{line} --ranks=8 train.microbatches=2")
        four = self.json(f"{line} --ranks=32 train.microbatches=8 pipeline.data_parallel=4")
        self.assertEqual(len(four["peak_bytes"]), 32)
        ratio = four["memory_parts"][1]["state"] / one["memory_parts"][1]["state"]
        # A replica has all gradients and all weights in bf16, and a quarter of the fp32 weights and
        # moments. Its inbox and its uneven share add a little.
        self.assertAlmostEqual(ratio, (6 + 12 / 4) / (6 + 12), delta=0.01)
        self.assertEqual(one["step_parts"]["replicas"], 0)
        self.assertGreater(four["step_parts"]["replicas"], 0)

    def test_a_device_bound_by_arithmetic_takes_the_time_that_a_count_by_hand_gives(self) -> None:
        rates = "bf16_tflops: 100 memory_gb_per_second: 1e9 launch_microseconds: 1e-6"
        (self.folder / "ideal").write_text(f'device: "cuda" rates {{ {rates} }}')
        for layers, hidden, ffn, pieces in ((40, 1024, 4096, 32000), (7, 4096, 1024, 8000)):
            keys = f"model.decoder_layers={layers} model.hidden={hidden} model.ffn={ffn}"
            keys += f" model.vocab_size={pieces} model.encoder_layers=0 model.heads=16"
            result = self.json(f"plan --cluster=ideal --ranks=1 {keys} train.sequence_tokens=16")
            weights = layers * (4 * hidden + 2 * ffn) * hidden + pieces * hidden
            self.assertAlmostEqual(
                result["step_seconds"] * 100e12 / (6 * weights * 8 * 4096), 1, delta=0.03
            )

    def test_follows_the_model_that_a_run_would_start_from(self) -> None:
        self.command(f"train --data=synthetic --out=old {TINY} train.steps=0")
        keys = "train.init_from=old model.decoder_layers=9"
        log = self.deeppipe(
            "train", "--data=synthetic", "--out=new", *keys.split(), "train.steps=0"
        )
        built = int(re.search(r"(\d+) parameters", log.stderr)[1])
        self.assertEqual(self.json(f"plan --cluster=h100 --ranks=1 {keys}")["parameters"], built)
        self.assertIn("16/24/2", self.command(f"profile --out=here --seconds=0 {keys}"))
        self.assertIn("none", self.command("plan --ranks=1 train.init_from=none", status=2))

    def test_advises_replicas_for_more_ranks_than_layers_and_gives_each_job_a_folder(self) -> None:
        line = "plan --cluster=h100 model.encoder_layers=0 model.decoder_layers=32"
        self.assertIn("pipeline.data_parallel=2", self.command(f"{line} --ranks=64", status=2))
        jobs = ("--ranks=2", "--ranks=2", "--ranks=2 optimizer.lr=0.5", "--ranks=4")
        folders = [re.search(r" RUN=(\S+)", self.command(f"{line} {job}"))[1] for job in jobs]
        self.assertEqual([folders.index(folder) for folder in folders], [0, 0, 2, 3])
        many = f"{line} --ranks=1 pipeline.schedule=gpipe train.microbatches=1024"
        self.assertIn(", 1024 in flight", self.command(f"{many} train.microbatch_tokens=64"))

    # The file's rates were fitted to these speeds, so only the memory is a prediction here.
    def test_the_h100s_file_stays_fitted_and_predicts_the_measured_memory(self) -> None:
        line = f"plan --cluster=h100 --ranks=1 {PAPER} model.vocab_size=8000 train.save=false"
        line += " model.encoder_layers=100 model.decoder_layers=100 pipeline.schedule=1f1b"
        for tokens, measured in ((4096, 54294), (8192, 59308), (16384, 63893)):
            keys = f"train.microbatch_tokens={tokens} train.microbatches={65536 // tokens}"
            result = self.json(f"{line} {keys}")
            self.assertAlmostEqual(result["tokens_per_second"] / measured, 1, delta=0.05)
        self.assertAlmostEqual(result["peak_bytes"][0] / (60.2 * 2**30), 1, delta=0.05)
        self.assertAlmostEqual(result["mfu"], 0.286, delta=0.015)
        self.assertAlmostEqual(result["efficiency"], 1, places=2)

    def test_counts_graphs_and_validation_but_graphs_never_refuse_a_job(self) -> None:
        line = "plan --cluster=h100 --ranks=2 model.decoder_layers=200 pipeline.schedule=1f1b"
        line += " pipeline.partition=106,100 train.microbatches=2 train.microbatch_tokens=256"
        full, bare = self.json(line), self.json(f"{line} train.save=false")
        # On rank 1, 100 layers of 12 kernels a pass have an F, a BW and validation's F.
        self.assertAlmostEqual(full["memory_parts"][1]["graphs"] / (4 * 1200 * 65536), 1, places=2)
        extra = full["memory_parts"][1]["messages"] - bare["memory_parts"][1]["messages"]
        self.assertEqual(extra, 3 * 2 * 256 * 64 * 4)
        self.assertIn("may not all fit", self.command(f"{line} runtime.memory_gib=0.4"))

    def test_goes_by_the_length_of_the_sequences(self) -> None:
        line = f"plan --cluster=h100 --ranks=1 {PAPER} model.encoder_layers=0"
        line += " model.decoder_layers=12 model.vocab_size=8000"
        short, long = self.json(line), self.json(f"{line} train.sequence_tokens=4000")
        self.assertEqual((round(short["target_length"]), long["target_length"]), (17, 4000))
        # Attention dropout rules out the kernels for long sequences.
        untiled = self.json(f"{line} train.sequence_tokens=4000 model.attention_dropout=0.1")
        self.assertGreater(untiled["step_seconds"], 2 * long["step_seconds"])
        self.assertGreater(long["step_seconds"], 1.5 * short["step_seconds"])
        self.assertIn("assumed", self.command(line))
        self.assertIn("does not fit", self.command(f"{line} train.sequence_tokens=5000", status=2))

    def test_splits_a_heavy_head_and_no_rank_has_all_of_its_state(self) -> None:
        model = "model.encoder_layers=2 model.decoder_layers=2 model.vocab_size=250000"
        line = f"plan --cluster=h100 --ranks=8 {PAPER} {model} train.microbatches=64"
        split = self.json(line)
        whole = self.json(f"{line} --ranks=2 pipeline.partition=4,0")
        self.assertEqual(sum(split["head_slices"]), 31)
        self.assertLess(split["step_seconds"], whole["step_seconds"] / 4)
        # Weights, their bf16 copy, gradients and two moments.
        table_state = 250000 * 512 * 18
        self.assertGreater(whole["memory_parts"][1]["state"], table_state)
        self.assertLess(max(part["state"] for part in split["memory_parts"]), table_state)
        keys = " ".join(
            f"pipeline.{key}={','.join(map(str, split[key]))}"
            for key in ("partition", "head_slices")
        )
        self.assertEqual(self.json(f"{line} {keys}")["head_slices"], split["head_slices"])

    def test_suggests_keys_that_give_the_time_that_it_promises(self) -> None:
        shutil.copy(H100, self.folder / "my $cluster's")
        keys = f"--ranks=16 {PAPER} model.encoder_layers=8 model.decoder_layers=8"
        keys += " model.vocab_size=8000 train.microbatches=4 train.steps=1000"
        done = self.deeppipe("plan", "--cluster=my $cluster's", "--json", *keys.split())
        result = json.loads(done.stdout)
        suggestion = result["suggestion"]
        self.assertEqual(suggestion["microbatches"] * suggestion["microbatch_tokens"], 4 * 4096)
        self.assertLess(suggestion["step_seconds"], result["step_seconds"] / 1.5)
        words = shlex.split(suggestion["sbatch"])
        self.assertIn("--nodes=2", words)
        pasted = words[words.index("--gres=gpu:8") + 2 :]
        self.assertTrue((self.folder / words[words.index("--gres=gpu:8") + 1]).is_file())
        again = json.loads(self.deeppipe("plan", "--ranks=16", "--json", *pasted).stdout)
        self.assertEqual(again["step_seconds"], suggestion["step_seconds"])
        self.assertAlmostEqual(result["run"]["device_hours"], 16 * result["step_seconds"] / 3.6)
        self.assertEqual(result["checkpoint_bytes"], 12 * result["parameters"])
        self.assertLess(result["floor_seconds"], result["step_seconds"])

    def test_suggests_no_other_step_than_the_users(self) -> None:
        # One sequence fills half of this micro-batch, and three would fill most of a double one.
        line = (
            f"plan --cluster=h100 --ranks=1 {PAPER} model.encoder_layers=2 model.decoder_layers=2"
        )
        self.assertEqual(self.json(f"{line} train.sequence_tokens=2100")["suggestion"]["keys"], "")
        (self.folder / "text.en").write_text("a dog\ntwo small cats\na house\n")
        self.command("prepare --train=text --langs=en --vocab_size=30 --out=data")
        line = "plan --cluster=h100 --ranks=2 --data=data model.encoder_layers=0 train.epochs=7"
        self.assertIn("one step holds the whole corpus", self.command(line))
        keys = "train.sequence_tokens=200 train.microbatches=1"
        self.assertEqual(self.json(f"{line} {keys}")["run"]["steps"], 7)

    def test_leads_with_the_answer_and_folds_equal_ranks(self) -> None:
        config = HERE.parents[1] / "examples/paper/wmt17.txtpb"
        keys = "model.encoder_layers=8 model.decoder_layers=8 pipeline.partition=2,2,2,2,2,2,2,2"
        text = self.deeppipe(
            "plan", f"--config={config}", "--cluster=h100", "--ranks=8", *keys.split()
        ).stdout
        self.assertRegex(text, r"^answer .* a step takes")
        self.assertIn("32000 pieces", text)
        self.assertEqual(re.findall(r"^(\d\S*) .* in 1 stage", text, re.M), ["0", "1-6", "7"])

    def test_train_names_a_far_faster_split_and_does_not_take_it(self) -> None:
        keys = "--data=synthetic train.steps=1 train.save=false model.vocab_size=50"
        keys += " model.encoder_layers=2 model.decoder_layers=2 train.microbatch_tokens=1024"
        done = self.deeppipe(
            *f"train --out=a {keys} train.microbatches=1 --trace=a.svg".split(), ranks=2
        )
        self.assertRegex(done.stderr, r"faster .*train.microbatch_tokens=\d+ train.microbatches=")
        self.assertIn("1 micro-batches of 1024 tokens", done.stderr)
        self.assertIn(
            "measured, step 1", ElementTree.parse(self.folder / "a.svg").getroot().itertext()
        )
        done = self.deeppipe(*f"train --out=b {keys} train.microbatches=16".split(), ranks=2)
        self.assertNotIn("faster", done.stderr)

    def test_names_the_memory_that_would_fit(self) -> None:
        line = f"plan --cluster=h100 --ranks=4 {PAPER} runtime.memory_gib="
        least = self.command(line + "1", status=2).split("runtime.memory_gib=")[1].split(")")[0]
        self.assertLessEqual(max(self.json(line + least)["peak_bytes"]), float(least) * 2**30)

    def test_refuses_bad_input(self) -> None:
        (self.folder / "empty").write_text("")
        for flags, cause in {
            "--ranks=0": "from 1 to",
            "--ranks=3 pipeline.data_parallel=2": "does not divide",
            f"--ranks=512 {PAPER} train.microbatches=16384": "too many to plan",
            "--ranks=8 --cluster=h100 model.hidden=16384 model.heads=64": "at most 8192",
            "--ranks=2 --cluster=empty": "not a cluster file",
            "--ranks=2 --cluster=cluster --out=cluster": "would overwrite",
        }.items():
            self.assertIn(cause, self.command(f"plan {flags}", status=2))

    def test_every_schedule_and_a_written_plan_end_with_one_ranks_bytes(self) -> None:
        def train(name: str, ranks: int, more: str) -> bytes:
            keys = f"{TINY} train.steps=2 runtime.poison_slots=true {more}"
            self.command(f"train --data=synthetic --out={name} {keys}", ranks)
            self.command(f"export --model={name} --out={name}/export")
            return (self.folder / name / "export/model.safetensors").read_bytes()

        # Rank 1 holds both ends and the middle, and splits only some backward passes.
        stages = "".join(f"stages {{ rank: {rank} }}" for rank in (1, 0, 1))
        lists = ["F10 F11 F12 B10 B11 W10 W11 BW12"]
        lists += ["F00 F01 F20 B20 F02 W20 F21 BW21 BW00 F22 BW22 B01 B02 W01 W02"]
        action = "actions {{ kind: {} stage: {} microbatch: {} }}".format
        for words in lists:
            stages += f"ranks {{ {' '.join(action(w[:-2], *w[-2:]) for w in words.split())} }}"
        (self.folder / "written").write_text(stages)
        self.command(f"profile --out=measured --seconds=0 {TINY}", ranks=2)
        self.assertIn("measured: true", (self.folder / "measured").read_text())

        expected = train("alone", 1, "")
        layouts = [f"pipeline.schedule={name}" for name in ("gpipe", "1f1b", "interleaved")]
        layouts += ["pipeline.schedule=zero_bubble pipeline.chunks=3", "pipeline.schedule=zb_v"]
        layouts += ["pipeline.plan=written", "--cluster=measured --trace=trace"]
        for number, layout in enumerate(layouts):
            self.assertEqual(train(f"run{number}", 2, layout), expected, layout)

        events = json.loads((self.folder / "trace").read_text())["traceEvents"]
        names = [event["args"]["name"] for event in events if event["name"] == "process_name"]
        self.assertEqual(names, ["measured, step 2", "predicted"])
        starts = {event["id"]: event["ts"] for event in events if event["ph"] == "s"}
        ends = {event["id"]: event["ts"] for event in events if event["ph"] == "f"}
        self.assertTrue(starts and all(starts[key] < ends[key] for key in starts))


class Study(CommandTest):
    def study(self, text: str, flags: str = "", ranks: int = 1) -> list[dict[str, str]]:
        (self.folder / "study").write_text(text)
        self.command(f"study --config=study --out=out {flags}", ranks)
        with (self.folder / "out/results.csv").open(newline="") as file:
            return list(csv.DictReader(file))

    def test_holds_what_it_is_told_and_records_what_cannot_run(self) -> None:
        sweeps = [
            "hold: 'parameters' depth: [12, 200]",
            "hold: 'layers_per_rank' layers_per_rank: 8 depth: [12, 64]",
            "hold: 'memory' memory_gib: 0.17 depth: [12, 400]",
            "hold: 'memory' memory_gib: 0.001",
            "ranks: 20",
        ]
        base = "base { pipeline { schedule: '1f1b' } train { microbatch_tokens: 256 } }"
        rows = self.study(base + "".join(f"sweeps {{ cluster: 'h100' {s} }}" for s in sweeps))
        self.assertAlmostEqual(int(rows[0]["parameters"]) / int(rows[1]["parameters"]), 1, 1)
        self.assertGreater(int(rows[0]["hidden"]), 3 * int(rows[1]["hidden"]))
        self.assertEqual([row["ranks"] for row in rows[2:5]], ["2", "8", "1"])
        self.assertGreater(int(rows[5]["ranks"]), 1)
        self.assertLessEqual(int(rows[5]["peak_bytes"]), 0.17 * 2**30)
        self.assertEqual([row["source"] for row in rows[6:]], ["does not fit", "refused"])

    def test_a_model_of_another_width_keeps_its_groups_of_heads_and_its_ratio(self) -> None:
        model = "block: 'llama' encoder_layers: 0 hidden: 2048 ffn: 7680 heads: 32 kv_heads: 8"
        sweeps = [
            "hold: 'parameters' parameters: 1000000000 depth: [16, 64, 250, 1000]",
            "width: 640",
        ]
        text = "".join(f"sweeps {{ cluster: 'h100' {sweep} }}" for sweep in sweeps)
        rows = self.study(f"base {{ model {{ {model} }} }} {text}")
        self.assertEqual(len(rows), 5)
        for row in rows:
            self.assertEqual(int(row["heads"]), 4 * int(row["kv_heads"]))
            self.assertAlmostEqual(int(row["ffn"]) / int(row["hidden"]), 3.75, delta=0.3)
        for row in rows[:4]:
            self.assertAlmostEqual(int(row["parameters"]) / 1e9, 1, delta=0.01)

    def test_narrow_models_of_equal_size_keep_their_ratio_under_any_scheme(self) -> None:
        model = "block: 'llama' encoder_layers: 0 hidden: 32 ffn: 88 heads: 1 vocab_size: 2000"
        sweep = "hold: 'parameters' depth: [6, 12, 50, 90, 130, 200] norm: ['keel', 'mhc']"
        rows = self.study(f"base {{ model {{ {model} }} }} sweeps {{ cluster: 'h100' {sweep} }}")
        for row in rows:
            self.assertAlmostEqual(int(row["ffn"]) / int(row["hidden"]) / 2.75, 1, delta=0.08)
            # The narrowest is 24 wide, where the next width has 16% more.
            self.assertAlmostEqual(int(row["parameters"]) / 2.6e6, 1, delta=0.06)

    def test_heads_keep_their_width_where_the_ratio_can_make_up_the_size(self) -> None:
        model = "block: 'llama' encoder_layers: 0 hidden: 2048 ffn: 5632 heads: 32"
        sweep = "hold: 'parameters' parameters: 1200000000 depth: [100, 1000]"
        for row in self.study(
            f"base {{ model {{ {model} }} }} sweeps {{ cluster: 'h100' {sweep} }}"
        ):
            self.assertEqual(int(row["hidden"]), 64 * int(row["heads"]))
            self.assertAlmostEqual(int(row["parameters"]) / 1.2e9, 1, delta=0.03)

    def test_defaults_follow_a_key_that_is_varied(self) -> None:
        sizes = "vary { key: 'train.assumed_vocab_size' values: ['1000', '3000'] }"
        threads = "vary { key: 'runtime.threads' values: '0' }"
        rows = self.study(f"sweeps {{ cluster: 'h100' depth: 4 {sizes} {threads} }}")
        self.assertEqual(int(rows[1]["parameters"]) - int(rows[0]["parameters"]), 2000 * 64)
        self.assertIn("threads: 1", (self.folder / "out" / rows[0]["config"]).read_text())

    def test_hours_on_a_cluster_are_split_and_depth_is_on_the_axis(self) -> None:
        sweep = "depth: [8, 16] devices: [2, 4] "
        sweep += "vary { key: 'pipeline.recompute' values: ['false', 'true'] }"
        rows = self.study(f"base {{ train {{ steps: 900 }} }} sweeps {{ cluster: 'h100' {sweep} }}")
        for row in rows:
            work, again, idle, total = (
                float(row[f"{part}_hours"])
                for part in ("arithmetic", "recompute", "bubble", "device")
            )
            self.assertAlmostEqual(
                total * 4 / int(row["devices"]) / float(row["step_seconds"]), 1, 4
            )
            self.assertAlmostEqual(idle / (work + again + idle), float(row["bubble"]), 4)
            self.assertLess(work + again + idle, total)
            self.assertEqual(again > work / 10, row["recompute"] == "true")
        self.assertIn(">layers<", (self.folder / "out/sweep1.svg").read_text())

    def test_sweeps_chunks_sizes_and_plan_files_and_says_what_each_used(self) -> None:
        self.command("simulate --schedule=gpipe --ranks=2 --microbatches=8 --out=mine.txtpb")
        sweeps = [
            "ranks: 2 schedule: ['1f1b', 'mine.txtpb'] microbatch_tokens: [256, 512]",
            "ranks: [2, 4] replicas: 2 schedule: 'interleaved' chunks: [2, 3]",
            "ranks: 2 schedule: ['gpipe', '1f1b'] depth: 400 hold: 'memory' memory_gib: 0.6",
            "devices: [2, 4] best_split: true",
        ]
        base = "base { runtime { cuda_graphs: false } train { microbatch_tokens: 256 } }"
        rows = self.study(base + "".join(f"sweeps {{ cluster: 'h100' {s} }}" for s in sweeps))

        def column(name: str, first: int, end: int) -> list[str]:
            return [row[name] for row in rows[first:end]]

        self.assertEqual({row["source"] for row in rows}, {"simulated"})
        self.assertEqual(column("schedule", 0, 2), ["1f1b", "mine.txtpb"])
        self.assertEqual(column("microbatch_tokens", 0, 4), ["256", "256", "512", "512"])
        self.assertEqual(column("chunks", 4, 8), ["2", "3", "2", "3"])
        self.assertEqual(column("devices", 4, 8), ["4", "4", "8", "8"])
        self.assertEqual(column("recompute", 8, 10), ["true", "false"])
        self.assertEqual(column("devices", 10, 12), ["2", "4"])
        self.assertNotEqual(rows[11]["replicas"], "1")
        for row in rows:
            parts = sum(
                float(row[key]) for key in ("fill_and_drain", "imbalance", "links", "jitter")
            )
            self.assertAlmostEqual(parts, float(row["bubble"]), places=4)
            self.assertTrue(row["limit"])
        plots = [(self.folder / f"out/sweep{n}.svg").read_text() for n in (1, 2, 3)]
        self.assertIn(">devices<", plots[1])
        colours = [re.search(r'stroke="(#\w+)"/>\n<text[^>]*>1f1b<', plots[n]) for n in (0, 2)]
        self.assertEqual(colours[0][1], colours[1][1])
        self.assertEqual((self.folder / "out/report.html").read_text().count(", fastest"), 6)

    def test_resumes_from_its_parts_and_keeps_names_as_text(self) -> None:
        name = '=cmd|"<script>x</script>",&'
        text = f"name: '{name}' sweeps {{ name: '{name}' cluster: 'cluster' depth: [4, 8] }}"
        rows = self.study(text, "--part=1/2")
        self.assertEqual([row["source"] for row in rows], ["pending", "simulated"])
        shutil.copy(HERE / "point_v1.txtpb", next((self.folder / "out/points").iterdir()))
        rows = self.study(text)
        self.assertEqual([row["step_seconds"] for row in rows], ["96", "123"])
        shutil.rmtree(self.folder / "out/points")
        self.assertNotEqual(self.study(text)[1]["step_seconds"], "123")
        self.assertEqual((rows[0]["sweep"], rows[0]["cluster"]), ("'" + name, "'=two <cores>"))
        page = (self.folder / "out/report.html").read_text()
        self.assertNotRegex(page, "<script|<cores|src=|href=")
        self.assertIn(name, ElementTree.parse(self.folder / "out/sweep1.svg").getroot().itertext())

    def test_keeps_edits_to_its_report_and_writes_deleted_files_again(self) -> None:
        text, out = "sweeps { cluster: 'cluster' depth: 4 }", self.folder / "out"

        def files() -> dict[str, bytes]:
            return {path.name: path.read_bytes() for path in out.iterdir() if path.is_file()}

        self.study(text)
        expected = files()
        for name in ("results.csv", "report.html", "sweep1.svg"):
            (out / name).unlink()
            self.study(text)
            self.assertEqual(files(), expected)
            for number in (1, 2):
                edited = codecs.BOM_UTF8 + expected[name] + b"my note %d" % number
                (out / name).write_bytes(edited)
                expected[name.replace(".", f".kept{number}.")] = edited
                self.study(text)
                self.assertEqual(files(), expected)
        (out / "sweep2.svg").write_text("mine")
        (self.folder / "study").write_text(text * 2)
        self.assertIn("sweep2.svg", self.command("study --config=study --out=out", status=2))
        self.assertEqual(files(), expected | {"sweep2.svg": b"mine"})

    def test_replaces_a_stored_report_and_keeps_one_without_checksums(self) -> None:
        text, out = "sweeps { cluster: 'cluster' depth: 4 }", self.folder / "out"
        shutil.copytree(HERE / "report_v1", out)
        self.assertEqual([row["depth"] for row in self.study(text)], ["4"])
        self.assertEqual(list(out.glob("*.kept*")), [])
        (out / "checksums.json").unlink()
        edited = (out / "results.csv").read_text() + "my note\n"
        (out / "results.csv").write_text(edited)
        self.assertEqual([row["depth"] for row in self.study(text)], ["4"])
        self.assertEqual((out / "results.kept1.csv").read_text(), edited)

    def test_runs_the_points_that_its_ranks_can_hold(self) -> None:
        model = "model { hidden: 16 ffn: 16 vocab_size: 50 }"
        text = f"base {{ {model} }} steps: 1 profile_seconds: 0 sweeps {{ depth: 4 ranks: [2, 4] }}"
        rows = self.study(text, ranks=2)
        self.assertEqual([row["source"] for row in rows], ["simulated", "measured", "simulated"])
        self.assertGreater(float(rows[1]["tokens_per_second"]), 0)
        self.assertEqual(rows[1]["least_step_seconds"], rows[1]["step_seconds"])
