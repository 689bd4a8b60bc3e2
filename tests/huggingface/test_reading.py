"""Folders as people have them, read as their owners read them."""

import json
import shutil
import socket
import sys

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

import hyperprune
from commands import command, quick, rows_of, unmanaged
from data.samples import whole
from huggingface.saved import LABELS, VIT, edit, fitted, photos, processor, resnet, save, trained, vit
from hyperprune.cli.subject import subject
from hyperprune.config.load import load_config
from hyperprune.data import Data
from hyperprune.data.naming import places_by_name
from hyperprune.errors import InputError
from hyperprune.plan.families import make_plan
from hyperprune.store.folder import save_model


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    asked = []

    def refuse(*place, **_):
        asked.append(place)
        raise OSError("no network")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    torch.manual_seed(0)
    yield
    assert not asked


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    return photos(tmp_path_factory.mktemp("photos"))


@pytest.fixture(scope="module")
def net():
    torch.manual_seed(0)
    return trained(resnet())


@pytest.fixture
def folder(net, tmp_path):
    return save(net, tmp_path / "mine")


def assert_same_logits(model, net, data, files, columns=slice(None), feeding=None, atol=0.02):
    inputs, labels = whole(Data(data / "data"), "test")
    images = [Image.open(file) for file in files]
    with torch.no_grad():
        theirs = net.eval()(**(feeding or processor())(images, return_tensors="pt")).logits[:, columns]
        torch.testing.assert_close(model(inputs), theirs, atol=atol * float(theirs.abs().max()), rtol=0)
    return [model.card.classes[label] for label in labels]


def held_out(pictures):
    return sorted(pictures.glob("test/*/*"))


def test_the_logits_are_the_owners_in_the_owners_order(net, folder, pictures, tmp_path):
    model, _ = fitted(folder, pictures, tmp_path)
    assert model.card.classes == LABELS
    names = assert_same_logits(model, net, tmp_path, held_out(pictures))
    assert names == [file.parent.name for file in held_out(pictures)]


def test_arrays_are_framed_as_the_processor_frames_them(net, folder, pictures, tmp_path):
    arrays = np.stack([np.array(Image.open(file))[:44, :40] for file in held_out(pictures)])
    labels = np.array([LABELS.index(file.parent.name) for file in held_out(pictures)])
    np.savez(tmp_path / "set.npz", x_train=arrays[:, ::-1], y_train=labels, x_test=arrays, y_test=labels)
    fitted(folder, tmp_path / "set.npz", tmp_path)
    inputs, _ = whole(Data(tmp_path / "data"), "test")
    theirs = processor()(list(arrays), do_normalize=False, return_tensors="pt")["pixel_values"]
    assert (inputs - theirs).abs().mean() < 1 / 255


@pytest.mark.parametrize("form", ["shards", "half", "bin"])
def test_weights_in_other_files(form, pictures, tmp_path):
    net = vit()
    folder = save(
        net.half() if form == "half" else net,
        tmp_path / "vit",
        max_shard_size="8KB" if form == "shards" else "1GB",
    )
    if form == "bin":
        torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
        (folder / "model.safetensors").unlink()
    assert_same_logits(fitted(folder, pictures, tmp_path)[0], net.float(), tmp_path, held_out(pictures))


def test_a_file_of_weights_replaces_the_folders(pictures, tmp_path):
    folder, other = save(vit(), tmp_path / "vit"), save(net := vit(), tmp_path / "other")
    model, _ = fitted(folder, pictures, tmp_path, weights=str(other / "model.safetensors"), classes=LABELS)
    assert_same_logits(model, net, tmp_path, held_out(pictures))


def test_a_checkpoint_of_timm(pictures, tmp_path):
    import timm

    net = timm.create_model("test_resnet", num_classes=3).eval()
    timm.models.save_for_hf(net, tmp_path / "t", {"label_names": LABELS}, safe_serialization=True)
    model, _ = fitted(tmp_path / "t", pictures, tmp_path)
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=net))
    theirs = net(torch.stack([transform(Image.open(file)) for file in held_out(pictures)]))
    torch.testing.assert_close(model(whole(Data(tmp_path / "data"), "test")[0]), theirs, atol=1e-4, rtol=0)
    assert model.card.classes == LABELS


