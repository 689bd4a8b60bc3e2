"""`hyperprune run`: resolve the config, then start Snakemake on a frozen copy of it."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import psutil

from hyperprune.config.load import load_config
from hyperprune.config.paths import HOME, STATE
from hyperprune.config.schema import Config
from hyperprune.config.text import read_override, read_yaml
from hyperprune.errors import InputError
from hyperprune.files import digest, modified, write_text
from hyperprune.plan.jobs import ERRORS, REPORT
from hyperprune.processes import die_with_parent
from hyperprune.tracking.store import environment, tracking_uri
from hyperprune.workflow.folder import make, run_folder, stand_in
from hyperprune.workflow.run import REQUESTS, show_results
from hyperprune.workflow.slurm import cancel_jobs


def config_from(arguments: list[str]) -> Config:
    """Recipes and files, then `key=value` overrides."""
    files = [word for word in arguments if "=" not in word or os.path.isfile(word)]  # noqa: PTH113 (any length)
    return load_config(files, [read_override(word) for word in arguments if word not in files])


def run(arguments: list[str], cores: int | None, profile: str | None, extra: list[str]) -> int:
    config = config_from(arguments)
    if profile == "slurm" and not any(Path(profile).glob("*.yaml")):
        profile = str(HOME / "workflow" / "profiles" / "slurm")
    if profile and not Path(profile).is_dir():
        raise InputError(f"--profile: {profile} is not a folder. Give `slurm`, or a Snakemake profile's.")
    store = environment(tracking_uri(config.tracking.uri, Path(config.output)))
    folder = run_folder(config)
    workdir = stand_in(folder) if _is_dry(extra) or not make(folder) else folder
    # The URI may hold a password, so it travels in the environment.
    values = {name: value for name, value in asdict(config).items() if name != "tracking"}
    frozen = workdir / STATE / f"config-{digest(values)}.json"
    write_text(frozen, json.dumps(values, indent=1, ensure_ascii=False))

    command = [sys.executable, "-m", "snakemake"]
    if cores or not (profile and any("cores" in read_yaml(file) for file in Path(profile).glob("*.yaml"))):
        command += ["--cores", str(cores or "all")]
    command += extra
    # As a profile, these would open every run with a line of Snakemake's own.
    for name, value in read_yaml(HOME / "profiles" / "default" / "config.yaml").items():
        if f"--{name}" not in extra:
            command += [f"--{name}", *(value if isinstance(value, list) else ())]
    command += [
        "--snakefile",
        str(HOME / "Snakefile"),
        "--configfile",
        str(frozen),
        "--workflow-profile",
        "none",
    ]
    command += ["--profile", str(Path(profile).resolve())] if profile else []
    # On a cluster the stages' own lines go to their logs, so Snakemake says what has been submitted.
    command += [] if extra else ["--quiet", *(["rules", "reason", "host"] if profile else ["all"])]
    report = folder / REPORT / "table.txt"
    before = modified(report)
    status = _wait(
        subprocess.Popen(command, cwd=workdir, env=os.environ | store, preexec_fn=die_with_parent), folder
    )
    if status == 0 and not extra and modified(report) == before:
        show_results(folder)  # there was nothing to do, so the workflow has not
    if status != 0 and shutil.disk_usage(workdir).free < 2**20:  # Snakemake then fails too, without a word
        print(
            f"error: {folder}: No space left on the disk. Free some, and run the same command again.",
            file=sys.stderr,
        )
    elif status == 1 and not extra and not any((folder / ERRORS).glob("*.json")):
        print(
            "error: the workflow failed. Add `-- --printshellcmds` to see Snakemake's messages.",
            file=sys.stderr,
        )
    return status


def _is_dry(extra: list[str]) -> bool:
    if not extra:
        return False
    from snakemake.cli import get_argument_parser

    return get_argument_parser().parse_known_args(extra)[0].dryrun


def _wait(snakemake: subprocess.Popen[bytes], folder: Path) -> int:
    def stop(*_: object) -> None:
        """Snakemake does not pass SIGTERM on to its jobs, which save their state when they get it."""
        with suppress(psutil.Error):
            parent = psutil.Process(snakemake.pid)
            for process in (parent, *parent.children()):
                process.terminate()
        if (folder / REQUESTS).exists():
            cancel_jobs(folder)

    signal.signal(signal.SIGTERM, stop)
    signal.signal(signal.SIGINT, lambda *_: None)  # the terminal sends Ctrl-C to all of them
    status = snakemake.wait()
    return status if status >= 0 else 128 - status
