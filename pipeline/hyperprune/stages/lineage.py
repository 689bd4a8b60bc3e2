"""Where a result came from, as MLflow tags."""

import hashlib
import subprocess
from importlib.metadata import version
from pathlib import Path

from hyperprune.config.paths import HOME
from hyperprune.plan.jobs import Job, Plan


def lineage(plan: Plan, job: Job) -> dict[str, str]:
    tags = {f"{package}.version": version(package) for package in ("hyperprune", "torch")}
    # The checkout's commit; from a wheel, that of the repository that holds the results.
    if commit := _commit(HOME if (HOME / ".git").exists() else Path.cwd()):
        tags["mlflow.source.git.commit"] = commit
    weights = Path(job.inputs.get("model", job.prepared), "model.safetensors")
    if weights.exists():
        with weights.open("rb") as file:
            tags["parent_checkpoint_sha256"] = hashlib.file_digest(file, "sha256").hexdigest()
        tags["parent_checkpoint"] = str(weights) if job.inputs else plan.config["model"]["weights"]
    return tags


def _commit(folder: Path) -> str:
    try:
        found = subprocess.run(["git", "rev-parse", "HEAD"], cwd=folder, capture_output=True, text=True)
    except OSError:
        return ""
    return found.stdout.strip() if found.returncode == 0 else ""
