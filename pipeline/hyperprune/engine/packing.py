"""A network and its optimiser's state as views of one matrix, so that a turn starts with one copy."""

import torch
from torch import Tensor

from hyperprune.engine.optimisers import moments_of
from hyperprune.protocols import ClientSubnet, Task


class Packed:
    """Row 0 of `matrix` is the weights and then the buffers; further rows are the optimiser's moments."""

    def __init__(self, task: Task, space: Tensor | None = None) -> None:
        """With `space`, the task gives up its own memory, and has whatever values lie there."""
        self.task, self._core = task, task.optimisers["train"].core
        trained = {parameter for group in self._core.param_groups for parameter in group["params"]}
        self._parameters = {name: p for name, p in task.network.named_parameters() if p in trained}
        saved = task.network.state_dict()
        buffers = {
            name: b for name, b in task.network.named_buffers() if b.is_floating_point() and name in saved
        }
        self.tensors: dict[str, Tensor] = {**self._parameters, **buffers}
        self.weights = sum(parameter.numel() for parameter in self._parameters.values())
        self.size = sum(tensor.numel() for tensor in self.tensors.values())
        if space is None:
            first = next(iter(self.tensors.values()))
            self.matrix = first.new_zeros(1 + len(moments_of(self._core)), self.size)
        else:
            self.matrix = space[:, : self.size]
        self.counts = torch.zeros(len(self._parameters))  # Adam's steps so far
        self.bind(keep=space is None)

    def views(self, row: Tensor) -> dict[str, Tensor]:
        """`row` as the tensors, each in its own memory layout."""
        pieces = row.split([tensor.numel() for tensor in self.tensors.values()])
        return {
            name: piece.as_strided(tensor.shape, torch.empty_like(tensor, device="meta").stride())
            for (name, tensor), piece in zip(self.tensors.items(), pieces, strict=True)
        }

    @torch.no_grad()
    def bind(self, keep: bool = True) -> None:
        """Point the tensors and the optimiser's state at the matrix, and `keep` their values."""
        for name, view in self.views(self.matrix[0]).items():
            self.tensors[name].data = view.copy_(self.tensors[name]) if keep else view
        rows = {
            moment: self.views(row)
            for moment, row in zip(moments_of(self._core), self.matrix[1:], strict=True)
        }
        for count, (name, parameter) in zip(self.counts, self._parameters.items(), strict=True):
            state = self._core.state[parameter]
            for key, view in ({moment: row[name] for moment, row in rows.items()} | {"step": count}).items():
                state[key] = view.copy_(state[key]) if keep and key in state else view

    def positions_in(self, whole: "Packed", subnet: ClientSubnet) -> Tensor:
        """For each of this matrix's columns, the one of `whole` that it stands for."""
        numbers = whole.views(torch.arange(whole.size, dtype=torch.int32, device=whole.matrix.device))
        positions = torch.empty(self.size, dtype=torch.int32, device=whole.matrix.device)
        for name, view in self.views(positions).items():
            view.copy_(subnet.cuts[name](numbers[name]) if name in subnet.cuts else numbers[name])
        return positions
