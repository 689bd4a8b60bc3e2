"""What each entry may read of the config. A file is given by its fingerprint, wherever it lies."""

from dataclasses import asdict, dataclass, field, fields
from typing import Any

from hyperprune.config.budget import Budget
from hyperprune.config.data import DataConfig
from hyperprune.config.federated import PartitionConfig, PersonalConfig, RoundConfig
from hyperprune.config.fields import restore
from hyperprune.config.model import ModelConfig
from hyperprune.config.nas import MethodConfig, PathsConfig
from hyperprune.config.schema import LatencyConfig, ReportConfig
from hyperprune.config.search import OPERATION_METHODS, BaselineConfig, settings_class
from hyperprune.config.slimmable import ContrastiveConfig, InPlaceConfig, ProbeConfig, SlimmableConfig
from hyperprune.config.training import PretrainConfig, RetrainConfig, TrainConfig
from hyperprune.config.video import VideoConfig, ViewsConfig

WIDTH = ["width"]  # the levers of a plain budget


def _without_unused(items: list[tuple[str, Any]]) -> dict[str, Any]:
    return {k: v for k, v in items if v or k not in ("loss", "ema", "augment", "parts", "structures")}


def needs_bench(budget: Budget, levers: list[str]) -> bool:
    """Whether meeting it takes real files, to time or to weigh."""
    return budget.timed or budget.is_goal or "int8" in levers


@dataclass(frozen=True)
class Fitting:
    """What the training loop reads."""

    precision: str
    sync_bn: bool
    rounds: RoundConfig | None = None  # in a federated run
    augment: list[str] = field(default_factory=list)  # what changes whole batches, as they train weights


@dataclass(frozen=True, kw_only=True)
class Settings:
    seed: int | None = None
    train: TrainConfig | None = None  # for the weights
    engine: Fitting | None = None
    recalibrate: int = 0  # batches for BatchNorm's statistics

    @property
    def timed(self) -> bool:
        """Whether the job measures latency, and so must not be disturbed."""
        return False

    @property
    def stays_on_cpu(self) -> bool:
        """Whether the job would leave a GPU idle, though its stage may use one."""
        return False

    def keyed(self) -> dict[str, Any]:
        """What the job's key is made of. Settings of levers count only where more than width is allowed."""
        values = asdict(self, dict_factory=_without_unused)
        (values["train"] or {}).pop("log_every", None)  # the density of curves changes no weight
        names = [each.name for each in fields(self) if each.compare and each.name in values]
        idle: tuple[str, ...] = ("levers", "retrained") if self._width_alone else ()
        for name in ("exceptions", "tables"):  # the last pattern that matches counts, and keys get sorted
            if len(values.get(name, ())) > 1:
                values[name] = list(values[name].items())
        idle += tuple(name for name in ("tables", "if_new", "fit_config") if not values.get(name))
        return {name: values[name] for name in names if name not in idle}

    @property
    def _width_alone(self) -> bool:
        return getattr(self, "levers", WIDTH) == WIDTH


@dataclass(frozen=True)
class Clients:
    partition: PartitionConfig
    exceptions: dict[str, str]  # budgets, by device
    processes: int
    batches: list[tuple[str, int, int]]  # each set batch size: its section, the size, and its passes


@dataclass(frozen=True)
class Machine:
    """Where the run trains, which `prepare` reads only to estimate its time."""

    device: str = "cpu"
    threads: int | None = None


@dataclass(frozen=True, kw_only=True)
class Prepare(Settings):
    machine: Machine = field(default_factory=Machine, compare=False)
    precision: str = "auto"  # for that estimate too
    task: str = "classification"
    # These three hold paths, so the job's origin stands for them in its key.
    data: DataConfig = field(compare=False)
    model: ModelConfig = field(compare=False)
    video: VideoConfig | None = field(compare=False)
    holding: dict[str, Any]  # where and how the data is held; the batches stay the same
    clients: Clients | None
    pretrains: bool
    budgets: dict[str, str]  # by the key that sets each
    latency: LatencyConfig
    teacher: str | None
    ensemble: list[str]
    for_pictures: list[str] = field(default_factory=list)  # settings in use that other arrays cannot have
    parts: dict[str, str] = field(default_factory=dict)  # the user's own, by the key of each
    augment: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class PrepareChannels(Prepare):
    exclude: list[str]
    aligns: list[int]  # 0 for the default
    levers: dict[str, list[str]]  # by the key of each budget
    fit_config: bool = False
    tables: dict[str, str] = field(default_factory=dict)  # of latency, by device
    structures: dict[str, list[str]] = field(default_factory=dict)  # that are given, each with its levers

    @property
    def timed(self) -> bool:
        return any(needs_bench(Budget.parse(text), self.levers[key]) for key, text in self.budgets.items())

    @property
    def _width_alone(self) -> bool:
        return all(levers == WIDTH for levers in self.levers.values())


@dataclass(frozen=True, kw_only=True)
class PrepareBackbone(PrepareChannels):
    widths: list[float]  # the narrow ones
    labels_optional: bool
    probes: bool


