"""A real SLURM on the two hosts of the tests' private cluster."""

import contextlib
import os
import shlex
import stat
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from cluster_case import ON_HOST
from harness import wait_until

NODES = ("node1", "node2")
# A requeued job waits for its old credential to expire, which takes two minutes by default.
SLURM_CONF = """
ClusterName=test
SlurmctldHost=node1
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool.%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.%n.pid
TmpFS={folder}/tmp.%n
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=node[1-2] CPUs=16 RealMemory=4000 Gres=gpu:4
PartitionName=all Nodes=ALL Default=YES State=UP
"""


def output(*command: str) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def write_settings(folder: Path) -> None:
    (folder / "slurm.conf").write_text(SLURM_CONF.format(folder=folder))
    # A newer slurmd insists on the machine's cgroups unless it is told to leave them alone.
    if int(output("slurmd", "-V").split()[1].split(".")[0]) >= 24:
        (folder / "cgroup.conf").write_text("CgroupPlugin=disabled\n")
    # SLURM hands out these stand-ins for GPUs, so that it accepts the scripts as they are shipped.
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-3]\n")
    for gpu in range(4):
        os.mknod(folder / f"gpu{gpu}", stat.S_IFCHR | 0o600, os.stat(os.devnull).st_rdev)
    for node in NODES:
        (folder / f"tmp.{node}").mkdir()
    (folder / "munge.key").write_bytes(os.urandom(128))
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")


@contextlib.contextmanager
def daemon(host: str, *command: str) -> Iterator[None]:
    log = Path(os.environ["SLURM_CONF"]).with_name(f"{command[0]}.{host}.log")
    with log.open("w") as file:
        process = subprocess.Popen(
            [ON_HOST, host, f"exec {shlex.join(command)}"], stdout=file, stderr=file
        )
    try:
        yield
    except AssertionError:
        print(log.read_text())
        raise
    finally:
        process.kill()
        process.wait()


@contextlib.contextmanager
def running_slurm() -> Iterator[None]:
    folder = Path(tempfile.mkdtemp())
    write_settings(folder)
    files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
    socket = folder / "munge.socket"
    with contextlib.ExitStack() as daemons:
        munged = ["munged", "--foreground", "--force", f"--socket={socket}", *files]
        daemons.enter_context(daemon("node1", *munged))
        wait_until(socket.exists, "munged")
        daemons.enter_context(daemon("node1", "slurmctld", "-D", "-i"))
        for node in NODES:
            daemons.enter_context(daemon(node, "slurmd", "-D", "-N", node))
        wait_until(lambda: output("sinfo", "--noheader", "--format=%D %t") == "2 idle", "slurmd")
        yield


def restore_node2() -> None:
    output(ON_HOST, "node2", "ip link set wire up")

    def is_back() -> bool:
        resume = ["scontrol", "update", "nodename=node2", "state=resume"]
        state = output("sinfo", "--noheader", "--nodes=node2", "--format=%t")
        if state != "idle":
            subprocess.run(resume, capture_output=True)
        return state == "idle"

    wait_until(is_back, "node2 to come back", poll_seconds=0.5)
