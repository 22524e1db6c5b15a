"""Four ranks on two hosts, which talk over TCP."""

import re
import subprocess
import time
from pathlib import Path

from cluster_case import ON_HOST, RunTest, ranks_of
from harness import DEEPPIPE, PATIENCE_SECONDS, wait_until

EXAMPLE = Path(__file__).parents[2] / "launch/hostfile.example"
TIMEOUT_SECONDS = 5
FEW_SECONDS = 10


def set_wire(state: str) -> None:
    subprocess.run([ON_HOST, "node2", f"ip link set wire {state}"], check=True)


class TwoHostsTest(RunTest):
    def setUp(self) -> None:
        super().setUp()
        (self.folder / "hostfile").write_text(EXAMPLE.read_text().replace("slots=4", "slots=2"))
        self.mpirun = ["mpirun", "--hostfile", "hostfile", "--map-by", "slot", "--bind-to", "none"]
        self.mpirun += ["--mca", "plm_rsh_agent", ON_HOST, "--mca", "btl", "self,tcp"]

    def test_four_ranks_give_the_bytes_of_one(self) -> None:
        self.set_steps(20)
        self.expect_exit(self.launch(self.mpirun, "pipeline.schedule=interleaved"), 0)
        hosts = re.findall(r"^rank \d +(\w+)", self.log.read_text(), re.MULTILINE)
        self.assertEqual(hosts, ["node1", "node1", "node2", "node2"])
        self.expect_same_as_unbroken()

    def test_ranks_dealt_out_in_turn_translate_as_one_does(self) -> None:
        self.set_steps(20)
        self.expect_exit(self.launch([]), 0)
        translate = [DEEPPIPE, "translate", f"--model={self.out}", "--input=valid.de"]
        in_turn = [*(word.replace("slot", "node") for word in self.mpirun), "-n", "3"]
        outputs = [
            subprocess.check_output(
                [*launcher, *translate], cwd=self.folder, timeout=PATIENCE_SECONDS
            )
            for launcher in ([], in_turn)
        ]
        self.assertEqual(*outputs)

    def test_a_cut_link_ends_every_rank_in_time_and_loses_nothing(self) -> None:
        keys = [f"runtime.timeout_seconds={TIMEOUT_SECONDS}", "train.checkpoint_every=3"]
        job = self.launch(self.mpirun, *keys)
        self.wait_for_steps(8, lambda: job.poll() is None)
        self.addCleanup(set_wire, "up")
        set_wire("down")
        cut = time.monotonic()
        self.assertNotEqual(job.wait(PATIENCE_SECONDS), 0)
        wait_until(lambda: not ranks_of(self.out), "the ranks of both hosts to end")
        self.assertLess(time.monotonic() - cut, TIMEOUT_SECONDS + FEW_SECONDS)
        self.assertRegex(self.log.read_text(), r"error: .*rank [23] \(node2\).*waiting for")

        set_wire("up")
        self.set_steps(self.steps_done() + 3)
        self.expect_exit(self.launch(self.mpirun), 0)
        self.assertIn("resuming after step", self.log.read_text())
        self.expect_same_as_unbroken()