@dataclass(frozen=True, kw_only=True)
class PrepareNas(Prepare):
    space: dict[str, Any]
    supernet: dict[str, Any] | None  # the options of the one that the given weights are for
    validated: list[str]  # the methods that score on validation data
    genotypes: dict[str, Any] = field(default_factory=dict)  # given for the user's own supernet, by method

    @property
    def timed(self) -> bool:
        return any(Budget.parse(text).timed for text in self.budgets.values())


@dataclass(frozen=True, kw_only=True)
class Pretrain(Settings):
    train: PretrainConfig
    stop_epoch: int | None = None  # where a method takes over the rate schedule
    if_new: bool = False  # it trains only if the weights have no head for the data


@dataclass(frozen=True, kw_only=True)
class PretrainSupernet(Pretrain):
    supernet: dict[str, Any]  # the builder's options
    paths: PathsConfig | None = None  # None for DARTS, which mixes them


@dataclass(frozen=True, kw_only=True)
class PretrainBackbone(Pretrain):
    slimmable: SlimmableConfig | None
    contrastive: ContrastiveConfig | None
    solve_head: bool | None  # None leaves it to whether the given weights have one


@dataclass(frozen=True, kw_only=True)
class Search(Settings):
    method: str
    search: dict[str, Any]  # the method's own settings
    budget: str
    exclude: list[str]
    latency: LatencyConfig | None = None
    exceptions: dict[str, str] = field(default_factory=dict)  # budgets, by device
    tables: dict[str, str] = field(default_factory=dict)  # of latency, likewise
    shared_budget: str | None = None  # where each device gets a structure of its own
    levers: list[str] = field(default_factory=WIDTH.copy)
    retrained: bool = False  # whether retraining follows; set only where levers are more than width
    fit_config: bool = False

    @property
    def config(self) -> BaselineConfig:
        return restore(settings_class(self.method), self.search)

    @property
    def timed(self) -> bool:
        return self.latency is not None

    @property
    def chooses(self) -> bool:
        """Whether it is more than a plain budget, met by width."""
        return self.levers != WIDTH or Budget.parse(self.budget).is_goal


@dataclass(frozen=True, kw_only=True)
class Given(Settings):
    structure: str
    exclude: list[str]
    levers: list[str]


@dataclass(frozen=True, kw_only=True)
class Export(Settings):
    exclude: list[str]
    compensate: bool
    levers: list[str] = field(default_factory=WIDTH.copy)


@dataclass(frozen=True, kw_only=True)
class Space(Settings):
    space: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class SearchNas(Space):
    method: str
    search: dict[str, Any]
    budget: str | None
    latency: LatencyConfig | None = None
    alone: TrainConfig | None = None  # for paths that are trained by themselves, to check their ranking

    @property
    def config(self) -> MethodConfig:
        return restore(OPERATION_METHODS[self.method], self.search)

    @property
    def timed(self) -> bool:
        return self.latency is not None


@dataclass(frozen=True, kw_only=True)
class Narrow(Settings):
    widths: list[float]  # all but the full one


@dataclass(frozen=True, kw_only=True)
class ListWidths(Narrow):
    @property
    def stays_on_cpu(self) -> bool:
        return True


@dataclass(frozen=True, kw_only=True)
class Retrain(Settings):
    train: RetrainConfig
    inherited: bool = False  # whether the weights come from the dense network's, and so have its channels
    devices: bool = False  # whether each client trains only its own part of the network


@dataclass(frozen=True, kw_only=True)
class RetrainChosen(Retrain):
    budget: str


@dataclass(frozen=True, kw_only=True)
class Adapt(Retrain):
    searched: Search


@dataclass(frozen=True, kw_only=True)
class RetrainWidths(Narrow):
    train: RetrainConfig
    inplace: InPlaceConfig


@dataclass(frozen=True, kw_only=True)
class ProbeWidths(Settings):
    widths: list[float] | None  # None for a backbone that is not slimmable
    train: RetrainConfig
    probe: ProbeConfig


@dataclass(frozen=True, kw_only=True)
class Personalise(Settings):
    personal: PersonalConfig


@dataclass(frozen=True, kw_only=True)
class Quantise(Settings):
    latency: LatencyConfig
    budget: str | None = None  # None for the dense network, and where another machine's table gives the times

    @property
    def timed(self) -> bool:
        return True


@dataclass(frozen=True, kw_only=True)
class Evaluate(Settings):
    latency: LatencyConfig

    @property
    def stays_on_cpu(self) -> bool:
        return self.latency.runtime == "onnxruntime"  # it scores the file that it times

    @property
    def timed(self) -> bool:
        return True


@dataclass(frozen=True, kw_only=True)
class EvaluateDevices(Evaluate):
    """Where devices have latency tables."""

    tables: dict[str, str]  # by device
    usual: str | None  # the table of the others
    exclude: list[str]


@dataclass(frozen=True, kw_only=True)
class EvaluateVideo(Evaluate):
    views: ViewsConfig

    @property
    def stays_on_cpu(self) -> bool:
        return super().stays_on_cpu and not self.views.full_resolution


@dataclass(frozen=True, kw_only=True)
class Ensemble(EvaluateVideo):
    models: list[str]
    weights: list[float]
    softmax: bool

    @property
    def stays_on_cpu(self) -> bool:
        return False  # its members vote in PyTorch


@dataclass(frozen=True, kw_only=True)
class Report(Settings):
    name: str
    report: ReportConfig
    variants: list[dict[str, Any]]
