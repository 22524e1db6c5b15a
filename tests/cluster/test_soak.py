"""One run through many faults, each followed by a resume on another layout."""

import os
import random
import signal
import subprocess
import sys
import time

from cluster_case import LAYERS, STOPPED, RunTest, ranks_of, send
from harness import PATIENCE_SECONDS, wait_until

FAULTS = {
    "kill a rank": signal.SIGKILL,
    "kill the job": signal.SIGKILL,
    "freeze a rank": signal.SIGSTOP,
    "warn a rank": signal.SIGUSR1,
    "terminate a rank": signal.SIGTERM,
}
MOMENTS = ("start-up", "a step", "a save")
SCHEDULES = {"gpipe": [1], "1f1b": [1], "interleaved": [2, 3], "zero_bubble": [1], "zb_v": [2]}
TIMEOUT_SECONDS = 4
FEW_SECONDS = 10


def draw_layout(draw: random.Random, ranks: int) -> list[str]:
    schedule = draw.choice(list(SCHEDULES))
    chunks = draw.choice(SCHEDULES[schedule])
    assert ranks * chunks <= LAYERS
    return [
        f"pipeline.schedule={schedule}",
        f"pipeline.chunks={chunks}",
        f"pipeline.recompute={draw.choice(['false', 'true'])}",
        f"runtime.threads={draw.randint(1, 2)}",
        f"train.checkpoint_every={draw.randint(1, 4)}",
    ]


class SoakTest(RunTest):
    def wait_for(self, moment: str, job: subprocess.Popen[bytes], draw: random.Random) -> None:
        if moment == "start-up":
            time.sleep(draw.uniform(0, 0.4))
            return
        wait_until(lambda: "\nstep " in self.log.read_text() or job.poll() is not None, "a step")
        self.wait_for_steps(draw.randint(1, 6), lambda: job.poll() is None)
        if moment == "a step":
            time.sleep(draw.uniform(0, 0.05))
            return
        checkpoints = self.out / "checkpoints"
        wait_until(lambda: any(checkpoints.glob("*.partial")), moment, poll_seconds=0.0005)

    def suffer(self, fault: str, moment: str, draw: random.Random) -> None:
        # A lone rank has no peer to notice that it is frozen.
        ranks = draw.randint(2 if fault == "freeze a rank" else 1, 4)
        keys = draw_layout(draw, ranks)
        if fault == "freeze a rank":
            keys.append(f"runtime.timeout_seconds={TIMEOUT_SECONDS}")
        victim = draw.randrange(ranks)
        story = f"{fault} ({victim} of {ranks}) during {moment}, {' '.join(keys)}"
        print(story, file=sys.stderr)

        job = self.launch(["mpirun", "-n", str(ranks), "--bind-to", "none"], *keys)
        wait_until(lambda: len(ranks_of(self.out)) == ranks, "the ranks", poll_seconds=0.005)
        pids = ranks_of(self.out)
        self.wait_for(moment, job, draw)
        for pid in [job.pid, *pids.values()] if fault == "kill the job" else [pids[victim]]:
            send(pid, FAULTS[fault])
        struck = time.monotonic()
        status = job.wait(PATIENCE_SECONDS)
        wait_until(lambda: not ranks_of(self.out), "the ranks to end")

        log = f"{story}\n{self.log.read_text()}"
        self.assertNotEqual(status, 0, log)
        self.assertNotIn("warning", log)
        if FAULTS[fault] in (signal.SIGKILL, signal.SIGSTOP):
            self.assertLess(time.monotonic() - struck, TIMEOUT_SECONDS + FEW_SECONDS, log)
        # Early in start-up there is no handler yet, and no rank knows another's host.
        if moment == "start-up":
            return
        if fault == "freeze a rank":
            self.assertRegex(log, rf"error: .*rank {victim} \(node1\).*waiting for")
        elif FAULTS[fault] != signal.SIGKILL:
            self.assertEqual(status, STOPPED, log)
            self.assertTrue((self.out / f"checkpoints/step-{self.steps_done():08}").is_dir(), log)

    def test_faults_change_neither_the_weights_nor_the_losses(self) -> None:
        draw = random.Random(int(os.environ.get("SOAK_SEED", 1)))
        # Any five faults in a row are of all five kinds, and any fifteen have each at each moment.
        faults, moments = draw.sample(list(FAULTS), len(FAULTS)), draw.sample(MOMENTS, len(MOMENTS))
        for number in range(int(os.environ.get("SOAK_FAULTS", 10))):
            self.suffer(faults[number % len(faults)], moments[number % len(moments)], draw)
        self.set_steps(self.steps_done() + 3)
        self.expect_exit(self.launch(["mpirun", "-n", "2"]), 0)
        self.assertIn("resuming after step", self.log.read_text())
        self.expect_same_as_unbroken()
