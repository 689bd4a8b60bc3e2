"""A Slurm of our own on this machine: three nodes with two CPUs, of which two have two pretend GPUs."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from commands import ENVIRONMENT

NODES = {"a": "a100", "b": "v100-32", "c": None}  # with their GPUs' type
SEARCHED = f"{os.environ['PATH']}:/usr/sbin"


class Cluster:
    def __init__(self, home):
        self.home = home
        self.environment = ENVIRONMENT | {"PATH": f"{home}/bin:{SEARCHED}", "GLOO_SOCKET_IFNAME": "lo"}

    def ask(self, *words):
        return subprocess.run(words, env=self.environment, capture_output=True, text=True).stdout

    def wait_until(self, condition, seconds=600):
        deadline = time.monotonic() + seconds
        while not (found := condition()):
            assert time.monotonic() < deadline, self.ask("squeue")
            time.sleep(0.3)
        return found

    def preempt(self, job):
        """Send a job of a higher tier to its nodes."""
        nodes = f"--nodelist={job['NodeList']}"
        self.ask(
            "sbatch", "-p", "urgent", nodes, "--exclusive", "--comment=urgent", "-o/dev/null", "--wrap=true"
        )

    def jobs(self):
        """What Slurm knows of every job, oldest first."""
        lines = self.ask("scontrol", "--oneliner", "show", "jobs").splitlines()
        return [dict(w.split("=", 1) for w in line.split() if "=" in w) for line in lines if "JobId=" in line]


def _configure(home):
    with ExitStack() as stack:
        ports = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(4)
        ]
    host = socket.gethostname().partition(".")[0]
    settings = {
        "ClusterName": "tests",
        "SlurmUser": "root",
        "SlurmctldHost": f"{host}(127.0.0.1)",
        "SlurmctldPort": ports.pop(),
        "CommunicationParameters": "NoCtldInAddrAny,NoInAddrAny",
        "AuthInfo": f"socket={home}/munge",
        "StateSaveLocation": home,
        "SlurmdSpoolDir": home / "%n",
        "SlurmctldPidFile": home / "controller.pid",
        "SlurmdPidFile": home / "%n.pid",
        "ProctrackType": "proctrack/linuxproc",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_CPU_Memory",
        "SlurmdParameters": "config_overrides",
        "SchedulerParameters": "batch_sched_delay=0,sched_interval=1",
        "GresTypes": "gpu",
        "PreemptType": "preempt/partition_prio",
        "PreemptMode": "CANCEL",
        "MinJobAge": 7200,
        "MailProg": shutil.which("true"),
    }
    lines = [f"{name}={value}" for name, value in settings.items()]
    devices = []
    for (node, kind), port in zip(NODES.items(), ports, strict=True):
        (home / node).mkdir()
        lines.append(
            f"NodeName={node} NodeHostname={host} NodeAddr=127.0.0.1 Port={port} CPUs=2 RealMemory=16000"
        )
        if kind:
            lines[-1] += f" Gres=gpu:{kind}:2"
            devices.append(f"NodeName={node} Name=gpu Type={kind} File={home}/{node}/gpu[0-1]\n")
            for gpu, device in enumerate(("null", "zero")):
                (home / node / f"gpu{gpu}").symlink_to(f"/dev/{device}")
    lines += [
        "PartitionName=usual Nodes=ALL Default=YES MaxTime=1-00:00:00",
        "PartitionName=short Nodes=a MaxTime=30",
        "PartitionName=urgent Nodes=ALL PriorityTier=2",
    ]
    (home / "slurm.conf").write_text("\n".join(lines) + "\n")
    (home / "gres.conf").write_text("".join(devices))
    # Inside a job the executor drops SLURM_CONF, so each client sets it.
    (home / "bin").mkdir()
    for name in ("sacct", "sacctmgr", "sbatch", "scancel", "scontrol", "sinfo", "squeue", "srun", "sshare"):
        script = home / "bin" / name
        script.write_text(f'#!/bin/sh\nexport SLURM_CONF={home}/slurm.conf\nexec {shutil.which(name)} "$@"\n')
        script.chmod(0o755)


@pytest.fixture(scope="session")
def cluster():
    if os.geteuid() or not all(
        shutil.which(name, path=SEARCHED) for name in ("slurmd", "slurmctld", "munged")
    ):
        pytest.skip("starting Slurm needs root, and Debian's slurm-wlm and munge")
    if not socket.gethostbyname(socket.gethostname()).startswith("127."):
        pytest.skip("Slurm would listen beyond this machine, whose name is not a loopback address")
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm")))  # short, for the socket
        _configure(home)
        cluster, log = Cluster(home), stack.enter_context((home / "daemons.log").open("w"))

        def start(*words):
            environment = cluster.environment | {"SLURM_CONF": str(home / "slurm.conf")}
            daemon = stack.enter_context(subprocess.Popen(words, env=environment, stdout=log, stderr=log))
            stack.callback(daemon.terminate)

        (home / "key").write_bytes(os.urandom(128))
        files = [f"--{name}-file={home}/{name}" for name in ("key", "pid", "seed")]
        start("munged", "--foreground", "--force", f"--socket={home}/munge", *files)
        cluster.wait_until((home / "munge").exists, 20)
        start("slurmctld", "-D")
        for node in NODES:
            start("slurmd", "-D", "-N", node)
        cluster.wait_until(lambda: cluster.ask("sinfo", "-hp", "usual", "-o", "%D %T") == "3 idle\n", 60)
        yield cluster
        cluster.ask("scancel", "--me")
        cluster.wait_until(lambda: not cluster.ask("squeue", "-h"), 60)