def test_a_backbone_gets_a_head(pictures, tmp_path):
    backbone = transformers.ViTModel(transformers.ViTConfig(**VIT, id2label=dict(enumerate(LABELS))))
    model, weights = fitted(save(backbone, tmp_path / "bare"), pictures, tmp_path)
    assert model.net.state_dict().keys() - weights.keys() == {"classifier.weight", "classifier.bias"}
    assert torch.equal(model.net.vit.embeddings.cls_token, backbone.embeddings.cls_token)
    assert list(model.net.config.id2label.values()) == model.card.classes == sorted(LABELS)


def test_a_subset_in_another_spelling_keeps_the_models_order_and_labels(net, folder, tmp_path):
    edit(folder / "config.json", id2label={"0": "Red Fox, Vulpes vulpes", "1": "jay", "2": "tree frog"})
    source = photos(tmp_path / "p", {"green": "Tree_frog", "red": "vulpes-vulpes"})
    model, _ = fitted(folder, source, tmp_path)
    assert model.card.classes == ["vulpes-vulpes", "Tree_frog"]
    assert model.net.config.id2label == {0: "Red Fox, Vulpes vulpes", 1: "tree frog"}
    assert_same_logits(model, net, tmp_path, held_out(source), [0, 2])


@pytest.mark.parametrize(
    ("classes", "places"),
    [
        (["tench", "maillot"], [0, 5]),
        (["cardigan"], [4]),
        (["Cardigan"], None),
        (["crane"], None),
        (["tench", "Tinca_tinca"], None),
        (["Welsh corgi"], None),
    ],
)
def test_a_name_that_could_mean_two_labels_matches_none(classes, places):
    labels = ["tench, Tinca tinca", "crane", "crane", "Cardigan, Cardigan Welsh corgi", "cardigan"]
    assert places_by_name([*labels, "maillot", "maillot, tank suit"], classes) == places


def test_labels_that_nearly_match_stop_the_run_until_a_setting_decides(net, folder, tmp_path):
    source = photos(tmp_path / "p", {"red": "reds", "blue": "blue", "green": "green"})
    with pytest.raises(InputError, match=r"'reds' is no label\n.*model\.classes"):
        fitted(folder, source, tmp_path / "a")
    model, _ = fitted(folder, source, tmp_path / "b", classes=["reds", "blue", "green"])
    assert_same_logits(model, net, tmp_path / "b", held_out(source))
    assert "classifier.1.weight" not in fitted(folder, source, tmp_path / "c", head="new")[1]


def test_a_head_for_other_classes_is_replaced(pictures, tmp_path):
    folder = save(resnet(["cat", "red", "dog", "eel"]), tmp_path / "pets")
    assert "classifier.1.weight" not in fitted(folder, pictures, tmp_path)[1]


def test_nameless_labels_in_another_order_are_found_out(folder, tmp_path):
    edit(folder / "config.json", id2label={str(index): f"LABEL_{index}" for index in range(3)})
    photos(tmp_path / "photos", count=16)
    said = unmanaged("model.name=hf:mine", "data.source=photos", cwd=tmp_path, until="prepare", status=2)
    assert "model.classes=[red,blue,green]" in said


