"""What all the Python tests share: running deeppipe as a user does, and reading what it writes."""

import array
import json
import os
import random
import re
import shlex
import struct
import subprocess
import tempfile
import time
import unittest
from pathlib import Path

from toy_corpus import toy_pairs, write_pairs

DEEPPIPE = os.environ["DEEPPIPE"]
# No command comes near this unless it hangs.
PATIENCE_SECONDS = 120
CONFIG = """
model { encoder_layers: 5 decoder_layers: 6 hidden: 24 ffn: 40 heads: 2 attention_dropout: 0.1 }
train { steps: 4 microbatches: 5 microbatch_tokens: 96 precision: "fp32" }
optimizer { lr: 0.003 warmup_steps: 0 clip_norm: 0.5 weight_decay: 0.01 }
runtime { device: "cpu" peak_tflops: 0.1 }
"""
SCHEMA = (Path(__file__).resolve().parents[2] / "proto/config.proto").read_text()
NORMS = tuple(re.findall(r"(\w+) =", re.search(r"enum norm {(.*?)}", SCHEMA.lower(), re.S)[1]))
# Those that the stock classes of other programs can compute.
STOCK_NORMS = ("deepnorm", "post_ln", "post_ln_init", "pre_ln")
EXACT_METRICS = ("step", "loss", "nll", "grad_norm", "lr", "source_tokens", "target_tokens")


def read_tensors(path):
    """The shape and the values of each tensor in a safetensors file."""
    data = path.read_bytes()
    start = 8 + struct.unpack_from("<Q", data)[0]
    header = json.loads(data[8:start])
    del header["__metadata__"]
    values = data[start:]
    return {
        name: (entry["shape"], array.array("f", values[slice(*entry["data_offsets"])]))
        for name, entry in header.items()
    }


def write_tensors(path, tensors, dtype="F32", encode=array.array.tobytes):
    header, data = {}, b""
    for name, (shape, values) in tensors.items():
        start = len(data)
        data += encode(values)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, len(data)]}
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def read_lines(path):
    """The whole lines of a file of JSON lines, which a run may still be writing."""
    whole = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in whole]


def wait_until(holds, what, poll_seconds=0.02):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not holds():
        assert time.monotonic() < deadline, f"waited {PATIENCE_SECONDS} s for {what}"
        time.sleep(poll_seconds)


def command(arguments, ranks):
    """`ranks` is a count, or each rank's words before the program and its further arguments."""
    if isinstance(ranks, int):
        return [*(["mpirun", "-n", str(ranks)] if ranks > 1 else []), DEEPPIPE, *arguments]
    own = [[*before, DEEPPIPE, *arguments, *after] for before, after in ranks]
    if len(own) == 1:
        return own[0]
    # Some versions of Open MPI 5 crash when mpirun itself is given several commands.
    cases = " ".join(f"{rank}) exec {shlex.join(words)};;" for rank, words in enumerate(own))
    return ["mpirun", "-n", str(len(own)), "sh", "-c", f"case $PMIX_RANK in {cases} esac"]


def run_deeppipe(arguments, ranks=1, status=0, stdin="", **options):
    """Runs deeppipe to its end, and checks its exit status unless `status` is None."""
    options = {"timeout": PATIENCE_SECONDS, **options}
    result = subprocess.run(
        command(arguments, ranks), input=stdin, capture_output=True, encoding="utf-8", **options
    )
    assert status in (None, result.returncode), (arguments, ranks, result.returncode, result.stderr)
    return result


class FolderCase(unittest.TestCase):
    """Runs commands in a folder, which is the class's own unless each test asks for a new one."""

    folder_for_each_test = False

    @classmethod
    def make_folder(cls, add_cleanup):
        folder = tempfile.TemporaryDirectory(prefix="deeppipe é ")
        add_cleanup(folder.cleanup)
        cls.folder = Path(folder.name)
        cls.fill_folder()

    @classmethod
    def fill_folder(cls):
        pass

    @classmethod
    def setUpClass(cls):
        if not cls.folder_for_each_test:
            cls.make_folder(cls.addClassCleanup)

    def setUp(self):
        if self.folder_for_each_test:
            self.make_folder(self.addCleanup)

    @classmethod
    def deeppipe(cls, *arguments, **options):
        return run_deeppipe(arguments, cwd=cls.folder, **options)

    @classmethod
    def export(cls, run, *flags):
        cls.deeppipe("export", f"--model={run}", f"--out={run}.export", *flags)
        return cls.folder / f"{run}.export" / "model.safetensors"

    def lines(self, run, name="metrics.jsonl"):
        return read_lines(self.folder / run / name)

    def assert_same(self, run, other):
        metrics = [
            [[line[key] for key in EXACT_METRICS] for line in self.lines(each)]
            for each in (run, other)
        ]
        self.assertEqual(*metrics)
        self.assertTrue(self.export(run).read_bytes() == self.export(other).read_bytes())

    def assert_refused(self, arguments, *words, status=2, **options):
        """The command ends with one message, which has all the words."""
        result = self.deeppipe(*arguments, status=status, **options)
        self.assertEqual(result.stderr.count("deeppipe: error:"), 1, result.stderr)
        for word in words:
            self.assertIn(word, result.stderr.partition("deeppipe: error:")[2])
        return result


class Case(FolderCase):
    """The folder has a toy corpus, which is prepared as `data`, and a config to train on it."""

    config = CONFIG
    # Under three steps, so that tests cross an epoch's short last step.
    pairs = 36

    @classmethod
    def fill_folder(cls):
        (cls.folder / "config.txtpb").write_text(cls.config)
        write_pairs(toy_pairs(cls.pairs, random.Random(1)), cls.folder / "train")
        write_pairs(toy_pairs(12, random.Random(2)), cls.folder / "valid")
        cls.prepare("data", "--langs=de-en")

    @classmethod
    def prepare(cls, out, *flags):
        corpus = ("--train=train", "--valid=valid", "--vocab_size=80", "--overwrite")
        cls.deeppipe("prepare", *corpus, f"--out={out}", *flags)

    @staticmethod
    def training(run, *keys):
        return ["train", "--config=config.txtpb", "--data=data", f"--out={run}", *keys]

    @classmethod
    def train(cls, run, *keys, **options):
        return cls.deeppipe(*cls.training(run, *keys), **options)

    def start(self, run, *keys, ranks):
        """Starts an endless run. Returns it and its ranks' process ids, once it has taken steps."""
        job = subprocess.Popen(
            command(self.training(run, "train.steps=1000000", *keys), ranks),
            cwd=self.folder,
            stdin=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        )
        self.addCleanup(job.communicate)
        self.addCleanup(job.terminate)
        wait_until(lambda: len(self.lines(run)) >= 2 or job.poll() is not None, "two steps")
        self.assertIsNone(job.poll())
        logs = [self.folder / run / "logs" / f"rank-{rank}.log" for rank in range(ranks)]
        return job, [int(re.search(r"is process (\d+)", log.read_text())[1]) for log in logs]
