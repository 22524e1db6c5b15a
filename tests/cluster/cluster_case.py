"""A small training run that a test starts, watches, and compares with an unbroken one."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path

from harness import DEEPPIPE, PATIENCE_SECONDS, Case, wait_until

ON_HOST = str(Path(__file__).with_name("on_host.sh"))
STOPPED = 75
ENDLESS = 1_000_000
LAYERS = 12
CONFIG = """
model {{ encoder_layers: 6 decoder_layers: 6 hidden: 32 ffn: 48 heads: 2 dropout: 0.1 }}
train {{ steps: {steps} microbatches: 6 microbatch_tokens: 96 validate_every: 7 }}
optimizer {{ warmup_steps: 10 schedule: "inverse_sqrt" clip_norm: 1 }}
"""


def ranks_of(run: Path) -> dict[int, int]:
    """The process id of each live rank that trains into `run`."""
    ranks = {}
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            words = (process / "cmdline").read_text().split("\0")
            if words[0] == DEEPPIPE and f"--out={run}" in words:
                for variable in (process / "environ").read_bytes().split(b"\0"):
                    if variable.startswith(b"PMIX_RANK="):
                        ranks[int(variable.partition(b"=")[2])] = int(process.name)
    return ranks


def send(pid: int, number: signal.Signals) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)


class RunTest(Case):
    """Gives each test a corpus, a config of an endless run, and that run's folder."""

    folder_for_each_test = True
    config = CONFIG.format(steps=ENDLESS)
    pairs = 200

    def setUp(self) -> None:
        super().setUp()
        self.out = self.folder / "run"
        self.log = self.folder / "log"
        self.log.touch()

    def set_steps(self, steps: int) -> None:
        (self.folder / "config.txtpb").write_text(CONFIG.format(steps=steps))

    def launch(self, launcher: Sequence[str], *keys: str) -> subprocess.Popen[bytes]:
        """Starts or resumes the run, with a new log."""
        train = [DEEPPIPE, *self.training(self.out)]
        with self.log.open("w") as log:
            job = subprocess.Popen(
                [*launcher, *train, "runtime.device=cpu", *keys],
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self.addCleanup(self.end, job)
        return job

    def end(self, job: subprocess.Popen[bytes]) -> None:
        job.kill()
        job.wait()
        for pid in ranks_of(self.out).values():
            send(pid, signal.SIGKILL)
        wait_until(lambda: not ranks_of(self.out), "the killed ranks to go")

    def expect_exit(self, job: subprocess.Popen[bytes], status: int) -> None:
        self.assertEqual(job.wait(PATIENCE_SECONDS), status, self.log.read_text())

    def steps_done(self) -> int:
        return len(self.lines("run"))

    def wait_for_steps(self, count: int, alive: Callable[[], bool]) -> None:
        """Waits until the run is `count` steps further than it is now."""
        goal = self.steps_done() + count
        wait_until(lambda: self.steps_done() >= goal or not alive(), f"step {goal}")
        self.assertTrue(alive(), self.log.read_text())

    def expect_same_as_unbroken(self) -> None:
        """The weights and the metrics are those of one rank that was never interrupted."""
        self.assertGreater(self.steps_done(), 0)
        self.train("unbroken", f"train.steps={self.steps_done()}", "runtime.device=cpu")
        self.assert_same("run", "unbroken")
