"""Whatever ends a job, it saves first if its weights are sound, and never if they are not."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import time
import unittest

from harness import DEEPPIPE, PATIENCE_SECONDS, Case, contents, wait_until

STOPPED = 75
SMALL = ("model.encoder_layers=1", "model.decoder_layers=1")
CAN_MOUNT = subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode == 0


class SavingTest(Case):
    def assert_saved(self, run):
        step = len(self.lines(run))
        self.assertTrue((self.folder / run / f"checkpoints/step-{step:08}").is_dir(), step)

    def on_small_disk(self, kibibytes, *arguments):
        """Runs a command with a disk of that size at `disk`."""
        (self.folder / "disk").mkdir(exist_ok=True)
        script = f'mount -t tmpfs -o size={kibibytes}k tmpfs disk && exec "$@"'
        return [(["unshare", "-rm", "sh", "-c", script, "sh"], list(arguments))]

    def test_every_request_to_stop_saves_even_into_a_closed_pipe(self):
        for number in (signal.SIGINT, signal.SIGHUP, signal.SIGUSR2):
            job, _ = self.start(number.name, ranks=1)
            job.stderr.close()
            job.send_signal(number)
            self.assertEqual(job.wait(PATIENCE_SECONDS), STOPPED)
            job.stderr = None
            self.assert_saved(number.name)

    def test_a_log_that_nobody_reads_does_not_hold_up_the_save(self):
        job, (pid,) = self.start("unread", *SMALL, "train.validate_every=1", ranks=1)
        log = os.open(f"/proc/{pid}/fd/2", os.O_WRONLY | os.O_NONBLOCK)
        with contextlib.suppress(BlockingIOError):
            while True:
                os.write(log, b".")
        os.close(log)
        job.terminate()
        self.assertEqual(job.wait(PATIENCE_SECONDS), STOPPED)
        self.assert_saved("unread")

    def test_a_log_that_cannot_be_written_ends_no_command(self):
        prepare = [
            "prepare",
            "--train=train",
            "--langs=de-en",
            "--vocab_size=60",
            "--out=mute.data",
        ]
        with open("/dev/full", "w") as full:
            for arguments in (self.training("mute"), prepare):
                subprocess.run(
                    [DEEPPIPE, *arguments],
                    cwd=self.folder,
                    stderr=full,
                    stdout=subprocess.DEVNULL,
                    check=True,
                )
        self.assert_saved("mute")
        (self.folder / "mute/metrics.jsonl").unlink()
        (self.folder / "mute/metrics.jsonl").symlink_to("/dev/full")
        self.assertIn("cannot write", self.train("mute", "train.steps=6").stderr)
        self.assertTrue((self.folder / "mute/checkpoints/step-00000006").is_dir())

    @unittest.skipUnless(CAN_MOUNT, "it needs user namespaces")
    def test_a_full_disk_is_refused_at_the_start_unless_it_only_holds_a_side_output(self):
        result = self.assert_refused(
            self.training("disk/run"), "no room", ranks=self.on_small_disk(200)
        )
        self.assertNotIn("step 1", result.stderr)
        result = self.train("sided", ranks=self.on_small_disk(8, "--gradients=disk/g"))
        self.assertIn("warning: cannot write disk/g", result.stderr)
        self.assert_saved("sided")

    def test_a_stop_drops_the_validation_and_the_resume_makes_up_for_it(self):
        keys = (*SMALL, "train.validate_every=1")
        self.train("owing", *keys, "runtime.time_limit_minutes=1e-9", ranks=2, status=STOPPED)
        self.assertNotIn("valid_nll", self.lines("owing")[0])
        self.train("owing", *keys)
        self.train("paid", *keys)
        losses = [[line["valid_nll"] for line in self.lines(run)] for run in ("owing", "paid")]
        self.assertEqual(*losses)

    def test_a_signal_during_a_long_validation_ends_it(self):
        for side in ("de", "en"):
            text = (self.folder / f"train.{side}").read_text()
            (self.folder / f"long.{side}").write_text(text * 2000)
        self.prepare("long", "--langs=de-en", "--valid=long")
        job, pids = self.start("validating", "--data=long", "train.validate_every=3", ranks=2)
        os.kill(pids[1], signal.SIGTERM)
        self.assertEqual(job.wait(PATIENCE_SECONDS), STOPPED)
        self.assertEqual([line.get("valid_nll") for line in self.lines("validating")], [None] * 3)
        self.assert_saved("validating")

    def test_a_signal_ends_a_validation_that_is_translating(self):
        for side in ("de", "en"):
            text = (self.folder / f"train.{side}").read_text()
            (self.folder / f"many.{side}").write_text(text * 50)
        self.prepare("many", "--langs=de-en", "--valid=many")
        keys = ("--data=many", "train.validate_every=3", "train.valid_beam=64")
        job, pids = self.start("translating", *keys, ranks=2)
        time.sleep(2)  # The text is scored by then, and translating it would take minutes.
        os.kill(pids[1], signal.SIGTERM)
        self.assertEqual(job.wait(PATIENCE_SECONDS), STOPPED)
        self.assertEqual([line.get("valid_chrf") for line in self.lines("translating")], [None] * 3)
        self.assert_saved("translating")

    def test_a_corpus_that_is_damaged_meanwhile_is_named_after_the_save(self):
        for subset, ranks in (("train", 1), ("train", 2), ("valid", 2)):
            run = f"cut-{subset}{ranks}"
            data = shutil.copytree(self.folder / "data", self.folder / f"{run}.data")
            job, _ = self.start(run, f"--data={data}", "train.validate_every=2", ranks=ranks)
            shard = next(data.glob(f"{subset}.*.shard"))
            shard.write_bytes(b"")
            self.assertEqual(job.wait(PATIENCE_SECONDS), 1)
            self.assertIn(f"{shard.name} is damaged", job.stderr.read())
            self.assert_saved(run)

    def test_by_default_a_run_saves_by_the_clock(self):
        self.train("default", "train.steps=0")
        self.assertIn("checkpoint_minutes: 15", (self.folder / "default/config.txtpb").read_text())

    def test_weights_that_do_not_work_are_not_kept(self):
        self.train("good", *SMALL, "train.keep_checkpoints=1")
        before = contents(self.folder / "good/checkpoints")
        for rate in ("1e39", "1e30"):
            for every in (0, 1):
                keys = ("train.steps=5", f"optimizer.lr={rate}", f"train.validate_every={every}")
                self.assert_refused(self.training("good", *SMALL, *keys), "optimizer.lr", status=1)
                self.assertTrue(contents(self.folder / "good/checkpoints") == before, keys)

    def test_a_lock_names_its_job_and_the_cure(self):
        os.environ["SLURM_JOB_ID"] = "4711"
        self.addCleanup(os.environ.pop, "SLURM_JOB_ID")
        _, (pid,) = self.start("held", ranks=1)
        holder = f"process {pid} on {os.uname().nodename}, in SLURM job 4711"
        self.assert_refused(self.training("held"), holder, "delete held/.deeppipe-lock")

    def test_a_run_can_be_read_while_it_replaces_its_checkpoints(self):
        self.start(
            "live",
            "train.checkpoint_every=1",
            "train.keep_checkpoints=1",
            "train.validate_every=0",
            ranks=1,
        )
        wait_until(lambda: list(self.folder.glob("live/checkpoints/step-????????")), "a save")
        for _ in range(40):
            config = self.export("live").with_name("config.json")
        self.assertEqual(json.loads(config.read_text())["hidden"], 24)
