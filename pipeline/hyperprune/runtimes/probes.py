"""Inputs made from one call, which show what an exported file has taken for fixed: lengths, and padding."""

from collections.abc import Callable, Sequence
from functools import partial
from unittest.mock import patch

import torch
from torch import Tensor, nn

from hyperprune.errors import HyperpruneError
from hyperprune.structure.calls import Call, tensors_in
from hyperprune.structure.courses import explore
from hyperprune.structure.recording import DependsOnData
from hyperprune.structure.trial import Pass, run


def paddings(model: nn.Module, call: Call) -> list[Call]:
    """`call` with its masks and tokens padded, and without any padding. Empty if it has neither."""
    places = [i for i, x in enumerate(call.tensors) if _is_mask(x) or _is_tokens(x)]
    found = []
    for change in (_padded, _unpadded) if places else ():
        changed = _changed(call, places, change)
        if not _takes(model, changed):  # some of them may be neither
            changed = call
            for place in places:
                changed = other if _takes(model, other := _changed(changed, [place], change)) else changed
        found.append(changed)
    return found


def lengths(model: nn.Module, call: Call) -> list[Call]:
    """`call` with shorter and with longer sequences of tokens, as far as the model takes those."""
    sizes = {x.shape[1] for x in call.tensors if _is_tokens(x)}

    def resized(length: Callable[[int], int], x: Tensor) -> Tensor:
        if x.ndim not in (2, 3) or x.shape[1] not in sizes:
            return x
        return x[:, torch.arange(length(x.shape[1])) % x.shape[1]]

    others = [call.map(partial(resized, each)) for each in (lambda n: n // 2 + (n > 2), lambda n: n + 3)]
    return [other for other in others if sizes and _takes(model, other)]


def require_all_courses(model: nn.Module, traced: Call, trials: Sequence[Call]) -> None:
    """A file holds one course of the model, so the `trials` must get every answer that changes the result."""
    with patch("torch.jit.is_tracing", return_value=True):  # libraries then leave their shortcuts out
        first = Pass(traced, False, run(model, traced, False))
        try:
            decisive = {} if first.graph.error or first.graph.dependence else explore(model, first).decisive
        except DependsOnData:  # only a part of it was traced, and the trials are all that there is
            return
        graphs = [first.graph, *(run(model, each, False) for each in trials if decisive)]
    for site, check in decisive.items():
        answers = {graph.checks[site].answer for graph in graphs if site in graph.checks}
        if len(answers) < 2 and not check.of_finiteness:
            raise HyperpruneError(
                f"the model cannot be exported to ONNX: {check.title}, and a file would always take the "
                "example's course. Use tensor operations such as torch.where there."
            )


def _is_tokens(x: Tensor) -> bool:
    return x.ndim == 2 and x.shape[1] > 1 and not (x.is_floating_point() or x.is_complex())


def _is_mask(x: Tensor) -> bool:
    return x.ndim > 1 and x.numel() > 0 and x.shape[-1] > 1 and bool(((x == 0) | (x == 1)).all())


def _unpadded(x: Tensor) -> Tensor:
    """A mask marks tokens with what it holds at the ends of its rows, of which padding takes only one."""
    if _is_mask(x):
        ends = x[..., [0, -1]].flatten(0, -2).float()
        alike = ends[ends[:, 0] == ends[:, 1]]
        return torch.full_like(x, bool((alike if len(alike) else ends[:, 0]).mean() >= 0.5))
    return x.where(x != 0, x.max())


def _padded(x: Tensor) -> Tensor:
    full, length = _unpadded(x), x.shape[-1]
    padding = full.logical_not().to(x.dtype) if _is_mask(x) else torch.zeros_like(x)
    tails = (torch.arange(len(x)) + max(1, length // 4)).clamp_max(length // 2)
    return full.where(torch.arange(length) < length - tails.view(-1, *[1] * (x.ndim - 1)), padding)


def _changed(call: Call, places: Sequence[int], change: Callable[[Tensor], Tensor]) -> Call:
    chosen = {id(call.tensors[place]) for place in places}
    return call.map(lambda x: change(x) if id(x) in chosen else x)


@torch.no_grad()
def _takes(model: nn.Module, call: Call) -> bool:
    try:
        return not any(x.isnan().any() for x in tensors_in(call.copy().on(model)))
    except Exception:
        return False
