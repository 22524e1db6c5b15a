"""Trains through the CUDA back end and the NCCL transport, on the SIMT shim and the doubles."""

import dataclasses
import functools
import math
import os
import random
import tempfile
import unittest
from collections.abc import Sequence
from pathlib import Path

from documents import llmc, random_documents
from harness import run_deeppipe
from layouts import CHUNKS, SEED, draw_layout, draw_slices
from on_doubles import FOLDER, Run, launch

# The rate changes at every step, and 40 rows hold several sentences of one and of two tiles.
KEYS = """model.encoder_layers=3 model.decoder_layers=3 model.hidden=16 model.ffn=24 model.heads=2
    model.vocab_size=37 model.attention_dropout=0.1 train.microbatch_tokens=40 train.microbatches=3
    train.steps=3 train.save=false train.precision=fp32 optimizer.warmup_steps=3 optimizer.lr=0.03
    optimizer.eps=0.01 optimizer.clip_norm=0.5 runtime.device=cuda runtime.poison_slots=true
    runtime.timeout_seconds=60"""
INTERLEAVED = "pipeline.schedule=interleaved pipeline.chunks=2"
BRIEF = "model.encoder_layers=2 model.decoder_layers=1 train.steps=1 pipeline.schedule=1f1b"


def attempt(settings: Sequence[str], keys: str, gradients: bool = False) -> Run:
    folder = Path(tempfile.mkdtemp(dir=FOLDER.name))
    flags = ["--data=synthetic", f"--out={folder}"]
    if gradients:
        flags.append(f"--gradients={folder}/gradients")
    return launch(settings, ["train", *flags, *KEYS.split(), *keys.split()], folder)


@functools.cache
def train(ranks: int, keys: str, gradients: bool = True) -> Run:
    run = attempt([""] * ranks, keys, gradients)
    assert run.status == 0, run.log
    return run


@functools.cache
def llama_on_documents() -> str:
    folder = Path(tempfile.mkdtemp(dir=FOLDER.name))
    (folder / "a.bin").write_bytes(llmc(random_documents([150, 3, 20, 60, 31], 37)))
    flags = [f"--train={folder}/a.bin", "--vocab_size=37", "--eos=2", f"--out={folder}/data"]
    run_deeppipe(["prepare", "--tokens", *flags])
    return f"--data={folder}/data model.block=llama model.encoder_layers=0 model.decoder_layers=2"


