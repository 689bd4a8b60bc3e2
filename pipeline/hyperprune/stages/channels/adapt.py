"""Retrain a shared network while its devices' structures adapt to it."""

from dataclasses import replace

from hyperprune.config.search import LearntConfig
from hyperprune.engine.keeping import Checkpoint, snapshot
from hyperprune.engine.loop import StepRange
from hyperprune.engine.replicas import all_gather
from hyperprune.models.model import Model
from hyperprune.objectives.devices import TrainParts
from hyperprune.objectives.regularised import Regularised
from hyperprune.objectives.training import Train
from hyperprune.plan.settings import Adapt, Search
from hyperprune.search import adaptive
from hyperprune.search.adaptive import SHARE
from hyperprune.search.learnt import Gates
from hyperprune.search.targets import target_for
from hyperprune.stages.channels.retrain import cuts_of, start, training
from hyperprune.stages.channels.spaces import space_of
from hyperprune.stages.context import Context
from hyperprune.stages.epochs import checkpointing, writing
from hyperprune.stages.members import budgets_in, cut_devices, deliver
from hyperprune.store.folder import read_card, restore_weights, save_weights
from hyperprune.store.members import Member, read_members
from hyperprune.store.structures import GENERATOR, Chosen, read_structures, save_structure
from hyperprune.structure import ChannelSpace, Structure
from hyperprune.structure.copying import duplicate


def adapt(context: Context, settings: Adapt) -> None:
    model, config = start(context, settings)
    members = read_members(context.input("model"))
    if config.epochs:
        inner = space_of(model, settings.searched.exclude)
        model = Model(inner.model, model.card).place(context.replica.device)
        objective, steps = training(context, settings, model, config)
        task = Regularised(model, objective, config, steps.total)
        members = _retrain_adaptively(context, settings.searched, task, inner, steps, members)
    deliver(context, model, members)


def _retrain_adaptively(
    context: Context,
    searched: Search,
    task: Train,
    inner: ChannelSpace,
    step_range: StepRange,
    members: list[Member],
) -> list[Member]:
    """Returns the adapted devices, or `members` if the given weights stay."""
    given = None
    if step_range.given:
        whole = Train(context.model("model"), task.objective, task.config, step_range.total)
        untouched = TrainParts(whole, cuts_of(members))
        given = Checkpoint(
            0, context.engine.assess(untouched, context.data, step_range), snapshot(task.module)
        )
    step_range = replace(step_range, first=int(SHARE * step_range.total))
    space = space_of(context.model("dense"), searched.exclude)
    shared, *unadapted = read_structures(context.input("search"))
    moving = replace(step_range, first=0, stop=step_range.first, validate=0)
    devices = _adapt(context, searched, task, space, shared, inner, moving)
    adapted = cut_devices(context, space, shared, devices)
    assert isinstance(task.module, Model)
    engine = checkpointing(context, task.module, adapted)
    improved = engine.fit(TrainParts(task, cuts_of(adapted)), context.data, step_range, given) > 0
    if context.leads:
        save_structure(space, context.output, shared, devices if improved else unadapted)
    return adapted if improved else members


def _adapt(
    context: Context,
    searched: Search,
    weights: Train,
    space: ChannelSpace,
    shared: Chosen,
    inner: ChannelSpace,
    step_range: StepRange,
) -> list[Chosen]:
    """Train weights and the devices' gates together, then fix the devices' structures."""
    config, name = searched.config, read_card(context.input("dense")).name
    assert isinstance(config, LearntConfig)
    budgets = budgets_in(searched, context.data.info)[1]
    targets = [target_for(space, budget, name, config.align) for budget in budgets]
    gates = Gates(space, getattr(config, "generator", searched.method), config, targets[0], targets)
    task = adaptive.Adapt(weights, gates, shared.structure, inner)
    restore_weights(task.generator, context.input("search") / GENERATOR)

    def chosen() -> list[Chosen]:
        """Machines may round differently, so the first process decides."""
        kept = all_gather([structure.to_json() for structure in task.structures()], context.replica)[0]
        pairs = zip(kept, budgets, strict=True)
        return [Chosen(Structure.from_json(each), str(budget)) for each, budget in pairs]

    def write(within: Context) -> None:
        deliver(within, duplicate(task.model), cut_devices(context, space, shared, chosen()), onnx=False)

    writing(context, write).phase("adaptive").fit(task, context.data, step_range)
    if context.leads:
        save_weights(task.generator.state_dict(), context.output / GENERATOR)
    return chosen()
