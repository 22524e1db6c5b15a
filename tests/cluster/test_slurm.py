"""The shipped sbatch scripts, unedited, against a real slurmctld and two slurmd."""

import contextlib
import os
import re
import shlex
import shutil
import signal
import subprocess
import unittest
from collections.abc import Sequence
from pathlib import Path

from cluster_case import ON_HOST, RunTest, ranks_of
from harness import DEEPPIPE, wait_until
from slurm import output, restore_node2, running_slurm

LAUNCH = Path(__file__).parents[2] / "launch"
ON_CPUS = ("--gres=none", "--ntasks-per-node=2", "--cpus-per-task=1")
ENDED = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT")


def setUpModule() -> None:
    stack = contextlib.ExitStack()
    unittest.addModuleCleanup(stack.close)
    stack.enter_context(running_slurm())


class SlurmTest(RunTest):
    def submit(self, script: str, *options: str, keys: Sequence[str] = ()) -> None:
        os.environ["RUN"] = str(self.out)
        place = [f"--chdir={self.folder}", "--output=log"]
        self.job = output("sbatch", "--parsable", *place, *options, str(LAUNCH / script), *keys)
        self.addCleanup(subprocess.run, ["scancel", "--quiet", self.job])

    def field(self, name: str) -> str:
        return str(re.findall(rf"\b{name}=(\S+)", output("scontrol", "show", "job", self.job))[0])

    def alive(self) -> bool:
        return self.field("JobState") not in ENDED

    def expect_end(self, state: str, restarts: int) -> None:
        wait_until(lambda: not self.alive(), "the job to end", poll_seconds=0.3)
        found = (self.field("JobState"), int(self.field("Restarts")))
        self.assertEqual(found, (state, restarts), self.log.read_text())

    def expect_requeue_and_finish(self) -> None:
        wait_until(lambda: "stopped at" in self.log.read_text() or not self.alive(), "the stop")
        stopped_at = self.steps_done()
        self.set_steps(stopped_at + 5)
        self.expect_end("COMPLETED", restarts=1)
        self.assertIn(f"resuming after step {stopped_at}\n", self.log.read_text())
        hosts = re.findall(r"^rank \d +(\w+)", self.log.read_text(), re.MULTILINE)
        self.assertEqual(hosts, ["node1", "node1", "node2", "node2"] * 2)
        self.expect_same_as_unbroken()

    def expect_cancel_to_save(self, script: str) -> None:
        self.submit(script, *ON_CPUS, "--export=ALL,KILL_DELAY=5")
        self.wait_for_steps(3, self.alive)
        output("scancel", self.job)
        self.expect_end("CANCELLED", restarts=0)
        saved = self.out / f"checkpoints/step-{self.steps_done():08}"
        self.assertTrue(saved.is_dir(), self.log.read_text())

    def test_under_srun_the_time_limits_warning_requeues_to_the_same_bytes(self) -> None:
        # The warning is due at once, and SLURM looks every 30 seconds.
        self.submit("train_srun.sbatch", *ON_CPUS, "--time=24:00:00")
        self.wait_for_steps(3, self.alive)
        output("scontrol", "update", f"job={self.job}", "TimeLimit=4")
        self.expect_requeue_and_finish()

    def test_under_srun_a_stop_without_a_warning_requeues(self) -> None:
        self.submit("train_srun.sbatch", *ON_CPUS)
        self.wait_for_steps(3, self.alive)
        log = (self.out / "logs/rank-3.log").read_text()
        os.kill(int(re.findall(r"is process (\d+)", log)[0]), signal.SIGUSR1)
        self.expect_requeue_and_finish()

    def test_a_study_measures_its_points_under_either_launcher(self) -> None:
        model = "base { model { hidden: 16 ffn: 16 vocab_size: 50 } } steps: 1 profile_seconds: 0"
        config = self.folder / "study.txtpb"
        config.write_text(model + " sweeps { depth: 6 ranks: 4 }")
        array = [
            "--array=0",
            f"--export=ALL,CONFIG={config},OUT=array",
            str(LAUNCH / "study_array.sbatch"),
        ]
        wrapped = ['--wrap=mpirun "$DEEPPIPE" study --config=study.txtpb --out=mpirun']
        for out, job in (("array", array), ("mpirun", wrapped)):
            options = ["--wait", "--nodes=2", *ON_CPUS, f"--chdir={self.folder}", "--output=log"]
            subprocess.run(["sbatch", *options, *job], timeout=120, capture_output=True)
            self.assertIn(", measured ", self.log.read_text(), out)

    def test_under_mpirun_a_warning_requeues_to_the_same_bytes(self) -> None:
        self.submit("train_mpirun.sbatch", *ON_CPUS)
        self.wait_for_steps(3, self.alive)
        output("scancel", "--batch", "--signal=USR1", self.job)
        self.expect_requeue_and_finish()

    def test_under_srun_a_cancelled_job_saves_and_stays_cancelled(self) -> None:
        self.expect_cancel_to_save("train_srun.sbatch")

    def test_under_mpirun_a_cancelled_job_saves_and_stays_cancelled(self) -> None:
        self.expect_cancel_to_save("train_mpirun.sbatch")

    def test_the_default_asks_for_gpus_and_bad_input_is_not_requeued(self) -> None:
        self.submit("train_srun.sbatch", "--export=ALL,CUDA_VISIBLE_DEVICES=", "--cpus-per-task=1")
        self.expect_end("FAILED", restarts=0)
        self.assertEqual(self.field("NumTasks"), "8")
        self.assertEqual(self.log.read_text().count("SLURM gave"), 1, self.log.read_text())

    def test_without_gres_the_configs_device_holds(self) -> None:
        (self.folder / "config.txtpb").write_text('runtime { device: "cuda" }')
        self.submit("train_mpirun.sbatch", *ON_CPUS, "--export=ALL,CUDA_VISIBLE_DEVICES=")
        self.expect_end("FAILED", restarts=0)
        self.assertIn("runtime.device=cuda, but", self.log.read_text())

    def test_each_task_of_an_array_requeues_past_a_filter_and_a_busy_controller(self) -> None:
        busy = self.folder / "squeue"
        real = shutil.which("squeue")
        busy.write_text(
            f'#!/bin/sh\nmkdir "$0.$SLURM_JOB_ID" 2>/dev/null || exec {real} "$@"\nexit 1\n'
        )
        busy.chmod(0o755)
        variables = f"--export=ALL,SQUEUE_PARTITION=other,PATH={self.folder}:{os.environ['PATH']}"
        small = ("--nodes=1", "--ntasks-per-node=1", "--mem=500")
        self.submit("train_srun.sbatch", *ON_CPUS, *small, "--array=0-1", variables)
        runs = ("run-0", "run-1")
        wait_until(lambda: all(self.lines(run) for run in runs), "both tasks")
        output("scancel", "--batch", "--signal=USR1", self.job)
        wait_until(lambda: self.log.read_text().count("stopped at") == 2, "both stops")
        self.set_steps(max(len(self.lines(run)) for run in runs) + 1)
        array = self.job
        for task in (0, 1):
            self.job = f"{array}_{task}"
            self.expect_end("COMPLETED", restarts=1)

    def test_after_a_dead_rank_the_job_goes_on_up_to_the_limit(self) -> None:
        self.submit("train_srun.sbatch", *ON_CPUS, "--export=ALL,MAX_FAILURES=1")
        log = self.out / "logs/rank-3.log"
        for tries in (1, 2):
            self.wait_for_steps(3, self.alive)
            pid = int(re.findall(r"is process (\d+)", log.read_text())[tries - 1])
            others = set(ranks_of(self.out).values())
            os.kill(pid, signal.SIGKILL)
            wait_until(
                lambda ended=others: not ended & set(ranks_of(self.out).values()),
                "the ranks to end",
            )
        self.expect_end("FAILED", restarts=0)
        self.assertIn("goes on with 4 rank(s) on node1,node2", self.log.read_text())
        self.assertIn("already come back from 1 failure", self.log.read_text())

    def lose_node2(self, script: str, *keys: str, noticed: bool) -> None:
        """Cuts it off once the job has a checkpoint. SLURM itself would notice after minutes."""
        options = (
            "--gres=none",
            "--ntasks-per-node=3",
            "--cpus-per-task=1",
            "--export=ALL,NODE_TIMEOUT=4",
        )
        self.submit(
            script, *options, keys=("train.checkpoint_every=3", "runtime.timeout_seconds=4", *keys)
        )
        self.wait_for_steps(8, self.alive)
        self.addCleanup(restore_node2)
        output(ON_HOST, "node2", "ip link set wire down")
        if noticed:
            output("scontrol", "update", "nodename=node2", "state=down", "reason=test")

    def expect_to_outlive_node2(self, script: str, noticed: bool) -> None:
        replicas = "pipeline.data_parallel=2"
        self.lose_node2(script, replicas, noticed=noticed)
        # The ranks that go on read the config again, and none gets this far before the loss.
        self.set_steps(self.steps_done() + 10)
        wait_until(lambda: "has lost node2" in self.log.read_text(), "the loss to be found")
        # SLURM keeps a job COMPLETING while a node that it has not given up on is silent.
        output(ON_HOST, "node2", "ip link set wire up")
        self.expect_end("COMPLETED", restarts=0)
        self.assertIn("goes on with 2 rank(s) on node1\n", self.log.read_text())
        self.assertIn("resuming after step", self.log.read_text())
        self.train("unbroken", replicas, "runtime.device=cpu", ranks=2)
        self.assert_same("run", "unbroken")

    def test_under_srun_a_job_outlives_a_node_and_keeps_its_replicas_and_bytes(self) -> None:
        self.expect_to_outlive_node2("train_srun.sbatch", noticed=True)

    def test_under_mpirun_it_does_so_before_slurm_has_noticed(self) -> None:
        self.expect_to_outlive_node2("train_mpirun.sbatch", noticed=False)

    def test_a_job_that_no_longer_suits_its_nodes_is_requeued(self) -> None:
        self.lose_node2(
            "train_srun.sbatch", "pipeline.partition=2,2,2,2,2,2", "pipeline.chunks=1", noticed=True
        )
        wait_until(
            lambda: self.field("Restarts") == "1" or not self.alive(),
            "the requeue",
            poll_seconds=0.3,
        )
        self.assertIn("does not suit what is left", self.log.read_text())
        self.assertEqual(self.field("Restarts"), "1")

    def test_commands_run_in_an_interactive_step(self) -> None:
        self.set_steps(1)
        commands = (
            ["--version"],
            ["prepare", "--train=train", "--langs=de-en", "--out=new"],
            self.training("run"),
        )
        shell = " && ".join(shlex.join([DEEPPIPE, *words]) for words in commands)
        srun = shlex.join(["srun", "--ntasks=4", "--pty", "bash", "-c", shell])
        subprocess.run(
            ["script", "-qec", srun, "log"], cwd=self.folder, timeout=120, stdout=subprocess.DEVNULL
        )
        self.assertEqual(self.steps_done(), 1, self.log.read_text())

    def test_ranks_use_only_the_cores_that_slurm_gave(self) -> None:
        self.set_steps(1)
        self.expect_exit(self.launch(["srun", "--mpi=pmix", "--ntasks=1", "--cpus-per-task=1"]), 0)
        self.assertRegex(self.log.read_text(), r"\b1 thread")

    def test_plain_srun_is_refused_once_with_the_flag_to_add(self) -> None:
        for flags in ([], ["--mpi=pmi2"]):
            self.expect_exit(self.launch(["srun", "--nodes=2", "--ntasks=4", *flags]), 2)
            self.assertEqual(self.log.read_text().count("--mpi=pmix"), 1, self.log.read_text())
            self.assertFalse(self.out.exists())
