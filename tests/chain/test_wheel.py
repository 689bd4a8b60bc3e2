import subprocess
import sys
import zipfile

import pytest

from commands import ENVIRONMENT, ROOT


@pytest.mark.slow
def test_a_wheel_carries_the_workflow_and_the_recipes(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, ROOT], check=True
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    output = subprocess.check_output(
        [sys.executable, "-m", "hyperprune", "run", "demo", "--", "-n"],
        cwd=tmp_path,
        env=ENVIRONMENT | {"PYTHONPATH": str(tmp_path / "site")},
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert str(tmp_path / "site/hyperprune/bundled") in output and "rule retrain" in output
    assert (tmp_path / "site/hyperprune/report/page.html").exists()
