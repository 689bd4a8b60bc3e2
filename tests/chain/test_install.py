"""Installing into a new environment, and running the demo from an empty folder."""

import json
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from commands import ENVIRONMENT, ROOT

pytestmark = pytest.mark.slow

SHORT = [
    "search.budgets=macs=50%",
    "data.limit=320",
    "pretrain.epochs=2",
    "search.steps=10",
    "search.recalibrate=2",
    "retrain.epochs=1",
]


def call(*words, cwd):
    environment = {name: value for name, value in ENVIRONMENT.items() if name != "PYTHONPATH"}
    done = subprocess.run(
        words, cwd=cwd, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    assert done.returncode == 0 and "Traceback" not in done.stdout, done.stdout
    return done.stdout


def install(source, folder):
    """A new environment with its own hyperprune. It borrows this one's other packages, which are large."""
    venv = folder / "new environment"
    python = venv / "bin/python"
    call(sys.executable, "-m", "venv", "--without-pip", venv, cwd=folder)
    call(sys.executable, "-m", "pip", "--python", python, "install", "-q", "--no-deps", source, cwd=folder)
    (site,) = venv.glob("lib/python*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib") + "\n")

    where = "import hyperprune.config.paths as paths; print(paths.__file__); print(paths.HOME)"
    code, workflow = map(Path, call(python, "-c", where, cwd=folder).splitlines())
    assert code.is_relative_to(site) and workflow == site / "hyperprune/bundled"
    for profile in (ROOT / "profiles").iterdir():
        assert list((workflow / "profiles" / profile.name).iterdir())
    return venv / "bin/hyperprune"


def run_demo(hyperprune, folder, *overrides):
    home = folder / "an empty folder"
    home.mkdir()
    call(hyperprune, "run", "demo", *overrides, cwd=home)
    assert [path.name for path in home.iterdir()] == ["results"]
    assert (home / "results/demo/report.html").exists()
    assert (home / "results/demo/best/model.onnx").exists()
    summary = json.loads((home / "results/demo/summary.json").read_text())
    rows = {(row["method"], row["budget"]): row for row in summary["rows"]}
    assert all(row["run_id"] for row in rows.values())
    for method in ("hypernet", "magnitude"):
        assert rows[method, "macs=50%"]["macs"] <= rows["dense", None]["macs"] / 2
    return rows


def test_the_demo_runs_from_a_wheel(tmp_path):
    call(sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, ROOT, cwd=tmp_path)
    rows = run_demo(install(next(tmp_path.glob("*.whl")), tmp_path), tmp_path)
    assert all(row["top1"] > 95 for row in rows.values())
    assert rows["hypernet", "speedup=1.5x"]["levers"]


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_the_demo_runs_from_a_git_url(tmp_path):
    """This installs the last commit, without any changes since."""
    run_demo(install(f"git+{ROOT.as_uri()}", tmp_path), tmp_path, *SHORT)
