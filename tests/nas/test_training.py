import copy
import signal
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call

from commands import in_two_processes
from hyperprune.config.data import DataConfig
from hyperprune.config.nas import PathsConfig
from hyperprune.config.search import DartsConfig, GatesConfig
from hyperprune.config.training import RetrainConfig
from hyperprune.data import Data
from hyperprune.data.prepare import prepare_data
from hyperprune.engine.loop import StepRange
from hyperprune.errors import InputError, Interrupted
from hyperprune.models.choice import mixing
from hyperprune.models.model import Card, Model
from hyperprune.models.operations import DropPath
from hyperprune.nas.learnt import Darts, GenerateOperations, unrolled_gradient
from hyperprune.nas.supernet import TrainPaths, fair_choices
from hyperprune.objectives.classification import Classification
from hyperprune.objectives.regularised import Regularised, cutout
from hyperprune.objectives.teacher import Teacher
from hyperprune.protocols import Batch
from hyperprune.runtimes.onnx_file import to_onnx
from hyperprune.store.folder import save_model
from hyperprune.store.onnx_data import ONNX
from hyperprune.structure.recalibration import frozen, untracked
from nas import jobs
from toys import Blobs, seeded


def smoothen(net):
    """A finite difference is only right where there are no kinks."""
    for module in net.modules():
        for name, child in module.named_children():
            if isinstance(child, nn.ReLU):
                setattr(module, name, nn.Softplus())
    net.head.append(nn.Softplus())


@pytest.mark.parametrize(
    ("name", "exact", "nesterov", "tolerance"),
    [("darts", True, False, 1e-12), ("mobile", True, True, 1e-12), ("mobile", False, False, 1e-3)],
)
def test_the_second_order_gradient_is_autograds_through_the_unrolled_step(name, exact, nesterov, tolerance):
    supernet = jobs.supernet(name, mixed=True)
    net = supernet.model.double().net
    if not exact:
        smoothen(net)
    train = replace(jobs.training(), nesterov=nesterov)
    task = seeded(Darts, supernet, jobs.limit(name), train, DartsConfig(), jobs.COURSE)
    core, alpha = (
        task.optimisers["train"].core,
        torch.randn(task.shape, dtype=torch.float64, requires_grad=True),
    )
    for weight in net.parameters():
        core.state[weight]["momentum_buffer"] = torch.randn_like(weight) / 10
    feed = Blobs().feed(6, 0)
    a, b = (Batch(batch.inputs.double(), batch.labels, 6) for batch in (next(feed), next(feed)))
    before = copy.deepcopy(net.state_dict())

    def loss(weights, batch):
        with mixing(alpha.softmax(1)):
            return F.cross_entropy(functional_call(net, weights, (batch.inputs,)), batch.labels)

    def objective(weights, alpha, batch):
        named = dict(zip(task._names, weights, strict=True))
        with mixing(alpha.softmax(1)):
            return {"loss": F.cross_entropy(functional_call(net, named, (batch.inputs,)), batch.labels)}

    with untracked(net):
        found, _ = unrolled_gradient(objective, core, 0.1, alpha, (a, b), lambda each: each, exact)
        weights = dict(net.named_parameters())
        slopes = torch.autograd.grad(loss(weights, a), list(weights.values()), create_graph=True)
        old, new = (0.81, 1.9) if nesterov else (0.9, 1)
        stepped = {
            key: w - 0.1 * (old * core.state[w]["momentum_buffer"] + new * (slope + 5e-4 * (w.ndim > 1) * w))
            for (key, w), slope in zip(weights.items(), slopes, strict=True)
        }
        (expected,) = torch.autograd.grad(loss(stepped, b), [alpha])
        (first_order,) = torch.autograd.grad(loss({k: w.detach() for k, w in stepped.items()}, b), [alpha])
    assert (
        (found - expected).norm() / expected.norm()
        < tolerance
        < (first_order - expected).norm() / expected.norm() / 10
    )
    torch.testing.assert_close(net.state_dict(), before, atol=0, rtol=0)


def test_a_darts_step_moves_alpha_on_one_stream_and_then_the_weights_on_the_other():
    class Streams(Blobs):
        def feed(self, batch_size, seed, stream="train", start=0):
            return super().feed(batch_size, seed, stream, start + 3 * (stream == "search"))

    supernet, data = jobs.supernet("mobile", mixed=True), Streams()
    task = seeded(Darts, supernet, jobs.limit("mobile"), jobs.training(), DartsConfig(), jobs.COURSE)
    net, alpha = copy.deepcopy(supernet.net), nn.Parameter(task.alpha.detach().clone())
    jobs.engine().fit(task, data, StepRange(6, 3, stop=1))

    for stream, core in (
        ("search", torch.optim.Adam([alpha], 3e-4, (0.5, 0.999), weight_decay=1e-3)),
        ("train", None),
    ):
        core = core or torch.optim.SGD(
            [{"params": w, "weight_decay": 5e-4 * (w.ndim > 1)} for w in net.parameters()], 0.02
        )
        batch, used = next(data.feed(11, 0, stream)), net if stream == "train" else copy.deepcopy(net)
        F.cross_entropy(mixing(alpha.softmax(1))(used.forward)(batch.inputs), batch.labels).backward()
        core.step()
    torch.testing.assert_close((task.alpha, supernet.net.state_dict()), (alpha, net.state_dict()))


