"""Whether a run learns from labels, or only from its dense network."""

from dataclasses import replace
from pathlib import Path

from hyperprune.config.data import BY_COLUMN, SPATIAL
from hyperprune.config.paths import file_named
from hyperprune.config.schema import Config
from hyperprune.config.tasks import check_label_free, refusal
from hyperprune.datasets.listing import lacks_classes
from hyperprune.datasets.mistaken import check_has_classes


def with_labels_settled(config: Config) -> Config:
    """`data.labelled` is false for imitation, and where a trained model is given a plain folder."""
    data = config.data
    if config.task in (*BY_COLUMN, *SPATIAL):
        return config
    if config.task == "classification":
        folder = file_named("data.source", data.source)
        if (
            folder
            and data.labelled is not False
            and not config.video
            and config.pretrain.task == "supervised"
        ):
            check_has_classes(Path(folder), data.split_folders)
        may_imitate = data.labelled is None and config.model.may_be_trained and not refusal(config)
        if not (may_imitate and folder and Path(folder).is_dir()):
            return config
        if not lacks_classes(Path(folder), data.split_folders):
            return config
        check_label_free(config, "data.source")
    return replace(config, data=replace(data, labelled=False))
