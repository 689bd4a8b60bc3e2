"""The files of a variant's MLflow run and logged model: its config, its structure and a loadable model."""

import json
import shutil
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import yaml
from mlflow.entities import LoggedModel
from mlflow.store.artifact.artifact_repo import ArtifactRepository

from hyperprune.config.sweep import SWEEP
from hyperprune.files import replacing
from hyperprune.plan.jobs import Plan, Variant
from hyperprune.tracking.receipt import Sizes
from hyperprune.tracking.sharing import without_paths
from hyperprune.tracking.sources import file_of
from hyperprune.tracking.turn import Turn


def upload(folder: Path, repository: ArtifactRepository, turn: Turn) -> Sizes:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    sizes = {path.relative_to(folder).as_posix(): path.stat().st_size for path in files}
    with turn.uploading(sum(sizes.values())):
        repository.log_artifacts(str(folder))
    return sizes


def holds(repository: ArtifactRepository, sizes: Sizes) -> bool:
    """Whether it has all these files, whole."""
    folders = {name.rpartition("/")[0] or None for name in sizes}
    found = {file.path: file.file_size for each in folders for file in repository.list_artifacts(each)}
    return sizes.items() <= found.items()


def gather(run: Path, plan: Plan, variant: Variant, row: dict[str, Any], target: Path) -> None:
    """Fill the empty folder `target`. `row` is the first of the variant's evaluation."""
    own = {k: v for k, v in plan.of(plan.jobs[variant.jobs[-1]]).config.items() if k != SWEEP}
    config = yaml.safe_dump(without_paths(own), sort_keys=False, allow_unicode=True)
    (target / "config.yaml").write_text(config, encoding="utf-8")
    shutil.copy(run / variant.jobs[-1] / "metrics.json", target)
    for folder in variant.jobs:
        if plan.jobs[folder].stage == "search":
            shutil.copy(run / folder / "structure.json", target)
    if file := file_of(run, row)["onnx"]:
        save_model(run / file, target / "model")


def store_once(of_run: Path, of_model: Path) -> None:
    """Make one file of two. `runs:/RUN/model` finds a logged model only if that is named `model`.

    The weights of a large model stay two files, as ONNX refuses external data with a second hard link.
    """
    first, second = of_run / "model" / "model.onnx", of_model / "model.onnx"
    with suppress(OSError):  # there may be no such file, and not every file system has hard links
        if not first.samefile(second):
            with replacing(second) as scratch:
                scratch.hardlink_to(first)


def save_model(file: Path | None, target: Path, logged: LoggedModel | None = None) -> None:
    """MLflow's ONNX flavour holds no pickle. Naming the requirements spares inferring them."""
    import mlflow.onnx
    import onnx
    from mlflow.models import Model

    model = Model(run_id=logged.source_run_id, model_id=logged.model_id) if logged else Model()
    if file is None:
        model.save(target / "MLmodel")  # of no flavour, as MLflow writes for a model that it does not hold
        return
    about = json.loads(file.with_name("model.json").read_bytes())
    graph = onnx.load(file, load_external_data=False)
    mlflow.onnx.save_model(
        graph,
        target,
        mlflow_model=model,
        signature=_signature(about, graph.graph.output[0].name),
        pip_requirements=[f"{name}=={version(name)}" for name in ("onnx", "onnxruntime")],
        onnx_execution_providers=["CPUExecutionProvider"],
        metadata={"classes": about["classes"]},
        save_as_external_data=False,
    )
    if (weights := file.with_name(f"{file.name}.data")).exists():  # of a model over 2 GB
        shutil.copyfile(weights, target / weights.name)
        model.model_size_bytes = (model.model_size_bytes or 0) + weights.stat().st_size
        model.save(target / "MLmodel")


def _signature(card: dict[str, Any], output: str) -> Any:
    """`output` is the name of the file's first. A detector takes one picture at a time."""
    import numpy as np
    from mlflow.models import ModelSignature
    from mlflow.types import Schema, TensorSpec

    def spec(name: str, *shape: int, kind: str = "float32") -> TensorSpec:
        return TensorSpec(np.dtype(kind), shape, name)

    shape, task = card["input_shape"], card.get("task")
    if task == "detection":
        found = [spec("boxes", -1, 4), spec("scores", -1), spec("labels", -1, kind="int64")]
        return ModelSignature(Schema([spec("input", 1, *shape)]), Schema([*found]))
    outputs = card.get("outputs") or {output: [len(card["classes"]), *shape[1:] * (task == "segmentation")]}
    return ModelSignature(
        Schema([spec("input", -1, *shape)]), Schema([spec(name, -1, *each) for name, each in outputs.items()])
    )
