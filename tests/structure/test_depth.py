"""Finding, gating, pricing and removing residual branches."""

import copy
import json
import pickle
import runpy
from itertools import product
from pathlib import Path

import onnx
import pytest
import torch
from torch import nn
from torchvision.models.resnet import BasicBlock

import hyperprune
from commands import quick
from hyperprune.errors import InputError
from hyperprune.runtimes.onnx_file import to_onnx
from hyperprune.store.folder import save_bare
from hyperprune.structure import Cut, Structure, count_cost, trace
from hyperprune.structure.calls import Call
from hyperprune.structure.parts import Parts
from hyperprune.structure.tracing import trace_calls
from structure.checks import counted, randomised
from structure.residuals import NETWORKS, WIDTH, Discarding, Net, Noisy, Residual, Tapped, conv, shared

IMAGES = torch.randn(3, 3, 8, 8, generator=torch.Generator().manual_seed(0))


def traced(name, **options):
    model = randomised(NETWORKS[name][0])
    return model, trace(model, IMAGES, depth=True, **options)


def branches(space):
    return [group.name for group in space.groups if group.branch]


def without(space, names, keep=1.0):
    return Structure({**space.sample(keep).kept, **dict.fromkeys(names, ())})


@pytest.mark.parametrize("name", NETWORKS)
def test_any_choice_of_branches_is_cut_as_it_is_masked_and_priced(name):
    model, space = traced(name)
    names = branches(space)
    assert (len(names), space.unremovable) == (NETWORKS[name][1], [])
    with torch.no_grad():  # where PyTorch's transformer layers take their fused path
        for stays in product((False, True), repeat=len(names)):
            structure = without(space, [n for n, kept in zip(names, stays, strict=True) if not kept], 0.5)
            smaller = space.extract(structure)
            torch.testing.assert_close(space.gated(space.gates(structure))(IMAGES), smaller(IMAGES))
            assert space.cost(structure).params == sum(p.numel() for p in smaller.parameters())

    for structure in (space.sample(0.5, blocks=0.5), space.smallest()):
        smaller = space.extract(structure)
        assert type(smaller) is type(model) and space.verify(structure, IMAGES) < 1e-5
        assert space.cost(structure) == counted(smaller, IMAGES) == count_cost(smaller, IMAGES)
        stored = Cut.from_json(json.loads(json.dumps(space.cut(structure).to_json())))
        for twin in (stored.apply(copy.deepcopy(model)), pickle.loads(pickle.dumps(copy.deepcopy(smaller)))):
            assert torch.equal(twin(IMAGES), smaller(IMAGES))
        smaller.train()(IMAGES).square().mean().backward()
        assert all(p.grad is not None for p in smaller.parameters())
    assert {key.partition(".")[0] for key in space.extract(space.full()).state_dict()} == {
        "stem",
        "body",
        "head",
    }


def test_a_gate_scales_its_branch_at_the_addition():
    model, space = traced("inline", width=False)
    gates = [torch.tensor([value], requires_grad=True) for value in (0.3, 0.0, 1.0)]
    body, x = model.body[0], model.stem(IMAGES).relu()
    for first, second, gate in zip(body.first, body.second, gates, strict=True):
        x = (x + gate * second(nn.functional.leaky_relu(first(x)))).relu()
    expected, found = model.head(body.last(x).mean((2, 3))), space.gated(gates)(IMAGES)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), gates) for y in (found, expected)))


def test_gates_reach_a_copy_whose_parts_other_code_calls():
    model, parts = randomised(NETWORKS["resnet"][0]), Parts("", ["body.0", "body.1"])
    x = model.stem(IMAGES).relu().detach()
    space = trace_calls(parts.traced(model), [parts.call([Call((x,))] * 2)], set(), model, depth=True)
    twin = copy.deepcopy(model)
    with space.gated(space.gates(space.smallest())).applied_to(twin, parts.entries):
        for _ in range(2):
            assert torch.equal(twin.body[1].forward(twin.body[0](x)), x)
    assert torch.equal(twin(IMAGES), model(IMAGES))


