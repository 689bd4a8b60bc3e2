import subprocess
import sys

import pytest

from commands import ROOT
from hyperprune.cli.run import config_from
from hyperprune.config.budget import Budget
from hyperprune.config.entries import methods_of
from hyperprune.config.load import load_config
from hyperprune.config.paths import recipes
from hyperprune.config.text import read_override, read_yaml
from hyperprune.errors import InputError
from hyperprune.plan.families import make_plan


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_only_no_config_at_all_means_the_demo():
    assert config_from([]).search == config_from(["demo"]).search != config_from(["seeds=1"]).search
    assert config_from(["seeds=1"]).search.methods == ["hypernet"]


@pytest.mark.parametrize("recipe", recipes())
def test_every_recipe_plans(recipe, tmp_path):
    for file in ("a/1.jpg", "a/1.mp4", "b/1.jpg", "b/1.mp4"):
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / file).touch()
    asks = "Give data.source" in (ROOT / "configs" / f"{recipe}.yaml").read_text()
    assert make_plan(config_from([recipe, *[f"data.source={tmp_path}"] * asks])).config["name"] == recipe


def test_layers_merge_and_paths_follow_the_file_that_names_them(tmp_path):
    (tmp_path / "a b").mkdir()
    (tmp_path / "a b/w.pt").touch()
    (tmp_path / "a b/base.yaml").write_text(
        "extends: demo\nmodel: {weights: w.pt}\noutput: ../out\nfederated: null"
    )
    (tmp_path / "mine.yaml").write_text(
        "extends: a b/base.yaml\nsearch:\n  steps: 1e3\n  budgets: params=30%"
    )
    config = config_from(["mine.yaml", "retrain.distill.alpha=0", "data.root=sets", "seeds=[3,4]"])
    assert (config.model.weights, config.output) == (str(tmp_path / "a b/w.pt"), str(tmp_path / "out"))
    assert config.name == "mine"
    assert (config.data.root, config.seeds, config.retrain.distill.alpha) == (
        str(tmp_path / "sets"),
        [3, 4],
        0,
    )
    assert (config.search.steps, config.search.budgets, config.launch.threads) == (1000, ["params=30%"], 1)


@pytest.mark.parametrize("name", ["no", "010", "1.10", "${oc.env:HOME}", "a #b", "$(ls) 'é'", "\\${x}"])
def test_text_stays_text(name):
    assert config_from([f"name={name}"]).name == name


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("end", ["", "\n"])
def test_a_tiny_file_reads_in_every_encoding(tmp_path, encoding, end):
    for name in ("x", "é", "ÉTÉ", "œuf", "naïve", "“x”", "São Paulo", "€5", "n°1"):
        (tmp_path / "w.yaml").write_bytes(f"name: {name}{end}".encode(encoding))
        assert read_yaml(tmp_path / "w.yaml") == {"name": name}


def bomb(form, first):
    text = first
    for level in range(9):
        text = form % f"&a{level} {text}{f', *a{level}' * 9}"
    return text


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (bomb("[%s]", "[x]"), "over 10,000 values"),
        (bomb("{<<: [%s]}", "{a: b}"), "the limit"),
        (f"[&a {'x' * 5000}{', *a' * 500}]", "or 1 MB"),
        ("0," * 20_000, "over 10,000 values"),
        ("&a [*a]", "holds itself"),
        ("&a {<<: *a}", "holds itself"),
        ("[" * 200 + "]" * 200, "over 20 levels"),
        ("[!!int x]", "Remove the tag"),
    ],
    ids=range(8),
)
def test_settings_past_the_limits_are_refused(tmp_path, value, message):
    (tmp_path / "my.yaml").write_text(f"seeds: {value}")
    with pytest.raises(InputError, match=f"my.yaml: .*{message}"):
        config_from(["my.yaml"])
    with pytest.raises(InputError, match=f"seeds: .*{message}"):
        load_config([], [read_override(f"seeds=[{value}]" if value[0] == "&" else f"seeds={value}")])


