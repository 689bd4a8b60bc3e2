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
    "search": Revision(3, "a search reaches its budget within its steps"),
    "export": Revision(3, "reconstruction takes less memory, and rounds differently"),
    "retrain": Revision(3, "retraining is undone only if it makes the network worse, and not by chance"),
    "personalise": Revision(1, ""),
    "quantise": Revision(1, ""),
    "evaluate": Revision(4, "a score has its confidence interval, and a latency its parts"),
    "report": Revision(4, "a run recommends a network, and copies it to best/"),
}
