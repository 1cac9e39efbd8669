"""The best that counting pieces can do: the loss that a network has to beat."""

import torch
from torch import Tensor
from torch.nn import functional

from stoker.nnue.data.batch import SparseBatch
from stoker.nnue.model.layered import losses


def fit_material(positions: SparseBatch, power: float) -> Tensor:
    """The values of a pawn, knight, bishop, rook, queen and the move, with the least loss."""
    leads, values = _leads(positions), torch.zeros(6, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.LBFGS([values], max_iter=50, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        optimizer.zero_grad()
        mean = losses(leads @ values, positions.target, power).mean()
        # The root keeps the gradient clear of the optimizer's tolerance at any power.
        loss = mean.clamp(min=1e-30) ** (1 / power)
        loss.backward()
        return loss

    optimizer.step(objective)
    return values.detach()


def material_loss(values: Tensor, positions: SparseBatch, power: float) -> float:
    return losses(_leads(positions) @ values, positions.target, power).mean().item()


def _leads(positions: SparseBatch) -> Tensor:
    """[size, 6]: the side to move's lead in each kind of man, and then a 1 for having the move."""
    kinds = (positions.stm >> 6).long() + 1  # padding is 0, its own pawn 1, the other side's 7
    counts = kinds.new_zeros(positions.size, 13).scatter_add_(1, kinds, torch.ones_like(kinds))
    return functional.pad(counts[:, 1:6] - counts[:, 7:12], (0, 1), value=1).double()
