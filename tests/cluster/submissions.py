"""What a config's jobs ask Slurm for, and the `sbatch` line that Snakemake's own executor makes of it."""

from types import SimpleNamespace

from snakemake.iocontainers import Namedlist
from snakemake_executor_plugin_slurm.submit_string import get_submit_command
from snakemake_executor_plugin_slurm.utils import set_gres_string
from snakemake_executor_plugin_slurm.validation import validate_slurm_extra

from hyperprune.config.load import load_config
from hyperprune.config.text import read_override
from hyperprune.plan.families import make_plan
from hyperprune.workflow import slurm
from hyperprune.workflow.allocation import slurm_needs
from hyperprune.workflow.resources import Kind

GOAL, PLAIN = "search.budgets=speedup=2x", "search.budgets=macs=50%"


def requests(*overrides, recipe="demo"):
    """By rule."""
    slurm.partition.cache_clear()
    slurm.objection.cache_clear()
    config = load_config([recipe], map(read_override, ("launch.threads=null", *overrides)))
    kinds = {job.stage: Kind.of(job) for job in make_plan(config).jobs.values() if job.stage != "report"}
    found = slurm_needs(config, kinds.values(), [])
    return {rule: found[kind.name] for rule, kind in kinds.items()}


def sbatch_line(needs, log="log"):
    given = {name: value for name, value in needs.items() if value is not None}
    job = SimpleNamespace(resources=Namedlist(fromdict=given), threads=needs["threads"])
    validate_slurm_extra(job)
    params = {"run_uuid": "run", "slurm_logfile": log, "comment_str": "trial", "account": "", "workdir": None}
    return get_submit_command(
        job, params | {"partition": f"-p {needs['slurm_partition']}"}
    ) + set_gres_string(job)
