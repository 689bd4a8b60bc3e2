"""A run of an `hf:` model hands back a folder for `pipeline`."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

import hyperprune
from commands import rows_of, unmanaged
from huggingface import saved
from hyperprune import InputError
from hyperprune.config.load import load_config
from hyperprune.data.framing import Framing
from hyperprune.models.model import Model
from hyperprune.runtimes.onnx_file import session
from hyperprune.store.huggingface import save_transformers


@pytest.fixture(scope="module")
def given(tmp_path_factory):
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("given")
    return saved.save(saved.trained(saved.vit()), folder / "vit"), saved.photos(folder / "photos")


@pytest.mark.slow
def test_the_best_folder_opens_in_a_pipeline(given, tmp_path):
    settings = [f"model.name=hf:{given[0]}", f"data.source={given[1]}", "name=run", f"output={tmp_path}"]
    settings += ["search.fit_config=true", "search.steps=4", "retrain.epochs=1", "report.tolerance=100"]
    unmanaged(*settings, cwd=tmp_path)
    best, picture = tmp_path / "run/best", saved.picture("green", np.random.default_rng(5))
    assert "best/huggingface/" in (tmp_path / "run/report.html").read_text()
    classify = transformers.pipeline(
        "image-classification", str(best / "huggingface"), model_kwargs={"use_kernels": False}
    )
    rows = rows_of(tmp_path / "run")
    assert classify.model.num_parameters() == rows["hypernet"]["params"] < rows["dense"]["params"]

    pixels = classify.image_processor(images=picture, do_normalize=False, return_tensors="np")["pixel_values"]
    logits = torch.from_numpy(session(best / "model.onnx", 1).run(None, {"input": pixels})[0])
    expected = dict(zip(saved.LABELS, logits.softmax(1)[0].tolist(), strict=True))
    assert {each["label"]: each["score"] for each in classify(picture)} == pytest.approx(expected, abs=1e-4)

    hyperprune.load(best).net.save_pretrained(tmp_path / "again")
    again = type(classify.model).from_pretrained(tmp_path / "again", use_kernels=False)
    x = torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(again(x).logits, classify.model(x).logits)


@pytest.mark.parametrize("data", [{"image_size": 24}, {"mean": [0.1, 0.2, 0.3], "std": [0.3, 0.4, 0.5]}])
def test_the_processor_follows_a_run_that_overrode_it(given, tmp_path, data):
    model, _ = saved.fitted(saved.save(saved.resnet(), tmp_path / "dense"), given[1], tmp_path, data)
    save_transformers(model, tmp_path / "back")
    picture = saved.picture("red", np.random.default_rng(0))
    found = transformers.AutoImageProcessor.from_pretrained(tmp_path / "back")(picture, return_tensors="pt")
    framed = Framing.of(model.card.preprocess).applied(np.asarray(picture), picture.size[::-1])
    expected = model.normalise(torch.tensor(framed).permute(2, 0, 1)[None] / 255)
    assert (found["pixel_values"] - expected).abs().mean() < 0.01


def test_weights_that_are_views_of_one_buffer_are_saved(given, tmp_path):
    """As a federated run holds them."""
    model, _ = saved.fitted(saved.save(saved.resnet(), tmp_path / "dense"), given[1], tmp_path)
    weights = list(model.place(torch.device("cpu")).eval().parameters())
    packed = torch.empty(sum(map(torch.numel, weights))).split([weight.numel() for weight in weights])
    for weight, part in zip(weights, packed, strict=True):
        weight.data = part.as_strided(weight.shape, weight.stride()).copy_(weight.data)
    save_transformers(model, tmp_path / "back")
    again, x = (
        type(model.net).from_pretrained(tmp_path / "back", use_kernels=False),
        torch.randn(2, 3, 32, 32),
    )
    torch.testing.assert_close(again(x).logits, model.net(x).logits)


def test_no_processor_is_better_than_a_wrong_one(given, tmp_path, caplog):
    model, _ = saved.fitted(*given, tmp_path)
    save_transformers(Model(model.net, replace(model.card, bgr=True)), tmp_path / "back")
    assert sorted(path.name for path in (tmp_path / "back").iterdir()) == ["config.json", "model.safetensors"]
    assert "no image processor" in caplog.text


def test_the_setting_is_refused_where_it_cannot_hold(given):
    with pytest.raises(InputError, match=r"search\.fit_config: is for hf: models, and resnet20 is none"):
        load_config([], [{"model": {"name": "resnet20"}, "search": {"fit_config": True}}])
    search = {"fit_config": True, "levers": ["width", "int8"]}
    with pytest.raises(InputError, match=r"search\.levers: int8 is in the ONNX file only"):
        load_config([], [{"model": {"name": f"hf:{given[0]}"}, "search": search}])
