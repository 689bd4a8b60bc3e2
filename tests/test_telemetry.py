"""ONNX Runtime reads its telemetry switch once, as it is imported."""

import subprocess
import sys

import pytest

from commands import ENVIRONMENT, ROOT

SWITCH = "ORT_DISABLE_TELEMETRY"
# Prints the switch at the first attempt to import the runtime, and ends before that import.
SPY = f"""
import os, sys
class Spy:
    def find_spec(self, name, *_):
        if name == "onnxruntime":
            print(os.environ.get("{SWITCH}"), flush=True)
            os._exit(0)
sys.meta_path.insert(0, Spy())
from hyperprune.runtimes.onnx_file import session
session(b"")
"""


@pytest.mark.parametrize(("given", "seen"), [({}, "1"), ({SWITCH: "0"}, "0")])
def test_telemetry_is_off_before_the_runtime_is_imported_unless_the_user_chose(given, seen):
    environment = {name: value for name, value in ENVIRONMENT.items() if name != SWITCH} | given
    done = subprocess.run([sys.executable, "-c", SPY], env=environment, capture_output=True, text=True)
    assert done.stdout.strip() == seen, done.stderr


def test_no_benchmark_imports_the_runtime_with_its_telemetry_on():
    for path in ROOT.glob("benchmarks/*.py"):
        before, imports, _ = path.read_text().partition("\nimport onnxruntime")
        assert not imports or 'os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")' in before, path
