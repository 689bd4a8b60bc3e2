"""Checks of a video run that span several settings."""

from dataclasses import asdict, dataclass
from pathlib import Path

from hyperprune.config.fields import SettingError, setting
from hyperprune.config.merge import merge
from hyperprune.config.model import SPACE_NAMES
from hyperprune.config.schema import Config
from hyperprune.config.video import VideoConfig, is_three_d, resolve


@dataclass
class _Voter:
    folder: str = setting("", "A model folder.")
    weight: float = setting(1.0, "Its weight in the mean.", above=0)


def check_video(config: Config, video: VideoConfig) -> None:
    """Also fills in its defaults, and gives every entry of the ensemble its long form."""
    name, retrain = config.model.name, config.retrain
    resolve(video, name)
    others = {
        "federated": config.federated,
        "slimmable": config.slimmable,
        "pretrain.task": config.pretrain.task != "supervised",
        "model.name": name in SPACE_NAMES,
        "data.image_size": isinstance(config.data.image_size, list),
        "retrain.mode": retrain.mode == "probe",
        "retrain.cutout": retrain.cutout,
    }
    for key in filter(others.get, others):
        raise SettingError(
            key, "has a value that is offered for images only. Remove it, or the `video` section."
        )
    problems = {
        "video.model": is_three_d(name)
        and video.model != "3d"
        and f"needs a 2-D backbone, not {name}. Remove it.",
        "video.input": str(video.model).startswith("busy")
        and video.input != "bandpass"
        and f"is always `bandpass` for {video.model}. Remove it.",
        "video.partial_bn": video.partial_bn
        and not config.model.weights
        and "would freeze statistics that were never measured. Give model.weights, or turn it off.",
        "retrain.mode": retrain.mode == "scratch"
        and (video.partial_bn or video.input == "raft")
        and "would reset layers that stay frozen. Use `finetune`.",
        "video.crops": video.crops not in (1, 3, 5, 10) and "is not offered. Use 1, 3, 5 or 10.",
        "video.clips": video.clips > 2
        and video.sampling == "segments"
        and "can be 1 or 2 where segments span the video. Lower it, or set video.sampling=dense.",
        "video.flow_weights": video.flow_weights
        and not Path(video.flow_weights).is_file()
        and "does not exist. Check the path.",
    }
    for key, problem in problems.items():
        if problem:
            raise SettingError(key, str(problem))
    for i, entry in enumerate(video.ensemble):
        key = f"video.ensemble[{i}]"
        voter = merge(_Voter, [entry if isinstance(entry, dict) else {"folder": entry}], f"{key}.")
        if not Path(voter.folder, "model.json").is_file():
            raise SettingError(
                key, f"{voter.folder} is no model folder. Use one that summary.json lists as `model`."
            )
        if Path(voter.folder).resolve().is_relative_to(Path(config.output, config.name).resolve()):
            raise SettingError(key, "lies among the results that this run replaces. Use another `name`.")
        video.ensemble[i] = asdict(voter)
