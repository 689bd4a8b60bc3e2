"""How a user's loss calls the module that is pruned, and a channel space that holds under all those calls."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from hyperprune.errors import HyperpruneError, InputError
from hyperprune.structure import ChannelSpace, count_cost
from hyperprune.structure.calls import Call, parameters_of, tensors_in
from hyperprune.structure.copying import duplicate
from hyperprune.structure.hooks import around_calls, watching
from hyperprune.structure.parts import Parts
from hyperprune.structure.recording import fixed_randomness
from hyperprune.structure.soundness import Entangled, untouched
from hyperprune.structure.tracing import trace_calls


class Rehearsal(TorchFunctionMode):
    """Watches passes of `whole`, a copy of `original`, for what they do with its module `piece`."""

    def __init__(self, original: nn.Module, whole: nn.Module, piece: nn.Module) -> None:
        self.lends = False  # code outside reads tensors that the piece stores, and does not return
        self.original, self._whole, self.piece = original, whole, piece
        self._calls: dict[tuple[frozenset[str], ...], Call] = {}
        self._ran: set[str] | None = None  # modules, while the piece runs
        self._made = WeakIdKeyDictionary()

    @property
    def calls(self) -> list[Call]:
        """One for each set of layers run and of arguments given. The one that runs most is first."""
        return [self._calls[key] for key in sorted(self._calls, key=lambda key: [-len(each) for each in key])]

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(around_calls(self.piece, self._called))
            for module in dict.fromkeys([self.piece, self._whole]):  # the loss itself may use the original
                stack.enter_context(around_calls(module, lambda _: untouched(self.original)))
            inner = {path: module for path, module in self.piece.named_modules() if path}
            stack.enter_context(watching(inner, self._entered, before=True))
            with self, torch.no_grad():
                yield

    @contextmanager
    def _called(self, call: Call) -> Iterator[list[Any]]:
        kept, outputs = Call.of(self.piece, call).copy(), list[Any]()
        self._ran = ran = set[str]()
        try:
            yield outputs
        finally:
            self._ran = None
        for tensor in [*tensors_in(outputs), *call.tensors]:
            self._made.pop(tensor, None)
        given = frozenset(
            f"{name}={value if isinstance(value, bool) else ''}"
            for name, value in (*enumerate(call.args), *call.kwargs.items())
            if value is not None
        )
        self._calls.setdefault((frozenset(ran), given), kept)

    def _entered(self, path: str, *_: Any) -> None:
        if self._ran is not None:
            self._ran.add(path)

    def __torch_function__(self, func: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self._ran is not None:
            self._made.update({tensor: True for tensor in tensors_in(result) if tensor.ndim})
        elif any(tensor in self._made for tensor in tensors_in([args, kwargs])):
            self.lends = True
        return result


def space_for(
    traced: nn.Module,
    parts: Parts,
    rehearsals: Sequence[Rehearsal],
    example: Call | None,
    excluded: set[str],
    levers: Sequence[str],
) -> tuple[ChannelSpace, Call]:
    """Of the `parts`, each of which has a rehearsal, and the call that its costs are for."""
    each = [rehearsal.calls for rehearsal in rehearsals]
    if example is None and not all(each):
        name = next(entry for entry, own in zip(parts.entries, each, strict=True) if not own)
        raise InputError(
            f"part: the loss never calls {name!r}. Leave it out."
            if name
            else "The loss never calls the pruned module. Call the model that `batch_loss` is given, "
            "or give `example_input`."
        )
    calls = [parts.call([own[i % len(own)] for own in each]) for i in range(max(map(len, each)))]
    lends = any(rehearsal.lends for rehearsal in rehearsals)
    trace = partial(
        trace_calls,
        traced,
        excluded=excluded,
        original=rehearsals[0].original,
        lends=lends,
        depth="depth" in levers,
        width="width" in levers,
    )
    return _space(trace, traced, calls, example), example or calls[0]


def _space(
    trace: Callable[[list[Call]], ChannelSpace], piece: nn.Module, calls: list[Call], example: Call | None
) -> ChannelSpace:
    """Traced on `example`, or else on the loss's own calls."""
    if example is not None:
        space = trace([example])
        try:
            _verify(space, [call for call in calls if _arguments(call) != _arguments(example)])
        except HyperpruneError as error:
            raise InputError(
                "example_input: the loss passes the model other arguments, under which a cut is wrong. "
                "Give the same ones, or leave `example_input` out."
            ) from error
        return space
    try:
        return trace(calls)
    except Entangled:
        raise
    except InputError:
        # Code may look at the values of a padding mask or of labels. Such a keyword can be left out if it
        # runs no further layer, and if a cut is still exact with it.
        for fewer in _with_fewer_keywords(piece, calls):
            with suppress(HyperpruneError):
                space = trace(fewer)
                if count_cost(piece, calls[0]).macs == space.cost().macs:
                    _verify(space, calls)
                    return space
        raise


@torch.no_grad()
def without_labels(model: nn.Module, call: Call) -> Call:
    """Without the keywords that only add a loss to what the model returns, as transformers' `labels` do."""

    def outputs(given: Call) -> tuple[int, list[Tensor]]:
        with suppress(Exception), fixed_randomness(given.tensors):
            found = list(tensors_in(given.copy().on(duplicate(model, share_weights=True).eval())))
            return sum(not x.ndim for x in found), [x for x in found if x.ndim]
        return 0, []

    losses, predictions = outputs(call) if call.kwargs else (0, [])

    def without(*names: str) -> Call:
        return Call(call.args, {name: each for name, each in call.kwargs.items() if name not in names})

    def only_loses_loss(fewer: Call) -> bool:
        left, found = outputs(fewer)
        return left < losses and len(found) == len(predictions) and all(map(torch.equal, found, predictions))

    labels = [name for name in call.kwargs if losses and predictions and only_loses_loss(without(name))]
    return without(*labels) if labels and only_loses_loss(without(*labels)) else call


def _arguments(call: Call) -> tuple[int, set[str]]:
    return len(call.tensors), set(call.kwargs)


def _verify(space: ChannelSpace, calls: Iterable[Call]) -> None:
    for call in calls:
        try:
            count_cost(space.model, call)
        except InputError:  # a call for training mode alone
            continue
        space.verify(space.sample(blocks=0.5), call)


def _with_fewer_keywords(piece: nn.Module, calls: list[Call]) -> Iterator[list[Call]]:
    """Without each optional keyword in turn, then without all. The first argument stays."""
    required = {name for name, each in parameters_of(piece).items() if each.default is each.empty}
    names = {
        name: None for call in calls for name in list(call.kwargs)[not call.args :] if name not in required
    }
    for gone in dict.fromkeys([*((name,) for name in names), tuple(names)]) if names else ():
        yield [Call(call.args, {k: v for k, v in call.kwargs.items() if k not in gone}) for call in calls]
