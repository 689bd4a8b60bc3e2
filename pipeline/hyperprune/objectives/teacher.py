"""Any model folder as a teacher."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hyperprune.config.paths import split_function
from hyperprune.errors import InputError
from hyperprune.models.heads import rows_for
from hyperprune.models.model import Model
from hyperprune.models.zoo import Build
from hyperprune.objectives.teacher_boxes import for_student
from hyperprune.runtimes.onnx_file import forward_in, session
from hyperprune.store.folder import load_model, read_card
from hyperprune.store.onnx_data import ONNX

log = logging.getLogger("hyperprune")
_CUDA = "CUDAExecutionProvider"


class Teacher(nn.Module):
    """Sees the student's images at its own size, and answers for the student's classes, by name.

    One of the user's own class runs from its ONNX file, unless `build` makes a network with the same outputs.
    """

    def __init__(
        self,
        path: Path,
        classes: list[str],
        device: torch.device,
        build: Build | None = None,
        task: str = "classification",
    ) -> None:
        super().__init__()
        folder = path.parent if path.is_file() else path
        self.card = card = read_card(folder)
        if card.task != task:
            raise InputError(f"{folder} is for {card.task}, and this run's task is {task}. Use another.")
        self.rows = rows_for(card.classes, classes)
        if self.rows is None:
            names = [f"{len(each)}: {', '.join(each[:4])}, ..." for each in (card.classes, classes)]
            raise InputError(
                f"{folder} knows other classes ({names[0]}) than the data's ({names[1]}). Use another."
            )
        if "space" in card.options and "genotype" not in card.options:
            raise InputError(f"{folder} is a supernet. Use a folder that summary.json lists as `model`.")
        own_class = split_function(card.name) and (folder / ONNX).exists()
        self.runtime = session(folder / ONNX, torch.get_num_threads()) if own_class else None
        self.model = None if own_class else load_model(folder).place(device)
        if own_class and build is not None:
            with suppress(InputError), torch.no_grad():  # the function may make another network by now
                model = load_model(folder, build)
                images = model.example()
                if _alike(model(images), self._logits(images)):
                    self.runtime, self.model = None, model.place(device)
        if self.runtime is not None and device.type == "cuda":
            _move_to(device, self.runtime, folder)

    def forward(self, images: Tensor) -> Any:
        if self.card.detects:
            return for_student(self._logits(images), self.card, self.rows or [], list(images.shape[2:]))
        logits = self._logits(images)[:, self.rows]
        if logits.ndim == 4 and logits.shape[2:] != images.shape[2:]:  # a segmenter's
            logits = F.interpolate(logits.float(), images.shape[2:], mode="bilinear", antialias=True)
        return logits

    def try_on(self, student: Model) -> None:
        """Only pictures are resized for it."""
        kinds = [
            f"arrays of {card.input_shape}" if card.as_is else "pictures"
            for card in (self.card, student.card)
        ]
        if kinds[0] != kinds[1]:
            raise InputError(f"takes {kinds[0]}, and the run's model {kinds[1]}. Use another.")
        self(student.example())

    def _logits(self, images: Tensor) -> Any:
        channels, *size = self.card.input_shape
        if max(images.ndim - 1, 1 + len(size)) > 3 and list(images.shape[1:]) != self.card.input_shape:
            raise InputError(
                f"takes {self.card.input_shape}, not {list(images.shape[1:])}. Clips must be alike."
            )
        if images.shape[1] != channels:
            images = images.mean(1, keepdim=True).expand(-1, channels, -1, -1)
        if list(images.shape[2:]) != size:
            cubic = self.card.preprocess.get("framing", {}).get("interpolation") == "bicubic"
            images = F.interpolate(images, size, mode="bicubic" if cubic else "bilinear", antialias=True)
            images = images.clamp(0, 1) if cubic else images
        if self.model is not None:
            return self.model(images)
        assert self.runtime is not None
        return forward_in(self.runtime)(images.float())


def _alike(ours: Any, theirs: Any) -> bool:
    """Detectors are compared by the scores of their boxes."""
    ours, theirs = (x if isinstance(x, Tensor) else x.detections().scores for x in (ours, theirs))
    return ours.shape == theirs.shape and torch.allclose(ours, theirs, rtol=1e-3, atol=1e-3)


def _move_to(gpu: torch.device, runtime: Any, folder: Path) -> None:
    import onnxruntime

    if _CUDA in onnxruntime.get_available_providers():
        runtime.set_providers([(_CUDA, {"device_id": gpu.index}), "CPUExecutionProvider"])
    else:
        log.warning(
            "model.name does not build the teacher %s, so its ONNX file runs on the CPU, and every step "
            "waits for that. Install onnxruntime-gpu in place of onnxruntime.",
            folder,
        )
