"""Models as training leaves them: in a parallel wrapper, prepared for quantisation, or pruned already."""

import io

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.ao.quantization import quantize_fx
from torchvision import tv_tensors

import hyperprune
from structure.checks import counted, randomised

IMAGES = torch.randn(8, 3, 8, 8, generator=torch.Generator().manual_seed(0))
BATCHES = [(IMAGES, torch.arange(8) % 3)]
pytestmark = pytest.mark.filterwarnings("ignore")  # torch's quantisation warns of its own future


def small():
    return nn.Sequential(
        *(nn.Conv2d(3, 12, 3), nn.BatchNorm2d(12), nn.ReLU()),
        *(nn.Conv2d(12, 12, 3, groups=12), nn.BatchNorm2d(12), nn.ReLU()),
        *(nn.Conv2d(12, 16, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 3)),
    )


def pruned(model, batches=BATCHES, method="magnitude", **options):
    return hyperprune.prune(model, batches, "macs=70%", method, steps=2, **options)


def test_a_tensor_subclass_is_pruned_like_plain_tensors():
    wrapped = [(tv_tensors.Image(x), y) for x, y in BATCHES]
    ours, plain = (pruned(randomised(small), each, "hypernet", epochs=1).model for each in (wrapped, BATCHES))
    torch.testing.assert_close(ours.state_dict(), plain.state_dict())


def test_data_parallel_is_pruned_like_the_bare_model_whatever_its_devices(tmp_path):
    wrapper = nn.DataParallel(randomised(small))
    wrapper.device_ids = [0, 1]
    result = pruned(wrapper, method="hypernet")
    assert result.model.device_ids == [0, 1]
    expected = pruned(randomised(small), method="hypernet").model
    torch.testing.assert_close(result.model.module.state_dict(), expected.state_dict())
    result.export(tmp_path)
    wrapped, bare = (hyperprune.apply(tmp_path, each) for each in (nn.DataParallel(small()), small()))
    for each in (wrapped.module, bare):
        assert torch.equal(each.eval()(IMAGES), expected(IMAGES))


def test_distributed_data_parallel_gives_its_module_pruned(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        wrapper = nn.parallel.DistributedDataParallel(randomised(small))
        found = pruned(wrapper).model
        with pytest.raises(hyperprune.InputError, match="0 is in DistributedDataParallel"):
            hyperprune.trace(nn.Sequential(wrapper), IMAGES)
    finally:
        torch.distributed.destroy_process_group()
    torch.testing.assert_close(found.state_dict(), pruned(randomised(small)).model.state_dict())


def pickled(model, folder):
    torch.save(model, file := io.BytesIO())
    assert b"hyperprune" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "again", [lambda model, _: model, pickled, lambda _, folder: hyperprune.load(folder, build=small)]
)
def test_a_model_that_is_pruned_again_applies_to_the_dense_one_and_to_the_first(again, tmp_path):
    first = pruned(randomised(small))
    first.save(tmp_path / "first")
    second = pruned(again(first.model, tmp_path / "first"))
    second.save(tmp_path)
    assert second.cost.macs < first.cost.macs
    rebuilt = nn.Sequential(*first.model)
    for start in (small(), first.model, rebuilt):
        assert torch.equal(hyperprune.apply(tmp_path, start).eval()(IMAGES), second.model(IMAGES))


def test_a_part_that_was_pruned_on_its_own_is_saved_with_the_whole(tmp_path):
    space = hyperprune.trace(randomised(small), IMAGES)
    result = pruned(nn.Sequential(space.extract(space.sample(0.8)), nn.Identity()))
    result.save(tmp_path)
    loaded = hyperprune.load(tmp_path, build=lambda: nn.Sequential(small(), nn.Identity()))
    assert torch.equal(loaded(IMAGES), result.model(IMAGES))


def eager(fused=True, version=1, training=True):
    model = quantization.QuantWrapper(randomised(small)).train(training)
    if fused:
        fuse = quantization.fuse_modules_qat if training else quantization.fuse_modules
        fuse(model.module, [["0", "1", "2"], ["3", "4", "5"]], inplace=True)
    if not training:
        model.qconfig = quantization.get_default_qconfig("x86")
        return quantization.prepare(model)
    model.qconfig = quantization.get_default_qat_qconfig("x86", version)
    return quantization.prepare_qat(model)


def graph_mode():
    mapping = quantization.get_default_qat_qconfig_mapping("x86")
    return quantize_fx.prepare_qat_fx(randomised(small).train(), mapping, (IMAGES,))


PREPARED = {
    "fused": eager,
    "unfused": lambda: eager(fused=False),
    "separate observers": lambda: eager(version=0),
    "observers alone": lambda: eager(training=False),
    "graph mode": graph_mode,
}


@pytest.mark.parametrize("used", [False, True], ids=["fresh", "used"])
@pytest.mark.parametrize("kind", PREPARED)
def test_a_model_prepared_for_quantisation_is_pruned_saved_and_converted(kind, used, tmp_path):
    model = PREPARED[kind]()
    if used:
        model(IMAGES)
    space = hyperprune.trace(model, IMAGES)
    assert [group.width for group in space.groups] == [12, 16]
    assert all((each > 0).all() for each in space.magnitudes())
    assert space.verify(space.sample(), IMAGES) < 1e-5
    result = pruned(model, method="hypernet")
    result.model(IMAGES).square().mean().backward()
    assert counted(result.model.eval(), IMAGES).macs == result.cost.macs <= 0.7 * result.dense_cost.macs
    result.save(tmp_path)
    loaded = hyperprune.load(tmp_path, build=PREPARED[kind])
    expected = result.model(IMAGES)
    assert torch.equal(loaded(IMAGES), expected)
    convert = quantize_fx.convert_fx if kind == "graph mode" else quantization.convert
    assert (convert(loaded)(IMAGES) - expected).abs().max() < 0.15 * expected.abs().max()


def test_kept_channels_keep_their_own_ranges():
    model = eager()
    model(IMAGES)
    space = hyperprune.trace(model.eval().apply(quantization.disable_observer), IMAGES)
    half = space.sample()
    cut, kept = space.extract(half), list(half.kept[space.groups[0].name])
    assert torch.equal(cut.module[0].weight_fake_quant.scale, model.module[0].weight_fake_quant.scale[kept])
    torch.testing.assert_close(cut(IMAGES), space.masked(half)(IMAGES))