def test_an_override_has_a_greatest_depth():
    with pytest.raises(InputError, match="over 20 levels"):
        read_override("a." * 2000 + "a=1")


@pytest.mark.parametrize("text", ["[" * 200 + "]" * 200, "[" * 100_000, str([0] * 20_000)], ids=range(3))
def test_a_genotype_past_the_limits_is_refused(tmp_path, text):
    (tmp_path / "g.json").write_text(text)
    with pytest.raises(InputError, match=r"g\.json: .* the limit"):
        config_from(["model.name=darts", "search.methods=given", "search.genotype=g.json"])


def test_aliases_within_the_limits_work(tmp_path):
    (tmp_path / "my.yaml").write_text("pretrain: &both {epochs: 3, lr: 0.5}\nretrain: {<<: *both, lr: 0.25}")
    config = config_from(["my.yaml"])
    assert (config.retrain.epochs, config.retrain.lr, config.pretrain.lr) == (3, 0.25, 0.5)


@pytest.mark.parametrize(
    "name", ["mlflow.db", "MLflow.db-journal", "mlflow.db-wal", "mlflow-artifacts", ".state", "my.db"]
)
def test_a_name_cannot_be_one_of_the_outputs_own(name):
    with pytest.raises(InputError, match=r"name: .* (kept for MLflow|hidden)"):
        config_from([f"name={name}", "tracking.uri=sqlite:///results/my.db"])
    assert config_from([f"name=not-{name}"]).name == f"not-{name}"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_file_from_windows_reads_like_a_clean_one(tmp_path, encoding):
    (tmp_path / "w.yaml").write_bytes("name: café \r\nseeds:\xa0[2]\t\r\n".encode(encoding))
    config = config_from(["w.yaml"])
    assert (config.name, config.seeds) == ("café", [2])


