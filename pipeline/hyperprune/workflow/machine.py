"""What this machine lets a run use: its GPUs, and its cores under a container's quota."""

import os
import re
import subprocess
from contextlib import suppress
from pathlib import Path

_OWN_GROUPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def visible_gpus() -> list[str]:
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return [gpu for gpu in os.environ["CUDA_VISIBLE_DEVICES"].split(",") if gpu not in ("", "-1")]
    if "SLURM_JOB_ID" in os.environ:
        return []  # the job was granted none, and those of the node are other people's
    try:
        listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout
    except OSError:
        return []
    return re.findall(r"UUID: (MIG-[\w-]+)", listed) or re.findall(r"UUID: (GPU-[\w-]+)", listed)


def within_quota(cores: int) -> int:
    """`cores`, or as many as the CPU quota keeps busy. Threads beyond it are stopped in mid-step."""
    quotas = []
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers:  # cgroup v2
            root, names = _CGROUPS, ["cpu.max"]
        elif "cpu" in controllers.split(","):
            root, names = _CGROUPS / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):  # in a container, the root is its own group
            with suppress(OSError, ValueError):  # without a quota, there is no file or it says `max`
                quota, period = map(int, " ".join((root / group / n).read_text() for n in names).split())
                quotas += [max(1, quota // period)] if quota > 0 else []
    return min([cores, *quotas])
