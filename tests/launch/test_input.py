"""Configs as people save them, input past each limit, and `doctor`, through the program itself."""

import gzip
import lzma
import os
import re
import resource
from pathlib import Path

from harness import FolderCase

MIB = 1 << 20
CONFIG = """# Ein schönes Modell
model {
  hidden: 8
  norm: "pre_ln"
}
train { steps: 0 save: false }
"""
TRAIN = ("train", "--data=synthetic", "--out=run", "runtime.device=cpu", "runtime.threads=1")
PREPARE = ("prepare", "--train=t", "--langs=de-en", "--out=data")


def cap_memory_and_time() -> None:
    resource.setrlimit(resource.RLIMIT_AS, (1024 * MIB, 1024 * MIB))
    # CPU time, which a busy machine does not stretch.
    resource.setrlimit(resource.RLIMIT_CPU, (1, 1))


class ProgramTest(FolderCase):
    folder_for_each_test = True

    def setUp(self) -> None:
        super().setUp()
        self.write("t.de", b"ja bitte\n")
        self.write("t.en", b"yes please\n")

    def write(self, name: str, contents: bytes) -> None:
        (self.folder / name).write_bytes(contents)

    def write_sparse(self, name: str, size: int) -> None:
        with (self.folder / name).open("ab") as file:
            file.truncate(size)

    def refuse(self, cause: str, *arguments: str) -> None:
        """The program names the cause in a short message, within a second and 1 GiB."""
        result = self.assert_refused(arguments, cause, preexec_fn=cap_memory_and_time)
        self.assertLess(len(result.stderr), 1000)


class ConfigTest(ProgramTest):
    def resolved(self, config: bytes) -> str:
        self.write("c", config)
        self.deeppipe(*TRAIN, "--config=c", "train.steps=0", "train.save=false")
        return (self.folder / "run/config.txtpb").read_text()

    def test_every_way_of_saving_gives_the_clean_config(self) -> None:
        clean = self.resolved(CONFIG.encode())
        self.assertIn("hidden: 8", clean)
        for form in (
            CONFIG.replace("\n", "\r\n").encode("utf-8-sig"),
            CONFIG.replace("\n", "\r").encode(),
            CONFIG.replace("\n", " \t\n\n").rstrip().encode(),
            CONFIG.replace("ö", "o\u0308").encode(),
            CONFIG.encode("windows-1252"),
        ):
            self.assertEqual(self.resolved(form), clean, form)

    def test_a_config_may_come_through_a_pipe(self) -> None:
        self.deeppipe(*TRAIN, "--config=/dev/stdin", "train.steps=0", stdin=CONFIG)
        self.assertIn("hidden: 8", (self.folder / "run/config.txtpb").read_text())

    def test_what_cannot_be_read_is_named(self) -> None:
        for cause, form in {
            "iconv -f UTF-16": CONFIG.encode("utf-16"),
            "c:3: a character that is not ASCII": CONFIG.replace("  h", "\u00a0 h").encode(),
            "c:4: a character that is not ASCII": CONFIG.replace('"', "\u201d").encode(),
            "c:1: Invalid control characters": f"\x1b[1m{CONFIG}".encode(),
            "c has format version 2": b"format_version: 2 novelty { kind: 1 }",
        }.items():
            self.write("c", form)
            self.refuse(cause, *TRAIN, "--config=c")


class MistakesTest(ProgramTest):
    def test_a_table_or_a_whole_book_is_not_taken_for_sentences(self) -> None:
        self.write("a.tsv", b"ja\tyes\n")
        self.deeppipe(*PREPARE)
        self.deeppipe("train", "--data=data", "--out=run", "train.steps=0", "runtime.device=cpu")
        model = ("--model=run", "runtime.device=cpu", "runtime.threads=1")
        self.refuse("a.tsv is a table", *PREPARE, "--train=a.tsv", "--langs=en")
        self.refuse("a.tsv is a table", "translate", *model, "--input=a.tsv")
        self.refuse("a.tsv is a table", "score", *model, "--src=a.tsv", "--tgt=t.en")
        self.write("long", b"ja " * 5 * MIB)
        self.refuse("long:1: the line is over the limit", "translate", *model, "--input=long")
        self.refuse(
            "long:1: the line is over the limit", "score", *model, "--src=long", "--tgt=t.en"
        )
        self.refuse("--max_tokens must be at least 1", "translate", *model, "--max_tokens=0")
        self.write("a.tsv", b"ja\n")
        result = self.deeppipe("translate", *model, "--input=a.tsv")
        self.assertEqual(result.stdout.count("\n"), 1)

    def test_hints_point_to_the_cure(self) -> None:
        self.refuse("there is no gone.tsv, plain", *PREPARE, "--train=gone.tsv")
        self.refuse("written as train.steps=10", *TRAIN, "--steps=10")
        self.write("t.de", "да\n".encode("windows-1251"))
        self.refuse("t.de:1: the bytes at this line are not UTF-8", *PREPARE)
        self.write("t.de", lzma.compress(b"ja bitte\n"))
        self.refuse("t.de:1: the bytes at this line are not UTF-8", *PREPARE)


