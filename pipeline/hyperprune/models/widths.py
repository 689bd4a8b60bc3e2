"""A classifier as a backbone, at one width or at several."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn

from hyperprune.errors import InputError, some
from hyperprune.models.model import Model
from hyperprune.structure import Cut, trace
from hyperprune.structure.copying import duplicate, in_mode
from hyperprune.structure.hooks import watching
from hyperprune.structure.slimming import Slimmable, leading


def head_of(model: Model) -> str:
    """The path of the linear layer that gives the logits. What it reads are the features."""
    seen: list[tuple[str, Tensor]] = []
    layers = {path: layer for path, layer in model.net.named_modules() if isinstance(layer, nn.Linear)}
    noting = watching(layers, lambda path, _, __, output: seen.append((path, output)))
    with torch.no_grad(), in_mode(model, False), noting:
        logits = model(model.example())
    for path, output in reversed(seen):
        if output.shape == logits.shape and torch.equal(output, logits):
            return path
    raise InputError(
        f"model.name: {model.card.name} does not end in one linear layer, so it has no features to learn or "
        "probe. Choose a model that does."
    )


def lacks_head(model: Model, weights: Mapping[str, Tensor]) -> bool:
    """Whether `weights` leave out the last layer, and a closed form can fill it."""
    if model.card.task != "classification":
        return False
    if "video" in model.card.options or all(name in weights for name, _ in model.net.named_parameters()):
        return False
    try:
        head = head_of(model)
    except InputError:
        return False
    return f"{head}.weight" not in weights and model.net.get_submodule(head).bias is not None


class Widths(nn.Module):
    """`model` is the full width, number 0. The `narrow` ones keep the first channels of every group."""

    def __init__(self, model: Model, narrow: Sequence[float] = ()) -> None:
        super().__init__()
        self.widths, self.head = [1.0, *narrow], head_of(model)
        self.cuts: list[Cut] = []
        self.channels: list[dict[str, int]] = []  # for each width, by group
        if narrow:
            space = trace(model.net, model.normalise(model.example()))
            if not space.groups:
                raise InputError(
                    f"slimmable: no channel of {model.card.name} can be cut. See `hyperprune inspect`."
                )
            structures = [leading(space, width) for width in self.widths]
            whole, *self.cuts = map(space.cut, structures)
            self.channels = list(map(space.widths, structures))
            if whole.folded:
                model = Model(space.model, replace(model.card, cuts=[*model.card.cuts, whole.to_json()]))
        self.slimmable = Slimmable(model.net, self.cuts)
        self.model = model

    def __len__(self) -> int:
        return len(self.widths)

    def columns(self, number: int) -> list[int]:
        """Which of the full width's features this one has a counterpart of."""
        cut = self.cuts[number - 1].tensors.get(f"{self.head}.weight") if number else None
        count = self.model.net.get_parameter(f"{self.head}.weight").shape[1]
        return list(cut.kept[1] if cut and 1 in cut.kept else range(count))

    def logits(self, number: int, images: Tensor) -> Tensor:
        with self.slimmable.at(number) as net:
            return self.model.through(net, images)

    def features(self, number: int, images: Tensor) -> Tensor:
        with tapping(self.slimmable.sizes[number].get_submodule(self.head)) as seen:
            self.logits(number, images)
        return seen[-1]

    def norms(self) -> dict[float, dict[str, Tensor]]:
        """All that the narrow widths have of their own: norm layers, and heads unless they share one."""
        return {
            width: {name: x for name, x in net.state_dict().items() if torch.is_tensor(x)}
            for width, net in zip(self.widths[1:], self.slimmable.sizes[1:], strict=True)
        }

    def load_norms(self, norms: Mapping[float, Mapping[str, Tensor]]) -> None:
        if any(f"{self.head}.weight" in each for each in norms.values()):
            self.slimmable.separate(self.head)
        for width, own in self.norms().items():
            if width not in norms:
                trained = ", ".join(f"{each:g}" for each in (1, *norms))
                raise InputError(
                    f"slimmable.widths: the weights were not trained at width {width:g}, only at {trained}. "
                    "Keep to those, or train with pretrain.epochs above 0."
                )
            given, needed = norms[width], [name for name in own if not name.endswith("num_batches_tracked")]
            if misfits := [
                name for name in needed if name not in given or given[name].shape != own[name].shape
            ]:
                raise InputError(
                    f"model.weights: at width {width:g}, these are missing or misshapen:\n{some(misfits)}"
                )
            for name in own.keys() & given.keys():
                own[name].copy_(given[name])

    def take_heads(self, models: Sequence[Model]) -> None:
        """From now on each width has a head of its own: that of its network among `models`."""
        self.slimmable.separate(self.head)
        for net, model in zip(self.slimmable.sizes, models, strict=True):
            net.get_submodule(self.head).load_state_dict(model.net.get_submodule(self.head).state_dict())

    def without_heads(self, norms: Mapping[float, Mapping[str, Tensor]]) -> dict[float, dict[str, Tensor]]:
        return {
            w: {k: x for k, x in own.items() if k.rpartition(".")[0] != self.head} for w, own in norms.items()
        }

    def extract_all(self) -> list[Model]:
        return [self.extract(number) for number in range(len(self))]

    @torch.no_grad()
    def extract(self, number: int) -> Model:
        """That width as an ordinary network with weights of its own."""
        cuts, card = self.cuts[number - 1 : number] if number else [], self.model.card
        net = duplicate(self.model.net)
        for cut in cuts:
            cut.apply(net).load_state_dict(self.slimmable.sizes[number].state_dict(), strict=False)
        return Model(net, replace(card, cuts=[*card.cuts, *(cut.to_json() for cut in cuts)])).eval()


@contextmanager
def tapping(layer: nn.Module) -> Iterator[list[Tensor]]:
    """What `layer` is called with."""
    seen: list[Tensor] = []
    with layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        yield seen