def test_the_halves_are_disjoint_and_cover_the_training_split(tmp_path):
    prepare_data(DataConfig(limit=100, augment=[]), tmp_path, 8)
    data = Data(tmp_path)

    def seen(source, stream, size):
        return {
            image.numpy().tobytes()
            for start in range(3)
            for image in next(source.feed(size, 0, stream, start)).inputs
        }

    a, b = (seen(data.halves(), stream, 50) for stream in ("train", "search"))
    assert len(a) == len(b) == 50 and a | b == seen(data, "train", 100)


def test_a_step_leaves_the_operations_off_its_path_untouched():
    supernet = jobs.supernet("nb201")
    task = TrainPaths(supernet, jobs.training(), PathsConfig(), jobs.COURSE, 0, list)
    jobs.engine().fit(task, Blobs(), StepRange(6, 6, stop=5))
    before = copy.deepcopy(supernet.net.state_dict())
    jobs.engine().fit(task, Blobs(), StepRange(6, 6, first=5))  # now with momentum from other paths
    moved = {
        name for name, value in supernet.net.state_dict().items() if not torch.equal(value, before[name])
    }
    alone = jobs.network(jobs.card("nb201", genotype=supernet.space.genotype(task._choices(5)[0])))
    assert any("links" in name for name in moved) and moved <= alone.net.state_dict().keys() < before.keys()


def test_a_fair_step_descends_the_sum_of_its_paths_gradients():
    supernet, config = jobs.supernet("mobile"), replace(jobs.training(), weight_decay=0)
    net, batch = copy.deepcopy(supernet.net), next(Blobs().feed(11, 0))
    task = TrainPaths(supernet, config, PathsConfig(paths="fair"), jobs.COURSE, 7, list)
    jobs.engine().fit(task, Blobs(), StepRange(6, 3, stop=1))
    paths = fair_choices(supernet.space, np.random.default_rng(7))
    sum(F.cross_entropy(mixing(path)(net.forward)(batch.inputs), batch.labels) for path in paths).backward()
    torch.optim.SGD(net.parameters(), 0.02).step()
    torch.testing.assert_close(supernet.net.state_dict(), net.state_dict())


