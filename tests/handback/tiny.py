"""Tiny transformers models, and opening what they save."""

import torch
import transformers as hf

_TEXT = {"vocab_size": 40, "max_position_embeddings": 16, "num_labels": 3, "initializer_range": 0.2}
_LAYERS = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4}
_PICTURES = {"image_size": 16, "num_labels": 3, "initializer_range": 0.2}
_STAGES = {"hidden_sizes": [32, 64], "depths": [2, 3], "num_labels": 3}
_MODELS = {
    "vit": ("ViTForImageClassification", _PICTURES | _LAYERS | {"patch_size": 4, "intermediate_size": 48}),
    "dinov2": ("Dinov2ForImageClassification", _PICTURES | _LAYERS | {"patch_size": 4}),
    "swin": (
        "SwinForImageClassification",
        _PICTURES
        | {"patch_size": 2, "window_size": 2, "embed_dim": 16, "depths": [3, 2], "num_heads": [2, 4]},
    ),
    "resnet": ("ResNetForImageClassification", _STAGES | {"embedding_size": 8}),
    "convnext": ("ConvNextForImageClassification", _STAGES | {"num_stages": 2}),
    "bert": ("BertForSequenceClassification", _TEXT | _LAYERS | {"intermediate_size": 48}),
    "distilbert": (
        "DistilBertForSequenceClassification",
        _TEXT | {"dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 48},
    ),
    "llama": (
        "LlamaForCausalLM",
        _TEXT | _LAYERS | {"num_attention_heads": 8, "num_key_value_heads": 4, "intermediate_size": 48},
    ),
}
NAMES = list(_MODELS)


def tiny(name, **settings):
    """With no constant weights, which would hide a wrong index."""
    torch.manual_seed(0)
    kind = getattr(hf, _MODELS[name][0])
    model = kind(kind.config_class(**_MODELS[name][1] | settings))
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.1 * torch.randn_like(weight) * (weight.ndim == 1)
    return model.eval()


def inputs_for(model, count=4):
    generator = torch.Generator().manual_seed(count)
    if model.main_input_name == "input_ids":
        return torch.randint(3, 40, (count, 7), generator=generator)
    return torch.randn(count, 3, 16, 16, generator=generator)


def reopened(model, folder, **options):
    """What `from_pretrained` makes of its folder: it has every weight, and gives the same outputs."""
    model.save_pretrained(folder, **options)
    again, notes = type(model).from_pretrained(folder, use_kernels=False, output_loading_info=True)
    assert not any(notes.values()), notes
    x = inputs_for(model, 3)
    torch.testing.assert_close(again(x)[0], model.eval()(x)[0], atol=1e-5, rtol=1e-5)
    return again
