"""Whole pictures, stored once for any model, and framed as that model's weights expect."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image

from commands import quick, unmanaged
from data.samples import arrays, class_folders, noise, save_image, save_npz, whole
from hyperprune.config.data import DataConfig
from hyperprune.data import Data, Views, decoding, shared
from hyperprune.data.geometry import Intake
from hyperprune.data.images import images_in, load_input
from hyperprune.data.prepare import prepare_data
from hyperprune.models.zoo import pretrained_config

QUICK = ["data.source=set", "latency.runtime=pytorch", "search.methods=[]"]
SMALLER, LARGER = [(240, 319), (301, 230), (100, 117)], [(480, 641), (1500, 1290)]


def photo(size, seed):
    """Detail at several scales."""
    layers = (Image.fromarray(noise(side, side, 3, seed=seed)) for side in (4, 16, 64))
    return np.mean([layer.resize(size[::-1], Image.Resampling.BICUBIC) for layer in layers], 0).astype("u1")


def photos(root):
    """Returns the test split's files: first those that are stored as they are, then larger ones."""
    for number in range(8):
        save_image(root / f"train/{number % 2}/{number}.jpg", photo((240, 320), number))
    return [
        save_image(root / f"test/0/{n}.jpg", photo(size, 8 + n)) for n, size in enumerate(SMALLER + LARGER)
    ]


def card_of(folder):
    return json.loads((folder / "model.json").read_text())


def predicted_inputs(paths, preprocess, shape):
    return torch.stack([load_input(path, preprocess, tuple(shape)) for path in paths])


def timm_transform(name):
    config = timm.get_pretrained_cfg(name.removeprefix("timm:")).to_dict()
    return timm.data.create_transform(**timm.data.resolve_data_config(pretrained_cfg=config))


def levels_off(inputs, mean, std, paths, transform):
    """How far the normalised inputs are from those of `transform`, in 255ths of the range."""
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in (mean, std))
    expected = torch.stack([transform(Image.open(path)) for path in paths])
    return ((inputs - mean) / std - expected).abs() * std * 255


@pytest.mark.parametrize("name", ["timm:resnet18.a1_in1k", "torchvision:mobilenet_v2"])
def test_inputs_are_those_of_the_weights_own_transform(tmp_path, name):
    paths = photos(tmp_path / "set")
    if name.startswith("timm:"):
        net, transform = timm.create_model("resnet18.a1_in1k"), timm_transform(name)
    else:
        net, transform = (
            torchvision.models.mobilenet_v2(),
            torchvision.models.MobileNet_V2_Weights.DEFAULT.transforms(),
        )
    torch.save(net.state_dict(), tmp_path / "net.pt")
    unmanaged(*QUICK, f"model.name={name}", "model.weights=net.pt", cwd=tmp_path, until="prepare")
    folder = tmp_path / "results/run/prepare"
    card, inputs = card_of(folder), whole(Data(folder / "data"), "test")[0]
    off = levels_off(inputs, card["mean"], card["std"], paths, transform)
    assert off[: len(SMALLER)].max() < 0.01
    assert off[len(SMALLER) :].mean() < 0.5 and off.max() < 5
    assert torch.equal(inputs, predicted_inputs(paths, card["preprocess"], card["input_shape"]))
    assert card["format"] == 1


def test_every_way_in_which_timm_frames_a_picture(tmp_path):
    paths, kinds = photos(tmp_path / "set")[: len(SMALLER)], {}
    for name in timm.list_pretrained():
        own = timm.get_pretrained_cfg(name)
        kinds.setdefault((own.crop_mode, own.crop_pct > 1, own.input_size[1] == own.input_size[2]), name)
    assert len(kinds) > 3
    for name in kinds.values():
        own = pretrained_config(f"timm:{name}")
        config = DataConfig(str(tmp_path / "set"), image_size=list(own.size))
        prepare_data(config, tmp_path / name, Intake(own.size, published=own.transform))
        data = Data(tmp_path / name)
        inputs = whole(data, "test")[0][: len(paths)]
        assert levels_off(inputs, own.mean, own.std, paths, timm_transform(name)).max() < 0.01, name
        assert next(data.feed(2, 0)).inputs.shape == (2, 3, *own.size)


