"""The table of stages, in the order of the chain. Each is a rule."""

from typing import NamedTuple


class Stage(NamedTuple):
    trains: bool = False  # so it may span nodes
    shared: bool = False  # among the processes of a node, even where the data is pooled
    on_device: bool = True  # else it is one process, on the CPU
    submitted: bool = True  # to Slurm, if the run is on it


STAGES = {
    "prepare": Stage(on_device=False),
    "pretrain": Stage(trains=True, shared=True),
    "search": Stage(trains=True, shared=True),
    "export": Stage(),
    "retrain": Stage(trains=True, shared=True),
    "personalise": Stage(trains=True, shared=True),
    "quantise": Stage(on_device=False),
    "evaluate": Stage(shared=True),
    "report": Stage(on_device=False, submitted=False),
}
