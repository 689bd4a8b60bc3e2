"""Fit each device's network to its client: correct its label prior, then fine-tune it on its own data.

Clients share their label counts and a few sums over validation examples, and no weights.
"""

import logging
import shutil
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from torch import Tensor

from hyperprune.config.federated import member_name
from hyperprune.config.training import TrainConfig
from hyperprune.engine.federation import over_clients
from hyperprune.engine.loop import Engine
from hyperprune.engine.optimisers import typical_size
from hyperprune.engine.replicas import merged
from hyperprune.engine.scores import measure
from hyperprune.engine.validation import Validation
from hyperprune.models.model import Model
from hyperprune.models.offsets import add_to_logits
from hyperprune.objectives import priors
from hyperprune.objectives.devices import TrainAlone
from hyperprune.objectives.training import epochs_of, sample_of
from hyperprune.plan.settings import Personalise
from hyperprune.protocols import Batch, Replica
from hyperprune.stages.checks import split_name
from hyperprune.stages.context import Context
from hyperprune.stages.members import save_folder
from hyperprune.store.cards import CARD
from hyperprune.store.folder import WEIGHTS, restore_weights, save_weights
from hyperprune.store.members import MEMBERS
from hyperprune.store.onnx_data import ONNX, ONNX_DATA

log = logging.getLogger("hyperprune")
Networks = Callable[[int], Model]  # opens a client's; there may be too many to hold


def personalise(context: Context, settings: Personalise) -> None:
    networks: Networks = partial(_given, context)
    scores = _scores(context, networks, "given")
    if settings.personal.prior:
        networks = partial(_corrected, networks, _offsets(context))
        scores = _scores(context, networks, "corrected")
    epochs = settings.personal.epochs_for(context.data.info.counts)
    context.note({"resolved": {"epochs": epochs}})
    if epochs:
        config = settings.personal.training(epochs, typical_size(context.model("model")))
        tuned = _fine_tuned(context, config, networks)
        if _gains(context, _scores(context, tuned, "fine_tuned"), scores):
            networks = tuned
    for client in context.hosted:
        save_folder(context, networks(client), context.output / member_name(client), onnx=True)
    for name in (CARD, WEIGHTS, ONNX, ONNX_DATA, MEMBERS) if context.leads else ():
        if (file := context.input("model") / name).exists():
            shutil.copyfile(file, context.output / name)


def _given(context: Context, client: int) -> Model:
    return context.model("model", member_name(client))


def _held_out(context: Context, client: int) -> Iterator[Batch]:
    info = context.data.info
    validation = Validation(context.inference_batch, sample_of(info.counts))
    return validation.batches(context.images.client(client), context.seed, len(info.clients))


def _scores(context: Context, networks: Networks, kind: str) -> dict[str, float]:
    """Over all clients' held-out examples, since one client's may be too few to choose by."""
    objective = context.objective()
    own = {i: measure(objective, networks(i), _held_out(context, i)) for i in context.hosted}
    scores = over_clients(objective, merged(own, context.replica).values())
    if context.data.info.counts["val"]:
        context.record({f"{kind}_val_{objective.metric.key}": scores[objective.metric.key]})
    log.debug("%s: %s on %s", kind.replace("_", "-"), objective.metric.described(scores), split_name(context))
    return scores


def _offsets(context: Context) -> Tensor:
    """For each client's logits. A device's own network may have learnt a part of them already."""
    clients, federation = context.data.info.clients, context.engine.federation
    assert federation is not None
    weights = federation.weights(list(range(len(clients))))
    ratios = priors.log_ratios([client.evidence for client in clients], list(weights.values()))
    own = {i: priors.losses(_given(context, i), _held_out(context, i), ratios[i]) for i in context.hosted}
    strength = priors.strength_of(merged(own, context.replica).values())
    context.record({"prior_strength": strength})
    if ratios.any():
        log.info("the clients' label priors are added at strength %g", strength)
    else:
        log.info("the clients' label mixes are alike, so there is no prior to correct")
    return strength * ratios


def _corrected(networks: Networks, offsets: Tensor, client: int) -> Model:
    add_to_logits(model := networks(client), offsets[client])
    return model


def _fine_tuned(context: Context, config: TrainConfig, networks: Networks) -> Networks:
    """A client that has finished leaves only its weights, from which a stopped job goes on."""
    context.note({"resolved": {"lr": config.lr}})

    def file(client: int) -> Path:
        return context.job.work / f"{member_name(client)}.safetensors"

    def opened(client: int) -> Model:
        restore_weights((model := networks(client)).net, file(client))
        return model

    for client in (each for each in context.hosted if not file(each).exists()):
        engine, model = _engine(context, client), networks(client)
        _fit(context, engine, model, config, client)
        save_weights(model.net.state_dict(), file(client))
        shutil.rmtree(str(engine.resume))
    return opened


def _fit(context: Context, engine: Engine, model: Model, config: TrainConfig, client: int) -> None:
    examples = context.data.info.clients[client].counts["train"]
    config = replace(config, batch_size=min(config.batch_size or examples, examples))
    steps = epochs_of(config, examples)
    task = TrainAlone(model, context.objective(config), config, steps.total)
    engine.fit(task, context.images.client(client), steps)


def _engine(context: Context, client: int) -> Engine:
    """For one client by itself, on whichever process hosts it."""
    whole, clients = context.engine, context.data.info.clients
    sizes = {i: clients[i].counts["train"] for i in context.hosted}
    total = sum(sizes.values())
    before, own = sum(size for i, size in sizes.items() if i < client) / total, sizes[client] / total
    return replace(
        whole.phase(member_name(client)),
        replica=Replica(device=context.replica.device),
        federation=None,
        record=lambda values, step: None,
        advice="Lower federated.personalise.lr.",
        progress=lambda share, seconds: whole.progress(before + own * share, seconds / own),  # type: ignore[misc]
    )


def _gains(context: Context, tuned: dict[str, float], given: dict[str, float]) -> bool:
    """On few examples the metric often ties, and then the loss decides."""
    metric = context.objective().metric
    after, before = ((metric.merit(scores), -scores.get("loss", 0)) for scores in (tuned, given))
    worse = after < before
    log.info(
        "fine-tuning is %s: on %s, the devices have %s with it, and %s without",
        *("undone" if worse else "kept", split_name(context), *map(metric.described, (tuned, given))),
    )
    return not worse
