"""Becomes the torchrun of a job: on this machine with GPUs of its own, or on each node of a Slurm allocation.

Every job passes through here, so it imports little.
"""

import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import IO, NoReturn

from hyperprune.files import lock
from hyperprune.workflow.machine import visible_gpus

_TORCHRUN = [sys.executable, "-m", "hyperprune.workflow.torchrun"]
_MASTER = "HYPERPRUNE_MASTER"  # set for the tasks of `srun`


def claim(gpus: list[str], count: int) -> dict[str, IO[str]]:
    """Wait until `count` of `gpus` are free of this user's other jobs. The files hold them while open."""
    # Slurm may number every allocation's GPUs from 0.
    folder = Path(
        tempfile.gettempdir(), f"hyperprune-gpus-{os.getuid()}-{os.environ.get('SLURM_JOB_ID', '')}"
    )
    folder.mkdir(mode=0o700, exist_ok=True)
    while True:
        held: dict[str, IO[str]] = {}
        for gpu in gpus:
            with suppress(BlockingIOError):
                held[gpu] = lock(folder / gpu.replace("/", "_"), wait=False)
            if len(held) == count:
                return held
        for claimed in held.values():  # two jobs must not each sit on half of what they need
            claimed.close()
        time.sleep(0.5 + os.getpid() % 100 / 200)


def _become(*words: object) -> NoReturn:
    os.execvp(str(words[0]), [*map(str, words)])


def _output(*words: str) -> str:
    return subprocess.run(words, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


def _spread(nodes: int, threads: str) -> NoReturn:
    """Run this module again on every node. This is the first, where the processes will meet."""
    listed = _output("squeue", "--noheader", "--jobs", os.environ["SLURM_JOB_ID"], "--format=%N")
    first = _output("scontrol", "show", "hostnames", listed).split()[0]
    address = _output("scontrol", "show", "node", first).partition("NodeAddr=")[2].split()[0]
    # Bound but not listening, the port is offered to nobody else, and torchrun can still take it.
    reserved = socket.socket()
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reserved.bind(("", 0))
    reserved.set_inheritable(True)
    os.environ[_MASTER] = f"{address} {reserved.getsockname()[1]}"
    srun = [
        "srun",
        f"--nodes={nodes}",
        f"--ntasks={nodes}",
        f"--cpus-per-task={threads}",
        "--kill-on-bad-exit",
    ]
    _become(*srun, sys.executable, "-m", "hyperprune.workflow.launch", *sys.argv[1:])


def main(
    nodes: str, processes: str, device: str, grace: str, folder: str, threads: str, log: str
) -> NoReturn:
    """`grace` is the seconds that the job has to save, once it is told to stop."""
    if int(nodes) > 1 and _MASTER not in os.environ:
        _spread(int(nodes), threads)
    gpus = [] if device == "cpu" else visible_gpus()
    if len(gpus) >= int(processes) and int(nodes) == 1:  # with too few, the stage says so
        held = claim(gpus, int(processes))
        for file in held.values():
            os.set_inheritable(file.fileno(), True)
        gpus = list(held)
    if gpus or "SLURM_JOB_ID" in os.environ:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    meeting = ["--standalone", "--local-addr", "127.0.0.1"]
    if int(nodes) > 1:
        address, port = os.environ[_MASTER].split()
        meeting = [f"--nnodes={nodes}", f"--node-rank={os.environ['SLURM_NODEID']}"]
        meeting += [f"--master-addr={address}", f"--master-port={port}"]
    stage = ["-m", "hyperprune.stages", folder, threads, log]
    _become(*_TORCHRUN, grace, *meeting, f"--nproc-per-node={processes}", *stage)


if __name__ == "__main__":
    main(*sys.argv[1:])
