"""A delivery to MLflow that takes its turn, ends in time and never raises. Imports MLflow late."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from socket import gaierror
from typing import IO

from hyperprune.config.jobs import STATE, Plan, Variant
from hyperprune.files import lock
from hyperprune.tracking.connection import connect, open_experiment
from hyperprune.tracking.store import public, redact


@dataclass
class Receipt:
    run_ids: dict[str, str] = field(default_factory=dict)  # by folder, for the variants that arrived whole
    problem: str | None = None  # why the pass stopped early, without credentials


def deliver(
    run: Path,
    plan: Plan,
    uri: str,
    plots: Callable[[Variant], Sequence[Path]] = lambda variant: (),
    abandoned: bool = False,
) -> Receipt:
    """Send the store whatever it lacks of the run folder, and each complete variant's `plots`."""
    receipt = Receipt()
    allowance = 60 + 2 * len(plan.jobs)  # seconds; a healthy store needs a small part of it
    try:
        client = connect(uri)
        from hyperprune.tracking.mirror import Mirror

        with _turn(run, time.monotonic() + allowance):
            experiment = open_experiment(client, uri, plan.config["name"], run.absolute().parent)
            mirror = Mirror(client, experiment, run, plan, time.monotonic() + allowance)
            for variant in plan.variants:
                if run_id := mirror.update(variant, abandoned):
                    if own := plots(variant):
                        mirror.attach_plots(run_id, own)
                    receipt.run_ids[variant.folder] = run_id
    except Exception as error:  # MLflow passes on the errors of every driver and file system
        receipt.problem = f"MLflow at {public(uri)} is not up to date ({_cause(error, uri)})"
    return receipt


def _cause(error: BaseException, uri: str) -> str:
    """One line. A network's own error says more than the layers that wrap it."""
    inner: BaseException | None = error
    while inner:
        if isinstance(inner, ConnectionError | TimeoutError | gaierror):
            error = inner
            break
        inner = inner.__cause__ or inner.__context__
    return f"{type(error).__name__}: {redact(str(error), uri).strip()}".splitlines()[0][:300]


def _turn(run: Path, deadline: float) -> IO[str]:
    """Two passes at once would both create the runs that the store lacks."""
    while True:
        try:
            return lock(run / STATE / "delivery.lock", wait=False)
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise TimeoutError("another delivery is still under way") from None
            time.sleep(0.1)
