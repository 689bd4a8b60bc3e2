"""Checks that span several settings."""

import os
import re
from itertools import product
from pathlib import Path
from urllib.parse import unquote

from hyperprune.config.data import GENERATED_VIDEOS, NAMED_SETS
from hyperprune.config.entries import MethodEntry, budgets_of, device_budgets_of, methods_of, parse_budget
from hyperprune.config.federated import TABLES, FederatedConfig, require_inside
from hyperprune.config.fields import SettingError
from hyperprune.config.hf import check_hf, spelling_hint
from hyperprune.config.levers import check_levers
from hyperprune.config.model import (
    BACKBONE,
    BUILT_IN_MODELS,
    ON_BACKBONE,
    SMALL_IMAGE_MODELS,
    SPACE_NAMES,
    ModelConfig,
)
from hyperprune.config.nas import searches_operations
from hyperprune.config.parts import check_parts
from hyperprune.config.paths import HF, file_named, split_function
from hyperprune.config.schema import Config
from hyperprune.config.supernets import check_space, resolve_supernet
from hyperprune.config.tasks import check_task
from hyperprune.config.video import is_three_d
from hyperprune.config.video_rules import check_video
from hyperprune.errors import suggest

_UNREAD = "does not apply to slimmable widths or to a probe. Remove it."


def check_combinations(config: Config) -> None:
    _check_name(config)
    if not config.seeds or len(set(config.seeds)) < len(config.seeds):
        raise SettingError("seeds", f"{config.seeds} is empty or repeats a seed. List each seed once.")
    if (config.data.mean is None) != (config.data.std is None):
        given = "data.std" if config.data.mean is None else "data.mean"
        raise SettingError(given, "needs its partner. Give both data.mean and data.std, or neither.")
    _check_model(config.model)
    if config.video or not split_function(config.model.name):
        config.data.check_picture_scale()
        if config.data.arrays == "as_is":
            other = "video" if config.video else config.model.name
            raise SettingError(
                "data.arrays", f"as_is is for a model of your own, FILE.py:function, not {other}. Remove it."
            )
    _check_files(config)
    check_hf(config)
    resolve_supernet(config)
    if config.video is not None:
        check_video(config, config.video)
    elif is_three_d(config.model.name) or config.data.source == GENERATED_VIDEOS:
        raise SettingError(
            "video", "is missing, but the model or the data is for video. Set video.segments, say to 8."
        )
    check_task(config)
    _check_batches(config)
    config.slurm.check()
    budgets, methods = budgets_of(config), methods_of(config)
    if not budgets and any(method.name != "given" for method in methods):
        raise SettingError("search.budgets", "is empty. Give a budget, or set search.methods to [].")
    check_levers(config, methods)
    check_parts(config, methods)
    if searches_operations(config.model):
        check_space(config, methods)
    elif config.federated is not None:
        _check_federation(config, config.federated, methods)
    _check_aids(config)
    _check_backbone(config, methods)


def _check_name(config: Config) -> None:
    name = config.name
    if (
        name.strip() in ("", ".", "..")
        or re.search(r"[/\x00-\x1f]", name)
        or len(name.encode(errors="replace")) > 200
    ):
        raise SettingError("name", f"{name[:100]!r} cannot name a folder. Use a short name without slashes.")
    if name.startswith("."):
        raise SettingError("name", f"{name!r} would be a hidden folder. Use a name without the first dot.")
    # Some disks ignore case, and SQLite keeps a journal beside its file.
    stores = ["mlflow.db"]
    if (uri := config.tracking.uri or os.environ.get("MLFLOW_TRACKING_URI", "")).startswith("sqlite:///"):
        store = Path(unquote(uri.removeprefix("sqlite:///").partition("?")[0]))
        stores += [store.name] if store.parent.resolve() == Path(config.output).resolve() else []
    ours = rf"mlflow-artifacts|mlruns|({'|'.join(map(re.escape, stores))})([-.].*)?"
    if re.fullmatch(ours, name, re.IGNORECASE):
        raise SettingError("name", f"{name!r} is kept for MLflow's files in {config.output}. Use another.")


