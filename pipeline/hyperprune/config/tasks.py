"""The tasks, and the runs that each can be part of."""

from pathlib import Path
from typing import Any

from hyperprune.config.data import BY_COLUMN, NAMED_SETS, SPATIAL
from hyperprune.config.entries import methods_of
from hyperprune.config.fields import SettingError
from hyperprune.config.model import BUILT_IN_MODELS, ON_BACKBONE
from hyperprune.config.nas import searches_operations
from hyperprune.config.schema import Config

# In place of the schema's defaults. A new decoder or head needs more epochs than a new last layer.
DEFAULTS: dict[str, dict[str, Any]] = {
    "segmentation": {"model": {"name": "unet"}, "pretrain": {"epochs": 15}, "search": {"steps": 150}},
    "detection": {
        "model": {"name": "fcos"},
        "pretrain": {"epochs": 15},
        "search": {"steps": 150},
        "retrain": {"distill": {"temperature": 1.0}},
    },
}


def defaults_of(config: Config) -> list[dict[str, Any]]:
    """Those of its task. Any setting of `federated` would make a run federated."""
    personal = {"federated": {"personalise": {"batch_size": 8}}}
    return [DEFAULTS[config.task], *[personal] * bool(config.federated)]


def check_task(config: Config) -> None:
    _check_settings(config)
    config.data.check_spatial(config.task)
    name = config.model.name
    if ON_BACKBONE.get(name, config.task) != config.task:
        raise SettingError("model.name", f"{name} is not for {config.task}. Set task={ON_BACKBONE[name]}.")
    if config.task in SPATIAL:
        _check_spatial(config)
    elif config.task in BY_COLUMN:
        _check_by_column(config)
    elif config.task == "imitation":
        check_label_free(config, "task")
    elif config.data.labelled is False and config.pretrain.task == "supervised":
        check_label_free(config, "data.labelled")


def _check_settings(config: Config) -> None:
    data, classes = config.data, ("classification", "imitation")
    smoothed = (*classes, "multilabel", "segmentation")
    settings = {
        "data.tag_separator": (data.tag_separator, ("multilabel",)),
        "data.box_format": (data.box_format, ("detection",)),
        "data.box_frame": (data.box_frame, ("detection",)),
        "data.clip_boxes": (data.clip_boxes, ("detection",)),
        "data.decimal": (data.decimal, ("regression",)),
        "data.missing_labels": (data.missing_labels, BY_COLUMN),
        "data.balance": (data.balance, classes),
        "pretrain.label_smoothing": (config.pretrain.label_smoothing, smoothed),
        "retrain.label_smoothing": (config.retrain.label_smoothing, smoothed),
        "retrain.auxiliary": (config.retrain.auxiliary, classes),
        "retrain.cutout": (config.retrain.cutout, (*classes, *BY_COLUMN)),
    }
    for key, (value, tasks) in settings.items():
        if value and config.task not in tasks:
            raise SettingError(
                key, f"does not apply to task={config.task}. Remove it, or set task={tasks[0]}."
            )


def _check_labelled(config: Config, part: str | None) -> None:
    """`part` is that of the run which the task does not suit, if any."""
    task = config.task
    if part:
        raise SettingError("task", f"{task} cannot be combined with {part}. Remove one of them.")
    if config.data.labelled is False:
        raise SettingError("data.labelled", f"task={task} needs labels. Remove it, or set task=imitation.")


def _check_by_column(config: Config) -> None:
    task, source = config.task, config.data.source
    _check_labelled(config, refusal(config, searches=True))
    if source in NAMED_SETS or Path(source).is_dir():
        raise SettingError(
            "data.source",
            f"{source} gives each picture one class, which task={task} cannot use. Give FILE.csv with a "
            "column of paths and the labels, FILE.npz or FILE.py:function.",
        )


def _check_spatial(config: Config) -> None:
    task, name, source = config.task, config.model.name, config.data.source
    _check_labelled(config, refusal(config, federates=task == "segmentation"))
    if name in BUILT_IN_MODELS or name.startswith("timm:"):
        backbone = f" model.backbone={name}" * name.startswith("timm:")
        raise SettingError(
            "model.name",
            f"{name} is a classifier. For {task}, set model.name={DEFAULTS[task]['model']['name']}{backbone}",
        )
    if any(getattr(method.settings, "objective", None) == "features" for method in methods_of(config)):
        raise SettingError("search.objective", f"is always `labels` for {task}. Remove it.")
    if source in NAMED_SETS:
        raise SettingError(
            "data.source", f"{source} has no labels for {task}. Give your own data, or the generated shapes."
        )


def refusal(config: Config, searches: bool = False, federates: bool = False) -> str | None:
    """The part of the run that needs a class for each example, if any, but for those that the task suits."""
    parts = {
        "a federated run": config.federated and not federates,
        "video": config.video,
        "a search for operations": searches_operations(config.model) and not searches,
        "slimmable widths": config.slimmable,
        "contrastive pretraining": config.pretrain.task != "supervised",
        "retrain.mode=probe": config.retrain.mode == "probe",
    }
    return next(filter(parts.get, parts), None)


def check_label_free(config: Config, key: str) -> None:
    """`key` is the setting that leaves the dense network as the only thing to learn from."""
    if part := refusal(config):
        raise SettingError(
            key, f"imitating the dense network cannot be combined with {part}. Remove one of them."
        )
    if not config.model.may_be_trained:
        raise SettingError(
            key,
            "without labels, the dense network is all there is to learn from, so it must be trained "
            "already. Set model.weights.",
        )
    unused = {
        "retrain.distill.teacher": config.retrain.distill.teacher,
        "retrain.label_smoothing": config.retrain.label_smoothing,
        "search.methods: taylor": any(method.name == "taylor" for method in methods_of(config)),
        "model.head": config.model.head == "new",
    }
    for name in filter(unused.get, unused):
        raise SettingError(name, "needs labels, and this run imitates the dense network. Remove it.")
