"""The whole config, and the sections too small for a file of their own."""

from dataclasses import dataclass, field
from typing import Any

from hyperprune.config.data import BY_COLUMN, SPATIAL, DataConfig
from hyperprune.config.federated import FederatedConfig
from hyperprune.config.fields import setting
from hyperprune.config.model import ModelConfig
from hyperprune.config.search import SearchConfig
from hyperprune.config.slimmable import ContrastiveConfig, ProbeConfig, SlimmableConfig
from hyperprune.config.slurm import SlurmConfig
from hyperprune.config.training import EngineConfig, PretrainConfig, RetrainConfig
from hyperprune.config.video import VideoConfig


@dataclass
class LatencyConfig:
    runtime: str = setting("onnxruntime", "`onnxruntime` or `pytorch`.", choices=("onnxruntime", "pytorch"))
    batch_size: int = setting(1, "Examples in one timed call.", least=1)
    threads: int = setting(1, "Threads of the timed runtime.", least=1)
    table: str | None = setting(None, "A file from `hyperprune profile`, used instead of measuring here.")


@dataclass
class LaunchConfig:
    processes: int = setting(1, "Processes of a training job on each node: one for each GPU.", least=1)
    nodes: int = setting(1, "Nodes of a training job. More than one needs Slurm.", least=1)
    threads: int | None = setting(
        None, "Cores of a training job. Default: `--cores`, shared among jobs on different GPUs.", least=1
    )
    memory_mb: int | None = setting(
        None,
        "Memory that each process declares to the scheduler. Default: 4000, or 16000 with a GPU.",
        least=1,
    )


@dataclass
class TrackingConfig:
    uri: str | None = setting(None, "Default: `MLFLOW_TRACKING_URI`, else SQLite at `<output>/mlflow.db`.")


@dataclass
class ReportConfig:
    tolerance: float = setting(
        1.0, "A run recommends the cheapest variant within this many points of dense, on validation.", least=0
    )
    unseen_validation: bool = setting(
        False, "Whether you know that the given weights were never trained on the validation split."
    )


@dataclass
class Config:
    name: str = setting("run", "Result folder and MLflow experiment. Default: the config file's name.")
    output: str = setting("results", "Folder that holds the result folders.")
    seeds: list[int] = setting([0], "Each seed has its own dense network.", least=0, below=2**32)
    task: str = setting(
        "classification",
        "`classification`, `multilabel`, `regression`, [`segmentation`](segmentation.md), "
        "[`detection`](detection.md), or `imitation` of any model with tensor outputs.",
        choices=("classification", *BY_COLUMN, *SPATIAL, "imitation"),
    )
    data: DataConfig = field(default_factory=DataConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    pretrain: PretrainConfig = field(default_factory=PretrainConfig)
    search: SearchConfig = field(default_factory=SearchConfig)
    retrain: RetrainConfig = field(default_factory=RetrainConfig)
    sweep: dict[str, Any] = setting(
        {},
        "Lists of values by key, such as `{retrain.lr: [0.001, 0.003]}`. Each combination gets its rows. "
        "See [Sweeps](sweeps.md).",
    )
    federated: FederatedConfig | None = None
    slimmable: SlimmableConfig | None = None
    contrastive: ContrastiveConfig = field(default_factory=ContrastiveConfig)
    probe: ProbeConfig = field(default_factory=ProbeConfig)
    video: VideoConfig | None = None
    engine: EngineConfig = field(default_factory=EngineConfig)
    latency: LatencyConfig = field(default_factory=LatencyConfig)
    launch: LaunchConfig = field(default_factory=LaunchConfig)
    slurm: SlurmConfig = field(default_factory=SlurmConfig)
    tracking: TrackingConfig = field(default_factory=TrackingConfig)
    report: ReportConfig = field(default_factory=ReportConfig)
