"""Torch-Pruning's side of `peers.py`: its importances choose the channels, and the rest is as for ours."""

import json
from collections.abc import Callable
from dataclasses import replace
from itertools import islice, product
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import torch_pruning as tp

from hyperprune.config.budget import Budget
from hyperprune.config.training import FEATURES, RetrainConfig
from hyperprune.data import Data
from hyperprune.engine.loop import Engine
from hyperprune.engine.optimisers import typical_size
from hyperprune.engine.scores import measure
from hyperprune.files import write_text
from hyperprune.models.builtin import CifarBlock
from hyperprune.models.model import Model
from hyperprune.objectives.classification import Classification
from hyperprune.objectives.training import steps_of
from hyperprune.pruning.finetune import distilled, finetune
from hyperprune.search.repair import Ranking, choose
from hyperprune.search.targets import target_for
from hyperprune.stages.channels.retrain import maps_of
from hyperprune.store.folder import save_model
from hyperprune.structure import Structure, trace
from hyperprune.structure.copying import duplicate
from hyperprune.structure.recalibration import recalibrate

IMPORTANCES = {
    "L1": tp.importance.GroupMagnitudeImportance(p=1),
    "group norm": tp.importance.GroupMagnitudeImportance(p=2),
    "Taylor": tp.importance.GroupTaylorImportance(),
}
CANDIDATES = [" ".join(pair) for pair in product(("local", "global"), IMPORTANCES)]
CPU, BATCH, TAYLOR_BATCHES = torch.device("cpu"), 128, 10


def top1(model: Model, data: Data, split: str) -> float:
    sums = measure(Classification(), model.place(CPU).eval(), data.batches(split, BATCH))
    return float(sums["top1"] / sums["examples"])


class Peer:
    def __init__(self, dense: Model, data: Data, retrain: RetrainConfig, recalibration: int) -> None:
        self.dense, self.data = dense.place(CPU).eval(), data
        self.retrain, self.recalibration = retrain, recalibration
        self.features = FEATURES if retrain.distill.features is None else retrain.distill.features
        # Torch-Pruning cannot cut the residual streams through a shortcut that pads with zeros.
        padded = any(isinstance(each, CifarBlock) and each.padding for each in dense.modules())
        streams = ["conv1", "*.conv2"] if padded else []
        self.space = trace(dense.net, dense.normalise(dense.example()), streams)

    def ranking(self, candidate: str, seed: int) -> Ranking:
        """As its pruner ranks: one threshold for all layers, or the same share of each."""
        scope, name = candidate.split(" ", 1)
        model = duplicate(self.dense).eval()
        graph = tp.DependencyGraph().build_dependency(model.net, model.normalise(model.example()))
        for batch in islice(self.data.feed(BATCH, seed), TAYLOR_BATCHES if name == "Taylor" else 0):
            F.cross_entropy(model(batch.inputs), batch.labels).backward()
        scores = []
        for group in self.space.groups:
            layer, channels = model.net.get_submodule(group.name), list(range(group.width))
            scores.append(
                IMPORTANCES[name](graph.get_pruning_group(layer, tp.prune_conv_out_channels, channels))
            )
        if scope == "local":
            scores = [(each.argsort().argsort() + 0.5) / len(each) for each in scores]
        return Ranking(scores)

    def pruned(self, candidate: str, macs: int, seed: int) -> Model:
        target = target_for(self.space, Budget.parse(f"macs={macs}"), self.dense.card.name, align=1)
        return self.cut_to(choose(self.space.groups, self.ranking(candidate, seed), target), seed)

    def cut_to(self, structure: Structure, seed: int) -> Model:
        card = replace(self.dense.card, cuts=[self.space.cut(structure).to_json()])
        model = Model(self.space.extract(structure), card).place(CPU)
        batches = islice(self.data.feed(BATCH, seed), self.recalibration)
        recalibrate(model, batches, lambda batch: model(batch.inputs))
        return model

    def screened(self, pruned: Callable[[str], Model], record: Path, candidates: list[str]) -> str:
        """The candidate with the best validation top-1 after one epoch. `record` keeps each one's."""
        scores = json.loads(record.read_text()) if record.exists() else {}
        counts = self.data.info.counts | {"val": 0}
        for candidate in (each for each in candidates if each not in scores):
            model = duplicate(pruned(candidate))
            config = replace(self.retrain, epochs=1).resolved(counts["train"], typical_size(model))
            maps = maps_of(model, self.dense)
            assert maps is not None
            labels = Classification(config.label_smoothing)
            objective = distilled(labels, self.dense, config.distill, maps, self.features)
            finetune(model, objective, self.data, Engine(0), config, steps_of(config, counts))
            scores[candidate] = top1(model, self.data, "val")
            print(f"{candidate}: validation top-1 {scores[candidate]:.2f} after one epoch", flush=True)
            write_text(record, json.dumps(scores))
        return max(scores, key=scores.get)

    def save(self, candidate: str, macs: int, seed: int, folder: Path, notes: dict[str, Any]) -> None:
        scratch = folder.with_name(f"{folder.name}.partial")
        save_model(self.pruned(candidate, macs, seed), scratch)
        write_text(scratch / "peer.json", json.dumps(notes))
        scratch.rename(folder)