def test_a_turned_photo_is_framed_upright(prepare, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    class_folders(tmp_path, ["train"])
    upright = photo((300, 500), 0)
    path = save_image(tmp_path / "test/cat/0.jpg", np.rot90(upright), exif=exif, quality=98)
    data = prepare(tmp_path, image_size=20)
    inputs = whole(data, "test")[0]
    assert torch.equal(inputs, predicted_inputs([path], data.info.preprocess, data.info.shape))
    plain = predicted_inputs([save_image(tmp_path / "a.png", upright)], data.info.preprocess, data.info.shape)
    assert (inputs - plain).abs().max() < 0.03


def test_a_second_run_with_another_model_decodes_nothing(tmp_path, monkeypatch):
    photos(tmp_path / "set")
    first = unmanaged(*QUICK, "model.name=tinynet", "name=first", cwd=tmp_path, until="prepare")
    second = unmanaged(*QUICK, "model.name=resnet18", "name=second", cwd=tmp_path, until="prepare")
    assert "none was decoded" in second and "none was decoded" not in first
    folders = [tmp_path / "results" / name / "prepare" for name in ("first", "second")]
    assert [card_of(folder)["input_shape"] for folder in folders] == [[3, 32, 32], [3, 224, 224]]
    for name in ("survey.npz", "train-images.bin", "val-images.bin", "test-images.bin"):
        assert (folders[0] / "data" / name).samefile(folders[1] / "data" / name)

    monkeypatch.setattr(Image, "open", lambda *_, **__: pytest.fail("a picture was opened"))
    prepare_data(DataConfig(str(tmp_path / "set")), tmp_path / "third", 96, output=tmp_path / "results")
    expected = whole(Data(folders[1] / "data"), "test")[0]
    shutil.rmtree(tmp_path / "results" / shared.STORE)
    assert torch.equal(whole(Data(folders[1] / "data"), "test")[0], expected)


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Prepares a small set under `output`. Returns how many pictures that decoded, and the inputs."""
    class_folders(tmp_path / "set")
    (tmp_path / "output").mkdir()
    decode, decoded = decoding._values, []
    monkeypatch.setattr(decoding, "_values", lambda image: decoded.append(1) or decode(image))

    def prepared(name, **settings):
        before, output = len(decoded), tmp_path / "output"
        prepare_data(DataConfig(str(tmp_path / "set"), **settings), output / name, 32, output=output)
        return len(decoded) - before, whole(Data(output / name), "train")[0]

    prepared.decoded = decoded
    return prepared


@pytest.mark.parametrize("damage", ["a changed byte", "a lost file", "no record", "a broken record"])
def test_a_damaged_or_unfinished_entry_is_made_again(run, tmp_path, damage):
    expected = run("first")[1]
    (file,) = tmp_path.glob("output/.pictures/*/train-images.bin")
    content, record = file.read_bytes(), file.with_name("entry.json")
    (record if "record" in damage else file).unlink()
    if damage == "a changed byte":
        file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    elif damage == "a broken record":
        record.write_text("{")
    count, inputs = run("second")
    assert count == len(expected) and torch.equal(inputs, expected)
    assert run("third")[0] == 0


def test_runs_at_once_decode_once(run):
    with ThreadPoolExecutor(3) as pool:
        inputs = [each for _, each in pool.map(run, "abc")]
    assert len(run.decoded) == 2 * 10 and all(torch.equal(each, inputs[0]) for each in inputs)


def test_other_pictures_or_settings_are_not_served_from_the_store(run, tmp_path):
    colour = run("first")[1]
    assert run("grey", channels=1)[1].shape[1] == 1 and len(run("fewer", limit=4)[1]) == 4
    for path in images_in(tmp_path / "set"):
        save_image(path, np.asarray(Image.open(path)) // 2)
    assert run("darker")[1].max() < 0.6 < colour.max()


def test_somebody_elses_folder_is_left_alone(run, tmp_path):
    (theirs := tmp_path / "output" / shared.STORE / "holiday").mkdir(parents=True)
    assert run("first")[0] == run("second")[0] > 0 == shared.free_unused(tmp_path / "output")
    assert list(theirs.parent.rglob("*")) == [theirs]


def test_only_what_no_run_uses_is_freed(run, tmp_path):
    run("colour"), run("grey", channels=1)
    assert shared.free_unused(tmp_path / "output") == 0
    shutil.rmtree(tmp_path / "output/grey")
    assert shared.free_unused(tmp_path / "output") > 10 * 20 * 24
    assert run("colour again")[0] == 0 and run("grey", channels=1)[0] == 10


@pytest.mark.parametrize("views", [False, True])
@pytest.mark.parametrize("side", [56, 72])
def test_training_crops_reach_the_ends_and_keep_the_aspect(prepare, tmp_path, side, views):
    """Red and green are the ends that a square would cut off, and the blue square stays nearly one."""
    for number in range(12):
        pixels = noise(80, 140, 3, seed=number) // 8
        pixels[:, :14, 0] = pixels[:, -14:, 1] = pixels[30:50, 60:80, 2] = 255
        save_image(tmp_path / f"{number % 2}/{number}.png", np.rot90(pixels) if number % 3 else pixels)
    batches = []
    for holding in ({}, {"cache_mb": 0, "workers": 0}):
        data = prepare(tmp_path, image_size=side, **holding)
        data = data.views(Views(0.35, (0, 0, 0, 0), (0, 0), (0, 0), False)) if views else data
        batches.append(next(data.feed(96, 0)).inputs)
    assert torch.equal(*batches)
    bright = (batches[0][:, 0] if views else batches[0]) > 0.6
    assert (bright[:, :2].flatten(2).any(2).sum(0) > 5).all()
    blue = bright[:, 2] & ~bright[:, 0]
    inside = blue[blue.any((1, 2)) & ~(blue[:, [0, -1]].any((1, 2)) | blue[:, :, [0, -1]].any((1, 2)))]
    aspects = inside.any(1).sum(1) / inside.any(2).sum(1)
    assert len(aspects) > 20 and aspects.min() > 0.68 and aspects.max() < 1.47


def strips(root):
    for number in range(80):
        pixels = noise(32, 128, 3, seed=number) // 4
        pixels[8:24, -16:-4] += np.uint8(190 * (number % 2))
        save_image(root / ("train" if number < 64 else "test") / f"{number % 2}/{number}.png", pixels)


def test_a_class_that_shows_only_at_the_end_of_a_strip_is_learnt(tmp_path):
    strips(tmp_path / "set")
    unmanaged(*QUICK, "model.name=tinynet", "pretrain.epochs=20", cwd=tmp_path, until="pretrain")
    model = tmp_path / "results/run/seed0/dense/pretrain"
    assert card_of(model)["input_shape"] == [3, 32, 128] and card_of(model)["format"] == 2
    lines = quick("predict", model, "set/test", cwd=tmp_path).splitlines()
    assert [line.split("\t")[1] for line in lines] == ["0"] * 8 + ["1"] * 8


def test_a_model_folder_brings_its_framing_and_asks_before_cutting_strips(tmp_path):
    photos(tmp_path / "set"), strips(tmp_path / "strips")
    settings = [*QUICK, "model.name=tinynet", "pretrain.epochs=1"]
    unmanaged(*settings, "data.image_size=[24,32]", "data.centre_crop=0.8", cwd=tmp_path, until="pretrain")
    model = tmp_path / "results/run/seed0/dense/pretrain"
    assert card_of(model)["input_shape"] == [3, 24, 32] and card_of(model)["preprocess"]["stored"] == [
        30,
        40,
        3,
    ]
    settings += [f"model.weights={model}", "name=next"]
    assert "none was decoded" in unmanaged(*settings, cwd=tmp_path, until="prepare")
    assert card_of(tmp_path / "results/next/prepare")["preprocess"] == card_of(model)["preprocess"]
    printed = unmanaged(*settings, "data.source=strips", cwd=tmp_path, until="prepare", status=2)
    assert "Set it to [24,96] to have them seen whole" in printed


@pytest.mark.parametrize(("model", "height"), [("tinynet", 1), ("convnet", 32)])
def test_a_signal_keeps_its_length(tmp_path, model, height):
    save_npz(tmp_path, arrays((1, 512)))
    unmanaged(*QUICK, "data.source=set.npz", f"model.name={model}", cwd=tmp_path, until="prepare")
    assert card_of(tmp_path / "results/run/prepare")["input_shape"] == [1, height, 512]


@pytest.mark.parametrize("size", ["[8]", "[8,8,3]", "[8,0]", "8x8"])
def test_a_size_is_a_side_or_two(tmp_path, size):
    assert "data.image_size" in unmanaged(f"data.image_size={size}", cwd=tmp_path, until="prepare", status=2)
