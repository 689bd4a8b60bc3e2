"""Which jobs the combinations of a sweep share, and where they lie."""

import re
from collections import Counter

import pytest

from commands import ROOT, command
from hyperprune.cli.run import config_from
from hyperprune.config.sweep import spelt
from hyperprune.errors import InputError
from hyperprune.plan.families import make_plan
from hyperprune.plan.jobs import Plan

RATES = "sweep.retrain.lr=[0.001,0.003,0.01]"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def plan_of(*words):
    return make_plan(config_from(list(words)))


def stamps(plan):
    return {str(job.stamp) for job in plan.jobs.values() if job.stage != "report"}


def stages(plan):
    return Counter(job.stage for job in plan.jobs.values())


def test_three_rates_on_the_demo_share_all_before_retraining_with_the_plain_run():
    plan, plain = plan_of("demo", RATES), plan_of("demo")
    assert [stages(plan)[each] for each in ("prepare", "pretrain", "search", "retrain")] == [1, 1, 3, 9]
    early = {str(job.stamp) for job in plain.jobs.values() if job.stage in ("pretrain", "search", "export")}
    assert early | {str(plain.jobs["prepare"].stamp)} < stamps(plan)
    assert [each.settings for each in plan.variants if not each.budget] == [{}, {}]  # dense and int8


def test_a_fourth_value_adds_only_its_branch_wherever_it_is_listed():
    three, four = (
        stamps(plan_of("demo", each)) for each in (RATES, "sweep.retrain.lr=[0.01,0.03,0.003,1e-3]")
    )
    assert three < four and len(four - three) == 7
    assert all(re.search(r"\+retrain\.lr-0\.03/(retrain|quantise|evaluate)/", each) for each in four - three)
    assert stamps(plan_of("demo", "sweep.retrain.lr=[0.003]")) < three


def test_a_new_key_keeps_all_that_was_made_with_the_value_that_it_had():
    assert stamps(plan_of("demo", RATES)) < stamps(plan_of("demo", "sweep.pretrain.lr=[0.1,0.05]", RATES))


@pytest.mark.parametrize(
    "words",
    [
        "demo seeds=0,1 sweep.search.steps=[5,9] sweep.retrain.epochs=[0,2] sweep.retrain.lr=[1,2]",
        "sweep.model.name=[convnet,resnet20] sweep.data.augment=[[],[crop,flip]] retrain.control=true",
        "sweep.search.budgets=[macs=30%,speedup=2x,speedup=3x] sweep.search.methods=[magnitude,cotrain]",
        "sweep.search.methods=[{name:\tlogits,steps:\t5},{name:\tlogits,steps:\t6}]",
        "federated.clients=2 sweep.pretrain.lr=[1,2] sweep.search.per_device=[true,false]",
        "slimmable.widths=[1,0.5] sweep.retrain.mode=[finetune,probe] sweep.pretrain.task=[simclr,mocov2]",
        "model.name=nb201 search.methods=hypernet,random,darts sweep.search.steps=[3,4]",
        "data.source=moving_shapes video.segments=2 sweep.retrain.lr=[1,2]",
    ],
)
def test_each_combination_has_the_jobs_of_a_run_of_its_own_and_none_is_there_twice(words, tmp_path):
    words = [word.replace("\t", " ") for word in words.split(" ")]
    plan, fixed = plan_of(*words), [word for word in words if not word.startswith("sweep.")]
    every = [[]]
    for key, values in plan.config["sweep"].items():
        every = [[*others, spelt({key: value})] for others in every for value in values]
    alone = [plan_of(*fixed, *values) for values in every]

    def made(*plans):
        return [
            job.key for each in plans for job in each.jobs.values() if job.stage not in ("evaluate", "report")
        ]

    assert sorted(made(plan)) == sorted(set(made(*alone)))
    ends = {each.jobs[variant.jobs[-2]].key for each in alone for variant in each.variants}
    assert len(plan.variants) == len({(v.label, v.seed) for v in plan.variants}) == len(ends)
    seen = set()
    for job in plan.jobs.values():
        seen.add(job.folder)
        assert {*job.inputs.values(), job.prepared} <= seen and plan.jobs[job.prepared].origin == job.origin
    plan.save(tmp_path)
    assert Plan.load(tmp_path).variants == plan.variants


