"""Reading what `save_pretrained` wrote, from a folder or the hub, without running any code of the model's."""

import inspect
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from hyperprune.config.paths import HF, hf_folder
from hyperprune.data.framing import Size
from hyperprune.errors import HyperpruneError, InputError, gist, some
from hyperprune.models.checkpoints import Weights
from hyperprune.models.hf.network import (
    POOLER,
    Settings,
    build,
    classifier_class,
    config_of,
    harmless,
    labelled,
    library,
    named_class,
    offline,
    takes_pictures,
)
from hyperprune.models.hf.processor import Feed, follow

_OWN_CODE = "Build it in a function of yours, and give model.name=FILE.py:function."
_SAVE = "Save it again with save_pretrained."


class Pretrained:
    """`name` is `hf:/FOLDER` or `hf:HUB_NAME`. Unless it `classifies`, it keeps whatever head it has.

    For the `task` of segmentation, it classifies each pixel.
    """

    def __init__(self, name: str, classifies: bool = True, task: str | None = None) -> None:
        self.place, self._source, self._folder = f"model.name: {name}", name.removeprefix(HF), hf_folder(name)
        self._transformers, self._classifies, self._task = library(), classifies, task
        if self._file("adapter_config.json"):
            raise InputError(
                f"{self.place}: holds a PEFT adapter. Merge it into its model with merge_and_unload(), and "
                "save that to a new folder."
            )
        self.settings = self._read_config()

    @contextmanager
    def _reading(self, what: str, fix: str = _SAVE) -> Iterator[None]:
        """Quietly, and with any failure as a message."""
        logging = self._transformers.logging
        verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        # Or transformers would ask the hub to convert a model that has only a .bin file.
        unconverted = patch.dict(os.environ, DISABLE_SAFETENSORS_CONVERSION="1")
        try:
            with unconverted, offline() if self._folder else nullcontext():
                yield
        except HyperpruneError:
            raise
        except ImportError as error:
            raise InputError(f"{self.place}: needs another package ({gist(error)}). Install it.") from None
        except Exception as error:
            cause = " ".join(str(error).split())[:300] or type(error).__name__
            cause = f"{cause} is unknown or missing" if isinstance(error, KeyError) else cause
            raise InputError(f"{self.place}: {what} ({cause}).\n{fix}") from None
        finally:
            logging.set_verbosity(verbosity)
            if bars:
                logging.enable_progress_bar()

    def _file(self, name: str) -> Path | None:
        if self._folder:
            return self._folder / name if (self._folder / name).is_file() else None
        fix = "Check the name and the connection, or download it elsewhere and give hf:FOLDER."
        with self._reading("is no folder, and could not be fetched from the hub", fix):
            found = self._transformers.utils.cached_file(
                self._source, name, _raise_exceptions_for_missing_entries=False
            )
        return found and Path(found)

    def _json(self, name: str) -> Settings | None:
        if not (path := self._file(name)):
            return None
        with self._reading(f"its {name} is not a JSON object", "Correct the file."):
            return {**json.loads(path.read_bytes())}

    def _read_config(self) -> Settings:
        transformers = self._transformers
        if (given := self._json("config.json")) is None:
            raise InputError(
                f"{self.place}: has no config.json. Name a folder that save_pretrained wrote, or a model on "
                "the hub, which must be within reach."
            )
        kind = given.get("model_type", "timm_wrapper" if "pretrained_cfg" in given else None)
        self._refuse_code(given, "config.json")
        if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
            raise InputError(
                f"{self.place}: transformers {transformers.__version__} knows no `model_type` {kind!r}. "
                f"Upgrade it, if the model is newer. Otherwise: {_OWN_CODE}"
            )
        fix = "Correct the file, or save the model again with save_pretrained, in float32."
        with self._reading("its config.json cannot be used", fix), offline():
            config = transformers.CONFIG_MAPPING[kind].from_dict(harmless(given))
            if sorted(names := config.id2label or {}) != list(range(len(names))):
                raise ValueError(f"`id2label` does not number its labels from 0 to {len(names) - 1}")
            labels = [str(names[index]) for index in range(len(names))]
            if self._classifies:
                self._class, labels = classifier_class(config, self._task), labels or ["LABEL_0"]
            elif kind == "timm_wrapper" and labels and not config.architectures:  # as timm saves it
                self._class = classifier_class(config)
            else:
                self._class = named_class(config) or transformers.MODEL_MAPPING.get(type(config), None)
            settings = labelled(harmless(json.loads(json.dumps(config.to_dict()))), labels)
        if self._class is None or not takes_pictures(self._class):
            wanted = "image classifier" if self._classifies else "model of pictures"
            other = "For another head on pictures, set task=imitation. " * self._classifies
            if self._task == "segmentation":
                wanted, other = "semantic segmenter", f"Use a SegFormer, or model.name=unet. {other}"
            if "vision_config" in settings and not self._classifies:
                other = "Save its part for pictures alone, with a class like CLIPVisionModelWithProjection. "
            raise InputError(
                f"{self.place}: transformers has no {wanted} of the type {kind!r}. "
                f"{other}For other inputs, call hyperprune.prune."
            )
        return settings | {"model_type": kind, "architectures": [self._class.__name__]}

    def _refuse_code(self, given: Settings, file: str) -> None:
        """A model that has since become part of transformers may still name its code."""
        named = re.findall(r"[\w./-]+\.(\w+)", json.dumps(given.get("auto_map")))
        if foreign := [name for name in named if not hasattr(self._transformers, name)]:
            raise InputError(
                f"{self.place}: needs remote code ({foreign[0]}, by `auto_map` in its {file}), which "
                f"hyperprune never runs. {_OWN_CODE}"
            )

    def network(self, classes: int) -> nn.Module:
        """With fresh weights."""
        with self._reading("its config.json builds no network", "Correct the file."):
            return build(self.settings, classes, self._task)

    def load(self, given: Weights | None = None) -> tuple[Weights, bool]:
        """Its own weights or those `given`, in float32 under the network's keys, and whether none lacks."""
        with self._reading("its config.json and weights make no network"):
            net, found = self._class.from_pretrained(
                self._source if given is None else None,
                config=config_of(self.settings),
                state_dict=given,
                dtype=torch.float32,
                use_kernels=False,
                trust_remote_code=False,
                weights_only=True,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
        own, misfits = net.state_dict(), [key for key, *_ in found["mismatched_keys"]]
        missing = {key for key in found["missing_keys"] if not key.endswith("num_batches_tracked")}
        pooler = {key for key in own if key.startswith("pooler.")}
        if pooler and pooler <= missing and POOLER in inspect.signature(self._class).parameters:
            self.settings[POOLER] = False
            own, missing = {key: own[key] for key in own if key not in pooler}, missing - pooler
        if given is None:
            kinds, head = set(map(_unnumbered, own)), self._head(net)
            headless = bool(head) and head[-1] in missing
            problems = [
                *(f"{key}: has another shape" for key in misfits),
                *(f"{key}: missing" for key in missing.difference(head * headless)),
                *(
                    f"{key}: not in the model"
                    for key in found["unexpected_keys"]
                    if _unnumbered(key) in kinds
                ),
            ]
            if problems:
                raise InputError(
                    f"{self.place}: the weights do not fit config.json:\n{some(sorted(problems))}\n{_SAVE}"
                )
        return {key: value for key, value in own.items() if key not in {*missing, *misfits}}, not missing

    def _head(self, net: Any) -> list[str]:
        """The keys that a backbone's checkpoint may lack."""
        if not self._classifies:
            return []
        if hasattr(net, "timm_model"):
            last = set(net.timm_model.get_classifier().parameters())
            return [key for key, parameter in net.named_parameters() if parameter in last]
        body = max(net.named_children(), key=lambda child: len(child[1].state_dict()))[0]
        return [key for key in net.state_dict() if not key.startswith(f"{body}.") or ".pooler." in key]

    @cached_property
    def processor(self) -> Any:
        """None where it was saved without one."""
        if self.settings["model_type"] == "timm_wrapper":
            with self._reading("its `pretrained_cfg` cannot be used"):
                own = self.settings.get("pretrained_cfg")
                return self._transformers.TimmWrapperImageProcessor(own) if own else None
        joint = (self._json("processor_config.json") or {}).get("image_processor")
        if (given := joint or self._json("preprocessor_config.json")) is None:
            return None
        self._refuse_code(given, "preprocessor")
        with self._reading("its preprocessor_config.json cannot be used", "Correct the file."):
            return self._transformers.AutoImageProcessor.from_pretrained(
                self._source, config=config_of(self.settings), trust_remote_code=False
            )

    @property
    def channels(self) -> int:
        return self.settings.get("num_channels") or (self.settings.get("model_args") or {}).get("in_chans", 3)

    @cached_property
    def feed(self) -> Feed | None:
        if self.processor is None:
            return None
        with self._reading("its preprocessor cannot be followed", "Correct its preprocessor_config.json."):
            return follow(self.processor, self.channels)

    @property
    def size(self) -> Size:
        """Of its inputs, or else the usual one."""
        if self.feed and self.feed.framing:
            return self.feed.framing.crop
        size = self.settings.get("image_size") or self.settings.get("vision_config", {}).get(
            "image_size", 224
        )
        return (size, size) if isinstance(size, int) else (size[-2], size[-1])

    @property
    def options(self) -> dict[str, Any]:
        """What a card keeps of it. A timm model's config holds its preprocessing."""
        apart = self.processor is not None and self.settings["model_type"] != "timm_wrapper"
        processor = harmless(json.loads(self.processor.to_json_string())) if apart else None
        return {"hf": {"config": self.settings, "processor": processor}}


def _unnumbered(key: str) -> str:
    return re.sub(r"\.\d+\.", ".N.", key)
