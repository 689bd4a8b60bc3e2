"""The revision of each stage's code, which is part of its jobs' keys.

Raise one whenever the stage would make another result of the same inputs, and say why: a run that redoes a
job for that reason prints it. `prepare`'s is part of every key.
"""

from typing import NamedTuple


class Revision(NamedTuple):
    number: int
    reason: str  # what results of earlier revisions lack


REVISIONS = {
    "prepare": Revision(4, "splits are drawn by content, rare classes count, and arrays keep their values"),
    "pretrain": Revision(3, "training never hands on a worse network, and each width gets its own head"),
    "search": Revision(6, "a search keeps its scores, chooses its epoch, and tries shared layers whole"),
    "export": Revision(4, "reconstruction takes less memory, and fits a shared layer to all its calls"),
    "retrain": Revision(4, "video is distilled by its features, and each width keeps its own head"),
    "personalise": Revision(1, ""),
    "quantise": Revision(2, "nearest resizes and narrow heads run in integers"),
    "evaluate": Revision(
        5, "a score has its confidence interval, and a device is scored on the whole split too"
    ),
    "report": Revision(5, "a run recommends a network, and says how well a supernet ranks paths"),
}