def test_nested_branches_multiply():
    _, space = traced("nested")
    groups = {group.name: group for group in space.groups}
    outer, inner = "body.0:branch", "body.0.f.2:branch"
    assert (groups[outer].inside, groups[inner].inside, groups["stem"].inside) == ((), (outer,), ())
    assert set(groups["body.0.f.2.f.0"].inside) == {outer, inner}
    assert space.widths(without(space, [outer])) == {**dict.fromkeys(groups, 0), "stem": WIDTH}

    soft = {outer: 0.5, inner: 0.2}
    counts = torch.tensor([float(soft.get(name, g.units)) for name, g in groups.items()], requires_grad=True)
    shares = torch.tensor([1, 0.5, 0.5, 0.1, 0.1, 0.5, 1], dtype=torch.float64)
    torch.testing.assert_close(space.presence(counts), shares)
    macs = space.cost_of(counts).macs
    torch.testing.assert_close(macs, shares @ torch.tensor([x.macs for x in space.layers]).double())
    (slopes,) = torch.autograd.grad(macs, counts)
    assert slopes[list(groups).index(inner)] == 0.5 * 2 * 16 * 9 * WIDTH**2
    assert space.magnitudes()[list(groups).index(outer)] == pytest.approx(
        torch.cat([p.flatten() for p in space.model.body.parameters() if p.ndim > 1]).norm().item()
    )


def test_samples_and_the_default():
    model, space = traced("vit")
    assert space.sample(1.0) == space.full()
    for share, kept in ((0, 0), (0.5, 2), (1, 4)):
        structure = space.sample(keep=1.0, blocks=share, seed=0)
        assert sum(len(structure.kept[name]) for name in branches(space)) == kept
    plain = trace(model, IMAGES)
    assert not branches(plain) and plain.sample(0.5).kept.items() < space.sample(0.5, blocks=0.5).kept.items()
    with pytest.raises(InputError, match="blocks=2 is not a share"):
        space.sample(blocks=2)


def test_a_block_goes_whole_and_a_half_takes_its_norm():
    _, space = traced("resnet", width=False)
    assert [group.name for group in space.groups] == ["body.0:branch", "body.1:branch"]
    assert [type(block) for block in space.extract(space.smallest()).body] == [nn.Identity] * 2
    _, space = traced("vit")
    smaller = space.extract(without(space, branches(space)[:3]))
    assert type(smaller.body[0]) is nn.Identity
    assert {key.partition(".")[0] for key in smaller.body[1].state_dict()} == {"ln_2", "mlp"}


@pytest.mark.parametrize(
    ("name", "left"),
    [
        ("resnet", []),
        ("relu that stays", ["Conv", "Relu"]),
        ("inline", ["Conv"]),
        ("convnext", []),
        ("pre-norm", []),
        ("bert", ["LayerNormalization"] * 4),
    ],
)
def test_nothing_is_left_in_the_onnx_file(name, left):
    def operators(model):
        nodes = onnx.load_from_string(to_onnx(model, IMAGES)).graph.node
        return [node.op_type for node in nodes if node.op_type != "Identity"]

    model, space = traced(name, width=False)
    expected = operators(Net(tokens=model.tokens)) + left
    assert sorted(operators(space.extract(space.smallest()))) == sorted(expected)


@pytest.mark.parametrize(
    ("build", "exclude", "reason"),
    [
        (lambda: Net(Tapped(conv())), (), "other code uses its values"),
        (shared, (), "share its weights"),
        (lambda: Net(Noisy(conv())), (), "differs between training and evaluation"),
        (lambda: Net(Discarding(nn.Tanh())), (), "a trial without it fails"),
        (lambda: Net(BasicBlock(WIDTH, WIDTH)), ["*.bn1"], "excluded"),
        (lambda: Net(Residual(conv())), ["body"], "excluded"),
    ],
)
def test_a_branch_stays_with_its_reason(build, exclude, reason):
    space = trace(randomised(build), IMAGES, exclude, depth=True)
    ((name, given),) = space.unremovable
    assert not branches(space) and name.startswith("body.") and reason in given