class Answers(unittest.TestCase):
    def assert_follows(self, run: Run, reference: Run) -> None:
        for name in ("loss", "grad_norm"):
            for ours, theirs in zip(run.metric(name), reference.metric(name), strict=True):
                self.assertAlmostEqual(ours / theirs, 1, delta=1e-4, msg=name)
        gradients = run.gradients()
        for name, expected in reference.gradients().items():
            # A key's bias has no gradient but rounding errors.
            limit = 1e-7 if "k_proj.bias" in name else 1e-4 * math.hypot(*expected)
            self.assertLessEqual(math.dist(gradients[name], expected), limit, name)

    def test_three_interleaved_ranks_follow_the_cpu(self) -> None:
        self.assert_follows(train(3, INTERLEAVED), train(1, "runtime.device=cpu"))

    def test_other_models_follow_the_cpu(self) -> None:
        for model in (
            "model.norm=pre_ln model.activation=gelu model.hidden=15 model.heads=3 model.ffn=7",
            "model.norm=rezero model.encoder_layers=0 model.share_embeddings=false",
            "model.decoder_layers=0",
        ):
            keys = f"{BRIEF} train.steps=2 {model}"
            with self.subTest(model):
                self.assert_follows(train(1, keys), train(1, f"{keys} runtime.device=cpu"))

    def test_the_layout_changes_no_bit_in_fp32(self) -> None:
        self.assertEqual(train(3, INTERLEAVED).bits(), train(1, "runtime.cuda_graphs=false").bits())

    def test_the_layout_changes_no_bit_in_bf16(self) -> None:
        bf16 = "train.precision=bf16 train.steps=2"
        expected = train(1, f"{bf16} pipeline.schedule=gpipe pipeline.recompute=true").bits()
        for ranks, layout in ((3, INTERLEAVED), (2, "pipeline.schedule=zb_v")):
            with self.subTest(layout):
                self.assertEqual(train(ranks, f"{bf16} {layout}").bits(), expected)

    def test_replicas_follow_one_rank_whatever_their_pipeline(self) -> None:
        keys = f"{BRIEF} train.steps=2 train.microbatches=5"
        for replicas in (2, 3):
            run = train(replicas, f"{keys} pipeline.data_parallel={replicas}")
            self.assert_follows(run, train(1, f"{keys} runtime.device=cpu"))
        two = f"{keys} pipeline.data_parallel=2"
        self.assertEqual(
            train(4, f"{two} pipeline.schedule=zero_bubble").bits(), train(2, two).bits()
        )

    def test_drawn_layouts_of_a_llama_on_documents_change_no_bit(self) -> None:
        llama = llama_on_documents()
        llama += " model.attention_dropout=0 train.microbatches=2"
        small = (
            f"{llama} model.kv_heads=1 model.qk_norm=true train.sequence_tokens=30 train.steps=2"
        )
        self.assert_follows(train(1, small), train(1, f"{small} runtime.device=cpu"))
        # This one has the kernels for long sequences.
        wide = f"{llama} model.hidden=64 model.heads=1 model.norm=pre_ln train.precision=bf16"
        wide += " train.sequence_tokens=132 train.microbatch_tokens=136 train.steps=1"
        on_cpu = train(1, f"{wide} runtime.device=cpu").gradients()
        for name, ours in train(1, wide).gradients().items():
            self.assertLess(math.dist(ours, on_cpu[name]), 0.03 * math.hypot(*ours), name)
        draw = random.Random(SEED)
        for keys in (small, wide):
            layout = " ".join(draw_layout(draw, draw.choice(list(CHUNKS)), 2, 2))
            with self.subTest(layout):
                self.assertEqual(train(2, f"{keys} {layout}").bits(), train(1, keys).bits())

    def test_drawn_slices_follow_whole_windows_and_keep_their_bits_across_a_resume(self) -> None:
        draw = random.Random(SEED)
        model = f"{llama_on_documents()} model.kv_heads=1 train.steps=2 train.save=true"
        small = " ".join([model, *draw_slices(draw, 36, 2)])
        whole = f"{small} train.microbatch_tokens=36 train.microbatches=2 runtime.device=cpu"
        self.assert_follows(train(1, small), train(1, whole))
        # This one has the kernels for long sequences.
        wide = (
            f"{model} model.hidden=64 model.heads=1 model.attention_dropout=0 train.precision=bf16"
        )
        wide += " train.sequence_tokens=132 train.microbatch_tokens=44 train.microbatches=3"
        for keys in (small, wide):
            first, second = (
                " ".join(draw_layout(draw, draw.choice(list(CHUNKS)), 2, 2)) for _ in "12"
            )
            with self.subTest(keys=keys, layouts=(first, second)):
                folder = train(2, f"{keys} {first} train.steps=1").folder
                resumed = attempt(
                    [""] * 2, f"{keys} {second} --out={folder} --gradients={folder}/gradients"
                )
                self.assertIn("resuming after step 1", resumed.log)
                self.assertEqual(
                    dataclasses.replace(resumed, folder=folder).bits(), train(1, keys).bits()
                )

    def test_muon_and_the_public_models_block_keep_their_bits_on_a_drawn_layout(self) -> None:
        draw = random.Random(SEED)
        keys = f"{llama_on_documents()} model.head_dim=12 model.qkv_bias=true model.rope_factor=4"
        keys += " optimizer.kind=muon train.sequence_tokens=20 train.steps=2 train.microbatches=1"
        on_gpu = train(1, keys)
        on_cpu = train(1, f"{keys} runtime.device=cpu")
        for ours, theirs in zip(on_gpu.metric("loss"), on_cpu.metric("loss"), strict=True):
            self.assertAlmostEqual(ours, theirs, delta=2e-3)
        layout = " ".join(draw_layout(draw, draw.choice(list(CHUNKS)), 2, 2))
        with self.subTest(layout):
            self.assertEqual(train(2, f"{keys} {layout}").bits(), on_gpu.bits())

    def test_the_schemes_for_depth_follow_the_cpu_and_keep_their_bits(self) -> None:
        draw = random.Random(SEED)
        model = f"{BRIEF} train.steps=2 train.microbatches=2 train.microbatch_tokens=5"
        for scheme in (
            "sandwich",
            "keel",
            "ihc model.streams=5",
            "mhc model.streams=3",
            "attn_res",
        ):
            keys = f"{model} model.activation=gelu model.norm={scheme}"
            layout = " ".join(draw_layout(draw, draw.choice(["zb_v", *CHUNKS]), 2, 3))
            with self.subTest(keys=keys, layout=layout):
                losses = (
                    train(1, keys).metric("loss"),
                    train(1, f"{keys} runtime.device=cpu").metric("loss"),
                )
                for ours, theirs in zip(*losses, strict=True):
                    self.assertAlmostEqual(ours, theirs, delta=1e-5)
                self.assertEqual(train(2, f"{keys} {layout}").bits(), train(1, keys).bits())

    def test_replicas_on_several_hosts_are_warned_of_an_nccl_that_may_hang(self) -> None:
        for version, hosts, warns in (
            (22808, "ab", True),
            (22808, "aa", False),
            (22809, "ab", False),
        ):
            ranks = [f"DOUBLES_NCCL_VERSION={version} DOUBLES_HOST={host}" for host in hosts]
            run = attempt(ranks, f"{BRIEF} train.steps=0 pipeline.data_parallel=2")
            self.assertEqual((run.status, "this is NCCL 2.28." in run.log), (0, warns), run.log)

    def test_drawn_split_heads_and_replicas_change_no_bit(self) -> None:
        draw = random.Random(SEED)
        model = f"{BRIEF} train.steps=2 train.microbatches=2 train.microbatch_tokens=6"
        model += " model.hidden=4 model.heads=1 model.vocab_size=8200"
        self.assert_follows(train(1, model), train(1, f"{model} runtime.device=cpu"))
        for replicas, precision in ((1, "fp32"), (2, "bf16")):
            keys = model if replicas == 1 else f"{model} train.precision={precision}"
            keys += f" pipeline.data_parallel={replicas}" if replicas > 1 else ""
            layout = " ".join(draw_layout(draw, draw.choice(list(CHUNKS)), 2, 3, slices=2))
            with self.subTest(keys=keys, layout=layout):
                split = train(2 * replicas, f"{keys} {layout}")
                self.assertEqual(split.bits(), train(replicas, keys).bits())

    def test_an_old_nccl_is_refused_by_its_version(self) -> None:
        run = attempt(["DOUBLES_NCCL_VERSION=21605"] * 2, BRIEF)
        self.assertEqual(run.status, 2, run.log)
        self.assertIn("NCCL 2.16, and deeppipe needs 2.17", run.log)

    def test_a_run_resumes_on_another_layout_with_equal_bits(self) -> None:
        keys = f"{BRIEF} train.save=true train.checkpoint_every=1 train.steps=3"
        folder = train(2, f"{keys} train.steps=2").folder
        flags = ["--data=synthetic", f"--out={folder}", f"--gradients={folder}/gradients"]
        resumed = launch([""], ["train", *flags, *KEYS.split(), *keys.split()], folder)
        self.assertIn("resuming after step 2", resumed.log)
        self.assertEqual(resumed.bits(), train(1, keys).bits())


