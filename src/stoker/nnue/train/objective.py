"""`Objective`: what the training loop needs of each way to compute a step."""

from torch import Tensor, nn
from torch.optim import Optimizer

from stoker.nnue.data.batch import SparseBatch
from stoker.nnue.model.network import Network
from stoker.nnue.train.config import NnueLoss

Limits = dict[str, tuple[float, float]]  # each parameter's lowest and highest weight


class Objective(nn.Module):
    """Called with a batch, it gives the loss. It is a module, since DDP follows only `forward`."""

    # Whether that call leaves all gradients in a kernel, summed over the ranks, for `step` to
    # apply. If not, the loss needs a backward pass.
    keeps_gradients = False

    def positions_on_all_ranks(self, own: int) -> int:
        """Of the last batch, if the objective keeps its gradients."""
        return own

    def step(self, optimizer: Optimizer, limits: Limits) -> Limits:
        """Apply the gradients and clear them. Returns the limits that are still to be applied."""
        optimizer.step()
        optimizer.zero_grad()
        return limits


class FloatObjective(Objective):
    """`Network.loss`, on any device."""

    def __init__(self, network: Network, loss: NnueLoss) -> None:
        super().__init__()
        self.network, self._loss = network, loss

    def forward(self, batch: SparseBatch) -> Tensor:
        loss = self._loss
        return self.network.loss(batch, loss.power, l1=loss.l1, win_rate=loss.win_rate)
