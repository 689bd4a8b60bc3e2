"""The tasks, and the runs that each can be part of."""

from hyperprune.config.fields import SettingError
from hyperprune.config.nas import searches_operations
from hyperprune.config.schema import Config


def check_task(config: Config) -> None:
    if config.task == "imitation":
        check_label_free(config, "task")
    elif config.data.labelled is False and config.pretrain.task == "supervised":
        check_label_free(config, "data.labelled")


def refusal(config: Config) -> str | None:
    """The part of the run that cannot do without labels, if any."""
    parts = {
        "a federated run": config.federated,
        "video": config.video,
        "a search for operations": searches_operations(config.model),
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
        "model.head": config.model.head == "new",
    }
    for name in filter(unused.get, unused):
        raise SettingError(name, "needs labels, and this run imitates the dense network. Remove it.")
