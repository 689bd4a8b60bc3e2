"""The `pretrain`, `retrain` and `engine` sections."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from hyperprune.config.data import SPATIAL
from hyperprune.config.fields import FUNCTION, setting
from hyperprune.config.slimmable import CONTRASTIVE

_SMALL_DATA = 10_000  # training examples
FEATURES = 50.0  # the weight of a feature map's relative error, in retraining
PYRAMID = 3.0  # and of a feature pyramid's


class BatchSizes(NamedTuple):
    """The defaults."""

    small: int  # for small data
    large: int
    client: int  # for each, at least; fewer examples give poor batch statistics


USUAL_BATCHES = BatchSizes(32, 128, 16)


def batch_sizes(task: str) -> BatchSizes:
    """A picture with a label at every place teaches as much as many with one, and takes their memory."""
    return BatchSizes(8, 16, 4) if task in SPATIAL else USUAL_BATCHES


@dataclass
class TrainConfig:
    epochs: int = setting(
        10,
        "Passes over the training split. 0 takes the weights as they are. "
        "Segmentation and detection pretrain for 15.",
        least=0,
    )
    batch_size: int | None = setting(
        None,
        "Global batch. Default: 128, or 32 under 10,000 training examples; at least 16 for each client. "
        "For segmentation and detection, 16, 8 and 4.",
        least=2,
    )
    optimizer: str | None = setting(
        None,
        "`sgd`, `lars`, `adamw` or [`FILE.py:function`](your-parts.md). Default: `adamw` for trained weights "
        "and under 10,000 examples, or for [large raw values](arrays.md#scale), else `sgd`.",
        choices=("sgd", "lars", "adamw", FUNCTION),
    )
    lr: float | None = setting(
        None,
        "Peak rate. Default at batch 128, and scaled with it: SGD 0.1, or 0.02 for trained weights; "
        "LARS 0.15; AdamW 0.002, or for trained weights 1% of their typical size, and more for a new decoder "
        "or detection head. A segmenter without trained weights gets 0.002 at any batch.",
        above=0,
    )
    momentum: float = setting(0.9, "SGD's momentum, AdamW's first beta.", least=0, below=1)
    nesterov: bool = setting(True, "Whether SGD's momentum is Nesterov's.")
    weight_decay: float | None = setting(None, "Default: SGD 5e-4, LARS 1e-6, AdamW 0.01.", least=0)
    decay_biases: bool = setting(False, "Whether biases and norm scales decay too. LARS always spares them.")
    schedule: str = setting("cosine", "`cosine` or `step`.", choices=("cosine", "step"))
    final_lr: float = setting(0.0, "Where `cosine` ends.", least=0)
    warmup_epochs: float | None = setting(
        None, "Linear warm-up. Default: a tenth of the epochs, at most 5.", least=0
    )
    milestones: list[float] = setting(
        [0.5, 0.75], "Shares of the run at which `step` divides the rate by ten.", above=0, below=1
    )
    loss: str | None = setting(
        None, "[`FILE.py:function`](your-parts.md), in place of the task's own loss.", choices=(FUNCTION,)
    )
    label_smoothing: float = setting(0.0, "As in PyTorch's cross-entropy.", least=0, below=1)
    accumulate: int = setting(
        1,
        "Split each batch into up to this many passes, to save memory. BatchNorm gets two examples or more.",
        least=1,
    )
    clip: float | None = setting(None, "Largest gradient norm.", above=0)
    ema: float = setting(
        0.0,
        "Decay of a moving average of the weights, such as 0.999, which is validated and handed on.",
        least=0,
        below=1,
    )
    keep: str = setting(
        "best",
        "The `best` epoch on validation, or the `last` unless it has collapsed. "
        "Given weights stay if training makes them worse.",
        choices=("best", "last"),
    )
    validate_every: int = setting(1, "Epochs between validations. The last is always validated.", least=1)
    save_every: int = setting(
        0, "Epochs between model folders in the result's `checkpoints/`. 0 writes none.", least=0
    )
    log_every: int | None = setting(
        None,
        "Steps between points of the curves `step/loss` and `step/lr`; 0 for none. "
        "Default: 50 or a twentieth of an epoch, if that has 100 steps or more.",
        least=0,
    )

    @property
    def section(self) -> str:
        """Where the user sets these values. A search that trains weights reads `pretrain` too."""
        return "retrain" if isinstance(self, RetrainConfig) else "pretrain"

    def resolved(self, examples: int, trained: float | None = None, clients: int = 0, task: str = "") -> Self:
        """A copy without nulls, for a training split of this size.

        `trained` is the typical size of the weights, if they are already trained. Published weights differ
        tenfold in it, and the same rate moves large ones too little and small ones too much.
        """
        small, usual = examples < _SMALL_DATA, batch_sizes(task)
        batch = min(
            self.batch_size or max(usual.small if small else usual.large, usual.client * clients), examples
        )
        scale = (min(batch, 128) if clients else batch) / 128  # more clients make no local step safer
        optimizer = self.optimizer or ("adamw" if trained and small else "sgd")
        rate: float | None = None  # the user's own optimiser has its own defaults
        decay: float | None = None
        if optimizer == "sgd":
            rate, decay = (0.02 if trained else 0.1) * scale, 5e-4
        elif optimizer == "lars":
            rate, decay = 0.15 * scale, 1e-6
        elif optimizer == "adamw" and task == "segmentation" and not trained:
            rate, decay = 2e-3, 0.01  # so many pixels are a large batch already
        elif optimizer == "adamw":
            rate, decay = (0.01 * trained if trained else 2e-3) * scale**0.5, 0.01
        return replace(
            self,
            batch_size=batch,
            optimizer=optimizer,
            lr=self.lr or rate,
            weight_decay=decay if self.weight_decay is None else self.weight_decay,
            warmup_epochs=min(self.epochs / 10, 5) if self.warmup_epochs is None else self.warmup_epochs,
        )


@dataclass
class PretrainConfig(TrainConfig):
    task: str = setting(
        "supervised",
        "`supervised`, or without labels `simclr`, `mocov2` or `mocov3`.",
        choices=("supervised", *CONTRASTIVE),
    )


@dataclass
class DistillConfig:
    alpha: float = setting(0.5, "Weight of the teacher's outputs. 0 turns distillation off.", least=0, most=1)
    temperature: float = setting(4.0, "Softens both networks' outputs. For detection, 1.", above=0)
    features: float | None = setting(
        None,
        "Weight of the teacher's last feature map, or pyramid. Default: 50, or 3 for a pyramid, when the "
        "data is pooled and the dense network teaches its own weights, else 0.",
        least=0,
    )
    teacher: str | None = setting(None, "A model folder. Default: the dense network, where there is one.")


@dataclass
class RetrainConfig(TrainConfig):
    mode: str = setting(
        "finetune",
        "`finetune` the inherited weights, start from `scratch`, or `probe`: train only a linear head.",
        choices=("finetune", "scratch", "probe"),
    )
    distill: DistillConfig = setting(DistillConfig(), "Distillation.")
    cutout: float = setting(
        0.0, "Blank a square with this share of the image's side; DARTS uses 0.5.", least=0, below=1
    )
    drop_path: float = setting(
        0.0, "In a space: the final rate at which branches drop; DARTS uses 0.2.", least=0, below=1
    )
    auxiliary: float = setting(
        0.0, "In a space: weight of an auxiliary head's loss; DARTS uses 0.4.", least=0
    )
    control: bool = setting(False, "Add a row for the dense network, retrained in the same way.")


@dataclass
class EngineConfig:
    device: str = setting("auto", "`auto`, `cpu` or `cuda`.", choices=("auto", "cpu", "cuda"))
    precision: str = setting(
        "auto",
        "`auto` (bf16 where the hardware has it, fp16 on older GPUs, else fp32, as for [arrays](arrays.md)), "
        "`fp32`, `bf16` or `fp16`.",
        choices=("auto", "fp32", "bf16", "fp16"),
    )
    sync_bn: bool = setting(False, "Take BatchNorm statistics over all processes.")
    deterministic: bool = setting(
        False,
        "On a GPU, use slower kernels that repeat their bits, where PyTorch has them. A CPU's always do.",
    )
    checkpoint_seconds: float = setting(60.0, "Time between saves of the resume state.", least=0)
