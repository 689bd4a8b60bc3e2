"""Models of transformers, whose code looks at their masks and for infinities."""

import pytest
import torch
import transformers as hf

import hyperprune
from structure.checks import randomised

IDS = torch.randint(3, 30, (2, 6), generator=torch.Generator().manual_seed(0))
FULL, PADDED = torch.ones_like(IDS), torch.ones_like(IDS).tril(3)
SIZES = {"vocab_size": 30, "hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 4}


def roberta():
    return hf.RobertaForSequenceClassification(hf.RobertaConfig(intermediate_size=20, **SIZES))


def gpt2():
    return hf.GPT2LMHeadModel(hf.GPT2Config(**SIZES))


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(intermediate_size=20, num_key_value_heads=2, **SIZES))


@pytest.mark.parametrize("build", [roberta, gpt2, llama])
def test_a_model_traced_without_padding_is_exact_with_it(build):
    space = hyperprune.trace(randomised(build), {"input_ids": IDS, "attention_mask": FULL})
    half = space.sample()
    assert space.cost(half).macs < 0.4 * space.cost().macs
    cut, masked = (
        model(IDS, attention_mask=PADDED).logits for model in (space.extract(half), space.masked(half))
    )
    torch.testing.assert_close(cut, masked, atol=1e-4, rtol=1e-4)


def test_a_model_that_checkpoints_is_pruned_under_its_own_loss():
    model = randomised(gpt2).train()
    model.gradient_checkpointing_enable()
    batch = hf.BatchEncoding({"input_ids": IDS, "attention_mask": PADDED, "labels": IDS})
    result = hyperprune.prune(model, [batch], steps=2, batch_loss=lambda net, b: net(**b).loss)
    result.model(**batch).loss.backward()
    assert result.model.is_gradient_checkpointing and result.cost.macs <= result.dense_cost.macs / 2
    assert all(each.grad is not None for each in result.model.parameters())


def test_detr_is_cut_as_a_whole():
    backbone = hf.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1], out_features=["stage1"])
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 20}
    sizes = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sizes.items()}
    config = hf.DetrConfig(backbone_config=backbone, d_model=16, num_queries=3, **sizes)
    space = hyperprune.trace(hf.DetrForObjectDetection(config), x := torch.randn(2, 3, 16, 16))
    half = space.sample()
    assert space.extract(half).model.encoder.layers[0].mlp.fc1.out_features == 10
    assert space.verify(half, x) < 1e-4
