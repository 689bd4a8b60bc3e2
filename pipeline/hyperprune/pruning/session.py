"""One call of `prune`: the recipe's three steps, on a user's model, loaders and loss."""

import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, cached_property, partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from hyperprune.config.search import BaselineConfig, ScoredConfig
from hyperprune.config.training import FEATURES, EngineConfig, RetrainConfig
from hyperprune.data.batchwise import Augmented, Change, OwnChange, changed, changes_for
from hyperprune.engine.loop import Engine, StepRange
from hyperprune.engine.optimisers import typical_size
from hyperprune.engine.scores import measure, scored
from hyperprune.errors import HyperpruneError, InputError, gist
from hyperprune.models.model import logits_of
from hyperprune.objectives.classification import Classification
from hyperprune.objectives.distillation import IMITATION, Imitation, OutputDistillation
from hyperprune.objectives.feature_distillation import FeatureDistillation, FeatureMaps, feature_maps
from hyperprune.objectives.label_free import output_error
from hyperprune.objectives.user_loss import Checked, blamed, cross_entropy
from hyperprune.plan.parts import Handed
from hyperprune.protocols import Batch, Objective, Replica, Scores
from hyperprune.pruning.calibration import FromLoader, replay
from hyperprune.pruning.finetune import distilled, finetune
from hyperprune.pruning.loader import Endless
from hyperprune.pruning.recover import recover, sketch
from hyperprune.pruning.rehearsal import Rehearsal, space_for, without_labels
from hyperprune.pruning.result import takes_pictures
from hyperprune.pruning.search import Found, Limits, imitating, search
from hyperprune.pruning.trials import (
    RECOVERY_BATCHES,
    Divergence,
    first_of,
    trial_engine,
    trial_examples,
)
from hyperprune.pruning.tryout import try_change, try_optimiser
from hyperprune.pruning.user_model import UNLABELLED, Losses, UserModel, as_pair
from hyperprune.search.own import Subject
from hyperprune.structure import Cut
from hyperprune.structure.calls import Call, Example, map_tensors, tensors_in
from hyperprune.structure.copying import duplicate, in_mode
from hyperprune.structure.hooks import calls_to
from hyperprune.structure.parts import Parts
from hyperprune.structure.soundness import untouched
from hyperprune.structure.tracing import copy_of

log = logging.getLogger("hyperprune")
_MISFIT = (
    "A cut model does not fit the code around it, which uses the pruned layers by a way that tracing does "
    "not see. `exclude` those layers, or leave `part` and `example_input` out. The loss fails"
)
_UNLABELLED = (
    "The batches have no targets, so each is the model's input. For any other kind, give `batch_loss`. "
    "The model fails on them"
)
_CALIBRATED = 256  # examples
_LEAST_ERROR = 0.01  # of distillation, when it is weighed against the user's loss


