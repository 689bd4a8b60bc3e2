"""Training in which each client trains only its own part of the shared network, cut out, or trains alone."""

from collections.abc import Sequence

from torch.nn.modules.batchnorm import _BatchNorm

from hyperprune.files import digest
from hyperprune.objectives.training import Train
from hyperprune.protocols import ClientSubnet, Step
from hyperprune.structure import Cut
from hyperprune.structure.copying import duplicate


class TrainParts(Train):
    def __init__(self, whole: Train, cuts: Sequence[Cut]) -> None:
        """Goes on with the model and optimiser of `whole`. Each client has one of `cuts`, of `model.net`."""
        vars(self).update(vars(whole))
        self.cuts = cuts
        self._holdings: dict[str, ClientSubnet] = {}

    def subnet(self, client: int) -> ClientSubnet:
        cut = self.cuts[client]
        if (key := digest(cut.to_json())) not in self._holdings:
            small = duplicate(self.module, share_weights=True)
            cut.apply(small.get_submodule("net"))
            task = Train(small, self.objective, self.config, self.steps)
            self._holdings[key] = ClientSubnet(
                task, {f"net.{name}": each.apply for name, each in cut.tensors.items()}
            )
        return self._holdings[key]


class TrainAlone(Train):
    """BatchNorm keeps its statistics, which are the client's own already, and better than a small batch's."""

    def step(self, step: Step) -> None:
        for module in self.module.modules():
            if isinstance(module, _BatchNorm):
                module.eval()
        super().step(step)