class Commands(unittest.TestCase):
    """The other commands that run a model."""

    def call(self, ranks: int, line: str) -> str:
        run = launch([""] * ranks, line.split(), self.folder)
        self.assertEqual(run.status, 0, run.log)
        return run.output

    def setUp(self) -> None:
        self.folder = Path(tempfile.mkdtemp(dir=FOLDER.name))

    def trained(self, langs: str, keys: str) -> str:
        here = self.folder
        (here / "text.de").write_text("ein hund\nzwei kleine katzen\nein haus\n")
        (here / "text.en").write_text("a dog\ntwo small cats\na house\n")
        text = f"--train={here}/text --valid={here}/text --langs={langs}"
        self.call(1, f"prepare {text} --out={here}/data --vocab_size=32")
        keys = f"{KEYS.replace('model.vocab_size=37', '')} {BRIEF} {keys} train.save=true"
        self.call(2, f"train --data={here}/data --out={here}/run {keys} train.probe_every=1")
        self.assertIn("valid_nll", (here / "run/metrics.jsonl").read_text())
        self.assertTrue((here / "run/probes.jsonl").read_text())
        return f"--model={here}/run"

    def test_scores_and_translations_are_the_cpus(self) -> None:
        model = self.trained("de-en", "train.valid_beam=2")
        score = f"score {model} --src={self.folder}/text.de --tgt={self.folder}/text.en"
        ours, theirs = self.call(2, score), self.call(1, f"{score} runtime.device=cpu")
        self.assertEqual(len(ours.split()), 6)
        for a, b in zip(ours.split(), theirs.split(), strict=True):
            self.assertAlmostEqual(float(a), float(b), delta=1e-4)
        translate = f"translate {model} --input={self.folder}/text.de --beam=3 --max_tokens=5"
        for line in (translate, translate.replace("--beam=3", "--top_p=0.8")):
            self.assertEqual(self.call(2, line), self.call(1, f"{line} runtime.device=cpu"))
        self.assertIn("valid_chrf", (self.folder / "run/metrics.jsonl").read_text())

    def test_a_continuation_is_the_cpus(self) -> None:
        model = self.trained("en", "model.encoder_layers=0 model.decoder_layers=2")
        generate = f"generate {model} --prompt=two --max_tokens=5"
        self.assertEqual(self.call(1, generate), self.call(1, f"{generate} runtime.device=cpu"))

    def test_the_gpus_and_their_links_can_be_measured(self) -> None:
        report = self.call(2, "doctor runtime.device=cuda")
        self.assertIn("test double", report)
        self.assertRegex(report, r"GB/s at .* and [\d.]+ at 64.* MiB, where plans assume \d+")
        self.call(2, f"profile --out={self.folder}/cluster.txtpb --seconds=0.1 {KEYS} {BRIEF}")
        self.assertIn('device: "cuda"', (self.folder / "cluster.txtpb").read_text())


