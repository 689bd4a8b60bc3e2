"""The files of a variant's MLflow run: its config, its structure and a loadable model."""

import json
import shutil
from importlib.metadata import version
from pathlib import Path
from typing import Any

import yaml
from mlflow.store.artifact.artifact_repo import ArtifactRepository

from hyperprune.plan.jobs import Plan, Variant
from hyperprune.tracking.receipt import Sizes
from hyperprune.tracking.sharing import without_paths
from hyperprune.tracking.sources import file_of


def sizes_in(folder: Path) -> Sizes:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.stat().st_size for path in files}


def holds(repository: ArtifactRepository, sizes: Sizes) -> bool:
    """Whether it has all these files, whole."""
    folders = {name.rpartition("/")[0] or None for name in sizes}
    found = {file.path: file.file_size for each in folders for file in repository.list_artifacts(each)}
    return sizes.items() <= found.items()


def gather(run: Path, plan: Plan, variant: Variant, row: dict[str, Any], target: Path) -> None:
    """Fill the empty folder `target`. `row` is the first of the variant's evaluation."""
    config = yaml.safe_dump(without_paths(plan.config), sort_keys=False, allow_unicode=True)
    (target / "config.yaml").write_text(config, encoding="utf-8")
    shutil.copy(run / variant.jobs[-1] / "metrics.json", target)
    for folder in variant.jobs:
        if plan.jobs[folder].stage == "search":
            shutil.copy(run / folder / "structure.json", target)
    if file := file_of(run, row)["onnx"]:
        _save_model(run / file, target / "model")


def _save_model(file: Path, target: Path) -> None:
    """MLflow's ONNX flavour holds no pickle. Naming the requirements spares inferring them."""
    import mlflow.onnx
    import numpy as np
    import onnx
    from mlflow.models import ModelSignature
    from mlflow.types import Schema, TensorSpec

    about = json.loads(file.with_name("model.json").read_bytes())
    floats = np.dtype("float32")
    mlflow.onnx.save_model(
        onnx.load(file),
        target,
        signature=ModelSignature(
            Schema([TensorSpec(floats, (-1, *about["input_shape"]), "input")]),
            Schema([TensorSpec(floats, (-1, len(about["classes"])), "logits")]),
        ),
        pip_requirements=[f"{name}=={version(name)}" for name in ("onnx", "onnxruntime")],
        onnx_execution_providers=["CPUExecutionProvider"],
        metadata={"classes": about["classes"]},
        save_as_external_data=False,
    )
