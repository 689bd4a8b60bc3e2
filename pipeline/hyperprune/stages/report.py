"""Finish the MLflow mirror, then write the summary and the report: `python -m` this, with a run folder."""

import shutil
import sys
from contextlib import suppress
from pathlib import Path

from hyperprune.errors import HyperpruneError, InputError, gist
from hyperprune.files import write_text
from hyperprune.plan.jobs import BEST, EVENTS, RECORD, REPORT, SUPERSEDED, Plan, Variant
from hyperprune.processes import collect_less
from hyperprune.report import federated_table, table
from hyperprune.report.choice import choose
from hyperprune.report.page import render
from hyperprune.report.plots import draw_plots
from hyperprune.report.recommendation import Recommendation, recommend
from hyperprune.report.results import read_results
from hyperprune.report.summary import write_summary
from hyperprune.stages.job import CHECKPOINTS, publish
from hyperprune.stages.usage import Usage
from hyperprune.tracking.delivery import deliver
from hyperprune.tracking.store import public, tracking_uri


def report(run: Path) -> None:
    plan = Plan.load(run)
    job = plan.jobs[REPORT]
    uri = tracking_uri(None, run.parent)
    results = read_results(run, plan)
    choice = choose(results, plan.config["report"]["tolerance"])

    staged = run / job.staged
    shutil.rmtree(staged, ignore_errors=True)
    plots = draw_plots(results, choice, staged)
    layout = federated_table if results.clients else table
    write_text(staged / "table.txt", layout.as_text(results, choice))

    def shown(variant: Variant) -> list[Path]:
        own = (variant.label, variant.seed)
        return [plot.path for plot in plots if plot.owner in (None, own)]

    chosen = ((folder, row["member"]) for folder, row in results.rows if choice and row is choice.row)
    receipt = deliver(run, plan, uri, shown, recommended=next(chosen, None))
    if receipt.problem:
        advice = "Run the same command again to deliver" if receipt.passing else "After that, a run delivers"
        print(f"warning: {receipt.problem}.", file=sys.stderr)
        print(f"The results are complete without it. {advice} the rest.", file=sys.stderr)
    receipt.save(staged, run, uri)

    if choice:
        ignored = shutil.ignore_patterns(".*", RECORD, EVENTS, CHECKPOINTS)
        shutil.copytree(
            run / choice.row["model"], staged / BEST, ignore=ignored, copy_function=shutil.copyfile
        )
        recommend(results, choice).save(staged)
    write_summary(staged, results, choice, receipt.run_ids, public(uri))
    write_text(staged / "report.html", render(plan.config, results, choice, plots))
    if (run / BEST).exists() and not Recommendation.of_run(run):
        print(f"notice: {run / BEST} may be your own, and moves to {SUPERSEDED}/.", file=sys.stderr)
    publish(job, run)
    with suppress(OSError), (run / job.log).open("a", encoding="utf-8") as log:  # its rule makes the log
        print(Usage.now(), file=log)


def main(arguments: list[str]) -> int:
    try:
        if len(arguments) != 1:
            raise InputError("name one run folder, as in: python -m hyperprune.stages.report results/demo")
        report(Path(arguments[0]).absolute())
    except HyperpruneError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except OSError as error:
        print(f"error: the report cannot be written ({gist(error)}).", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    collect_less()
    sys.exit(main(sys.argv[1:]))
