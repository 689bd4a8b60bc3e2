"""Checks of a model that is named `hf:FOLDER_OR_NAME`, or should have been."""

import os
from pathlib import Path

from hyperprune.config.fields import SettingError
from hyperprune.config.paths import HF, HUB_NAME, MODEL_FILES, hf_folder, is_model_folder
from hyperprune.config.schema import Config

_CONFIG = "config.json"
_FILES = (".py", ".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".onnx")


def spelling_hint(name: str) -> str | None:
    """For a name that is not known, if it looks like a folder or a name on the hub."""
    source = name.removeprefix("https://huggingface.co/").removeprefix("huggingface:").rstrip("/")
    on_hub = HUB_NAME.fullmatch(source) and "/" in source and not source.endswith(_FILES)
    if on_hub or os.path.isfile(Path(os.path.expanduser(source), _CONFIG)):  # noqa: PTH111, PTH113 (any text)
        return f"A Hugging Face model is written {HF}{source}."
    return None


def check_folder(name: str) -> None:
    if name == HF:
        raise SettingError("model.name", f"{HF} names nothing. Add a folder, or a name on the hub.")
    if not (folder := hf_folder(name)):
        return
    if not os.path.isdir(folder):  # noqa: PTH112 (a name that is too long is no folder either)
        raise SettingError("model.name", f"{folder} is no folder. Name one that save_pretrained wrote.")
    if not any((folder / file).is_file() for file in (_CONFIG, "adapter_config.json")):
        fix = "Name a folder that save_pretrained wrote."
        if (folder / MODEL_FILES[0]).is_file():
            fix = "It is hyperprune's own, so give it as model.weights, with the model.name of its run."
        elif inner := sorted(folder.glob(f"*/{_CONFIG}")):
            fix = f"Did you mean {HF}{inner[-1].parent}?"
        raise SettingError("model.name", f"{folder} has no {_CONFIG}. {fix}")


def check_hf(config: Config) -> None:
    """Also fills in `model.weights`."""
    model, weights = config.model, Path(config.model.weights or "pretrained")
    if weights.is_absolute() and (weights / _CONFIG).is_file() and not (weights / MODEL_FILES[0]).is_file():
        raise SettingError(
            "model.weights",
            f"{weights} is a Hugging Face folder. Remove it, and set model.name={HF}{weights}",
        )
    if not model.name.startswith(HF):
        if model.finetune is not None:
            raise SettingError("model.finetune", f"applies to {HF} models only. Set pretrain.epochs instead.")
        return
    if config.video:
        raise SettingError("model.name", f"{HF} models take no video. Use a timm: or torchvision: backbone.")
    model.weights = model.weights or "pretrained"
    if model.weights == "pretrained" and model.weights_key:
        raise SettingError("model.weights_key", "is for a checkpoint in model.weights. Remove it.")
    if model.weights != "pretrained" and is_model_folder(weights):
        return  # which holds all that is needed
    check_folder(model.name)
    run = Path(config.output, config.name)
    if (folder := hf_folder(model.name)) and folder.resolve().is_relative_to(run.resolve()):
        raise SettingError(
            "model.name", f"cannot lie in {run}, whose results this run replaces. Use another `name`."
        )
