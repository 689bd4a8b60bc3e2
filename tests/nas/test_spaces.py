import csv
import itertools
import json
import re

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from commands import ROOT
from hyperprune.config.entries import methods_of
from hyperprune.config.load import load_config
from hyperprune.config.spaces import PUBLISHED
from hyperprune.config.text import read_override
from hyperprune.errors import InputError
from hyperprune.models.supernets import in_space
from hyperprune.nas.costs import Costs
from hyperprune.nas.samplers import Sampler
from hyperprune.objectives.regularised import auxiliary_head
from hyperprune.plan.families import make_plan
from hyperprune.structure import trace
from nas import jobs
from toys import Blobs

CIFAR = {"shape": (3, 32, 32), "classes": 10}
CELL = "|nor_conv_3x3~0|+|nor_conv_3x3~0|nor_conv_3x3~1|+|skip_connect~0|nor_conv_3x3~1|nor_conv_1x1~2|"
TABLE = ROOT.parent / "shared/data/nas-bench-macro.csv"


def size(module):
    return sum(parameter.numel() for parameter in module.parameters())


def measured(card):
    model = jobs.network(card).eval()
    with FlopCounterMode(display=False) as counter:
        model(model.example(1))
    return {"macs": counter.get_total_flops() // 2, "params": size(model)}


@pytest.mark.parametrize(
    ("name", "genotype", "params", "macs"),
    [
        ("darts", "darts_v2", 3_349_342, 528_359_040),
        ("nb201", CELL, 1_073_466, 153_272_960),
        ("nb201", re.sub(r"nor_conv_\dx\d", "avg_pool_3x3", CELL), 73_306, 7_783_040),
        ("mobile", "02012100", 890_666, 47_327_744),
        ("mobile", "22212220", 1_985_514, 85_164_544),
    ],
)
def test_published_networks_have_their_published_costs(name, genotype, params, macs):
    card = jobs.card(name, {}, **CIFAR, genotype=genotype)
    costs = Costs(card)
    assert measured(card) == costs.of(costs.space.parse(genotype)) == {"macs": macs, "params": params}


def test_the_mixed_supernet_and_the_auxiliary_head_have_their_published_sizes():
    assert size(jobs.network(jobs.card("darts", {"width": 16, "depth": 8}, **CIFAR, mixed=True))) == 1_930_618
    assert size(auxiliary_head(torch.Size([1, 576, 8, 8]), 10)) == 3_825_768 - 3_349_342


@pytest.mark.skipif(not TABLE.exists(), reason="needs the NAS-Bench-Macro table")
def test_every_cost_in_nas_bench_macro_is_reproduced():
    costs = Costs(jobs.card("mobile", {}, **CIFAR))
    for row in csv.DictReader(TABLE.read_text().splitlines()):
        assert costs.of(costs.space.parse(row["arch"])) == {
            "macs": int(row["flops"]),
            "params": int(row["params"]),
        }


@pytest.mark.parametrize("name", jobs.TINY)
def test_a_random_network_has_its_tabled_cost_and_its_paths_logits(name):
    odd = {"shape": (3, 7, 9)}
    supernet, costs, images = jobs.supernet(name, **odd), Costs(jobs.card(name, **odd)), Blobs().images[:5]
    space, before = supernet.space, {k: v.clone() for k, v in supernet.net.state_dict().items()}
    for seed in range(2):
        choice = Sampler(space.slots, seed).propose(space.valid)
        genotype = json.loads(json.dumps(space.genotype(choice)))
        card = jobs.card(name, **odd, genotype=genotype)
        assert space.parse(genotype) == choice and measured(card) == costs.of(choice)

        alone = jobs.network(card).eval()
        with supernet.calibrated(choice) as path:
            alone.net.load_state_dict({key: supernet.net.state_dict()[key] for key in alone.net.state_dict()})
            one_hot = torch.eye(len(space.operations))[list(space.route(choice))]
            for logits in (path(images), supernet.under(one_hot)(images)):
                torch.testing.assert_close(alone(images), logits, atol=1e-5, rtol=1e-5)
            stem = [supernet.net.stem[0](batch.inputs).mean((0, 2, 3)) for batch in supernet.calibration()]
            torch.testing.assert_close(alone.net.stem[1].running_mean, torch.stack(stem).mean(0))
    torch.testing.assert_close(supernet.net.state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize(("name", "genotype"), [("darts", "darts_v2"), ("nb201", CELL), ("mobile", "1220")])
def test_a_found_network_can_be_pruned(name, genotype):
    card = jobs.card(name, jobs.TINY[name] | {"width": 8})
    model = jobs.network(in_space(card, space=card.options["space"], genotype=genotype)).eval()
    space = trace(model.net, model.example())
    half = space.sample(0.5)
    assert space.verify(half, model.example()) < 1e-4 and space.cost(half).macs < 0.6 * space.cost().macs


def test_darts_derives_by_softmax_weight_and_never_none():
    space, logits = jobs.limit("darts").space, torch.zeros(28, 8)
    logits[2, [0, 4]] = torch.tensor([9.0, 5.0])  # the largest α of node 3, but `none` takes its weight
    logits[3, 5], logits[4, 1] = 1, 2
    node = space.genotype(space.derive(logits.softmax(1).tolist()))["normal"][1]
    assert node == [["sep_conv_5x5", 1], ["max_pool_3x3", 2]]


@pytest.mark.parametrize("name", jobs.TINY)
def test_repair_meets_any_reachable_budget_and_leaves_what_fits(name):
    costs = Costs(jobs.card(name))
    least, most = (costs.extreme("macs", pick) for pick in (min, max))
    if name != "darts":
        every = filter(costs.space.valid, itertools.product(*map(range, costs.space.slots)))
        macs = [costs.of(choice)["macs"] for choice in every]
        assert (least, most) == (min(macs), max(macs))
    for seed, ceiling in enumerate((least, (least + most) // 3 + least // 2, most)):
        limit = jobs.limit(name, f"macs={ceiling}")
        logits = torch.randn(limit.price.table.shape, generator=torch.Generator().manual_seed(seed))
        assert limit.allows(limit.choose(logits))
    assert limit.choose(logits) == costs.space.derive(logits.softmax(1).tolist())
    with pytest.raises(InputError, match=r"out of reach.*\n.*of the costliest"):
        jobs.limit(name, f"macs={least - 1}")


def test_repair_makes_the_swap_that_loses_least_for_what_it_saves():
    costs = Costs(jobs.card("mobile"))
    logits = torch.tensor([[-9.0, 0, 3], [-9, 0, 3], [-9, 0, 0.01], [-9, 0, 3]])
    ceiling = costs.extreme("macs", max) - 1
    assert jobs.limit("mobile", f"macs={ceiling}").choose(logits) == (2, 2, 1, 2)


def test_a_cell_that_would_be_cut_off_is_connected():
    limit, logits = jobs.limit("nb201"), torch.zeros(6, 5)
    logits[:, 0], logits[3, 2] = 5, 4
    assert limit.choose(logits) == (0, 0, 0, 2, 0, 0)


def config(*overrides):
    return load_config([], map(read_override, ("model.name=darts", *overrides)))


def altered(node):
    genotype = json.loads(json.dumps(PUBLISHED["darts_v2"]))
    genotype["reduce"][1] = node
    return ["search.methods=given", f"search.genotype={json.dumps(genotype)}"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (altered([["sep_conv_3x3", 1], ["skip_connect", 1]]), "reduce, node 3: has inputs 1 and 1"),
        (altered([["sep_conv_3x3", 3], ["skip_connect", 1]]), "from 0 to 2"),
        (altered([["none", 0], ["skip_connect", 1]]), "'none' is not an operation here"),
        (altered([["sep_conv3x3", 0], ["skip_connect", 1]]), "Did you mean 'sep_conv_3x3'"),
        (altered([["sep_conv_3x3", 0]]), "is malformed"),
        (["search.methods=given"], "search.genotype: is missing"),
        (["search.methods=given", "search.genotype=gone.json"], "gone.json: cannot be read"),
        (["search.methods=given", "search.genotype=exit()"], "needs a `normal` and a `reduce` cell"),
        (
            [
                "model.name=nb201",
                "search.methods=given",
                f"search.genotype={re.sub(r'[a-z0-9_]+~', 'none~', CELL)}",
            ],
            "no path",
        ),
        (["model.name=mobile", "search.methods=given", "search.genotype=0123"], "has 4 `layers`"),
        (["search.methods=magnitude"], "magnitude prunes channels"),
        (["model.name=resnet20", "search.methods=darts"], "darts needs a space"),
        (["search.budgets=speedup=2x"], "is a goal"),
        (["federated.clients=4"], "federated: needs one network"),
        (["search.methods=oneshot", "search.supernet_width=8"], "retrain.mode"),
        (["model.space.depth=2"], "Use 3 or more"),
        (
            ["model.name=resnet20", "retrain.drop_path=0.2"],
            "retrain.drop_path: needs a network from a built-in space",
        ),
    ],
)
def test_bad_settings_are_named(overrides, message):
    with pytest.raises(InputError, match=re.escape(message)):
        config(*overrides)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_genotype_file_is_found_beside_its_config_and_read_in_the_papers_layout(tmp_path, encoding):
    flat = {cell: [pair for node in nodes for pair in node] for cell, nodes in PUBLISHED["darts_v2"].items()}
    text = json.dumps({"genotype": flat | {"normal_concat": [2, 3, 4, 5]}}, indent="\t")
    (tmp_path / "cells.json").write_text(text, encoding=encoding, newline="\r\n")
    methods = "[{name: given, genotype: cells.json}, {name: given, label: v2, genotype: darts_v2}]"
    (tmp_path / "my.yaml").write_text(f"model: {{name: darts}}\nsearch: {{methods: {methods}}}")
    own, published = methods_of(load_config([tmp_path / "my.yaml"]))
    assert own.settings.genotype == published.settings.genotype


def test_methods_share_a_supernet_where_they_can():
    methods = "search.methods=[oneshot, hypernet, {name: oneshot, label: f, paths: fair}, darts, random]"
    plan = make_plan(config(methods, "search.budgets=[macs=50%,macs=60%]"))
    trained = [folder for folder, job in plan.jobs.items() if job.stage == "pretrain"]
    assert trained == ["seed0/supernet/pretrain", "seed0/supernet-fair/pretrain", "seed0/darts/pretrain"]
    modes = {v.method: plan.jobs[v.jobs[-2]].settings.train.mode for v in plan.variants}
    assert modes == dict.fromkeys(("oneshot", "hypernet", "f"), "finetune") | {
        "darts": "scratch",
        "random": "scratch",
    }
