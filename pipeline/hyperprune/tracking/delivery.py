"""A delivery to MLflow that takes its turn, ends in time and never raises. Imports MLflow late."""

from collections.abc import Callable, Sequence
from pathlib import Path
from socket import gaierror

from hyperprune.errors import InputError
from hyperprune.plan.jobs import Plan, Variant
from hyperprune.tracking.connection import connect, open_experiment
from hyperprune.tracking.receipt import Receipt
from hyperprune.tracking.store import output_of, public, redact
from hyperprune.tracking.turn import Turn
from hyperprune.tracking.views import saved_views


def deliver(
    run: Path,
    plan: Plan,
    uri: str,
    plots: Callable[[Variant], Sequence[Path]] = lambda variant: (),
    abandoned: bool = False,
    recommended: tuple[str, str | None] | None = None,
) -> Receipt:
    """Send the store whatever it lacks of the run folder, and each complete variant's `plots`.

    `recommended` is a variant's folder and its member, if any. Without it, a current variant keeps its mark.
    """
    receipt, output = Receipt(), output_of(run)
    allowance = 60 + 2 * len(plan.jobs)  # seconds; a healthy store needs a small part of it
    try:
        client = connect(uri, output)
        from hyperprune.tracking.locations import Locations
        from hyperprune.tracking.mirror import Mirror

        with Turn(run, allowance) as turn:
            locations = Locations(uri, output)
            locations.follow()
            experiment = open_experiment(client, uri, plan.config["name"], output)
            for name, view in saved_views().items():
                if name not in experiment.tags:
                    client.set_experiment_tag(experiment.experiment_id, name, view)
            mirror = Mirror(client, experiment, locations, run, plan, turn)
            for variant in plan.variants:
                mirror.update(variant, plots(variant), abandoned, receipt)
            mirror.close(recommended)
    except Exception as error:  # MLflow passes on the errors of every driver and file system
        problem = f"MLflow at {public(uri)} is not up to date ({cause(error, uri)})"
        receipt.problem = str(error).removesuffix(".") if isinstance(error, InputError) else problem
        receipt.passing = not isinstance(error, InputError)
    return receipt


def cause(error: BaseException, uri: str) -> str:
    """One line. A network's own error says more than the layers that wrap it."""
    inner: BaseException | None = error
    while inner:
        if isinstance(inner, ConnectionError | TimeoutError | gaierror):
            error = inner
            break
        inner = inner.__cause__ or inner.__context__
    return f"{type(error).__name__}: {redact(str(error), uri).strip()}".splitlines()[0][:300]
