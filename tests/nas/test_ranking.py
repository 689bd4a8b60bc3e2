import json

import numpy as np
import pytest
from scipy.stats import kendalltau

from commands import unmanaged
from hyperprune.nas.ranking import kendall


def test_tau_is_scipys_with_ties_and_infinities():
    for seed in range(5):
        first, second = np.random.default_rng(seed).integers(5, size=(2, 20)).astype(float)
        first[:2] = -np.inf
        assert kendall(first, second) == pytest.approx(kendalltau(first, second).statistic)
    assert kendall([1, 1, 1], [1, 2, 3]) is None


def test_the_ranking_is_compared_with_training_each_path_alone(tmp_path):
    small = ["demo_oneshot", "data.limit=400", "model.space={stage_depths: [1, 1]}", "pretrain.epochs=2"]
    search = (
        "search={methods: [oneshot], budgets: [macs=100%], queries: 9, ranked_paths: 5, ranking_epochs: 1}"
    )
    output = unmanaged(*small, search, cwd=tmp_path, until="search")
    history = json.loads(next(tmp_path.glob("results/*/*/*/search/history.json")).read_text())
    paths, scored = (
        history["ranking"]["paths"],
        {str(c["genotype"]): c["top1"] for c in history["candidates"]},
    )
    supernet, trained, macs = ([path[name] for path in paths] for name in ("supernet", "trained", "macs"))
    assert supernet == pytest.approx([scored[str(path["genotype"])] for path in paths]) and len(paths) == 5
    expected = {"trained": (supernet, trained), "cost": (supernet, macs), "cost_trained": (macs, trained)}
    for name, pair in expected.items():
        assert history["ranking"]["tau"][name] == pytest.approx(kendalltau(*pair).statistic)
    assert "ranking of 5 paths has a Kendall's τ of" in output