def test_a_method_entry_overrides_the_section():
    config = config_from(
        ["search.steps=7", "search.lr=0.5", "search.methods=[logits, {name: logits, label: L, steps: 9}]"]
    )
    assert [(m.label, m.settings.steps, m.settings.lr) for m in methods_of(config)] == [
        ("logits", 7, 0.5),
        ("L", 9, 0.5),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("retrain: {epoch: 3}", r"my.yaml: retrain.epoch: unknown key. Did you mean 'epochs'"),
        ("retrain.epochs: 3", "nest keys"),
        ("pretrain: {epochs: 1.5}", "whole number"),
        ("pretrain: {epochs: -1}", "at least 0"),
        ("pretrain: {lr: nan}", "finite"),
        ("pretrain: 3", "is a section"),
        ("retrain: {control: 2}", "true or false"),
        ("retrain: {mode: finetun}", "finetune"),
        ("retrain: {distill: {features: 9, alpha: 0}}", "features: needs a teacher"),
        ("retrain: {distill: {features: 9}}\nfederated: {clients: 3}", "features: is not offered"),
        ("search: {objective: feature}", "mean 'features'"),
        ("seeds: [1, 1]", "repeats"),
        ("name: ../up", "cannot name a folder"),
        ("name: a\nname: b", "line 2.*twice"),
        ("data:\n\tsource: digits", "line 2.*spaces"),
        ("data: {source: cifar-10}", "cifar10"),
        ("model: {name: resnet-20}", "mean 'resnet20'"),
        ("model: {weights: pretrained}", "no pretrained weights"),
        ("model: {weights: gone.pt}", "gone.pt does not exist"),
        ("search: {budgets: [flops=50%]}", r"budgets\[0\].*macs"),
        ("search: {budgets: [macs=150%]}", "at most 100%"),
        ("search: {budgets: [latency=5]}", "ms"),
        ("search: {budgets: [macs=50%, macs=50.0%]}", "twice"),
        ("search: {budgets: [speedup=50%]}", "speedup=1.5x.*latency=50%"),
        ("search: {budgets: [speedup=0.5x]}", "slower than the dense"),
        ("search: {budgets: [size=2M]}", "unit of bytes"),
        ("search: {budgets: [size=2Mb]}", "bits.*size=2MB"),
        ("search: {levers: [int4]}", "levers.*int8"),
        ("search: {levers: []}", "cannot meet macs=50%"),
        ("search: {budgets: [size=1MB], levers: [resolution]}", "cannot meet size=1MB"),
        ("search: {levers: [width, int8]}\nlatency: {runtime: pytorch}", "levers: int8 runs in ONNX"),
        ("search: {budgets: [size=1MB]}\nlatency: {runtime: pytorch}", "size=1MB limits the ONNX file"),
        ("search: {budgets: [size=1MB]}\nfederated: {clients: 3}", "size=1MB.*federated"),
        ("federated: {shared_budget: size=1MB}", "shared_budget: size=1MB is a goal"),
        ("federated: {device_budgets: {device0: size=2MB}}", "device0: size=2MB is a goal"),
        ("search: {levers: [depth]}\nfederated: {clients: 3}", "depth is not offered in a federated"),
        ("extends: demo_darts\nsearch: {budgets: [speedup=2x]}", "architecture search does not take"),
        ("search: {budgets: [speedup=2x]}\nretrain: {mode: probe}", "probe does not take"),
        ("extends: demo_video\nsearch: {levers: [resolution]}", "images only"),
        ("search: {methods: [uniform, uniform]}", "own `label`"),
        ("search: {methods: [{name: hypernet, step: 3}]}", r"methods\[0\].step.*steps"),
        ("search: {methods: [cotrain]}\npretrain: {epochs: 0}", "search.epochs"),
        ("launch: {processes: 8}\npretrain: {batch_size: 4}", "at least 8"),
        ("output: .\nmodel: {weights: my/w.pt}", "another `name`"),
        ("extends: my.yaml", "circle"),
        ("extends: dem", "demo"),
        ("- a list", "key: value"),
    ],
)
def test_bad_settings_name_the_place_and_the_fix(tmp_path, text, message):
    (tmp_path / "my.yaml").write_text(text)
    (tmp_path / "my").mkdir()
    (tmp_path / "my/w.pt").touch()
    with pytest.raises(InputError, match=message):
        config_from(["my.yaml"])


@pytest.mark.parametrize(
    ("text", "ceiling", "slug"),
    [
        ("macs=50%", 100, "macs50"),
        ("MACs = 1.5m", 1.5e6, "macs1.5M"),
        ("params=50", 50, "params50x"),
        ("latency=500us", 0.5, "latency500us"),
        ("speedup=4X", 50, "speedup4x"),
        ("Speedup = 2.50 \N{MULTIPLICATION SIGN}", 80, "speedup2.5x"),
        ("size=2 mb", 2_000_000, "size2MB"),
        ("size=500KB", 500_000, "size500kB"),
        ("size=1.5MiB", 1_572_864, "size1.5MiB"),
    ],
)
def test_budgets(text, ceiling, slug):
    budget = Budget.parse(text)
    assert (budget.ceiling(200), budget.slug, Budget.parse(str(budget))) == (ceiling, slug, budget)


@pytest.mark.parametrize(
    ("text", "best", "dense", "advice"),
    [("speedup=9x", 3, 20, "speedup=6.33x"), ("size=1kB", 12_341, 90_000, "size=12.4kB")],
)
def test_an_unreachable_goal_names_one_that_can_be_had(text, best, dense, advice):
    with pytest.raises(InputError, match=f"(?s)out of reach.*Use {advice}"):
        Budget.parse(text).require_reachable(best, dense, "net")
    Budget.parse(advice).require_reachable(best, dense, "net")


def test_planning_imports_neither_torch_nor_mlflow(tmp_path):
    code = "import sys, hyperprune.workflow.run as w; from hyperprune.cli.run import config_from"
    code += "; w.make_plan(config_from(['demo_darts'])); print({'torch', 'mlflow'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).strip() == "set()"
