"""Models that refer to themselves from hooks, lambdas and patched methods."""

import pickle
import weakref
from functools import partial, wraps
from types import MethodType, SimpleNamespace

import pytest
import torch
from torch import nn

import hyperprune
from structure.checks import check_space, randomised

X, OTHER = torch.randn(2, 4, 6, generator=torch.Generator().manual_seed(0))
BATCHES = [(X, torch.arange(4) % 3)]


class Tapped(nn.Module):
    """`wire(self)` has to put the first layer's output into `taps`."""

    def __init__(self, wire):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 10), nn.BatchNorm1d(10), nn.Tanh(), nn.Linear(10, 8))
        self.head, self.taps = nn.Linear(18, 3), {}
        wire(self)

    def forward(self, x):
        return self.head(torch.cat([self.body(x), self.taps["early"]], 1))


def keep(model, module, inputs, output):
    model.taps["early"] = output


def hook(model, function):
    model.body[0].register_forward_hook(function)


def by_lambda(model):
    hook(model, lambda *call: keep(model, *call))


def by_default_argument(model):
    hook(model, lambda _, __, output, taps=model.taps: taps.update(early=output))


def by_partial_of_a_closure(model):
    hook(model, partial(lambda name, _, __, output: model.taps.update({name: output}), "early"))


def by_builtin_method(model):
    model.store = model.taps.update
    hook(model, lambda _, __, output, store=model.store: store(early=output))


def by_weak_references(model):
    model.me, proxy = weakref.ref(model), weakref.proxy(model)
    hook(model, lambda *call: keep(proxy.me(), *call))


def by_patched_forward(model):
    before = model.body[0].forward

    @torch.autocast("cpu", enabled=False)
    @wraps(before)
    def forward(x):
        model.taps["early"] = before(x)
        return model.taps["early"]

    model.body[0].forward = forward


def by_method_of_a_closure(model):
    layers, whole = [model.body[0]], model.forward

    def forward(self, x):
        with layers[0].register_forward_hook(partial(keep, self)):
            return whole(x)

    model.forward = MethodType(forward, model)


def by_global(model):
    """As in a notebook."""
    cell = {"model": model, "keep": keep}
    exec("def tap(*call): keep(model, *call)\nmodel.body[0].register_forward_hook(lambda *c: tap(*c))", cell)


def unchanged(model):
    """A check to call later."""
    taps, weights = dict(model.taps), {name: x.clone() for name, x in model.state_dict().items()}

    def check():
        assert model.taps.keys() == taps.keys() and all(model.taps[name] is taps[name] for name in taps)
        torch.testing.assert_close(model.state_dict(), weights, atol=0, rtol=0)

    return check


@pytest.mark.parametrize(
    "wire",
    [
        by_lambda,
        by_default_argument,
        by_partial_of_a_closure,
        by_builtin_method,
        by_weak_references,
        by_patched_forward,
        by_method_of_a_closure,
        by_global,
    ],
)
def test_copies_of_a_model_that_refers_to_itself_stand_alone(wire, tmp_path):
    model = randomised(lambda: Tapped(wire))
    model(OTHER)  # leaves a stale feature of the right shape
    check = unchanged(model)
    space = hyperprune.trace(model, X)
    result = hyperprune.prune(model, BATCHES, steps=2)
    result.save(tmp_path)
    expected = result.model(X)
    assert torch.equal(hyperprune.apply(tmp_path, model)(X), expected)
    assert torch.equal(hyperprune.load(tmp_path, build=lambda: Tapped(wire))(X), expected)
    check()
    assert [group.width for group in space.groups] == [10, 8]
    check_space(space, model, X)


def through_an_outside_object(model):
    outside = SimpleNamespace(model=model)
    hook(model, lambda *call: keep(outside.model, *call))


def running_the_original(model):
    by_lambda(model)
    outside = SimpleNamespace(norm=model.body[1])
    model.body[2].forward = lambda x: (
        outside.norm(x) if outside.norm.training else x @ outside.norm.weight.diag()
    )


@pytest.mark.parametrize(
    ("wire", "deed"),
    [(through_an_outside_object, r"original \(taps\)"), (running_the_original, "original's body.1")],
)
@pytest.mark.parametrize(
    "use", [partial(hyperprune.trace, example_input=X), partial(hyperprune.prune, loader=BATCHES)]
)
def test_a_reference_that_cannot_be_turned_round_is_refused_without_harm(wire, deed, use):
    model = Tapped(wire)
    model(OTHER)
    check = unchanged(model)
    with pytest.raises(hyperprune.InputError, match=f"{deed}.*a hook of body.0"):
        use(model)
    check()


def test_what_a_hook_shares_with_its_user_stays_shared():
    seen, log = [], SimpleNamespace(file=(line for line in ()))  # deepcopy refuses a generator
    model = Tapped(by_lambda)
    log.model = model
    model.head.register_forward_hook(lambda *_: seen.append((log, model.head.in_features)))
    space = hyperprune.trace(model, X)
    space.extract(space.smallest())(X)
    assert seen[-1] == (log, 2)


def test_a_model_without_closures_still_pickles():
    model = Tapped(lambda model: hook(model, partial(keep, model))).eval()
    space = hyperprune.trace(model, X)
    smaller = space.extract(space.sample())
    assert torch.equal(pickle.loads(pickle.dumps(smaller))(X), smaller(X))


def test_a_feature_that_a_hook_takes_out_of_the_pruned_part_stays_whole():
    model = randomised(lambda: Tapped(by_lambda))
    model.body.extend([nn.Tanh(), nn.Linear(8, 8)])
    result = hyperprune.prune(model, BATCHES, "macs=70%", steps=2, part="body")
    assert list(result.structure.kept) == ["3"] and result.cost.macs <= 0.7 * result.dense_cost.macs
    assert result.model(X).shape == (4, 3) and not model.taps


def test_the_search_sees_the_models_own_hook_once_and_its_stored_features():
    model, seen = randomised(lambda: Tapped(by_lambda)), []
    model.register_forward_hook(lambda _, __, output: output + 100)

    def loss(net, batch):
        outputs = net(batch[0])
        seen.append((outputs.mean().item(), net.taps["early"].shape[1]))
        return outputs.var()

    hyperprune.prune(model, BATCHES, "macs=70%", steps=3, batch_loss=loss)
    assert all(90 < mean < 110 and width == 10 for mean, width in seen)