def _check_model(model: ModelConfig) -> None:
    _check_on_backbone(model)
    built_in = model.name in BUILT_IN_MODELS
    library = model.name in ON_BACKBONE or model.name.startswith(("torchvision:", "timm:", HF))
    if not (built_in or library or model.name in SPACE_NAMES or split_function(model.name)):
        fix = spelling_hint(model.name) or (
            f"{suggest(model.name, (*BUILT_IN_MODELS, *ON_BACKBONE, *SPACE_NAMES))} "
            "Other models are written torchvision:NAME, timm:NAME, hf:FOLDER_OR_NAME or FILE.py:function."
        )
        raise SettingError("model.name", f"{model.name!r} is not built in. {fix}")
    if model.norm != "batch" and not built_in:
        raise SettingError("model.norm", "applies to built-in classifiers only. Remove it.")
    published = library or (built_in and model.name not in SMALL_IMAGE_MODELS and model.norm == "batch")
    if model.weights == "pretrained" and not published:
        raise SettingError("model.weights", f"{model.name} has no pretrained weights. Give a file.")


def _check_on_backbone(model: ModelConfig) -> None:
    """Also fills in `model.backbone`."""
    if model.name not in ON_BACKBONE:
        if model.backbone:
            raise SettingError("model.backbone", f"is for unet and fcos, not {model.name}. Remove it.")
        return
    model.backbone = model.backbone or BACKBONE
    if not model.backbone.startswith("timm:"):
        name = model.backbone.rpartition(":")[2]
        raise SettingError("model.backbone", f"{model.backbone!r} is not timm's. Write it as timm:{name}.")


def _check_files(config: Config) -> None:
    model = config.model
    named = {
        "data.source": config.data.source,
        "data.unlabelled": config.data.unlabelled,
        "model.name": model.name,
        "latency.table": config.latency.table,
    }
    trained = {"model.weights": model.weights, "retrain.distill.teacher": config.retrain.distill.teacher}
    for key, value in (named | trained).items():
        if (file := file_named(key, value)) and not Path(file).exists():
            bare = key == "data.source" and not Path(file).suffix
            fix = f"Check the path, or name a data set. {suggest(Path(file).name, NAMED_SETS)}"
            raise SettingError(key, f"{file} does not exist. {fix if bare else 'Check the path.'}")
    run = Path(config.output, config.name)
    for key, value in trained.items():
        if (file := file_named(key, value)) and Path(file).resolve().is_relative_to(run.resolve()):
            raise SettingError(
                key, f"cannot lie in {run}, whose results this run replaces. Use another `name`."
            )


def _check_backbone(config: Config, methods: list[MethodEntry]) -> None:
    contrasts, probes = config.pretrain.task != "supervised", config.retrain.mode == "probe"
    used = {"slimmable": config.slimmable, "pretrain.task": contrasts, "retrain.mode": probes}
    refused = {
        "a federated run": config.federated,
        "a search for operations": searches_operations(config.model),
        "the method cotrain": any(method.name == "cotrain" for method in methods),
    }
    for key, other in product(filter(used.get, used), filter(refused.get, refused)):
        raise SettingError(key, f"cannot be combined with {other}. Remove one of them.")
    backbones_only = probes or (config.slimmable and not methods)
    problems = {
        "data.unlabelled": config.data.unlabelled
        and not contrasts
        and "needs a pretrain.task such as simclr.",
        "pretrain.accumulate": contrasts
        and config.pretrain.accumulate > 1
        and "adds no negatives. Leave it at 1.",
        "contrastive.jitter": len(config.contrastive.jitter or "four") != 4
        and "needs four values. Give them.",
        "retrain.mode": config.slimmable
        and config.retrain.mode == "scratch"
        and "would discard the widths. Use `probe`.",
        "retrain.control": probes
        and config.retrain.control
        and "would repeat the dense row, which is probed. Remove it.",
        "retrain.epochs": probes
        and config.probe.solver == "descent"
        and not config.retrain.epochs
        and (config.pretrain.epochs or not config.model.weights)
        and "is 0, so the probe learns nothing. Raise it, or set probe.solver=closed_form.",
        "search.exclude": config.slimmable and config.search.exclude and not methods and _UNREAD,
        "retrain.cutout": backbones_only and config.retrain.cutout and _UNREAD,
        "retrain.distill.teacher": backbones_only and config.retrain.distill.teacher and _UNREAD,
        "probe.head": config.probe.solver == "closed_form"
        and config.probe.head == "slimmable"
        and "has no closed form. Use `switchable`, or probe.solver=descent.",
    }
    for key, problem in problems.items():
        if problem:
            raise SettingError(key, str(problem))


