import base64
import html
import json
import re
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from hyperprune.report import genotypes, histories
from hyperprune.report.canvas import colours_of
from hyperprune.report.choice import choose
from hyperprune.report.metric import Metric
from hyperprune.report.page import render
from hyperprune.report.plots import draw_plots
from hyperprune.report.results import read_results
from hyperprune.report.searches import Search
from hyperprune.report.table import as_text
from report.searches import OPTIONS, genotype, history, searched

TOP1 = Metric("top1", "top1", "top-1")
COLOURS = colours_of(name for names in OPTIONS.values() for name in names)


def search_in(space, seed=0):
    return Search(seed, space, genotype(space, seed), {"macs": 1, "params": 5}, **history(space, "oneshot"))


def assert_readable(axes):
    renderer = FigureCanvasAgg(axes.figure).get_renderer()
    boxes = [text.get_window_extent(renderer) for text in axes.texts]
    if axes.get_legend():
        boxes.append(axes.get_legend().get_window_extent(renderer))
    assert not [pair for pair in combinations(boxes, 2) if pair[0].overlaps(pair[1])]
    assert all(axes.figure.bbox.contains(*corner) for box in boxes for corner in box.corners())


def test_costs_are_shares_of_the_costliest_network_and_the_best_stands_in_for_dense(run):
    variants = [("darts", "macs=75%"), ("darts", "macs=50%"), ("given", None)]
    results = read_results(run, searched(run, "darts", variants, seeds=(0, 2)))
    assert "within 50 points of the best" in choose(results, 50).reason
    lines = as_text(results, None).splitlines()
    assert [re.split(" {2,}", lines[index]) for index in (0, 2, 4)] == [
        ["Variant", "Top-1 %", "Val top-1 %", "MACs", "Params", "Latency ms"],
        ["darts macs=75%", "91.00 ± 1.41", "91.00 ± 0.00", "2M (50%)", "29K (29%)", "2.00 ± 0.00"],
        ["given", "89.00 ± 1.41", "91.00 ± 0.00", "1M (25%)", "30K (30%)", "2.00 ± 0.00"],
    ]
    assert "darts space's costliest network (4M MACs, 100K parameters)" in " ".join(lines[6:])


def test_the_page_shows_every_plot_once_and_each_genotype_as_json(run, tmp_path):
    plan = searched(run, "nb201", [("oneshot", "params=32%"), ("given", None)], seeds=(0, 1))
    results = read_results(run, plan)
    plots = draw_plots(results, None, tmp_path / "plots")
    assert {plot.path.stem for plot in plots} == {
        *("accuracy-macs", "accuracy-params", "accuracy-latency", "search-cost", "search-skips"),
        *(f"{kind}-1-seed{seed}" for kind in ("network", "weights", "candidates") for seed in (0, 1)),
        "network-2-seed0",
    }
    assert plots[-1].title == "given, seeds 0, 1: 1M MACs, 30K parameters"
    page = render(plan.config, results, None, plots)
    assert all(page.count(base64.b64encode(plot.path.read_bytes()).decode()) == 1 for plot in plots)
    texts = [json.loads(html.unescape(text)) for text in re.findall("<pre>(.*)</pre>", page)]
    assert texts == [genotype("nb201", seed) for seed in (0, 1, 0)]
    assert "Speed-up" not in page
    assert "dense network's" not in page


def test_many_seeds_are_folded_and_no_history_leaves_no_empty_section(run):
    plan = searched(run, "mobile", [("random", "macs=50%")], seeds=range(5))
    page = render(plan.config, read_results(run, plan), None, [])
    assert re.findall('<section id="(.*)"', page) == ["results", "architectures", "settings"]
    shown, folded = page.split("random macs=50%: the other seeds")
    assert (shown.count("<pre>"), folded.count("<pre>")) == (1, 4)


@pytest.mark.parametrize("space", OPTIONS)
def test_labels_stay_apart_and_inside_the_picture(space):
    for seed in range(3):
        assert_readable(genotypes.network("", search_in(space, seed), COLOURS))
    assert_readable(histories.operation_weights("", search_in(space), COLOURS))


def test_each_arrow_runs_from_its_input_to_its_node():
    cell = "|none~0|+|nor_conv_1x1~0|skip_connect~1|+|avg_pool_3x3~0|none~1|nor_conv_3x3~2|"
    axes = genotypes.network("", replace(search_in("nb201"), genotype={"cell": cell}), COLOURS)
    nodes = {text.get_text(): text.get_position()[0] for text in axes.texts if text.get_text().isdigit()}
    names = {text.get_position()[1]: text.get_text() for text in axes.texts if text.get_text() in COLOURS}
    drawn = [
        (names[line.get_ydata()[0]], *(min(nodes, key=lambda n: abs(nodes[n] - x)) for x in line.get_xdata()))
        for line in axes.lines
        if len(line.get_xdata()) == 2
    ]
    assert drawn == [
        *(("none", "0", "1"), ("nor_conv_1x1", "0", "2"), ("skip_connect", "1", "2")),
        *(("avg_pool_3x3", "0", "3"), ("none", "1", "3"), ("nor_conv_3x3", "2", "3")),
    ]


@pytest.mark.parametrize("steps", [[0, 10, 40], [7]])
def test_each_panel_draws_its_own_edge_to_scale(steps):
    weights = np.array([[[1, 0], [0.5, 0.5]], [[0.8, 0.2], [0.4, 0.6]], [[0.7, 0.3], [0, 1]]])[: len(steps)]
    parts = {"edges": ["a", "b"], "options": ["skip", "mb3_k3"], "steps": steps, "weights": weights.tolist()}
    axes = histories.operation_weights("", replace(search_in("mobile"), **parts), COLOURS)
    assert len(axes.patches) == 2
    for edge, (frame, lines) in enumerate(zip(axes.patches, axes.collections, strict=True)):
        points = (np.array(lines.get_segments()) - frame.get_xy()) / (frame.get_width(), frame.get_height())
        assert np.allclose(points[..., 0], [0, 0.25, 1] if len(steps) > 1 else [0, 1])
        assert np.allclose(1 - points[..., 1], weights[:, edge].T)


def test_candidates_are_plotted_against_the_capped_resource_with_the_chosen_one_ringed():
    search, axes = search_in("darts", 3), Figure().add_subplot()
    handles = histories.candidates(axes, search, TOP1)
    assert axes.collections[0].get_offsets().tolist() == [[19_000 + 1000 * i, 69 + i] for i in range(12)]
    assert handles["chosen"].get_xydata().tolist() == [[27_000, 77]]
    assert handles["ceiling"].get_xdata()[0] == 32_000 < axes.get_xlim()[1]

    unscored = histories.candidates(Figure().add_subplot(), search_in("darts", 99), TOP1)
    assert list(unscored["chosen"].get_xdata()) == [5, 5]


def test_all_four_nodes_of_a_darts_cell_reach_the_concatenation():
    axes = genotypes.network("", search_in("darts", 1), COLOURS)
    (level,) = {text.get_position()[1] for text in axes.texts if text.get_text() == "concatenate"}
    reached = [[level - end[1] < 0.12 for _, end in rails.get_segments()] for rails in axes.collections]
    assert reached == [[False] * 2 + [True] * 4] * 2
