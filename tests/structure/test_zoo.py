"""Other people's models. `benchmarks/zoo.py` runs the same checks on every family."""

import runpy
from pathlib import Path

import pytest

from hyperprune.structure import trace
from structure.checks import check_space

CHECKOUT = Path(__file__).parents[2]
CASES = CHECKOUT.parent / "shared" / "cases" / "models.py"


@pytest.fixture(scope="module")
def zoo():
    pytest.importorskip("timm")
    return runpy.run_path(str(CHECKOUT / "benchmarks" / "zoo.py"))


@pytest.mark.parametrize(
    ("name", "most"),
    [
        ("torchvision:mobilenet_v3_small", 0.35),
        ("torchvision:googlenet", 0.35),
        ("torchvision:shufflenet_v2_x0_5", 0.6),
        ("torchvision:swin_t", 0.35),
        ("timm:convnextv2_atto", 0.35),
        ("timm:vit_tiny_patch16_224", 0.35),
        ("timm:efficientvit_b0", 0.4),
    ],
)
def test_families(zoo, name, most):
    result = zoo["ours"](*zoo["build"](name))
    assert result["passed"], result
    assert result["macs"] <= most


@pytest.mark.skipif(not CASES.exists(), reason="../shared/cases/models.py is not beside this checkout")
def test_shared_cases(subtests):
    for name, build in runpy.run_path(str(CASES))["CASES"].items():
        with subtests.test(name):
            model, inputs = build()
            space = trace(model, inputs)
            check_space(space, model, *inputs)
            stuck = [whole.name for whole in space.whole if whole.reason != "the model returns them"]
            assert stuck == (["stem.3"] if name == "hard_coded_view" else [])