def _check_aids(config: Config) -> None:
    if config.retrain.distill.features and config.federated:
        raise SettingError("retrain.distill.features", "is not offered in a federated run. Remove it.")
    if config.retrain.distill.features and not config.retrain.distill.alpha:
        raise SettingError("retrain.distill.features", "needs a teacher. Set retrain.distill.alpha above 0.")
    for name in ("auxiliary", "drop_path", "cutout"):
        if getattr(config.retrain, name) and config.federated:
            raise SettingError(f"retrain.{name}", "is not offered in a federated run. Remove it.")
        if getattr(config.retrain, name) and name != "cutout" and config.model.name not in SPACE_NAMES:
            raise SettingError(
                f"retrain.{name}",
                f"needs a network from a built-in space, not {config.model.name}. Remove it.",
            )


def for_pictures(config: Config) -> list[str]:
    """The settings in use, outside `data`, that arrays as they are cannot have."""
    used = {"pretrain.task": config.pretrain.task != "supervised", "retrain.cutout": config.retrain.cutout}
    return list(filter(used.get, used))


def batches_of(config: Config) -> list[tuple[str, int, int]]:
    """Each batch size that is set: its section, the size, and the passes that it is split into."""
    searches = [getattr(method.settings, "batch_size", None) for method in methods_of(config)]
    batches = [
        ("pretrain", config.pretrain.batch_size, config.pretrain.accumulate),
        *(("search", size, 1) for size in searches),
        ("retrain", config.retrain.batch_size, config.retrain.accumulate),
    ]
    return [(section, size, passes) for section, size, passes in batches if size is not None]


def _check_batches(config: Config) -> None:
    processes = config.launch.processes * config.launch.nodes
    for key, batch, passes in batches_of(config):
        if batch < processes * passes:
            raise SettingError(
                f"{key}.batch_size",
                f"{batch} examples cannot be shared by {processes} processes in {passes} passes each. "
                f"Use at least {processes * passes}.",
            )


def _check_federation(config: Config, federated: FederatedConfig, methods: list[MethodEntry]) -> None:
    if config.engine.sync_bn:
        raise SettingError(
            "engine.sync_bn", "would pool the clients' batches in a federated run. Turn it off."
        )
    shared = parse_budget("federated.shared_budget", federated.shared_budget)
    for pattern, path in federated.device_tables.items():
        if not Path(path).is_file():
            raise SettingError(
                f"{TABLES}.{pattern}", f"{path} is no file. Name one that `hyperprune profile` wrote."
            )
    for key, budget in device_budgets_of(config).items() if methods else ():
        elsewhere = budget.timed and federated.device_tables  # `prepare` knows which clients have one
        if any(method.settings.per_device for method in methods) and not elsewhere:
            require_inside(key, budget, shared)
        if budget.timed and federated.retrain == "adaptive":
            raise SettingError(key, "cannot be timed in adaptive retraining. Set federated.retrain=device.")
    for method in methods:
        interval = getattr(method.settings, "hyper_interval", None)
        if interval and interval % federated.local_steps:
            raise SettingError(
                "search.hyper_interval",
                f"is {interval}, but generator steps follow an average. "
                f"Use a multiple of federated.local_steps, {federated.local_steps}.",
            )
