"""A cut transformers model saves a folder that opens as that model, or refuses to."""

import copy
import io
import json
import subprocess
import sys

import pytest
import torch
import transformers
from torch import nn

import hyperprune
from commands import ENVIRONMENT
from handback.tiny import inputs_for, reopened, tiny
from hyperprune import InputError
from hyperprune.structure import Structure


def cut(model, keep, depth=False):
    """`keep` gives the number of a group's last units that stay."""
    space = hyperprune.trace(model, inputs_for(model), depth=depth)
    return space.extract(Structure({g.name: range(g.units - keep(g), g.units) for g in space.groups}))


def half(group):
    return group.units // 2


def without(*layers):
    return lambda g: (
        0 if g.branch and any(f"{layer}." in f"{g.name.replace(':', '.')}." for layer in layers) else g.units
    )


def pruned(model, budget="macs=60%", **options):
    return hyperprune.prune(model, [inputs_for(model)], budget, "magnitude", **options)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("vit", {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 24}),
        ("dinov2", {"hidden_size": 16, "num_attention_heads": 2, "mlp_ratio": 4}),
        ("swin", {"embed_dim": 8, "num_heads": [1, 2], "hidden_size": 16}),
        ("resnet", {"embedding_size": 4, "hidden_sizes": [16, 32]}),
        ("convnext", {"hidden_sizes": [16, 32]}),
        ("bert", {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 24}),
        ("distilbert", {"dim": 16, "n_heads": 2, "hidden_dim": 24}),
        ("llama", {"hidden_size": 16, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 4}),
    ],
)
def test_half_of_every_group_opens_with_from_pretrained(tmp_path, name, values):
    model = tiny(name)
    before = model.config.to_dict()
    config = reopened(cut(model, half), tmp_path).config
    assert {key: getattr(config, key) for key in values} == values
    assert model.config.to_dict() == before


def test_fewer_heads_keep_their_size(tmp_path):
    small = cut(tiny("vit"), lambda g: 3 if g.units == 4 else g.units)
    assert (small.config.hidden_size, small.config.num_attention_heads, small.config.head_dim) == (32, 3, 8)
    reopened(small, tmp_path)


@pytest.mark.parametrize(
    ("name", "gone", "key", "left"),
    [
        ("vit", ["layers.1"], "num_hidden_layers", 2),
        ("llama", ["layers.0"], "num_hidden_layers", 2),
        ("resnet", ["stages.1.layers.1"], "depths", [2, 2]),
        ("swin", ["layers.0.blocks.2"], "depths", [2, 2]),
    ],
)
def test_layers_are_numbered_anew(tmp_path, name, gone, key, left):
    small = copy.deepcopy(cut(tiny(name), without(*gone), depth=True))
    assert getattr(reopened(small, tmp_path, state_dict=small.state_dict()).config, key) == left


def test_each_layer_keeps_its_kind(tmp_path):
    kinds = ["sliding_attention", "full_attention", "sliding_attention"]
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 8}
    windows = {"use_sliding_window": True, "sliding_window": 3, "layer_types": kinds, "use_cache": False}
    config = transformers.Qwen2Config(vocab_size=40, num_hidden_layers=3, **sizes, **windows)
    small = cut(transformers.Qwen2ForCausalLM(config).eval(), without("layers.0"), depth=True)
    assert reopened(small, tmp_path).config.layer_types == kinds[1:]


@pytest.mark.parametrize(
    ("name", "keep", "cause"),
    [
        ("vit", lambda g: g.units - ("layers.1.mlp.fc1" in g.name), "has shape"),
        ("vit", without("layers.1.mlp"), "would bring back"),
        ("swin", without("layers.0.blocks.0"), "other outputs"),  # every second block shifts its windows
    ],
)
def test_a_cut_that_no_config_describes_is_not_saved(tmp_path, name, keep, cause):
    small = cut(tiny(name), keep, depth=True)
    with pytest.raises(InputError, match=rf"(?s){cause}.*fit_config=True.*hyperprune\.load"):
        small.save_pretrained(tmp_path)
    with pytest.raises(InputError, match="nothing was written"):
        small.base_model.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_masked_model_is_not_saved_without_its_gates(tmp_path):
    space = hyperprune.trace(model := tiny("vit"), inputs_for(model))
    with pytest.raises(InputError, match="nothing was written"):
        space.masked(space.sample()).save_pretrained(tmp_path)


def test_a_model_that_shrinks_its_pictures_is_not_saved(tmp_path):
    """Its config would build a model that runs, on the full size."""
    model, batches = tiny("resnet"), [(torch.randn(3, 3, 64, 64), torch.arange(3))]
    result = hyperprune.prune(model, batches, "macs=70%", "magnitude", levers=["resolution"])
    with pytest.raises(InputError, match="shrinks its pictures"):
        result.model.save_pretrained(tmp_path)


