"""The table of entries. `family:name` is the function `name` of `stages/family/name.py`."""

from typing import NamedTuple

from hyperprune.plan import settings


class Entry(NamedTuple):
    stage: str  # the rule that runs it
    settings: type[settings.Settings]


ENTRIES = {
    "channels:prepare": Entry("prepare", settings.PrepareChannels),
    "channels:pretrain": Entry("pretrain", settings.Pretrain),
    "channels:search": Entry("search", settings.Search),
    "channels:given": Entry("search", settings.Given),
    "channels:export": Entry("export", settings.Export),
    "channels:retrain": Entry("retrain", settings.Retrain),
    "channels:retrain_chosen": Entry("retrain", settings.RetrainChosen),
    "channels:adapt": Entry("retrain", settings.Adapt),
    "channels:personalise": Entry("personalise", settings.Personalise),
    "nas:prepare": Entry("prepare", settings.PrepareNas),
    "nas:pretrain": Entry("pretrain", settings.PretrainSupernet),
    "nas:search": Entry("search", settings.SearchNas),
    "nas:export": Entry("export", settings.Space),
    "slimmable:prepare": Entry("prepare", settings.PrepareBackbone),
    "slimmable:pretrain": Entry("pretrain", settings.PretrainBackbone),
    "slimmable:search": Entry("search", settings.ListWidths),
    "slimmable:export": Entry("export", settings.Narrow),
    "slimmable:retrain": Entry("retrain", settings.RetrainWidths),
    "slimmable:probe": Entry("retrain", settings.ProbeWidths),
    "quantise": Entry("quantise", settings.Quantise),
    "evaluate": Entry("evaluate", settings.Evaluate),
    "channels:evaluate": Entry("evaluate", settings.EvaluateDevices),
    "video:evaluate": Entry("evaluate", settings.EvaluateVideo),
    "video:ensemble": Entry("evaluate", settings.Ensemble),
    "report": Entry("report", settings.Report),
}
