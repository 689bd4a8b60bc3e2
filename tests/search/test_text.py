"""Models of padded text, from a tokeniser's batches to the ONNX file."""

import onnxruntime
import pytest
import torch
import transformers
from torch import nn

import hyperprune
from hyperprune.errors import HyperpruneError
from structure.checks import randomised

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TEXTS = ["a warm and very funny film", "dull", "I left before the end, and so did my friends", "quite good"]


def batch(rows, length, padded=True, **more):
    generator = torch.Generator().manual_seed(length)
    mask = (torch.arange(length) < length - padded * torch.arange(rows).flip(0)[:, None]).long()
    ids = torch.randint(2, 40, (rows, length), generator=generator) * mask
    return transformers.BatchEncoding({"input_ids": ids, "attention_mask": mask, **more})


def distilbert():
    sizes = {"vocab_size": 40, "dim": 16, "hidden_dim": 24, "n_layers": 1, "n_heads": 4}
    return transformers.DistilBertForSequenceClassification(transformers.DistilBertConfig(**sizes))


def check_file(folder, model, batches):
    runtime = onnxruntime.InferenceSession(folder / "model.onnx")
    assert [port.name for port in runtime.get_inputs()] == ["input_ids", "attention_mask"]
    for each in batches:
        (found,) = runtime.run(None, {name: x.numpy() for name, x in each.items()})
        expected = model.eval()(**each)
        expected = getattr(expected, "logits", expected).detach()
        torch.testing.assert_close(torch.from_numpy(found), expected, atol=1e-4, rtol=1e-4)


OTHERS = [batch(1, 3), batch(5, 13), batch(2, 6, padded=False)]


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("labelled", [False, True])
def test_the_file_takes_any_batch_length_and_padding_and_no_labels(labelled, padded, tmp_path):
    labels = {"labels": torch.tensor([0, 1, 1])} if labelled else {}
    result = hyperprune.prune(
        randomised(distilbert),
        [batch(3, length, padded, **labels) for length in (6, 8)],
        steps=2,
        batch_loss=(lambda model, batch: model(**batch).loss) if labelled else None,
    )
    assert result.cost.macs <= result.dense_cost.macs / 2
    result.export(tmp_path)
    check_file(tmp_path, result.model, OTHERS)


class Pooling(nn.Module):
    def __init__(self, pool):
        super().__init__()
        self.embed, self.head, self.pool = nn.Embedding(40, 12), nn.Linear(12, 2), pool

    def forward(self, input_ids, attention_mask):
        return self.head(self.pool(self.embed(input_ids), input_ids, attention_mask[..., None]))


def exported(pool, folder):
    result = hyperprune.prune(randomised(lambda: Pooling(pool)), [batch(3, 6, False)], method="magnitude")
    result.export(folder)
    return result.model


def test_a_shortcut_for_full_masks_does_not_get_into_the_file(tmp_path):
    model = exported(lambda x, _, mask: x.sum(1) if mask.all() else (x * mask).sum(1), tmp_path)
    check_file(tmp_path, model, OTHERS)


def test_a_length_that_the_exporter_would_fix_is_refused_by_the_file(tmp_path):
    exported(lambda x, _, mask: (x * mask).sum(1) + torch.ones(6) @ x, tmp_path)
    runtime = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert [port.shape for port in runtime.get_inputs()] == [["batch", 6]] * 2


def test_a_model_whose_other_course_the_file_would_lack_is_not_exported(tmp_path):
    with pytest.raises(HyperpruneError, match="would always take the example's course"):
        exported(lambda x, ids, mask: -x.sum(1) if (ids == 1).any() else x.sum(1), tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("labelled", [False, True])
def test_a_trained_distilbert(labelled, tmp_path):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(SST2, use_kernels=False)
    tokeniser = transformers.AutoTokenizer.from_pretrained(SST2)

    def encoded(texts):
        return tokeniser(texts, padding=True, return_tensors="pt", return_token_type_ids=False)

    given = encoded(TEXTS if labelled else TEXTS[:1] * 2)  # the second has no padding
    given.update({"labels": torch.tensor([1, 0, 0, 1])} if labelled else {})
    loss = (lambda model, batch: model(**batch).loss) if labelled else None
    result = hyperprune.prune(model, [given], "macs=70%", steps=2, batch_loss=loss)
    result.export(tmp_path)
    check_file(tmp_path, result.model, map(encoded, [TEXTS[1:2], TEXTS[1:], [" ".join(TEXTS * 3), *TEXTS]]))
