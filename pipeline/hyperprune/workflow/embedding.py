"""Fitting into the workflow that Snakemake runs, which may be the user's."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hyperprune.config.load import load_config
from hyperprune.config.schema import Config
from hyperprune.errors import InputError
from hyperprune.workflow.machine import within_quota


def config_of(workflow: Any, config: dict[str, Any]) -> Config:
    """A module's own `config`, else the command line's, else that of a workflow that includes ours."""
    given = workflow.config_settings
    workflow.configfiles[:] = [
        Path(file).absolute() for file in workflow.configfiles
    ]  # `--report` reads them
    if config and not workflow.modifier.is_main_snakefile():
        return load_config([], [dict(config)])
    if given.configfiles or not config:  # from the files, since Snakemake's reading turns `no` into false
        return load_config(given.configfiles, [dict(given.config)])
    return load_config([], [{"name": Path(file).stem} for file in workflow.configfiles] + [dict(config)])


def prefix_of(workflow: Any, config: dict[str, Any], folder: Path) -> Path:
    """A module's run folder, spelt as its `output` is: absolute, or from the working directory."""
    if workflow.modifier.modify_path("any") != "any":
        raise InputError(
            "module: `prefix` cannot move a run. Remove it, and set `output` in the module's config."
        )
    prefix = folder if Path(config.get("output", "")).is_absolute() else Path(os.path.relpath(folder))
    if {"{", "}"} & set(str(prefix)):
        raise InputError(f"{prefix}: a module's rules cannot name a folder with braces. Use another `name`.")
    return prefix


def keep_to_quota(workflow: Any) -> None:
    """Snakemake takes `--cores all` for all cores of the host, even in a container that may use a few."""
    from snakemake.utils import available_cpu_count

    if (cores := workflow.resource_settings.cores) == available_cpu_count():
        workflow.register_resource("_cores", within_quota(cores))


def add_handlers(workflow: Any, start: Callable[[], None], *ends: Callable[[], None]) -> None:
    """Run these after the workflow's own `onstart`, `onsuccess` and `onerror`.

    Snakemake keeps only one of each, and none of a module's.
    """

    def both(theirs: Callable[[Any], None], ours: Callable[[], None]) -> Callable[[Any], None]:
        def handler(log: Any) -> None:
            theirs(log)
            ours()

        return handler

    for name, ours in zip(("_onstart", "_onsuccess", "_onerror"), (start, *ends), strict=True):
        setattr(workflow, name, both(getattr(workflow, name), ours))
