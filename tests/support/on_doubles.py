"""Runs the program that is linked with the SIMT shim and the doubles, and reads what it wrote."""

import dataclasses
import hashlib
import os
import re
import tempfile
import unittest
from collections.abc import Sequence
from pathlib import Path

from harness import read_lines, read_tensors, run_deeppipe

FOLDER = tempfile.TemporaryDirectory(prefix="deeppipe-test-")
unittest.addModuleCleanup(FOLDER.cleanup)


@dataclasses.dataclass(frozen=True)
class Run:
    status: int
    output: str
    log: str  # It has the output too.
    folder: Path

    def metric(self, name: str) -> list[float]:
        return [line[name] for line in read_lines(self.folder / "metrics.jsonl")]

    def bits(self) -> tuple[list[float], list[float], str]:
        digest = hashlib.sha256(self.gradient_file()).hexdigest()
        return self.metric("loss"), self.metric("grad_norm"), digest

    def gradient_file(self) -> bytes:
        return (self.folder / "gradients").read_bytes()

    def gradients(self) -> dict[str, Sequence[float]]:
        tensors = read_tensors(self.folder / "gradients")
        return {name: values for name, (_, values) in tensors.items()}

    def total(self, count: str) -> int:
        """One of the doubles' counts, over all ranks."""
        return sum(map(int, re.findall(rf"doubles:.* {count}=(\d+)", self.log)))

    def gpus(self) -> list[tuple[str, str]]:
        """Each rank's host and GPU, as the layout prints them."""
        lines = re.findall(r"rank (\d) +(\S+), cuda \(test double, bus 0000:0(\d):", self.log)
        return [(host, gpu) for _, host, gpu in sorted(lines)]


def launch(settings: Sequence[str], arguments: Sequence[str], folder: Path) -> Run:
    """Starts one rank for each of `settings`, which are its environment variables."""
    ranks = [(["env", *variables.split()], []) for variables in settings]
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "0,1,2,3"}
    done = run_deeppipe(arguments, ranks, status=None, timeout=200, env=environment)
    return Run(done.returncode, done.stdout, done.stdout + done.stderr, folder)
