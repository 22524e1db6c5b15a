"""Signals, silent ranks and gradients that are not finite."""

import array
import os
import signal
import time

from harness import PATIENCE_SECONDS, Case, contents, read_tensors, write_tensors

STOPPED = 75


class FaultTest(Case):
    def test_a_signal_to_one_rank_saves_on_all_and_loses_nothing(self):
        for number, rank in ((signal.SIGUSR1, 2), (signal.SIGTERM, 0)):
            job, pids = self.start(number.name, "train.validate_every=0", ranks=3)
            os.kill(pids[rank], number)
            self.assertEqual(job.wait(PATIENCE_SECONDS), STOPPED)
            steps = f"train.steps={len(self.lines(number.name)) + 2}"
            self.train(number.name, steps)
            self.train(f"unbroken{rank}", steps)
            self.assert_same(number.name, f"unbroken{rank}")

    def test_ctrl_c_says_that_it_stops_and_saves(self):
        job, _ = self.start("interrupted", "train.validate_every=0", ranks=1)
        job.send_signal(signal.SIGINT)
        self.assertEqual(job.wait(PATIENCE_SECONDS), STOPPED)
        self.assertIn("stopping after this step. Ctrl-C again", job.stderr.read())
        step = len(self.lines("interrupted"))
        self.assertTrue((self.folder / f"interrupted/checkpoints/step-{step:08}").is_dir())

    def test_a_time_limit_does_the_same(self):
        self.train("limited", "runtime.time_limit_minutes=1e-9", ranks=2, status=STOPPED)
        self.assertTrue((self.folder / "limited/checkpoints/step-00000001").is_dir())
        self.train("unsaved", "runtime.time_limit_minutes=1e-9", "train.save=false", status=1)

    def test_a_frozen_rank_is_named_with_its_host(self):
        for rank in (0, 2):
            job, pids = self.start(f"frozen{rank}", "runtime.timeout_seconds=2", ranks=3)
            os.kill(pids[rank], signal.SIGSTOP)
            self.assertEqual(job.wait(PATIENCE_SECONDS), 1)
            message = (
                rf"no answer from rank {rank} \({os.uname().nodename}\) in 2 s, waiting for \w"
            )
            self.assertRegex(job.stderr.read(), message)

    def test_a_rank_that_never_starts_ends_the_job(self):
        absent = (["sh", "-c", "exec sleep 1000"], [])
        result = self.train(
            "never", "runtime.timeout_seconds=0.5", ranks=[([], []), absent], status=1
        )
        self.assertIn("waiting for the ranks to start", result.stderr)

    def test_a_slow_rank_is_no_fault(self):
        # Rank 1 has only the head, so it waits for all of rank 0's long forward pass.
        keys = ["--data=synthetic", "model.vocab_size=50", "model.hidden=256", "model.ffn=4096"]
        keys += ["train.microbatch_tokens=1024", "train.microbatches=1", "train.save=false"]
        keys += ["pipeline.schedule=gpipe", "pipeline.partition=11,0", "runtime.threads=1"]
        job, pids = self.start("slow", *keys, "runtime.timeout_seconds=1", ranks=2)
        steps = len(self.lines("slow")) + 2
        while len(self.lines("slow")) < steps and job.poll() is None:
            os.kill(pids[0], signal.SIGSTOP)
            time.sleep(0.3)
            os.kill(pids[0], signal.SIGCONT)
            time.sleep(0.06)
        os.kill(pids[1], signal.SIGUSR1)
        self.assertEqual(job.wait(PATIENCE_SECONDS), 1)
        self.assertIn("stopped, and train.save=false", job.stderr.read())
        self.assertGreater(self.lines("slow")[steps - 1]["step_seconds"], 1)

    def test_two_jobs_cannot_share_a_run_but_a_dead_one_blocks_nobody(self):
        job, _ = self.start("locked", ranks=1)
        self.assert_refused(self.training("locked"), "another job")
        job.kill()
        job.wait()
        self.train("locked")

    def test_a_run_that_diverges_names_only_a_checkpoint_that_it_has(self):
        wild = ("train.steps=50", "optimizer.lr=1e30")
        self.assert_refused(self.training("unsaved", *wild), "has no checkpoint", status=1)
        self.train("saved", "train.steps=2")
        self.assert_refused(self.training("saved", *wild), "step 2 is intact", status=1)

    def test_steps_that_are_not_finite_are_skipped_and_then_name_the_layer(self):
        self.train("sound", "train.steps=0")
        path = self.export("sound")
        tensors = read_tensors(path)
        tensors["decoder.layers.2.ffn.fc2.bias"][1][3:5] = array.array("f", [3e38, 3e38])
        write_tensors(path, tensors)
        self.deeppipe("import", "--from=sound.export", "--out=broken")
        before = contents(self.folder / "broken/checkpoints")
        arguments = self.training("broken", "train.steps=50", "train.checkpoint_every=1")
        self.assert_refused(
            arguments, "decoder layer 2's output", "no earlier checkpoint", status=1, ranks=3
        )
        self.assertEqual([line["skipped"] for line in self.lines("broken")], [True] * 5)
        self.assertTrue(contents(self.folder / "broken/checkpoints") == before)