class Steps(unittest.TestCase):
    def test_a_step_replays_graphs_and_waits_once(self) -> None:
        # How many products it takes to measure the peak depends on the clock, so it is given.
        keys = f"{BRIEF} runtime.peak_tflops=1"
        before, after = (train(2, f"{keys} train.steps={steps}", False) for steps in (0, 2))

        def per_rank_and_step(count: str) -> float:
            return (after.total(count) - before.total(count)) / 4

        for count in ("allocations", "captures", "kernel_loads"):
            self.assertGreater(before.total(count), 0)
            self.assertEqual(per_rank_and_step(count), 0, count)
        self.assertEqual(per_rank_and_step("synchronisations"), 1)
        # F and BW of three micro-batches, the norms and the update.
        self.assertEqual(per_rank_and_step("graph_launches"), 8)
        # The head's rank adds the two look-ups' gradients to its own.
        self.assertEqual(per_rank_and_step("loose_kernels"), 1)
        # Each F and BW, a transfer for each, and one for the encoder's look-up.
        self.assertEqual(per_rank_and_step("ranges"), 13)
        self.assertTrue(all(0 < bubble < 1 for bubble in after.metric("bubble")))

    def test_a_layer_launches_few_kernels(self) -> None:
        def launches(encoder: int, decoder: int, norm: str = "deepnorm") -> int:
            keys = (
                f"model.encoder_layers={encoder} model.decoder_layers={decoder} model.norm={norm}"
            )
            keys += " train.microbatch_tokens=272 train.microbatches=1 train.precision=bf16"
            run = train(1, f"{BRIEF} {keys} runtime.peak_tflops=1", False)
            return run.total("own_kernels") + run.total("products")

        least = launches(1, 1)
        self.assertEqual((launches(2, 1) - least, launches(1, 2) - least), (20, 33))
        # Pre-LN's sums join the next norm, so it adds only the gain that each norm applies again.
        post, pre = (launches(0, 2, norm) - launches(0, 1, norm) for norm in ("deepnorm", "pre_ln"))
        self.assertEqual(pre, post + 2)

    def test_mfu_is_a_share_of_a_known_gpus_nominal_peak(self) -> None:
        keys = f"{BRIEF} train.precision=bf16"
        known = attempt(["DOUBLES_GPU_NAME=H100"], keys)
        given = train(1, f"{keys} runtime.peak_tflops=1", False)
        ratio = [run.metric("mfu")[0] * run.metric("step_seconds")[0] for run in (given, known)]
        self.assertAlmostEqual(ratio[0] / ratio[1], 989, delta=1)

    def test_the_slow_product_is_reported_once(self) -> None:
        odd = "model.ffn=3 train.precision=bf16"  # The double has no kernel for a size of 3.
        self.assertEqual(train(1, f"{BRIEF} {odd}", False).log.count("a slow one of ours"), 1)
        even = "model.vocab_size=40 train.precision=bf16"
        self.assertNotIn("a slow one of ours", train(1, f"{BRIEF} {even}", False).log)


