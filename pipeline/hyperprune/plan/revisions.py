"""The revision of each stage's code, which is part of its jobs' keys.

Raise one whenever the stage would make another result of the same inputs, and say why: a run that redoes a
job for that reason prints it. `prepare`'s is part of every key.
"""

from typing import NamedTuple


class Revision(NamedTuple):
    number: int
    reason: str  # what results of earlier revisions lack


REVISIONS = {
    "prepare": Revision(2, "splits are drawn by content, and pictures are flipped only when asked"),
    "pretrain": Revision(2, "training never hands on a worse network than it was given"),
    "search": Revision(2, "latency is timed so that it holds on a busy machine"),
    "export": Revision(2, "a cut network must give finite outputs"),
    "retrain": Revision(2, "training never hands on a worse network than it was given"),
    "quantise": Revision(1, ""),
    "evaluate": Revision(2, "a seed's latencies come from one clock, and each class is scored"),
    "report": Revision(2, "the table and the choice use that clock and those scores"),
}
