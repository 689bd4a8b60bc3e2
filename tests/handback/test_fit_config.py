"""`fit_config` keeps a search to the cuts that a transformers config describes."""

from itertools import product

import pytest
import torch
from torch import nn

import hyperprune
from handback.tiny import NAMES, inputs_for, reopened, tiny
from hyperprune import InputError
from hyperprune.config.budget import Budget
from hyperprune.search.describable import ties_for
from hyperprune.search.repair import Ranking
from hyperprune.search.targets import Costs
from toys import convnet


def pruned(model, budget="macs=50%", method="magnitude", **options):
    return hyperprune.prune(model, [inputs_for(model)], budget, method, 2, fit_config=True, **options)


def share(result):
    return result.cost.macs / result.dense_cost.macs


@pytest.mark.parametrize("name", NAMES)
def test_the_result_meets_its_budget_and_opens(tmp_path, name):
    result = pruned(tiny(name))
    assert 0.4 < share(result) <= 0.5
    reopened(result.model, tmp_path)


@pytest.mark.parametrize("name", ["vit", "resnet"])
def test_learnt_gates_remove_whole_layers(tmp_path, name):
    result = pruned(model := tiny(name), "macs=80%", "hypernet", levers=["depth"])
    assert share(result) <= 0.8 and result.levers == ("depth",)
    assert reopened(result.model, tmp_path).num_parameters() < model.num_parameters()


def test_tied_groups_keep_their_own_best_units():
    """Nothing else would fit, as a search of every width shows."""
    model = tiny("vit")
    space = hyperprune.trace(model, inputs_for(model))
    generator = torch.Generator().manual_seed(0)
    scores = [torch.rand(group.units, generator=generator) for group in space.groups]
    costs = Costs(space, Budget.parse("macs=40%"), 1, ties=ties_for(space))
    kept = costs.settle(Ranking(scores)).kept
    counts = {group.units: len(kept[group.name]) for group in space.groups}  # each kind has its own size
    for group, own in zip(space.groups, scores, strict=True):
        assert set(kept[group.name]) == set(own.topk(counts[group.units]).indices.tolist())
    for sizes in product(*(range(count, min(count + 2, units + 1)) for units, count in counts.items())):
        wider = dict(zip(counts, sizes, strict=True))
        cost = costs.target().of([wider[group.units] for group in space.groups])
        assert (cost <= costs.target().ceiling) == (wider == counts)


def test_an_excluded_layer_holds_those_that_share_its_value(tmp_path):
    config = reopened(pruned(tiny("vit"), exclude=["*.layers.1.mlp.fc1"]).model, tmp_path).config
    assert config.intermediate_size == 48 and config.hidden_size < 32


@pytest.mark.slow
def test_a_goal_is_met_without_the_levers_that_no_config_describes(tmp_path):
    result = pruned(tiny("convnext"), "size=200kB")
    result.export(tmp_path / "ours")
    assert (tmp_path / "ours/model.onnx").stat().st_size <= 200_000 and set(result.levers) <= {
        "width",
        "depth",
    }
    reopened(result.model, tmp_path / "theirs")


def test_a_backbone_inside_a_model_of_the_users(tmp_path):
    class Headed(nn.Module):
        main_input_name = "pixel_values"

        def __init__(self):
            super().__init__()
            self.body = tiny("resnet").resnet
            self.head = nn.Sequential(nn.Flatten(), nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 3))

        def forward(self, x):
            return self.head(self.body(x).pooler_output)

    result = pruned(Headed().eval())
    assert share(result) <= 0.5 and result.model.head[1].out_features < 512
    reopened(result.model.body, tmp_path)


def test_what_it_cannot_do_is_refused():
    with pytest.raises(InputError, match=r"fit_config: is for a single transformers model, and Sequential"):
        hyperprune.prune(convnet(), [torch.rand(4, 3, 8, 8)], fit_config=True)
    with pytest.raises(InputError, match=r"levers: resolution .* Remove it, or fit_config"):
        pruned(tiny("vit"), levers=["width", "resolution"])
    with pytest.raises(
        InputError, match=r"(?s)out of reach.*under fit_config"
    ):  # a head needs its 8 channels
        pruned(tiny("bert"), "macs=2%")
