"""Ridge regression on more rows than are worth holding at once."""

from collections.abc import Callable

import torch
from torch import Tensor

from hyperprune.accelerators import double

_RIDGES = (1e-3, 1e-2, 1e-1, 1.0)
_ENTRIES = 2**22  # of the rows that are read together
Rows = Callable[[slice], Tensor]


def chunks(start: int, stop: int, columns: int) -> list[slice]:
    step = max(1, _ENTRIES // columns)
    return [slice(first, min(first + step, stop)) for first in range(start, stop, step)]


def ridge_fit(rows: Rows, residual: Tensor) -> Tensor:
    """W that brings rows·W near `residual`. The last eighth of the rows chooses the ridge, or zeros."""
    count, columns = len(residual), rows(slice(1)).shape[1]
    edge = count - count // 8
    if edge < columns:  # the dual form has the smaller matrix
        x = rows(slice(edge))
        weights = _solutions(double(x @ x.T), double(residual[:edge]), columns)
        candidates = [x.T @ each.to(x.dtype).to(x.device) for each in weights]
    else:
        gram, moment = residual.new_zeros(columns, columns), residual.new_zeros(columns, residual.shape[1])
        for chunk in chunks(0, edge, columns):
            x = rows(chunk)
            gram.addmm_(x.T, x), moment.addmm_(x.T, residual[chunk])
        gram = double(gram)
        candidates = [
            each.to(moment.dtype).to(moment.device) for each in _solutions(gram, double(moment), columns)
        ]
    x, held_out = rows(slice(edge, count)), residual[edge:]
    nothing = residual.new_zeros(columns, residual.shape[1])
    return min([nothing, *candidates], key=lambda change: float((x @ change - held_out).square().sum()))


def _solutions(gram: Tensor, right: Tensor, columns: int) -> list[Tensor]:
    diagonal, solutions = gram.diagonal().clone(), []
    factor, failed = torch.empty_like(gram).T, torch.empty((), dtype=torch.int32, device=gram.device)
    for ridge in _RIDGES:
        gram.diagonal().copy_(diagonal + ridge * diagonal.sum() / columns)
        torch.linalg.cholesky_ex(gram, out=(factor, failed))
        if not failed:
            half = torch.linalg.solve_triangular(factor, right, upper=False)
            solutions.append(torch.linalg.solve_triangular(factor.T, half, upper=True))
    return solutions
