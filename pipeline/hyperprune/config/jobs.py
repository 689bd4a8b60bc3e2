"""A planned run: its jobs and variants, and where their files lie in the run folder."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from hyperprune.files import read_json, write_json

FORMAT = 1
STATE = Path(".state")  # bookkeeping; deleting it loses only unfinished work
PLAN = STATE / "plan.json"
ERRORS = STATE / "errors"  # what failed jobs have to tell the user
PREPARE, REPORT = "prepare", "report"
SUMMARY_FILES = ("summary.json", "summary.csv", "report.html")
SUPERSEDED = "superseded"  # where replaced results go
RECORD = "stage.json"  # in every result: the settings and inputs that made it
TRAFFIC = "traffic.json"  # in the result of federated training: bytes sent and seconds spent averaging
CONFUSION = "confusion.json"  # in the evaluation of a video network: "true predicted count" for each cell
EVENTS = "events.jsonl"  # in every result of the five stages: what is mirrored to MLflow


@dataclass(frozen=True)
class Job:
    """One stage, applied once. Paths are relative to the run folder."""

    stage: str
    folder: str
    inputs: dict[str, str]  # role → the folder of the job that makes it
    settings: dict[str, Any]  # all that the stage may read of the config
    key: str  # changes with the settings, the revision, the origin and the inputs' keys
    revision: int = 1  # of the stage's code
    origin: dict[str, Any] = field(default_factory=dict)  # stands for the data, the model and the user's code
    watched: dict[str, str] = field(default_factory=dict)  # models that it reads in place, by path

    @property
    def timed(self) -> bool:
        """Whether it measures latency, and so must have a machine to itself."""
        if self.stage == PREPARE:
            return any(budget.startswith("latency") for budget in self.settings["budgets"].values())
        return "latency" in self.settings

    @property
    def stamp(self) -> Path:
        """Exists only inside a finished result with this key. It is the rule's output."""
        return Path(self.folder, f".done-{self.key}")

    @property
    def work(self) -> Path:
        """Holds the resume state and the unfinished result."""
        return STATE / "work" / self.folder / self.key

    @property
    def staged(self) -> Path:
        """The unfinished result, which replaces `folder` in one move."""
        return self.work / "result"


@dataclass(frozen=True)
class Variant:
    """One network to compare: a row of the summary, and a parent run in MLflow."""

    network: str
    method: str  # a method's label, "dense" or "control"
    budget: str | None
    seed: int
    folder: str
    jobs: list[str]  # the folders of its own jobs, in order; the last is its evaluation


@dataclass(frozen=True)
class Plan:
    config: dict[str, Any]  # the whole resolved config, less the tracking URI
    jobs: dict[str, Job]  # by folder, each after its inputs
    variants: list[Variant]
    functions: dict[str, str] = field(default_factory=dict)  # the settings that name the user's own code

    def save(self, run: Path) -> None:
        write_json(run / PLAN, asdict(self), FORMAT)

    @classmethod
    def load(cls, run: Path) -> "Plan":
        content = read_json(run / PLAN, FORMAT)
        jobs = {folder: Job(**job) for folder, job in content["jobs"].items()}
        variants = [Variant(**variant) for variant in content["variants"]]
        return cls(content["config"], jobs, variants, content.get("functions", {}))