def test_a_pickle_needs_no_hyperprune_and_still_refuses(tmp_path):
    torch.save(cut(tiny("vit"), lambda g: g.units - ("layers.1.mlp" in g.name)), file := io.BytesIO())
    assert b"hyperprune" not in file.getvalue()
    with pytest.raises(KeyError, match="pruned and then pickled"):
        torch.load(io.BytesIO(file.getvalue()), weights_only=False).save_pretrained(tmp_path)
    torch.save(cut(tiny("vit"), half), file := io.BytesIO())
    reopened(torch.load(io.BytesIO(file.getvalue()), weights_only=False), tmp_path)


def test_towers_that_share_a_config_get_their_own(tmp_path):
    class Towers(nn.Module):
        def __init__(self):
            super().__init__()
            self.a = tiny("vit")
            self.b = type(self.a)(self.a.config)

        def forward(self, x):
            return self.a(x).logits + self.b(x).logits

    space = hyperprune.trace(Towers().eval(), torch.randn(2, 3, 16, 16))
    small = space.extract(
        Structure({g.name: range(g.units // (1 + (g.name[0] == "a"))) for g in space.groups})
    )
    assert [reopened(each, tmp_path).config.hidden_size for each in (small.a, small.b)] == [16, 32]


@pytest.mark.parametrize("name", ["vit", "llama"])
def test_any_saved_result_loads_without_build(tmp_path, name):
    model = tiny(name, tie_word_embeddings=name == "llama")
    result, x = pruned(model), inputs_for(model)
    for _ in range(2):  # over its own folder too
        result.save(tmp_path)
    loaded = hyperprune.load(tmp_path)
    assert type(loaded) is type(model) and loaded.config.id2label == model.config.id2label
    assert loaded.num_parameters() == result.model.num_parameters()
    assert torch.equal(loaded(x).logits, result.model.eval()(x).logits)


def test_loaded_applied_and_twice_pruned_models_are_handed_back(tmp_path):
    model = tiny("vit")
    result = pruned(pruned(model, "macs=70%", fit_config=True).model, fit_config=True)
    result.save(tmp_path / "ours")
    for each in (hyperprune.load(tmp_path / "ours"), hyperprune.apply(tmp_path / "ours", model)):
        assert reopened(each, tmp_path / "theirs").num_parameters() == result.model.num_parameters()


def test_a_backbone_keeps_its_precision_and_goes_without_its_pooler(tmp_path):
    result = pruned(tiny("vit").vit)
    x = inputs_for(result.model.bfloat16()).bfloat16()
    result.save(tmp_path)
    assert torch.equal(hyperprune.load(tmp_path)(x)[0], result.model.eval()(x)[0])


def test_a_stored_config_names_nothing_to_run_or_fetch(tmp_path):
    pruned(model := tiny("vit")).save(tmp_path)
    card, x = json.loads((tmp_path / "model.json").read_text()), inputs_for(model)
    expected = hyperprune.load(tmp_path)(x).logits

    def loaded(**values):
        entry = card["transformers"] | {"config": card["transformers"]["config"] | values}
        (tmp_path / "model.json").write_text(json.dumps(card | {"transformers": entry}))
        return hyperprune.load(tmp_path)

    (tmp_path / "code.py").write_text("raise SystemExit")
    named = loaded(auto_map={"AutoModel": "code.Net"}, attn_implementation="someone/kernel")
    assert torch.equal(named(x).logits, expected)
    for values in ({"architectures": ["pipeline"]}, {"backbone": "someone/model"}, {"hidden_size": "wide"}):
        with pytest.raises(InputError, match=r"model\.json: is damaged"):
            loaded(**values)


def test_a_class_of_the_users_own_still_needs_build(tmp_path):
    class ViTForImageClassification(transformers.ViTForImageClassification):
        def forward(self, pixel_values):
            return super().forward(2 * pixel_values)

    pruned(ViTForImageClassification(tiny("vit").config)).save(tmp_path)
    with pytest.raises(InputError, match=r"hyperprune\.apply"):
        hyperprune.load(tmp_path)


_ELSEWHERE = """
import sys; sys.modules["hyperprune"] = None
import torch, transformers
model = transformers.AutoModelForImageClassification.from_pretrained(".", use_kernels=False)
x, logits = torch.load("expected.pt")
torch.testing.assert_close(model(x).logits, logits)
"""


@pytest.mark.slow
def test_the_folder_opens_where_hyperprune_cannot_be_imported(tmp_path):
    small = pruned(tiny("vit"), "macs=20%", levers=["width", "depth"], fit_config=True).model.eval()
    small.save_pretrained(tmp_path)
    torch.save((x := inputs_for(small), small(x).logits), tmp_path / "expected.pt")
    subprocess.run([sys.executable, "-c", _ELSEWHERE], cwd=tmp_path, env=ENVIRONMENT, check=True)