def test_without_a_preprocessor_the_settings_are_asked_for(folder, pictures, tmp_path):
    (folder / "preprocessor_config.json").unlink()
    with pytest.raises(InputError, match=r"data\.image_size, data\.mean and data\.std"):
        fitted(folder, pictures, tmp_path)
    card = fitted(folder, pictures, tmp_path, {"image_size": 24, "mean": [0.5], "std": [0.25]})[0].card
    assert (card.input_shape, card.std) == ([3, 24, 24], [0.25] * 3)


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("config", {"auto_map": {"AutoModel": "mine.Net"}}, "needs remote code"),
        ("preprocessor_config", {"auto_map": {"AutoImageProcessor": "mine.Own"}}, "needs remote code"),
        ("config", {"model_type": "unheard_of"}, "knows no `model_type`"),
        ("config", {"model_type": "bert"}, "no image classifier"),
        ("config", {"quantization_config": {"quant_method": "bitsandbytes"}}, "quantised"),
        ("config", {"problem_type": "multi_label_classification"}, "task=imitation"),
        ("config", {"depths": [2, 1]}, "missing"),
        ("config", {"depths": "two"}, "config.json cannot be used"),
        ("config", {"id2label": {"1": "a", "2": "b", "3": "c"}}, "from 0 to 2"),
        ("config", {"id2label": {"0": "red", "1": "blue"}}, "another shape"),
        ("preprocessor_config", {"do_resize": False}, "Set data.image_size"),
    ],
)
def test_what_cannot_be_read_rightly_is_refused(folder, pictures, tmp_path, file, changes, message):
    (folder / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit(folder / f"{file}.json", **changes)
    with pytest.raises(InputError, match=message):
        fitted(folder, pictures, tmp_path)
    assert not (tmp_path / "ran").exists()


def test_weights_that_lack_a_tensor_are_refused(folder, pictures, tmp_path):
    weights = load_file(folder / "model.safetensors")
    del weights["classifier.1.weight"]
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(InputError, match=r"classifier\.1\.weight: missing"):
        fitted(folder, pictures, tmp_path)


def test_a_model_folder_stands_alone(folder, pictures, tmp_path):
    edit(folder / "config.json", _name_or_path=str(folder), trained_in=str(tmp_path))
    model, _ = fitted(folder, pictures, tmp_path)
    save_model(model, ours := tmp_path / "ours")
    shutil.rmtree(folder)
    assert str(tmp_path) not in (ours / "model.json").read_text()
    assert torch.equal(hyperprune.load(ours)(model.example()), model(model.example()))
    again, _ = fitted(folder, pictures, tmp_path / "again", weights=str(ours))
    assert again.card == model.card


@pytest.mark.parametrize(
    ("changes", "opens"),
    [
        ({"attn_implementation": "someone/kernel", "_attn_implementation": "someone/kernel"}, True),
        ({"auto_map": {"AutoModelForImageClassification": "someone/repo--mine.Net"}}, True),
        ({"quantization_config": {"quant_method": "mxfp4"}}, False),
        ({"model_type": "dpt", "backbone": "someone/backbone"}, False),
        ({"model_type": "upernet", "backbone": "backbone"}, False),
        ({"model_type": "timm_wrapper", "architecture": "hf-hub:someone/net"}, False),
        ({"model_type": "timm_wrapper", "model_args": {"checkpoint_path": "other.pt"}}, False),
    ],
)
def test_a_model_folder_fetches_nothing(folder, pictures, tmp_path, changes, opens):
    model, _ = fitted(folder, pictures, tmp_path)
    save_model(model, ours := tmp_path / "ours")
    saved = model.card.options["hf"]
    edit(ours / "model.json", options={"hf": saved | {"config": saved["config"] | changes}})
    if opens:
        assert torch.equal(hyperprune.load(ours)(model.example()), model(model.example()))
    else:
        with pytest.raises(InputError, match="is damaged"):
            hyperprune.load(ours)


def test_a_missing_package_is_named(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(InputError, match=r"hyperprune\[hf\]"):
        subject(f"hf:{folder}", None, None)


def test_inspect_takes_the_models_own_head_and_size(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    found = subject("hf:mine", None, None)
    assert (found.name, found.inputs[0].shape[1:]) == ("hf:mine", (3, 32, 32))
    assert found.net(*found.inputs).logits.shape == (2, 3)
    for name in ("mine", "microsoft/resnet-50"):
        with pytest.raises(InputError, match=f"hf:{name}"):
            subject(name, None, None)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"model": {"name": "microsoft/resnet-50"}}, "written hf:microsoft/resnet-50"),
        ({"model": {"name": "code/net.py"}}, "FILE.py:function"),
        ({"model": {"name": "mine"}}, "written hf:mine"),
        ({"model": {"weights": "mine"}}, "set model.name=hf:/"),
        ({"model": {"name": "hf:./other"}}, "other is no folder"),
        ({"model": {"name": "hf:."}}, "Did you mean hf:.*mine"),
        ({"model": {"name": "hf:mine"}, "video": {"segments": 4}}, "take no video"),
    ],
)
def test_misspelt_settings_get_their_spelling(folder, monkeypatch, given, message):
    monkeypatch.chdir(folder.parent)
    with pytest.raises(InputError, match=message):
        load_config([], [given])