class Devices(unittest.TestCase):
    KEYS = f"{BRIEF} train.steps=0"

    def test_the_micro_batch_suits_the_device_on_which_a_run_starts(self) -> None:
        keys = KEYS.replace("train.microbatch_tokens=40", "") + f" {self.KEYS} train.save=true"
        for devices, tokens in ((("cuda", "cpu"), 4096), (("cpu", "cuda"), 256)):
            folder = Path(tempfile.mkdtemp(dir=FOLDER.name))
            for device in devices:
                line = f"train --data=synthetic --out={folder} {keys} runtime.device={device}"
                run = launch([""], line.split(), folder)
                self.assertEqual(run.status, 0, run.log)
                config = (folder / "config.txtpb").read_text()
                self.assertIn(f"microbatch_tokens: {tokens}\n", config)

    def test_each_rank_of_each_host_gets_its_own_gpu(self) -> None:
        run = attempt([f"DOUBLES_HOST={host}" for host in "abab"], self.KEYS)
        self.assertEqual(run.gpus(), [("a", "0"), ("b", "0"), ("a", "1"), ("b", "1")], run.log)

    def test_ranks_that_see_only_some_gpus_choose_first(self) -> None:
        run = attempt([f"CUDA_VISIBLE_DEVICES={gpus}" for gpus in ("5,2", "5", "7")], self.KEYS)
        self.assertEqual([gpu for _, gpu in run.gpus()], ["2", "5", "7"], run.log)

    def test_two_ranks_share_a_gpu_only_when_asked(self) -> None:
        ranks = ["CUDA_VISIBLE_DEVICES=3"] * 2
        refused = attempt(ranks, self.KEYS)
        self.assertEqual((refused.status, refused.log.count("runtime.share_gpu=true")), (2, 1))
        self.assertEqual(attempt(ranks, f"{self.KEYS} runtime.share_gpu=true").status, 0)

    def test_asking_for_a_gpu_without_one_is_refused(self) -> None:
        run = attempt(["CUDA_VISIBLE_DEVICES="], self.KEYS)
        self.assertEqual(run.status, 2)
        self.assertIn("no GPU", run.log)

    def test_a_model_too_large_is_refused_with_what_would_fit(self) -> None:
        run = attempt([""], "model.hidden=2048 model.ffn=8192 model.heads=16")
        self.assertEqual(run.status, 2)
        self.assertRegex(run.log, r"needs .* GiB.*fit")
        self.assertFalse((run.folder / "metrics.jsonl").exists())


