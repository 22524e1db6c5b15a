"""Checkpoints survive crashes, damage and full disks, and old ones stay readable."""

import re
import resource
import shutil
import signal
import struct
import zlib
from pathlib import Path

from harness import Case, contents


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def truncate(path):
    path.write_bytes(path.read_bytes()[:-1])


def limit_file_size():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))


class CheckpointTest(Case):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.train("unbroken", "train.steps=6")
        cls.train("saved", "train.checkpoint_every=2", ranks=2)

    def copy(self, name):
        return shutil.copytree(self.folder / "saved", self.folder / name) / "checkpoints"

    def names(self, run):
        return sorted(path.name for path in (self.folder / run / "checkpoints").iterdir())

    def test_a_damaged_one_falls_back_to_the_one_before_and_is_kept(self):
        for name in ("shard-1.bin", "manifest.bin"):
            for harm in (flip, truncate, Path.unlink):
                run = f"{harm.__name__}-{name}"
                with self.subTest(run):
                    newest = self.copy(run) / "step-00000004"
                    harm(newest / name)
                    damaged = sorted(contents(newest).values())
                    keys = ["train.steps=6", "train.keep_checkpoints=1", "train.checkpoint_every=0"]
                    log = self.train(run, *keys).stderr
                    self.assertRegex(log, f"warning: .*step-00000004/{name}.*step-00000002")
                    self.assert_same(run, "unbroken")
                    aside = contents(newest.with_suffix(".damaged"))
                    self.assertTrue(sorted(aside.values()) == damaged)

    def test_a_damaged_one_is_set_aside_when_its_step_is_saved_again(self):
        flip(self.copy("again") / "step-00000004/shard-0.bin")
        self.train("again")
        self.assertEqual(self.names("again")[1:], ["step-00000004", "step-00000004.damaged"])

    def test_a_run_with_none_whole_is_refused_and_not_restarted(self):
        for file in self.copy("ruined").glob("*/shard-0.bin"):
            flip(file)
        before = contents(self.folder / "ruined")
        self.assert_refused(self.training("ruined", "train.steps=6"), "damaged", ranks=2)
        self.assertTrue(contents(self.folder / "ruined") == before)

    def test_what_a_crash_leaves_of_a_save_is_ignored(self):
        partial = self.copy("crashed") / "step-00000005.partial"
        partial.mkdir()
        (partial / "shard-0.bin").touch()
        with (self.folder / "crashed/metrics.jsonl").open("a") as metrics:
            metrics.write('{"step":5,"loss":1}\n{"step":6,"lo')
        self.train("crashed", "train.steps=6")
        self.assert_same("crashed", "unbroken")
        self.assertFalse(partial.exists())

    def test_a_failed_write_ends_the_job_and_leaves_the_last_good_one(self):
        before = contents(self.copy("full"))
        arguments = self.training("full", "train.steps=6", "train.checkpoint_every=1")
        self.assert_refused(
            arguments, "step 5 could not be saved", status=1, preexec_fn=limit_file_size
        )
        self.assertTrue(contents(self.folder / "full/checkpoints") == before)
        self.train("full", "train.steps=6")
        self.assert_same("full", "unbroken")

    def test_the_newest_and_the_best_are_kept(self):
        keys = ["train.checkpoint_every=1", "train.validate_every=1", "train.keep_checkpoints=2"]
        self.train("kept", *keys, "train.steps=2")
        self.train("kept", *keys, "train.steps=6", "optimizer.lr=3")
        best = min(self.lines("kept"), key=lambda line: line["valid_nll"])["step"]
        self.assertEqual(best, 2)
        self.assertEqual(self.names("kept"), [f"step-0000000{step}" for step in (2, 5, 6)])

    def chosen(self, run, *flags):
        log = self.deeppipe("export", f"--model={run}", f"--out={run}.export", *flags).stderr
        return [
            int(step) for step in re.findall(r"\d+", log.partition("\n")[0].partition(" to ")[0])
        ]

    def test_the_best_and_the_periodic_ones_do_not_push_each_other_out(self):
        keys = [
            "train.checkpoint_every=5",
            "train.validate_every=1",
            "train.checkpoint_minutes=1e-9",
        ]
        self.train("purposes", *keys, "train.steps=12")
        self.assertEqual(self.chosen("purposes", "--average=3"), [12, 10, 5])
        log = self.train("purposes", *keys, "train.steps=25", "optimizer.lr=1").stderr
        self.assertRegex(log, "best checkpoint is .*step-00000012.*--checkpoint=best")
        self.assertEqual(self.chosen("purposes", "--checkpoint=best"), [12])
        self.assertEqual(self.chosen("purposes", "--checkpoint=20", "--average=2"), [20, 15])
        export = ["export", "--model=purposes", "--out=never"]
        self.assert_refused([*export, "--checkpoint=7"], "25, 24, 20, 15, 12")
        self.assert_refused([*export, "--average=5"], "train.keep_checkpoints")

    def test_a_damaged_one_is_not_taken_for_the_last_once_the_run_has_gone_on(self):
        self.train("forked", "train.steps=2")
        self.train("forked", "train.steps=6", "optimizer.beta1=0.5")
        flip(self.folder / "forked/checkpoints/step-00000006/shard-0.bin")
        self.train("forked", "train.steps=3")
        self.assertEqual(self.chosen("forked"), [3])
        self.train("forked", "train.steps=6")
        self.assert_same("forked", "unbroken")

    def test_a_new_best_is_saved_out_of_turn(self):
        self.train("best", "train.validate_every=3")
        self.assertEqual(self.names("best"), ["step-00000003", "step-00000004"])

    def test_weights_that_give_no_finite_gradient_push_no_checkpoint_out(self):
        keys = ["train.keep_checkpoints=1", "train.validate_every=0", "train.checkpoint_every=1"]
        self.train("diverged", *keys, "train.steps=2")
        self.train("diverged", "train.steps=50", "optimizer.lr=1e30", status=1)
        self.assertEqual(self.names("diverged")[0], "step-00000002")
        self.assertEqual(len(self.names("diverged")), 1)

    def test_the_last_one_from_before_a_jump_in_the_loss_stays(self):
        keys = ["train.keep_checkpoints=1", "train.validate_every=0", "train.checkpoint_every=1"]
        self.assertNotIn("jumped", self.train("jump", *keys, "train.steps=2").stderr)
        for steps in (3, 8):
            log = self.train("jump", f"train.steps={steps}", "optimizer.lr=1000").stderr
            self.assertIn("the loss jumped after step 2", log)
            self.assertEqual(self.names("jump"), ["step-00000002", f"step-0000000{steps}"])

    def test_damage_does_not_change_the_best_or_an_average_in_silence(self):
        truncate(self.copy("unlisted") / "step-00000002/manifest.bin")
        self.assert_refused(
            ["export", "--model=unlisted", "--out=never", "--checkpoint=best"], "step-00000002"
        )
        self.train("worse", "train.steps=2")
        self.train("worse", "train.steps=3", "optimizer.lr=1")
        truncate(self.folder / "worse/checkpoints/step-00000002/shard-0.bin")
        self.assertIn("best checkpoint is damaged", self.train("worse", "train.steps=4").stderr)
        self.assertIn(self.chosen("worse", "--checkpoint=best"), ([3], [4]))

    def test_an_average_leaves_out_the_initial_weights(self):
        self.train("started", "train.steps=0")
        self.train("started")
        self.assert_refused(["export", "--model=started", "--out=never", "--average=2"], "holds 1")

    def test_saves_can_go_by_minutes_or_be_off(self):
        self.train("timed", "train.checkpoint_minutes=1e-9")
        self.assertEqual(len(self.names("timed")), 2)
        self.train("clocked", "train.checkpoint_minutes=1e-9", "train.checkpoint_every=0")
        self.assertEqual(len(self.names("clocked")), 3)
        self.train("unsaved", "train.save=false")
        self.assertEqual(self.names("unsaved"), [])

    def test_a_newer_format_is_refused_by_name(self):
        manifest = self.copy("future") / "step-00000004/manifest.bin"
        data = manifest.read_bytes()
        rest = struct.pack("<I", 99) + data[16:]
        manifest.write_bytes(data[:8] + struct.pack("<I", zlib.crc32(rest)) + rest)
        self.assert_refused(self.training("future"), "manifest.bin", "version 99")
        (self.folder / "future.txtpb").write_text("format_version: 99 unheard_of: 1")
        self.assert_refused(self.training("never", "--config=future.txtpb"), "version 99")
        (self.export("saved").parent / "config.json").write_text('{"format_version": 99}')
        self.assert_refused(["import", "--from=saved.export", "--out=never"], "version 99")
