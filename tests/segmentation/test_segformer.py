"""`hf:` segmenters."""

import pytest
import torch
import torch.nn.functional as F
import transformers

import hyperprune
from commands import rows_of, unmanaged
from hyperprune import InputError
from segmentation.segmenters import CLASSES, fitted, masked, trained

SIZES = {"num_encoder_blocks": 2, "depths": [1, 2], "sr_ratios": [2, 1], "hidden_sizes": [16, 32]}
SIZES |= {"patch_sizes": [3, 3], "strides": [2, 2], "num_attention_heads": [1, 2], "mlp_ratios": [2, 2]}


def segformer(folder, labels, kind="SemanticSegmentation", order=None, **processor):
    torch.manual_seed(0)
    config = transformers.SegformerConfig(**SIZES, decoder_hidden_size=32, id2label=dict(enumerate(labels)))
    net = getattr(transformers, f"SegformerFor{kind}")(config).eval()
    if order:
        trained(net, lambda x: net(x).logits, order=order, steps=25)
    net.save_pretrained(folder)
    feeding = {"size": {"height": 32, "width": 48}, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    transformers.SegformerImageProcessor(**feeding, **processor).save_pretrained(folder)
    return net


def test_it_is_fed_by_its_processor_and_answers_in_the_order_of_the_masks(tmp_path):
    theirs = segformer(tmp_path / "net", ["Blue", "ground", "red"])
    model, _ = fitted(masked(tmp_path / "set"), tmp_path, name=f"hf:{tmp_path}/net")
    x = torch.rand(2, 3, 32, 48)
    assert (model.card.classes, model.card.input_shape) == (CLASSES, [3, 32, 48])
    wanted = F.interpolate(theirs(2 * x - 1).logits, (32, 48), mode="bilinear")
    torch.testing.assert_close(model(x), wanted[:, [1, 2, 0]])


def test_a_bare_encoder_gets_a_decoder_at_the_size_of_the_data(tmp_path):
    theirs = segformer(tmp_path / "net", list("abcde"), "ImageClassification")
    model, weights = fitted(masked(tmp_path / "set"), tmp_path, name=f"hf:{tmp_path}/net")
    assert model.card.input_shape == [3, 36, 44]
    torch.testing.assert_close(model.net.segformer.state_dict(), theirs.segformer.state_dict())
    assert "decode_head.linear_fuse.weight" not in weights


def test_one_label_is_the_second_of_two_classes(tmp_path):
    theirs = segformer(tmp_path / "net", ["lesion"])
    data = masked(tmp_path / "set", CLASSES[:2])
    model, _ = fitted(data, tmp_path, name=f"hf:{tmp_path}/net", head="keep")
    x = torch.rand(2, 3, 32, 48)
    wanted = F.interpolate(theirs(2 * x - 1).logits, (32, 48), mode="bilinear")
    torch.testing.assert_close(model(x).softmax(1)[:, 1:], wanted.sigmoid())


@pytest.mark.parametrize("labels", [["red", "blue"], CLASSES])
def test_reduced_labels_are_not_taken_by_position_unasked(tmp_path, labels):
    segformer(tmp_path / "net", labels, do_reduce_labels=True)
    with pytest.raises(InputError, match="trained with reduce_labels"):
        fitted(masked(tmp_path / "set", None), tmp_path, name=f"hf:{tmp_path}/net")


def test_reduced_labels_fit_masks_in_which_0_is_unlabelled(tmp_path):
    theirs = segformer(tmp_path / "net", ["red", "blue"], do_reduce_labels=True)
    model, _ = fitted(
        masked(tmp_path / "set", None), tmp_path, {"ignore_index": 0}, name=f"hf:{tmp_path}/net"
    )
    assert model.card.classes == ["1", "2"]
    assert torch.equal(model.net.decode_head.classifier.weight, theirs.decode_head.classifier.weight)


def test_a_classifier_of_another_kind_is_refused(tmp_path):
    transformers.ResNetConfig().save_pretrained(tmp_path / "net")
    with pytest.raises(InputError, match="has no semantic segmenter of the type 'resnet'"):
        fitted(masked(tmp_path / "set"), tmp_path, name=f"hf:{tmp_path}/net")


@pytest.mark.slow
def test_it_is_pruned_and_handed_back(tmp_path):
    segformer(tmp_path / "net", ["blue", "ground", "red"], order=[2, 0, 1], do_reduce_labels=True)
    masked(tmp_path / "set")
    settings = ["task=segmentation", "model.name=hf:net", "data.source=set", "name=run", "output=."]
    settings += ["search.fit_config=true", "search.methods=[magnitude]", "search.budgets=[macs=70%]"]
    unmanaged(*settings, "retrain.epochs=2", cwd=tmp_path)
    rows = rows_of(tmp_path / "run")
    assert rows["dense"]["score"] > 70 and rows["magnitude"]["macs"] <= 0.7 * rows["dense"]["macs"]
    folder = tmp_path / "run" / rows["magnitude"]["model"]
    back = transformers.AutoModelForSemanticSegmentation.from_pretrained(folder / "huggingface")
    processor = transformers.AutoImageProcessor.from_pretrained(folder / "huggingface")
    assert list(back.config.id2label.values()) == CLASSES and not processor.do_reduce_labels
    x = torch.rand(1, 3, 32, 48)
    logits = back(**processor(images=x, do_rescale=False, return_tensors="pt")).logits
    wanted = F.interpolate(logits, (32, 48), mode="bilinear")
    torch.testing.assert_close(hyperprune.load(folder)(x), wanted, atol=1e-3, rtol=1e-3)
