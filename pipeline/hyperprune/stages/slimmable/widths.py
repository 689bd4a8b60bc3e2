"""Opening and writing a backbone with its widths."""

from collections.abc import Sequence

from hyperprune.config.slimmable import member_name
from hyperprune.models.model import Model
from hyperprune.models.widths import Widths
from hyperprune.stages.context import Context
from hyperprune.stages.members import deliver
from hyperprune.store.members import Member
from hyperprune.store.norms import read_norms, save_norms


def widths_of(context: Context, narrow: list[float], one_head: bool = False) -> Widths:
    widths, own = Widths(context.model("model"), narrow), read_norms(context.input("model"))
    widths.load_norms(widths.without_heads(own) if one_head else own)
    return widths.eval()


def deliver_widths(context: Context, widths: Widths, models: Sequence[Model], onnx: bool = True) -> None:
    cuts, channels = [None, *(cut.to_json() for cut in widths.cuts)], widths.channels or [{}]
    members = [
        Member(member_name(w), widths=own, cut=cut)
        for w, own, cut in zip(widths.widths, channels, cuts, strict=True)
    ]
    deliver(
        context,
        models[0],
        [Member(), *members],
        onnx,
        dict(zip(map(member_name, widths.widths), models, strict=True)),
    )
    if context.leads:
        save_norms(widths.norms(), context.output)