class LimitsTest(ProgramTest):
    def test_a_line_past_its_limit(self) -> None:
        self.write_sparse("t.de", 8192 * MIB)
        self.refuse("t.de:2: the line is over the limit of 16.0 MiB", *PREPARE)
        (self.folder / "t.de").unlink()
        self.write("t.de.gz", gzip.compress(b"a" * MIB) * 4096)
        self.refuse("t.de.gz:1: the line is over the limit of 16.0 MiB", *PREPARE)

    def test_a_vocabulary_past_its_limit(self) -> None:
        self.refuse("to 1048576", *PREPARE, "--vocab_size=1048577")
        self.refuse("to 65533", *PREPARE, "--max_pieces=65534")
        self.write_sparse("huge", 8192 * MIB)
        self.refuse("huge is over the limit of 64.0 MiB", *PREPARE, "--spm=huge")

    def test_a_model_past_its_limits(self) -> None:
        for key, limit in {
            "model.encoder_layers": 100_000,
            "model.decoder_layers": 100_000,
            "model.hidden": 16_384,
            "model.ffn": 65_536,
            "model.vocab_size": 1_048_576,
            "train.microbatch_tokens": 262_144,
            "train.microbatches": 16_384,
        }.items():
            self.refuse(f"must be at most {limit}", *TRAIN, f"{key}={limit + 1}")
        self.refuse("over the limit of 256", *TRAIN, "model.hidden=514")

    def test_a_model_within_its_limits_but_past_the_memory(self) -> None:
        self.refuse("memory", *TRAIN, "model.hidden=16384", "model.heads=64", "model.ffn=65536")
        self.refuse("memory", *TRAIN, "model.encoder_layers=2000", "model.ffn=1024")

    def test_a_config_or_plan_past_its_limits(self) -> None:
        self.write_sparse("huge", 8192 * MIB)
        for argument in ("--config=huge", "pipeline.plan=huge"):
            self.refuse("is over the limit of 256.0 MiB", *TRAIN, argument)
        for config in (b"a" * MIB + b": 1", b"a{" * MIB):
            self.write("c", config)
            self.refuse("c:1", *TRAIN, "--config=c")
        stages = (
            "model.encoder_layers=500",
            "pipeline.schedule=interleaved",
            "pipeline.chunks=200",
        )
        self.refuse("at most 2097152", *TRAIN, *stages, "train.microbatches=16384")
        self.refuse("unknown key", *TRAIN, "a" * 100_000 + "=1")

    def test_stored_files_that_claim_or_hold_too_much(self) -> None:
        self.deeppipe(*PREPARE)
        train = ("train", "--data=data", "--out=run", "train.steps=0", "runtime.device=cpu")
        self.deeppipe(*train)
        self.deeppipe("export", "--model=run", "--out=export")
        for claimed in (4096 * MIB, 1 << 63):
            self.write("export/model.safetensors", claimed.to_bytes(8, "little"))
            self.write_sparse("export/model.safetensors", 8192 * MIB)
            self.refuse("its header", "import", "--from=export", "--out=imported")
        for entry in ('"shape":[1e40],"data_offsets":[0,4]', '"shape":[1],"data_offsets":[0,1e40]'):
            header = f'{{"w":{{"dtype":"F32",{entry}}}}}'.encode()
            size = len(header).to_bytes(8, "little")
            self.write("export/model.safetensors", size + header + bytes(4))
            self.refuse("w has a wrong", "import", "--from=export", "--out=imported")
        self.write_sparse("run/checkpoints/step-00000000/manifest.bin", 8192 * MIB)
        self.refuse("manifest.bin is over the limit", "export", "--model=run", "--out=other")
        tokens = next(self.folder.glob("data/*.shard"))
        tokens.write_bytes(tokens.read_bytes()[:16] + b"\xff" * 1000)
        self.refuse(".shard is damaged", *train, "--out=another")


class DoctorTest(ProgramTest):
    def doctor(self, ranks: int = 1, **environment: str) -> tuple[int, str]:
        arguments = ("doctor", f"--out={self.folder}", "runtime.device=cpu")
        result = self.deeppipe(*arguments, ranks=ranks, status=None, env=os.environ | environment)
        return result.returncode, result.stdout

    def test_the_version_names_the_build_and_its_libraries(self) -> None:
        self.assertRegex(
            self.deeppipe("--version").stdout, r"(?s)^deeppipe \d.*commit.*MPI.*protobuf \d"
        )

    def test_the_help_of_train_explains_every_key(self) -> None:
        text = self.deeppipe("train", "--help").stdout
        self.assertIn("  model.hidden=64\n    The width of the residual stream.\n", text)
        self.assertIn("  model.activation=relu  (one of relu, gelu", text)
        documented = re.findall(r"^\| `(\w+\.\w+)`", Path("docs/config.md").read_text(), re.M)
        self.assertEqual(re.findall(r"^  (\w+\.\w+)", text, re.M), documented)

    def test_a_sound_job_has_each_link_measured(self) -> None:
        status, report = self.doctor(ranks=3)
        self.assertEqual((status, report.count(" GB/s")), (0, 3), report)
        self.assertEqual(len(list(self.folder.iterdir())), 2)

    def test_a_missing_or_foreign_mpirun_is_a_problem_with_a_fix(self) -> None:
        status, report = self.doctor(PATH=str(self.folder))
        self.assertEqual(status, 1)
        self.assertRegex(report, "PROBLEM mpirun.*install openmpi-bin")
        # Another MPI's launcher starts copies that do not join.
        self.write("mpirun", b'#!/bin/sh\nshift 4; "$@"; "$@"\n')
        (self.folder / "mpirun").chmod(0o755)
        status, report = self.doctor(PATH=f"{self.folder}:{os.environ['PATH']}")
        self.assertEqual(status, 1)
        self.assertRegex(report, "PROBLEM mpirun.*first on PATH")
        self.write("mpirun", b"#!/bin/sh\necho a library is missing; exit 127\n")
        _, report = self.doctor(PATH=f"{self.folder}:{os.environ['PATH']}")
        self.assertRegex(report, "It printed:\na library is missing")