@pytest.mark.slow
def test_two_processes_search_as_one(tmp_path):
    in_two_processes(jobs.__file__, tmp_path / "two")
    two = torch.load(tmp_path / "two")
    del two["guided"]  # its score depends on which batch a process has
    torch.set_default_dtype(torch.float64)
    try:
        one = {name: jobs.JOBS[name](jobs.engine()) for name in two}
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(two, one, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("name", jobs.JOBS)
def test_every_search_resumes_to_the_same_bits(tmp_path, caplog, name):
    def stop(values, step):
        if step == 3:
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(Interrupted):
        jobs.JOBS[name](jobs.engine(resume=tmp_path, record=stop))
    with caplog.at_level("INFO", "hyperprune"):
        found = jobs.JOBS[name](jobs.engine(resume=tmp_path))
    assert "resumed at step 4" in caplog.text
    torch.testing.assert_close(found, jobs.JOBS[name](jobs.engine()), atol=0, rtol=0)


def test_darts_ends_with_its_best_epoch_and_all_of_its_history():
    course, scores, alphas = StepRange(60, 20, validate=30, keep_best=True), [], []
    supernet = jobs.supernet("mobile", mixed=True)
    task = seeded(
        Darts, supernet, jobs.limit("mobile"), replace(jobs.training(), lr=0.2), DartsConfig(lr=0.1), course
    )

    def record(values, step):
        if "val/top1" in values:
            scores.append(values["val/top1"])
            alphas.append(task.alpha.detach().clone())
            if step == 40:  # what is trained after this only guesses
                supernet.net.linear.weight.data.zero_()
                supernet.net.linear.weight.register_hook(torch.zeros_like)
                task.optimisers["train"].core.state.clear()

    kept = jobs.engine(record=record).fit(task, Blobs(), course)
    assert len(scores) == 3 and kept < 60 and scores[kept // 20 - 1] == max(scores)
    assert task.alpha.equal(alphas[kept // 20 - 1]) and not task.alpha.equal(alphas[-1])
    torch.testing.assert_close(task.history.weights[-1], alphas[-1].softmax(1))
    with mixing(task.alpha.softmax(1)):
        images, labels, _ = next(Blobs().batches("val", 1000))
        assert 100 * (supernet.model.eval()(images).argmax(1) == labels).float().mean() == pytest.approx(
            max(scores)
        )


@pytest.mark.parametrize("share", [35, 90])
def test_the_resource_loss_steers_the_hypernetwork(share):
    supernet, limit, course = (
        jobs.supernet("mobile"),
        jobs.limit("mobile", f"macs={share}%"),
        StepRange(60, 60),
    )
    task = seeded(GenerateOperations, supernet, limit, "hypernet", GatesConfig(batch_size=8), course)
    before = copy.deepcopy(supernet.net.state_dict())
    with frozen(supernet.net, batch_statistics=True):
        jobs.engine().fit(task, Blobs(), course)
    assert limit.of(task.derived()) / limit.costliest == pytest.approx(share / 100, abs=0.12)
    torch.testing.assert_close(supernet.net.state_dict(), before, atol=0, rtol=0)


def test_cutout_blanks_a_square_that_is_clipped_at_the_border():
    blanked = seeded(cutout, torch.ones(4000, 1, 8, 8), 0.5, torch.zeros(()))[:, 0] == 0
    rows, columns = blanked.any(2), blanked.any(1)
    assert torch.equal(blanked, rows[:, :, None] & columns[:, None, :])
    # A centre c covers c − 2 to c + 1.
    assert rows.float().mean(0).tolist() == pytest.approx([n / 8 for n in (3, 4, 4, 4, 4, 4, 3, 2)], abs=0.03)


def test_drop_path_keeps_the_mean_and_its_rate_grows_with_the_run():
    model, rates = jobs.network(jobs.card("darts", genotype="darts_v2")), []
    paths = [module for module in model.modules() if isinstance(module, DropPath)]
    assert len(paths) == 6 + 5 + 5  # no identity drops
    paths[0].register_forward_hook(lambda module, *_: rates.append(module.rate))
    config = RetrainConfig(1, 8, drop_path=0.4).resolved(88)
    jobs.engine().fit(Regularised(model, Classification(), config, 4), Blobs(), StepRange(4, 4))
    assert rates == pytest.approx([0, 0.1, 0.2, 0.3])
    dropped = paths[0](torch.ones(5000, 2, 1, 1))
    assert dropped.unique().tolist() == pytest.approx([0, 1 / 0.7]) and dropped.mean() == pytest.approx(
        1, abs=0.03
    )


@pytest.mark.parametrize(("name", "genotype"), [("darts", "darts_v2"), ("mobile", "1210")])
def test_the_auxiliary_loss_is_added_and_its_head_stays_out_of_the_model(name, genotype):
    model, batch = jobs.network(jobs.card(name, genotype=genotype)), next(Blobs().feed(8, 0))
    keys = model.state_dict().keys()
    metrics = Regularised(model, Classification(), RetrainConfig(auxiliary=0.4).resolved(88), 1).loss(batch)
    main = F.cross_entropy(model(batch.inputs), batch.labels)
    torch.testing.assert_close(metrics["loss"], main + 0.4 * metrics["auxiliary_loss"])
    metrics["auxiliary_loss"].backward()
    assert model.net.stem[0].weight.grad.any() and model.net.linear.weight.grad is None
    assert model.state_dict().keys() == keys


def test_a_teacher_sees_the_images_at_its_own_size_and_must_know_the_classes(tmp_path):
    model = jobs.network(jobs.card("mobile", shape=(3, 16, 16), genotype="1210")).eval()
    save_model(model, tmp_path)
    grey = torch.rand(2, 1, 1, 1)
    found = Teacher(tmp_path, model.card.classes, torch.device("cpu"))(grey.expand(2, 1, 8, 8))
    torch.testing.assert_close(found, model(grey.expand(2, 3, 16, 16)))
    with pytest.raises(InputError, match="other classes"):
        Teacher(tmp_path, list("abcd"), torch.device("cpu"))


@pytest.mark.parametrize(
    ("width", "activation", "built"), [(4, nn.ReLU, True), (4, nn.Tanh, False), (5, nn.ReLU, False)]
)
def test_a_teacher_of_the_users_class_is_built_only_to_its_own_outputs(tmp_path, width, activation, built):
    def network(width, activation):
        return nn.Sequential(nn.Conv2d(3, width, 4), activation(), nn.Flatten(), nn.Linear(width, 2))

    card = Card("own.py:build", {}, ["a", "b"], [3, 4, 4], [0.5] * 3, [0.2] * 3, {})
    model, images = Model(seeded(network, 4, nn.ReLU), card).eval(), torch.rand(3, 3, 4, 4)
    save_model(model, tmp_path)
    (tmp_path / ONNX).write_bytes(to_onnx(model, images))
    teacher = Teacher(tmp_path, card.classes, torch.device("cpu"), lambda: network(width, activation))
    assert (teacher.model is not None) == built
    torch.testing.assert_close(teacher(images), model(images))