def test_a_block_keeps_its_hooks():
    model, seen = randomised(NETWORKS["resnet"][0]), []
    model.body[0].register_forward_hook(lambda *call: seen.append(call[-1].shape))
    space = trace(model, IMAGES, depth=True, width=False)
    smaller = space.extract(space.smallest())
    seen.clear()
    smaller(IMAGES)
    assert seen == [(3, WIDTH, 4, 4)] and not list(smaller.body.parameters())


def test_a_branch_stays_if_other_code_reads_its_features():
    model = randomised(NETWORKS["resnet"][0])
    for layer in (model.body[0], model.body[1].conv2):
        layer.register_forward_hook(lambda layer, _, output: setattr(layer, "feature", output))
    space = trace_calls(model, [Call((IMAGES,))], set(), model, lends=True, depth=True)
    assert [name.startswith("body.0") for name in branches(space)] == [True]
    assert [reason for _, reason in space.unremovable] == ["other code uses its values too"]


def test_no_stand_in_reaches_the_caller():
    class Attending(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = nn.MultiheadAttention(WIDTH, 2, batch_first=True)

        def forward(self, x):
            y, weights = self.attention(x, x, x, need_weights=False)
            return x + y, weights

    ((_, reason),) = trace(Attending(), IMAGES[:, 0], depth=True).unremovable
    assert "the model returns one of its values" in reason


@pytest.mark.slow
@pytest.mark.parametrize("name", ["inline", "hand-written"])
def test_stand_ins_compile_and_export(name):
    _, space = traced(name, width=False)
    smaller = space.extract(space.sample(blocks=0.5))
    for twin in (torch.compile(smaller, backend="eager"), torch.export.export(smaller, (IMAGES,)).module()):
        torch.testing.assert_close(twin(IMAGES), smaller(IMAGES))


@pytest.mark.parametrize("name", ["inline", "hand-written", "pre-norm"])
def test_a_cut_model_is_pruned_again_and_loads_without_tracing(name, tmp_path):
    model, space = traced(name)
    first = without(space, branches(space)[:1], 0.8)
    again = trace(space.extract(first), IMAGES, depth=True)
    assert len(branches(again)) == len(branches(space)) - 1
    second = without(again, branches(again)[:1], 0.8)
    assert again.verify(second, IMAGES) < 1e-5
    smaller = again.extract(second)
    save_bare(smaller, space.cut(first).then(again.cut(second)), tmp_path)
    for loaded in (hyperprune.load(tmp_path, NETWORKS[name][0]), hyperprune.apply(tmp_path, model)):
        assert torch.equal(loaded(IMAGES), smaller(IMAGES))


def test_a_cut_within_a_shallower_one():
    _, space = traced("vit")
    outer, inner = without(space, branches(space)[1:2]), without(space, branches(space)[:2], 0.5)
    found = space.cut(inner).within(space.cut(outer)).apply(space.extract(outer))
    assert torch.equal(found(IMAGES), space.extract(inner)(IMAGES))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"how": "os.system"}, "damaged"),
        ({"path": ""}, "damaged"),
        ({"path": 3}, "damaged"),
        ({"path": "body.7"}, "body.7: nothing of this name"),
        ({"path": "forward", "how": "absent"}, "forward: nothing of this name"),
        ({"path": "head.weight"}, "head.weight: nothing of this name"),
    ],
)
def test_a_damaged_removal_is_refused(change, message):
    content = Cut({}, {}).to_json() | {
        "edits": [{"kind": "removal", "path": "body.0", "how": "identity"} | change]
    }
    with pytest.raises(InputError, match=message):
        Cut.from_json(content).apply(NETWORKS["resnet"][0]())


def test_inspect_lists_the_branches():
    output = quick("inspect", "resnet20", "--exclude", "layer1.0.*")
    removable, staying = output.split("6 removable residual branches")[1].split("Branches that stay")
    assert "layer3.2:branch 4.72M (11.6%) 74K (27.4%)" in " ".join(removable.split())
    assert "layer1.0" not in removable and "excluded" in staying


@pytest.mark.slow
@pytest.mark.parametrize("name", ["timm:resnet18", "timm:vit_tiny_patch16_224", "torchvision:swin_t"])
def test_families(name):
    zoo = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "zoo.py"))
    result = zoo["ours"](*zoo["build"](name), depth=True)
    assert result["passed"] and not result["unremovable"], result
