"""A planned run: its jobs and variants, and where their files lie in the run folder."""

from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from hyperprune.config.fields import restore
from hyperprune.config.paths import PLAN, STATE
from hyperprune.config.stages import STAGES
from hyperprune.config.sweep import spelt
from hyperprune.files import read_json, write_json
from hyperprune.plan.entries import ENTRIES
from hyperprune.plan.settings import Settings

FORMAT = 1
ERRORS = STATE / "errors"  # what failed jobs have to tell the user
PREPARE, REPORT = "prepare", "report"
SUMMARY_FILES = ("summary.json", "summary.csv", "report.html")
BEST = "best"  # a copy of the recommended network's model folder
HUGGINGFACE = "huggingface"  # in a model folder: the same network, for `from_pretrained`
BESIDE = (*SUMMARY_FILES, BEST)  # what the report puts in the run folder itself
SUPERSEDED = "superseded"  # where replaced results go
RECORD = "stage.json"  # in every result: the settings and inputs that made it
TRAFFIC = "traffic.json"  # in the result of federated training: bytes sent and seconds spent averaging
CONFUSION = "confusion.json"  # in an evaluation: "true predicted count" for each cell
CONFIDENT = 0.5  # the score from which a detector's box is shown, and counted in predictions.csv
PROFILE = "profile.json"  # in an evaluation: milliseconds by layer and by operator
EVENTS = "events.jsonl"  # in every result of a variant's stages: what is mirrored to MLflow


@dataclass(frozen=True)
class Job:
    """One stage, applied once. Paths are relative to the run folder."""

    stage: str
    folder: str
    inputs: dict[str, str]  # role → the folder of the job that makes it
    values: dict[str, Any]  # its settings, as they are stored
    key: str  # changes with the entry, its revision and settings, the origin and the inputs' keys
    entry: str = ""  # in `ENTRIES`; a job of release 0.1 has none, and can only be reported on
    revision: int = 1  # of the stage's code
    origin: dict[str, Any] = field(default_factory=dict)  # stands for the data, the model and the user's code
    files: dict[str, str] = field(default_factory=dict)  # by fingerprint, those of the user's that it reads
    parts: dict[str, str] = field(
        default_factory=dict
    )  # those of the user's that it calls, each with its token
    prepared: str = PREPARE  # the folder of the `prepare` that stored its data and its model
    combination: str = ""  # in `Plan.combinations`: the first that has this job
    swept: dict[str, Any] = field(default_factory=dict)  # the values that tell it from others of a sweep

    @cached_property
    def settings(self) -> Settings:
        """All that the job may read of the config."""
        return restore(ENTRIES[self.entry].settings, self.values)

    @property
    def on_device(self) -> bool:
        """Whether it has work for a GPU."""
        return STAGES[self.stage].on_device and not self.settings.stays_on_cpu

    def to_json(self) -> dict[str, Any]:
        return {"settings" if name == "values" else name: value for name, value in asdict(self).items()}

    @property
    def stamp(self) -> Path:
        """Exists only inside a finished result with this key. It is the rule's output."""
        return Path(self.folder, f".done-{self.key}")

    @property
    def log(self) -> Path:
        return Path(self.folder).parent / "logs" / f"{self.stage}-{self.key}.log"

    @property
    def work(self) -> Path:
        """Holds the resume state and the unfinished result."""
        return STATE / "work" / self.folder / self.key

    @property
    def progress(self) -> Path:
        """How far its training loop is."""
        return self.work / "progress.json"

    @property
    def alive(self) -> Path:
        """There while the job runs. It holds what the user is told if the job is killed."""
        return ERRORS / f"{self.key}-killed.json"

    @property
    def staged(self) -> Path:
        """The unfinished result, which replaces `folder` in one move."""
        return self.work / "result"


@dataclass(frozen=True)
class Variant:
    """One network to compare: a row of the summary, and a parent run in MLflow."""

    network: str
    method: str  # a method's label, "dense", "control" or "int8"
    budget: str | None
    seed: int
    folder: str
    jobs: list[str]  # the folders of its own jobs, in order; the last is its evaluation
    settings: dict[str, Any] = field(default_factory=dict)  # the swept values that reach it, by key

    @property
    def aside(self) -> str:
        """Those values for a label, less what its method and budget say already."""
        said = {
            "search.budgets": True,
            "search.methods": self.settings.get("search.methods") == [self.method],
        }
        return spelt({key: value for key, value in self.settings.items() if not said.get(key)})

    @property
    def label(self) -> str:
        return " ".join(filter(None, (self.method, self.budget, self.aside)))


@dataclass(frozen=True)
class Plan:
    config: dict[str, Any]  # the whole resolved config, less the tracking URI
    jobs: dict[str, Job]  # by folder, each after its inputs
    variants: list[Variant]
    functions: dict[str, str] = field(default_factory=dict)  # the settings that name the user's own code
    device: str = "auto"  # like the next two, it is no part of a key
    checkpoint_seconds: float = 60
    deterministic: bool = False
    # Of a sweep: the `config` and the `functions` of each. Those above are then the first one's.
    combinations: dict[str, dict[str, Any]] = field(default_factory=dict)

    def of(self, job: Job) -> "Plan":
        """As the job sees it: with the config and the functions of its own combination."""
        return replace(self, **self.combinations.get(job.combination, {}))

    @property
    def prepares(self) -> list[Job]:
        return [job for job in self.jobs.values() if job.stage == PREPARE]

    def device_of(self, job: Job) -> str:
        return self.device if job.on_device else "cpu"

    def save(self, run: Path) -> None:
        jobs = {folder: job.to_json() for folder, job in self.jobs.items()}
        write_json(run / PLAN, vars(self) | {"jobs": jobs, "variants": [*map(asdict, self.variants)]}, FORMAT)

    @classmethod
    def load(cls, run: Path) -> "Plan":
        content = read_json(run / PLAN, FORMAT)
        del content["format"]
        content["jobs"] = {
            name: Job(values=job.pop("settings"), **job) for name, job in content["jobs"].items()
        }
        content["variants"] = [Variant(**variant) for variant in content["variants"]]
        return cls(**content)
