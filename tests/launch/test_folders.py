"""A command's folder is whole after a kill or a race, and other people's files in it are safe."""

import itertools
import os
import random
import shutil
import signal
import subprocess
import time
from pathlib import Path

from harness import DEEPPIPE, PATIENCE_SECONDS, Case, contents

KILLER = Path(__file__).resolve().parents[1] / "support/kill_at_rename.c"
CLUSTER = Path(__file__).resolve().parents[2] / "examples/clusters/h100.txtpb"
SMALL = ("model.encoder_layers=1", "model.decoder_layers=1")


def visible(folder):
    """What any program finds in the folder itself."""
    files = (path for path in folder.glob("[!.]*") if path.is_file())
    return {path.name: path.read_bytes() for path in files}


class FoldersTest(Case):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.killer = cls.folder / "killer.so"
        subprocess.run(["cc", "-shared", "-fPIC", "-o", cls.killer, KILLER], check=True)
        cls.train("text", *SMALL, "train.steps=1")
        cls.train("noise", *SMALL, "--data=synthetic", "model.vocab_size=50", "train.steps=0")
        cls.export("text")
        shutil.copy(CLUSTER, cls.folder)
        sweep = 'sweeps {{ depth: {} ranks: 2 cluster: "h100.txtpb" }}'.format
        (cls.folder / "two.txtpb").write_text(sweep(4) + sweep(6))
        (cls.folder / "one.txtpb").write_text(sweep(8))
        prepare = ("prepare", "--langs=de-en", "--vocab_size=60", "--overwrite")
        cls.rivals = [
            ((*prepare, "--train=train"), (*prepare, "--train=valid")),
            (("export", "--model=text"), ("export", "--model=noise")),
            (("export", "--model=noise"), ("export", "--model=text")),
            (("study", "--config=two.txtpb"), ("study", "--config=one.txtpb")),
        ]

    def setUp(self):
        self.out = self.folder / "out"
        self.reset()

    def reset(self, *command):
        shutil.rmtree(self.out, ignore_errors=True)
        if command:
            self.deeppipe(*command, "--out=out")
        return visible(self.out)

    def kills(self, command, prepare):
        """Yields after each run of the command that was killed at one more rename."""
        for rename in itertools.count(1):
            prepare()
            # A preloaded library's path may have no space.
            killer = {"LD_PRELOAD": "./killer.so", "KILL_AT_RENAME": str(rename)}
            result = self.deeppipe(*command, "--out=out", status=None, env=os.environ | killer)
            if result.returncode != -signal.SIGKILL:
                self.assertEqual((result.returncode, rename > 3), (0, True), result.stderr)
                return
            yield rename

    def race(self, first, second, seed):
        options = {"cwd": self.folder, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        jobs = [subprocess.Popen([DEEPPIPE, *first, "--out=out"], **options)]
        time.sleep(random.Random(seed).uniform(0, 0.01))
        jobs.append(subprocess.Popen([DEEPPIPE, *second, "--out=out"], **options))
        self.assertIn(sorted(job.wait(PATIENCE_SECONDS) for job in jobs), ([0, 0], [0, 2]))

    def test_a_kill_at_any_rename_leaves_the_old_output_or_the_new(self):
        for earlier, later in self.rivals:
            new = self.reset(*later)
            for before in ((), earlier):
                old = self.reset(*before)
                for rename in self.kills(later, lambda before=before: self.reset(*before)):
                    self.assertTrue(visible(self.out) in (old, new), (later, rename))
                    self.deeppipe(*later, "--out=out")
                    self.assertTrue(visible(self.out) == new, (later, rename))
                    self.assertEqual(list(self.out.glob(".*")), [])
                    self.assertFalse(any(path.is_symlink() for path in self.out.iterdir()))

    def test_of_two_at_once_one_wins_whole(self):
        for first, second in self.rivals:
            outputs = [self.reset(*first), self.reset(*second)]
            for seed in range(4):
                self.reset()
                self.race(first, second, seed)
                self.assertTrue(visible(self.out) in outputs, (first, seed))

    def test_a_run_survives_a_kill_at_any_rename_and_a_twin(self):
        saves = ("train.steps=3", "train.checkpoint_every=1", "train.keep_checkpoints=1")
        for command in (self.training("out", *SMALL, *saves), ("import", "--from=text.export")):
            self.reset(*command)
            expected = self.export("out").read_bytes()
            steps = len(self.lines("out"))
            for rename in self.kills(command, self.reset):
                if list(self.out.glob("checkpoints/step-????????")):
                    self.export("out")
                self.deeppipe(*command, "--out=out")
                self.assertTrue(self.export("out").read_bytes() == expected, (command, rename))
                self.assertEqual(len(self.lines("out")), steps)
            self.reset()
            self.race(command, command, 0)
            self.assertTrue(self.export("out").read_bytes() == expected, command)

    def test_no_command_replaces_a_file_that_it_did_not_make(self):
        commands = {
            self.rivals[0][0]: ("corpus.txtpb", "spm.model"),
            ("export", "--model=noise"): ("config.json", "model.safetensors", "spm.model"),
            ("study", "--config=one.txtpb"): (
                "results.csv",
                "report.html",
                "sweep1.svg",
                "checksums.json",
            ),
            ("import", "--from=text.export"): ("config.txtpb", "metrics.jsonl"),
            tuple(self.training("out", *SMALL)): ("config.txtpb", "metrics.jsonl", "probes.jsonl"),
        }
        for command, names in commands.items():
            for name in names:
                self.reset()
                self.out.mkdir()
                (self.out / name).write_text('{"mine": 1}\n')
                self.assert_refused([*command, "--out=out"], f"out/{name}", "would be lost")
                self.assertEqual(contents(self.out), {self.out / name: b'{"mine": 1}\n'})
        before = contents(self.folder / "data")
        self.assert_refused(["export", "--model=text", "--out=data"], "spm.model")
        self.assertTrue(contents(self.folder / "data") == before)

    def test_a_flag_that_writes_one_file_replaces_only_its_own_kind(self):
        plan = ("plan", "--ranks=1", "--cluster=h100.txtpb")
        train = (*self.training("out", *SMALL), "train.save=false")
        commands = (
            (*plan, "--out=file"),
            (*train, "--trace=file"),
            ("profile", "--seconds=0", *SMALL, "--out=file"),
            (*plan, "--trace=file"),
            (*train, "--gradients=file"),
            ("simulate", "--ranks=2", "--microbatches=2", "--out=file"),
        )
        file = shutil.copy(self.folder / "text.export/model.safetensors", self.folder / "file")
        for command in commands:
            before = file.read_bytes()
            self.assert_refused(command, "would be lost")
            self.assertTrue(file.read_bytes() == before, command)
            file.write_bytes(b"")
            for _ in range(2):
                self.deeppipe(*command)
        self.assert_refused(self.training("new", "--trace=new/metrics.jsonl"), "the run's own")

    def test_what_is_put_among_a_commands_files_outlasts_them(self):
        self.reset("study", "--config=two.txtpb")
        (self.out / "sweep7.svg").write_text("<svg>mine</svg>")
        self.deeppipe("study", "--config=one.txtpb", "--out=out")
        self.assertEqual(sorted(path.stem for path in self.out.glob("*.svg")), ["sweep1", "sweep7"])
        self.reset(
            *self.training("out", *SMALL, "train.keep_checkpoints=1", "train.validate_every=0")
        )
        note = self.out / "checkpoints/step-00000004/note.txt"
        note.write_text("mine")
        self.assertIn("note.txt", self.train("out", *SMALL, "train.steps=5").stderr)
        self.assertEqual(note.read_text(), "mine")

    def test_an_export_does_not_remove_a_vocabulary_that_was_put_beside_it(self):
        self.reset("export", "--model=noise")
        shutil.copy(self.folder / "data/spm.model", self.out)
        self.assert_refused(["export", "--model=noise", "--out=out"], "spm.model")

    def test_a_run_leaves_other_files_and_an_edited_config_alone(self):
        theirs = [self.out / "checkpoints/big.pt.partial", self.out / "config.txtpb.partial"]
        theirs[0].parent.mkdir(parents=True)
        for path in theirs:
            path.write_text("mine")
        self.train("out", *SMALL)
        config = self.out / "config.txtpb"
        edited = "# Two more.\n" + config.read_text().replace("steps: 4", "steps: 6")
        config.write_text(edited)
        self.train("out", "--config=out/config.txtpb")
        self.assertEqual(len(self.lines("out")), 6)
        self.assertEqual((self.out / "config.txtpb.edited").read_text(), edited)
        self.assertEqual([path.read_text() for path in theirs], ["mine", "mine"])

    def test_another_corpus_replaces_one_only_when_asked(self):
        prepare = ("prepare", "--langs=de-en", "--vocab_size=60", "--train=train", "--out=out")
        before = self.reset(*prepare)
        self.deeppipe(*prepare)
        for other in ("--train=valid", "--vocab_size=70", "--valid=valid"):
            self.assert_refused([*prepare, other], "--overwrite")
            self.assertTrue(visible(self.out) == before)
        (self.out / "corpus.txtpb").write_text("damaged")
        self.deeppipe(*prepare)
        self.assertTrue(visible(self.out) == before)

    def test_a_stray_line_takes_no_step_out_of_the_metrics(self):
        self.train("out", *SMALL, "train.steps=20")
        lines = (self.out / "metrics.jsonl").read_text().splitlines(keepends=True)
        (self.out / "metrics.jsonl").write_text("".join([*lines[:4], '{"step":70}\n', *lines[4:]]))
        self.train("out", *SMALL, "train.steps=21")
        steps = [line["step"] for line in self.lines("out") if "loss" in line]
        self.assertEqual(steps, list(range(1, 22)))