class Session:
    """It works on copies of `model`, each inside a `UserModel`, from which the paths of `parts` start."""

    def __init__(
        self,
        model: nn.Module,
        parts: Parts,
        losses: Losses,
        data: Endless,
        example: Example | None,
        excluded: set[str],
        seed: int,
        levers: Sequence[str],
    ) -> None:
        self._model, self._parts, self._data = model, parts, data
        self._wrap = partial(UserModel, losses=losses, by_batch=data.representative)
        self._engine = Engine(seed, "search", Replica(device=data.device), EngineConfig(precision="fp32"))
        self._whole = whole = self._wrap(copy_of(model))

        unlabelled = data.samples[0].labels is UNLABELLED
        failure = _UNLABELLED if unlabelled else "The loss fails on the model as it was given"
        with blamed(failure), untouched(model):
            self._labelled = labelled = losses.objective(whole, data.samples)
        rehearsals = [Rehearsal(model, whole.net, whole.get_submodule(path)) for path in parts.paths]
        with whole.frozen(), calls_to(whole, ["net"]) as calls, ExitStack() as stack, blamed(failure):
            for rehearsal in rehearsals:
                stack.enter_context(rehearsal.watching())
            for batch in data.samples:
                if labelled is None:
                    whole(batch.inputs)
                else:
                    Checked(labelled, labelled, failure).loss(whole, batch)

        traced = parts.traced(whole)
        given = None if example is None else Call.of(traced, example).map(lambda x: x.to(data.device))
        self.space, self.example = space_for(traced, parts, rehearsals, given, excluded, levers)
        call = _few([self.example] * (parts.paths == ["net"]) + calls.get("net", []))
        self.call = call and without_labels(whole.net, call).map(Tensor.cpu)

        self.space.cut(self.space.full()).apply(traced)  # the gates need plain weights
        self._dense = duplicate(whole)
        self._dense.net.eval()
        self._imitation = Imitation(self._dense, parts.paths)
        self._objective: Objective = labelled or self._imitation
        self._judge, self._losses = self._judge_for(losses), losses
        self._changes: list[Change] = []

    def _judge_for(self, losses: Losses) -> Objective:
        """What networks are chosen by. The validation batches may have labels though the others have none."""
        whole, data, labelled = self._whole, self._data, self._labelled
        with blamed("val_loader: the model fails on its batches"):
            samples = list(islice(data.batches(), 4))
            judge = losses.objective(whole, samples) if samples else labelled
        if losses.loss is not None and not (judge or labelled):
            raise InputError("loss: the batches have no targets for it. Yield (input, target), or remove it.")
        judge = judge or self._imitation
        with in_mode(whole, False), torch.no_grad():
            if judge is self._imitation or labelled is None:
                if not self._imitation.statistics(whole, data.samples[0]):
                    raise InputError("The model returns no floats to imitate. Give targets, or `batch_loss`.")
                Checked(judge, self._imitation, "Imitation fails").loss(whole, data.samples[0])
            for batch in samples:
                Checked(judge, judge, "val_loader: the loss fails on its batches").loss(whole, batch)
        return judge

    def take_parts(self, training: RetrainConfig, augment: Sequence[str]) -> None:
        """Try what retraining is to use, so that no search is lost to a fault in it."""
        sample = self._data.samples[0]
        if isinstance(training.optimizer, Handed):
            twin = duplicate(self._whole).requires_grad_(False).learning(self._parts.paths, alone=False)
            for weight in (each for each in twin.parameters() if each.requires_grad):
                weight.grad = torch.full_like(weight, 1e-3)
            try_optimiser(twin, RetrainConfig(optimizer=training.optimizer))
        if not augment:
            return
        first = as_pair(sample, self._losses)
        with in_mode(self._whole, False), torch.no_grad():
            outputs = next(tensors_in(self._whole(sample.inputs)))
        self._changes = changes_for(augment, outputs.shape[1] if outputs.ndim > 1 else 1, "augment")
        for change in (each for each in self._changes if isinstance(each, OwnChange)):
            try_change(change, first)
        with self._whole.frozen(), blamed("augment: the loss fails on the batches that it gives"):
            for seed in range(2):
                self._objective.loss(self._whole, self._augmented(map_tensors(Tensor.clone, sample), seed))

    def _augmented(self, batch: Batch, seed: int) -> Batch:
        inputs, labels, total = changed(self._changes, as_pair(batch, self._losses), seed)
        (_, *others), keywords = batch.inputs
        return Batch(
            ([inputs, *others], keywords), UNLABELLED if batch.labels is UNLABELLED else labels, total
        )

    def _subject(self, batches: Callable[[], list[Batch]]) -> Subject:
        """The user's own model, batches and loss."""
        twin, losses = duplicate(self._whole), self._losses
        twin.net.requires_grad_().train(twin.own_mode and self._model.training)

        def given(batch: Batch) -> Any:
            if losses.batch_loss:
                return batch.inputs
            args, keywords = batch.inputs
            with torch.no_grad():
                targets = twin(batch.inputs) if batch.labels is UNLABELLED else batch.labels
            return (*args, *[keywords] * bool(keywords), targets)

        def usual(outputs: Any, targets: Any) -> Tensor:
            return (cross_entropy if self._labelled else output_error)(logits_of(outputs), targets)

        loss = losses.batch_loss or losses.loss or usual
        return Subject(twin.net, self._parts.traced(twin), lambda: [*map(given, batches())], loss)

    def cut_out(self, cut: Cut, retrained: bool = False) -> tuple[UserModel, Cut]:
        """A cut copy on which the loss is known to run, and if it is to be `retrained`, in that mode too.

        `cut` is of the traced parts, and the one that is returned of the model.
        """
        cut = cut.under(self._parts.root.removeprefix("net").lstrip("."))
        smaller = self._wrap(cut.apply(duplicate(self._model)))
        smaller.learning(self._parts.paths, alone=self._labelled is None)
        with torch.no_grad():
            for batch in self._data.samples:
                with smaller.frozen(), blamed(_MISFIT):
                    self._objective.loss(smaller, batch)
        if retrained:
            with blamed("epochs: the loss fails in training mode"):
                loss = self._objective.loss(duplicate(smaller).train(), self._data.samples[0])["loss"]
            if not loss.requires_grad:
                raise InputError(
                    "epochs: no gradient reaches the pruned layers. Remove their `no_grad` or `detach`."
                )
        return smaller, cut

    def search(self, limits: Limits, method: str, config: BaselineConfig, retrained: bool) -> Found:
        whole, failure = self._whole, "The loss fails during the search"
        own = self._labelled or replace(self._imitation, weight=IMITATION)
        objective: Objective = Checked(own, own, failure)
        if method == "taylor" and self._labelled is None:
            raise InputError(
                "method: taylor follows the loss's gradient, which is zero without targets. Use another."
            )
        by_labels = isinstance(config, ScoredConfig)
        if (
            isinstance(own, Classification)
            and not by_labels
            and (maps := self._maps(whole, Cut({}, {})))
            and maps.final
        ):
            objective = imitating(objective, self._dense, maps)
        engine = replace(self._engine, advice="Check that the loss has finite gradients on every batch.")
        trial = partial(self._trial, self._error(), retrained)
        with whole.frozen(), blamed(failure):
            return search(
                whole,
                self._parts,
                self.space,
                objective,
                self._data,
                engine,
                limits,
                method,
                config,
                trial=trial,
                subject=self._subject,
            )

    @cached_property
    def calibration(self) -> list[Call]:
        """Calls of the whole model on training examples, for INT8."""
        loader, count = (
            FromLoader(self._data, self._labelled, ["net"]),
            -(-_CALIBRATED // self._data.batch_size),
        )
        calls = (loader.calls(self._dense, batch).get("net") for batch in loader.batches(count))
        return [call.map(Tensor.cpu) for call in calls if call]

    @property
    def classifies(self) -> bool:
        return isinstance(self._objective, Classification)

    def _held_out(self) -> Iterable[Batch]:
        return self._data.batches() if self._data.validates else self._data.feed(1, 0, "sample")

    def _error(self) -> Callable[[UserModel], float]:
        """How far a network is from the dense one."""
        batches = cache(lambda: list(first_of(self._held_out())))
        if isinstance(self._objective, Classification):
            return Divergence(self._dense, batches, self._engine.replica)
        if self._labelled is None:
            return lambda model: 1 - _scores(self._imitation, model, batches())["fidelity"] / 100
        loss = partial(_scores, self._objective)
        dense = cache(lambda: loss(self._dense, batches())["loss"])
        return lambda model: max(0, loss(model, batches())["loss"] - dense())

    def _trial(self, error: Callable[[UserModel], float], retrained: bool, cut: Cut) -> float:
        model, cut = self.cut_out(cut)
        calibration = FromLoader(self._data, self._labelled, self._parts.paths, RECOVERY_BATCHES)
        model = sketch(self._dense, model, cut.under("net"), calibration)
        if retrained:
            examples = self._data.length * self._data.batch_size
            objective, config = self._training(model, cut, RetrainConfig(epochs=1), examples)
            steps = max(1, trial_examples(examples) // self._data.batch_size)
            finetune(
                model, objective, self._data, trial_engine(self._engine), config, StepRange(steps, steps)
            )
        return error(model)

    def recover(self, plain: UserModel, cut: Cut, batches: int) -> UserModel:
        data, judge = self._data, self._judge

        def assess(model: UserModel) -> Scores:
            return _scores(judge, model, self._held_out())

        calibration = FromLoader(data, self._labelled, self._parts.paths, batches)
        attempt = partial(recover, self._dense, plain, cut.under("net"), calibration, assess, judge.metric)
        try:
            return attempt().model
        except HyperpruneError:
            raise
        except Exception as error:  # memory may have run out, and the search is not to be lost
            log.warning("only BatchNorm is recalibrated, as least squares failed (%s).", gist(error))
            return attempt(least_squares=False).model

    def _training(
        self, model: UserModel, cut: Cut, config: RetrainConfig, examples: int
    ) -> tuple[Objective, RetrainConfig]:
        maps, objective = self._maps(model, cut), self._objective
        if isinstance(objective, Classification):
            objective = distilled(objective, self._dense, config.distill, maps, FEATURES)
        else:
            config = replace(
                config, optimizer=config.optimizer or "adamw"
            )  # its steps ignore the loss's scale
            weight = self._balance(model) if self._labelled else 1.0
            if self._labelled:
                objective = OutputDistillation(objective, replace(self._imitation, weight=weight))
            objective = FeatureDistillation(objective, maps, weight) if maps else objective
        return objective, replace(config, batch_size=self._data.batch_size).resolved(
            examples, typical_size(model)
        )

    def finetune(self, model: UserModel, cut: Cut, config: RetrainConfig) -> None:
        data = self._data
        objective, config = self._training(model, cut, config, data.length * data.batch_size)
        sample, period = 0 if data.validates else len(data.sample), data.use_all()
        steps = StepRange(
            config.epochs * period, period, validate=1, guarded=True, given=True, fresh_cut=True
        )
        advice = f"Lower `lr` (it is {config.lr:.3g})." if config.lr else "Lower the optimiser's rate."
        engine = replace(self._engine, title="retrain", advice=advice)
        if self._changes:
            engine = replace(engine, augmented=lambda source: Augmented(source, self._augmented, 0))
        finetune(
            model,
            Checked(self._judge, objective, "The loss fails in retraining", advice),
            data,
            engine,
            config,
            replace(steps, keep_best=data.validates, sample=sample),
        )

    def _balance(self, model: UserModel) -> float:
        """The worth of imitation's error in the user's loss: what the cut added to it, or else all of it."""
        dense = _scores(self._objective, self._dense, self._data.samples)["loss"]
        with self._imitation.comparing(model) as sums:
            cut = _scores(self._objective, model, self._data.samples)["loss"]
        return max(abs(cut), (cut - dense) / max(float(self._imitation.error(sums)), _LEAST_ERROR))

    def _maps(self, model: UserModel, cut: Cut) -> FeatureMaps | None:
        """Only for pictures, as in the chain. A classifier's last map may lie behind the pruned parts."""
        paths = ["net"] if isinstance(self._objective, Classification) else self._parts.paths
        calls = FromLoader(self._data, self._labelled, paths).calls(self._dense, self._data.samples[0])
        pictures = any(x.ndim == 4 for x in tensors_in(calls))
        return (
            feature_maps(model, self._dense, cut.under("net"), partial(replay, calls)) if pictures else None
        )


def _scores(objective: Objective, model: UserModel, batches: Iterable[Batch]) -> Scores:
    with in_mode(model, False), blamed("The loss fails on the pruned model"):
        return scored(objective, [measure(objective, model, batches)])


def _few(calls: list[Call]) -> Call | None:
    """The first of `calls`. If it has a single example, it gains those of the others."""
    if not calls:
        return None
    first, *others = calls
    return first.extended(others if first.batch == 1 and not takes_pictures(first) else [])