def test_keys_follow_the_folders_contents_and_not_its_place(folder, tmp_path):
    def key(beside):
        (beside / "run.yaml").write_text("model: {name: 'hf:mine'}")
        return make_plan(load_config([beside / "run.yaml"])).jobs["seed0/dense/pretrain"].key

    before = key(tmp_path)
    shutil.copytree(folder, tmp_path / "moved/mine")
    assert key(tmp_path / "moved") == before
    edit(folder / "preprocessor_config.json", crop_pct=0.9)
    assert key(tmp_path) != before


@pytest.mark.slow
def test_a_run_keeps_a_trained_model_as_it_is(net, folder, pictures, tmp_path):
    given = "model.name=hf:mine", f"data.source={pictures}", "search.methods=[]", "latency.runtime=pytorch"
    unmanaged(*given, "name=a", "output=out", cwd=tmp_path)
    assert rows_of(tmp_path / "out/a")["dense"]["score"] == 100
    kept = hyperprune.load(tmp_path / "out/a/seed0/dense/pretrain").net.state_dict()
    assert all(torch.equal(value, kept[key]) for key, value in net.state_dict().items())
    asked = load_config([], [{"model": {"name": f"hf:{folder}"}, "pretrain": {"epochs": 10}}])
    assert not make_plan(asked).jobs["seed0/dense/pretrain"].settings.if_new


@pytest.mark.slow
def test_a_vit_is_pruned_with_every_lever_and_labels_pictures(pictures, tmp_path):

    save(trained(vit()), tmp_path / "vit")
    given = "model.name=hf:vit", f"data.source={pictures}", "search.budgets=[macs=50%]", "retrain.epochs=2"
    more = "search.levers=[width,depth,resolution,int8]", "search.methods=[magnitude]"
    command("hyperprune", "run", *given, *more, "name=a", "output=out", "--cores", "1", cwd=tmp_path)
    shutil.rmtree(tmp_path / "vit")
    rows, best = rows_of(tmp_path / "out/a"), tmp_path / "out/a/best"
    assert rows["dense"]["score"] == 100 and rows["magnitude"]["macs"] <= rows["dense"]["macs"] / 2
    assert json.loads((best / "model.json").read_text())["classes"] == LABELS
    assert hyperprune.load(tmp_path / "out/a" / rows["magnitude"]["model"])(
        torch.rand(1, 3, 32, 32)
    ).shape == (1, 3)
    assert "\tgreen\t" in quick("predict", best, pictures / "test/green/0.png")


@pytest.mark.slow
def test_a_backbone_saved_without_its_pooler_is_imitated_without_one(pictures, tmp_path):
    net = transformers.ViTModel(transformers.ViTConfig(**VIT), add_pooling_layer=False).eval()
    words = ["name=bare", "task=imitation", f"model.name=hf:{save(net, tmp_path / 'vit')}"]
    unmanaged(*words, f"data.source={pictures}", "search.methods=[]", cwd=tmp_path, until="pretrain")
    loaded = hyperprune.load(tmp_path / "results/bare/seed0/dense/pretrain")
    images = loaded.example()
    assert list(loaded.card.outputs) == ["output"]
    torch.testing.assert_close(loaded(images)[0], net(loaded.normalise(images)).last_hidden_state)


@pytest.mark.slow
def test_an_imitated_detector_is_handed_back_with_the_processor_that_reads_its_boxes(pictures, tmp_path):
    config = transformers.YolosConfig(**VIT | {"image_size": [32, 32]}, num_detection_tokens=4)
    feeding = transformers.YolosImageProcessor(size={"shortest_edge": 32, "longest_edge": 48})
    folder = save(transformers.YolosForObjectDetection(config), tmp_path / "yolos", feeding)
    words = ["name=boxes", "task=imitation", f"model.name=hf:{folder}", f"data.source={pictures}"]
    unmanaged(*words, "data.image_size=32", "search.methods=[]", cwd=tmp_path, until="pretrain")
    back = tmp_path / "results/boxes/seed0/dense/pretrain/huggingface"
    assert type(transformers.AutoImageProcessor.from_pretrained(back)) is type(feeding)
