import pytest

from hyperprune.tracking.sharing import without_paths


@pytest.mark.parametrize(
    ("value", "shared"),
    [
        ("/home/ada/my data/flowers/", "flowers"),
        ("/home/ada/net.py:build", "net.py:build"),
        ("/home/ada", "~"),
        ("hf:/home/ada/vit", "hf:vit"),
        ("sqlite:////home/ada/mlflow.db", "sqlite:mlflow.db"),
        ({"ensemble": ({"folder": "/a/b", "weight": 2},)}, {"ensemble": [{"folder": "b", "weight": 2}]}),
    ],
)
def test_a_path_is_cut_to_its_last_name(value, shared, monkeypatch):
    monkeypatch.setenv("HOME", "/home/ada")
    assert without_paths(value) == shared


@pytest.mark.parametrize(
    "value", ["timm:org/resnet18", "https://host/a", "seed0/dense", "macs=50%", "", None]
)
def test_other_values_stay(value):
    assert without_paths(value) == value
