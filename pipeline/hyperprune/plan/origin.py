"""What all of a run's jobs start from: its data, its model and the user's code, each as a digest."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from hyperprune.config.data import AUGMENTATIONS, NAMED_SETS
from hyperprune.config.federated import PartitionConfig
from hyperprune.config.fields import restore
from hyperprune.config.paths import split_function
from hyperprune.config.schema import Config
from hyperprune.config.video import FilesConfig, NetworkConfig
from hyperprune.errors import InputError
from hyperprune.files import digest, read_json
from hyperprune.plan.dependencies import token_for
from hyperprune.plan.fingerprints import fingerprint
from hyperprune.plan.jobs import FORMAT, PREPARE, RECORD
from hyperprune.plan.revisions import REVISIONS

_UNREAD = ("supernet", "finetune")  # they only choose jobs and their settings
_HOLDING = ("cache_mb", "store_mb", "workers")


def origin_of(config: Config) -> dict[str, Any]:
    model = {name: value for name, value in asdict(config.model).items() if name not in _UNREAD}
    named = {name: fingerprint(f"model.{name}", model[name]) for name in ("name", "weights")}
    run, given = Path(config.output, config.name), {"data": _of_data(config), "model": digest(model | named)}
    records = _prepared_from(run, given) if config.sweep else [run / PREPARE]
    code = token_for(functions_of(config), run, records)
    return given | {"code": code, PREPARE: REVISIONS[PREPARE].number}


def _prepared_from(run: Path, given: dict[str, str]) -> Iterator[Path]:
    """Of a sweep's results of `prepare`, those that ran the same functions."""
    for record in sorted(run.glob(f"{PREPARE}*/{RECORD}")):
        with suppress(InputError):
            if given.items() <= read_json(record, FORMAT).get("origin", {}).items():
                yield record.parent


def functions_of(config: Config) -> dict[str, str]:
    """The settings that name the user's own code."""
    settings = {"data.source": config.data.source, "model.name": config.model.name}
    return {key: name for key, name in settings.items() if split_function(name)}


def holding_of(config: Config) -> dict[str, Any]:
    """Where and how the data is held, which leaves the batches as they are. Long videos are read in place."""
    places = {"source": config.data.source, "videos": config.video.root} if config.video else {}
    return {name: getattr(config.data, name) for name in _HOLDING} | places


def partition_of(config: Config) -> PartitionConfig | None:
    return config.federated and restore(PartitionConfig, asdict(config.federated))


def _of_data(config: Config) -> str:
    data = {name: value for name, value in asdict(config.data).items() if name not in (*_HOLDING, "root")}
    own_copy = Path(config.data.root, f"{Path(config.data.source).name}.npz")
    source = str(own_copy) if config.data.source in NAMED_SETS and own_copy.is_file() else config.data.source
    partition, files = partition_of(config), None
    if config.video:
        video = asdict(config.video)
        files, flow = restore(FilesConfig, video), fingerprint("video.flow_weights", video["flow_weights"])
        data["video"] = [asdict(restore(NetworkConfig, video)), files.template, files.recording, flow]
    data["source"] = fingerprint(
        "data.source", source, partition, files, config.data.columns._replace(task=config.task)
    )
    data["task"] = config.task
    data["augment"] = config.data.augment and [name for name in config.data.augment if name in AUGMENTATIONS]
    data["unlabelled"] = fingerprint("data.unlabelled", config.data.unlabelled)
    return digest(data | (asdict(partition) if partition else {}))