class Faults(unittest.TestCase):
    KEYS = f"{BRIEF} runtime.timeout_seconds=2"
    # The first two transfers warm the links.
    LOSE = "DOUBLES_LOSE_TRANSFER=3"
    NAMES = r"error: rank \d \(.*(rank \d \(.*of stage \d|of stage \d.*rank \d \()"
    # More kernels than a stream holds, so the host blocks inside the driver.
    LONG = f"{KEYS} runtime.cuda_graphs=false train.microbatches=40"

    def test_an_asynchronous_error_aborts_and_names_the_transfer(self) -> None:
        run = attempt(["", "DOUBLES_FAIL_TRANSFER=3"], BRIEF)
        self.assertEqual(run.status, 1)
        self.assertRegex(run.log, r"rank 1 .*remote process exited.*receiving .* from rank 0")
        self.assertIn("the communicator was aborted", run.log)

    def test_an_abort_that_would_block_hides_no_other_error(self) -> None:
        run = attempt(["DOUBLES_HANG_ABORT=1"] * 2, "runtime.memory_gib=0.01")
        self.assertEqual(run.status, 2, run.log)
        self.assertNotIn("NCCL", run.log)

    def test_a_checkpoint_is_saved_without_a_snapshot_if_none_can_be_pinned(self) -> None:
        keys = f"{BRIEF} train.steps=2 train.save=true train.checkpoint_every=1"
        run = attempt(["DOUBLES_PIN_LIMIT=50000"], keys)
        self.assertEqual(run.status, 0, run.log)
        self.assertEqual(len(list((run.folder / "checkpoints").iterdir())), 2)

    def assert_ends_in_a_timeout(self, run: Run, aborted: bool) -> None:
        self.assertEqual(run.status, 1, run.log)
        self.assertRegex(run.log, self.NAMES)
        self.assertIn("runtime.timeout_seconds", run.log)
        self.assertEqual("the communicator was aborted" in run.log, aborted, run.log)

    def test_a_rank_that_is_stuck_in_a_system_call_is_named(self) -> None:
        folder = Path(tempfile.mkdtemp(dir=FOLDER.name))
        (folder / "logs").mkdir()
        os.mkfifo(folder / "logs/rank-1.log")
        run = attempt(["", ""], f"{BRIEF} --out={folder} runtime.timeout_seconds=3")
        self.assertEqual(run.status, 1)
        self.assertIn("no answer from rank 1", run.log)

    def test_a_silent_peer_times_out(self) -> None:
        self.assert_ends_in_a_timeout(attempt(["", self.LOSE], self.KEYS), aborted=True)

    def test_a_host_that_the_driver_blocks_times_out(self) -> None:
        self.assert_ends_in_a_timeout(attempt(["", self.LOSE], self.LONG), aborted=True)

    def test_the_job_ends_even_if_the_abort_or_every_thread_blocks(self) -> None:
        ranks = ["DOUBLES_HANG_ABORT=1", f"DOUBLES_LOCK_DRIVER=1 {self.LOSE}"]
        self.assert_ends_in_a_timeout(attempt(ranks, self.LONG), aborted=False)