def test_a_row_has_only_the_values_that_reach_it():
    plan = plan_of("demo", "search.budgets=macs=50%", "sweep.search.steps=[5,120]")
    assert [(each.label, each.folder) for each in plan.variants] == [
        ("dense", "seed0/dense"),
        ("hypernet macs=50% search.steps=5", "seed0/hypernet-macs50+search.steps-5"),
        ("hypernet macs=50% search.steps=120", "seed0/hypernet-macs50"),
        ("magnitude macs=50%", "seed0/magnitude-macs50"),
    ]


def test_any_text_gives_a_safe_folder_of_its_own():
    texts = ["../x", "$(rm x); 'a'", "{a}", "Conv", "conv", "a b", "a_b", "层" * 300, "层" * 301]
    plan = plan_of("name=a", f"sweep.search.exclude={[[text] for text in texts] + [['a', 'b']]}")
    folders = {each.folder.lower() for each in plan.variants}
    assert len(folders) == 11 and all(
        re.fullmatch(r"seed0/[a-z][a-z0-9_.+-]{,100}", each) for each in folders
    )


def test_files_of_one_name_are_told_apart_and_a_project_can_move(tmp_path, monkeypatch):
    plans = []
    for project in (tmp_path / "here", tmp_path / "there"):
        for name in "ab":
            (project / name).mkdir(parents=True)
            (project / name / "net.py").write_text(f"# {name}")
        monkeypatch.chdir(project)
        plans.append(plan_of("sweep.model.name=[a/net.py:build,b/net.py:build]", "search.methods=[]"))
    assert stamps(plans[0]) == stamps(plans[1])
    assert [each.settings["model.name"] for each in plans[1].variants] == ["a/net.py:build", "b/net.py:build"]
    pretrain = plans[1].jobs[plans[1].variants[1].jobs[0]]
    assert plans[1].of(pretrain).functions["model.name"] == f"{tmp_path}/there/b/net.py:build"


def test_a_space_is_not_compared_with_a_network():
    with pytest.raises(InputError, match=r"model.name=convnet prunes .*model.name=nb201 searches a space"):
        plan_of("sweep.model.name=[convnet,nb201]")


def test_snakemake_takes_a_sweep_and_offers_its_files_to_other_rules(tmp_path):
    wanted = "seed0/hypernet-macs50+model.name-convnet+retrain.lr-0.003/retrain/model.onnx"
    rule = f'rule ship:\n    input: "{wanted}"\n    output: "shipped"\n    shell: "cp {{input}} {{output}}"'
    (tmp_path / "Snakefile").write_text(f'include: "{ROOT}/Snakefile"\n{rule}\n')
    sweep = "sweep={retrain.lr: [0.001, 0.003], model: {name: [convnet, tinynet]}}"
    printed = command("snakemake", "ship", "all", "--dry-run", "--cores", 1, "--config", sweep, cwd=tmp_path)
    counts = dict(re.findall(r"^(\w+) +(\d+)$", printed, re.M))
    assert [counts[rule] for rule in ("prepare", "pretrain", "retrain", "ship")] == ["1", "2", "4", "1"]


def test_own_parts_reach_only_the_jobs_that_call_them(tmp_path):
    (tmp_path / "mine.py").write_text("def lion(params): ...\ndef l1(group): ...\ndef noise(images): ...")
    words = ["sweep.retrain.optimizer=[sgd,mine.py:lion]", "sweep.search.methods=[magnitude,mine.py:l1]"]
    plan = plan_of(*words)
    assert [stages(plan)[each] for each in ("pretrain", "search", "retrain")] == [1, 2, 4]
    assert plan.variants[-1].settings == {
        "retrain.optimizer": "mine.py:lion",
        "search.methods": ["mine.py:l1"],
    }
    assert stages(plan_of(*words, "sweep.data.augment=[[crop],[crop,mine.py:noise]]"))["pretrain"] == 2


def test_each_prepare_knows_the_values_to_name_in_a_refusal():
    plan = plan_of("sweep.model.name=[resnet20,convnet]", RATES)
    assert {job.folder: job.swept for job in plan.prepares} == {
        "prepare": {"model.name": "resnet20"},
        "prepare+model.name-convnet": {"model.name": "convnet"},
    }
