"""The video network that a run starts from."""

from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

from torch import nn

from hyperprune.config.data import DataConfig
from hyperprune.config.model import BUILT_IN_MODELS, ModelConfig
from hyperprune.config.video import NetworkConfig
from hyperprune.data import DataInfo
from hyperprune.data.geometry import Intake
from hyperprune.errors import InputError, gist
from hyperprune.given.model_source import ModelSource
from hyperprune.models.model import Model, load_state
from hyperprune.models.video import flow_weights, normalisation, video_weights
from hyperprune.models.video.weights import Unlike
from hyperprune.models.weights import Weights
from hyperprune.models.zoo import PretrainedConfig
from hyperprune.structure.copying import duplicate


class VideoModelSource(ModelSource):
    def __init__(self, config: ModelConfig, network: NetworkConfig, flow: str | None) -> None:
        """`flow` is the file of a learnt flow network's weights."""
        super().__init__(config)
        self.network, self.flow = network, flow
        self.unlike: Unlike | None = None
        if self.earlier and normalisation(self.earlier.options.get("video", {}).get("input", "rgb")):
            self.pretrained = PretrainedConfig((0, 0))  # its mean and deviation are not those of colours

    def intake(self) -> Intake:
        intake = super().intake()
        busy = self.earlier is None and str(self.network.model).startswith("busy")
        return Intake((256, 256)) if busy and intake.size == (224, 224) else intake

    def fit(self, info: DataInfo, data: DataConfig) -> tuple[Model, Weights]:
        built_in = {"channels": 3, "norm": self.config.norm} if self.config.name in BUILT_IN_MODELS else {}
        options = self._options(data) | built_in | {"video": asdict(self.network), "shape": list(info.shape)}
        (net, weights, cuts), kind = self._network(info.classes, options), str(self.network.input)
        if kind == "raft" and not any(name.startswith("inputs.raft.") for name in weights):
            load_state(net, flow := flow_weights(net, self.flow), strict=False)
            weights = weights | flow
        if fixed := normalisation(kind):
            self.fed_by, self.fed_as_known = f"that of video.input={kind}", True
        mean, std = fixed or self._normalisation(info, data, info.shape[1])
        card = replace(self._card(info, options, cuts), mean=mean, std=std)
        model = Model(net, card)
        try:
            duplicate(model).train()(model.example()).sum().backward()
        except Exception as error:
            raise InputError(
                f"model.name: {card.name} fails on {'×'.join(map(str, info.shape))} clips ({gist(error)}).\n"
                "Set data.image_size and video.segments to what it takes."
            ) from None
        return model.eval(), weights

    def _matched(self, net: nn.Module, wider: Callable[[], nn.Module]) -> Weights:
        source, config = str(self.config.weights), self.config
        any_head = bool(config.classes) or config.head == "keep"
        weights, self.unlike = video_weights(self.weights, net, source, any_head, config.weights_key)
        if self.earlier and "head.weight" in weights:
            self.unlike = _changed(self.earlier.options.get("video", {}), asdict(self.network))
        return weights

    def require_own_network(self) -> None:
        """For weights that are to be scored as they are."""
        if self.unlike and self.config.head == "auto":
            raise InputError(
                f"{self.place}: the head fits, but {self.unlike.cause}, so it would score otherwise here.\n"
                f"{self.unlike.fix}, or set pretrain.epochs above 0. model.head=keep takes it all the same."
            )


def _changed(trained: dict[str, Any], built: dict[str, Any]) -> Unlike | None:
    """By the `video` settings that decide what a network computes."""
    names = ("model", "input", "segments", "sampling", "laterals")
    if before := [
        f"video.{name}={trained[name]}" for name in names if trained.get(name, built[name]) != built[name]
    ]:
        return Unlike(f"it was trained with {' '.join(before)}", "Give those settings")
    return None
