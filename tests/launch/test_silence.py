"""Nothing that a user gives is ignored, replaced or misread in silence."""

import gzip
import os
import subprocess
from pathlib import Path

from documents import zstd
from harness import DEEPPIPE, Case, contents, wait_until

NO_LOCKS = Path(__file__).resolve().parents[1] / "support/no_locks.c"
FILES = ("--src=valid.de", "--tgt=valid.en")


class SilenceTest(Case):
    @classmethod
    def fill_folder(cls):
        super().fill_folder()
        cls.prepare("english", "--langs=en")
        cls.train("run")
        cls.train("writer", "--data=english", "model.encoder_layers=0")

    def test_a_key_that_a_command_would_ignore_is_refused(self):
        score = ("score", "--model=run", *FILES)
        translate = ("translate", "--model=run", "--input=valid.de")
        generate = ("generate", "--model=writer", "--prompt=the")
        never = (
            "optimizer.lr=0.1 train.steps=4 train.label_smoothing=0 model.dropout=0.5 train.seed=1 "
            "pipeline.plan=none pipeline.recompute=true runtime.time_limit_minutes=1 "
            "train.sequence_tokens=64"
        )
        for command in (score, translate, generate, ("doctor",)):
            for key in never.split():
                self.assert_refused([*command, key], key.partition("=")[0], "ignore")
        for command in (translate, generate):
            self.assert_refused([*command, "pipeline.data_parallel=2"], "data_parallel", ranks=2)
            self.assert_refused([*command, "--seed=2"], "--seed")
        self.assert_refused(["score", "--model=writer", FILES[1], "--to=de"], "--to")
        self.deeppipe(*score, "model.hidden=24", "pipeline.data_parallel=2", ranks=2)
        prepare = ["prepare", "--train=train", "--langs=en", "--spm=data/spm.model", "--out=no"]
        self.assert_refused([*prepare, "--sample_mib=1"], "--sample_mib")

    def test_an_argument_that_training_has_no_use_for_is_refused_and_a_files_key_is_named(self):
        for key, *others in [
            ("optimizer.final_lr_share=0.1",),
            ("train.skip_data_at=2",),
            ("train.temperature=5",),
            ("model.start=paper", "train.init_from=run"),
            ("train.sequence_tokens=16",),
            ("train.patience=2", "train.validate_every=0"),
            ("train.best_by=chrf", "--data=synthetic"),
            ("train.valid_beam=2", "model.encoder_layers=0"),
            ("model.norm_decoder_layers=50", "model.norm=post_ln"),
            ("model.norm_encoder_layers=50", "model.encoder_layers=0"),
        ]:
            self.assert_refused(
                self.training("idle", key, *others), key.partition("=")[0], "effect"
            )
        (self.folder / "old.txtpb").write_text(
            self.config.replace("lr:", "final_lr_share: 0.1 lr:")
        )
        log = self.train("from_file", "--config=old.txtpb").stderr
        self.assertIn("optimizer.final_lr_share has no effect", log)

    def test_an_export_replaces_no_file_that_has_changed(self):
        for number, flags in enumerate(([], ["--format=transformers"])):
            for name in ("model.safetensors", "config.json"):
                export = ["export", "--model=run", f"--out={(out := f'out{number}{name}')}"]
                self.deeppipe(*export, *flags)
                self.deeppipe(*export, *flags)
                data = (path := self.folder / out / name).read_bytes()
                other = data.replace(b"0.1", b"0.2") if name == "config.json" else data[:-1] + b"!"
                path.write_bytes(other)
                before = contents(self.folder / out)
                for again in ([], ["--format=transformers"]):
                    self.assert_refused([*export, *again], name, "have changed")
                self.assertEqual(contents(self.folder / out), before)

    def test_without_locks_a_second_job_is_refused_and_a_dead_ones_claim_is_taken_over(self):
        library = self.folder / "no_locks.so"
        subprocess.run(["cc", "-shared", "-fPIC", NO_LOCKS, "-o", library], check=True)
        # LD_PRELOAD splits a path at its spaces.
        env = {**os.environ, "LD_PRELOAD": "./no_locks.so"}
        endless = [DEEPPIPE, *self.training("shared", "train.steps=1000000", "runtime.threads=1")]
        with subprocess.Popen(endless, cwd=self.folder, env=env, stderr=subprocess.DEVNULL) as job:
            try:
                wait_until(lambda: self.lines("shared"), "a step")
                self.assert_refused(
                    self.training("shared"), f"process {job.pid}", "no locks", env=env
                )
            finally:
                job.kill()
        self.train("shared", env=env)
        self.assertEqual(list((self.folder / "shared").glob(".*")), [])

    def test_sentences_may_be_packed_in_either_way_even_in_a_pipe(self):
        for side, ending, pack in (("de", "zst", zstd), ("en", "gz", gzip.compress)):
            text = (self.folder / f"train.{side}").read_bytes()
            packed = pack(text[:99]) + pack(text[99:])
            (self.folder / f"packed.{side}.{ending}").write_bytes(packed)
        self.prepare("unpacked", "--langs=de-en", "--train=packed")
        manifests = (
            (self.folder / name / "corpus.txtpb").read_text() for name in ("data", "unpacked")
        )
        self.assertEqual(*manifests)
        translate = ["translate", "--model=run", "--max_tokens=3"]
        with (self.folder / "packed.de.zst").open("rb") as pipe:
            piped = subprocess.check_output([DEEPPIPE, *translate], stdin=pipe, cwd=self.folder)
        self.assertEqual(piped.decode(), self.deeppipe(*translate, "--input=train.de").stdout)

    def test_a_short_answer_in_plain_files_is_no_placeholder(self):
        (self.folder / "menu.de").write_text("Keine Angabe\nnull\nein Hund sieht eine Katze\n")
        (self.folder / "menu.en").write_text("None\nzero\nnan\n")
        printed = self.deeppipe(
            "prepare", "--train=menu", "--langs=de-en", "--out=menu.data"
        ).stdout
        self.assertRegex(printed, "kept 2 pairs.*\n  dropped 1 more")

    def test_rows_with_a_placeholder_are_dropped_and_marks_are_counted(self):
        sides = ((self.folder / f"train.{side}").read_text().splitlines() for side in ("de", "en"))
        pairs = list(zip(*sides, strict=True))
        for every, missing in ((10, "__NULL__"), (1, "__NULL__"), (1, "\\N"), (4, "None")):
            rows = ["de\ten"]
            for number, (source, target) in enumerate(pairs):
                rows += [f"{source}\t{missing}"] * (number % every == 0)
                rows.append(f"{chr(0xFEFF) * (number < 3)}{source}\t{target}")
            (self.folder / "holes.tsv").write_text("\n".join(rows))
            corpus = ("--train=holes.tsv", "--valid=valid", "--langs=de-en", "--vocab_size=80")
            # Only the very same corpus may be written over `data`.
            done = self.deeppipe("prepare", *corpus, "--out=data")
            self.assertIn(f"dropped {len(rows) - 1 - len(pairs)} more", done.stdout)
            self.assertIn("byte-order marks from 3 line(s)", done.stderr)
        (self.folder / "holes.tsv").write_text(
            "de\ten\n" + "".join(f"{de}\tTODO\n" for de, _ in pairs)
        )
        error = self.assert_refused(["prepare", *corpus, "--out=no"], "TODO", "remove those rows")
        self.assertNotIn("in a header row", error.stderr)
