"""Second copies of a network's weights: Ranger's slow weights, and the average for export."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from stoker.run.run import Run

_LOOKAHEAD_STEPS, _LOOKAHEAD_SHARE = 6, 0.5


class _Copies:
    """A copy of some of a network's tensors, for `run.track`."""

    def __init__(self, network: nn.Module, tensors: Mapping[str, Tensor]) -> None:
        self._network = network
        self._copies = {name: tensor.detach().clone() for name, tensor in tensors.items()}

    def state_dict(self) -> dict[str, Tensor]:
        return dict(self._copies)

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        for name, copy in self._copies.items():
            copy.copy_(state[name])

    def copy_to_network(self) -> None:
        self._network.load_state_dict(self._copies, strict=False)

    @torch.no_grad()
    def _move_towards_parameters(self, share: float) -> None:
        for name, parameter in self._network.named_parameters():
            self._copies[name].lerp_(parameter, share)


class Lookahead(_Copies):
    """The slow weights of Zhang et al. 2019, which with RAdam make Ranger."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__(network, dict(network.named_parameters()))

    def after_step(self, number: int) -> None:
        if number % _LOOKAHEAD_STEPS == 0:
            self._move_towards_parameters(_LOOKAHEAD_SHARE)
            self.copy_to_network()


class WeightAverage(_Copies):
    """The mean of the parameters and the float buffers, such as batch norm's, from a step on."""

    def __init__(self, network: nn.Module, run: Run, first_step: int) -> None:
        super().__init__(network, dict(network.named_parameters()) | _float_buffers(network))
        self._run, self._first_step = run, first_step

    def after_step(self, number: int) -> None:
        if number < self._first_step:
            return
        share = 1 / (number - self._first_step + 1)
        self._move_towards_parameters(share)
        if buffers := _float_buffers(self._network):
            # Rank 0's buffers count, as in the model, so that all ranks hold the same mean.
            of_ranks = self._run.gather({name: buffer[None] for name, buffer in buffers.items()})
            for name in buffers:
                mean, buffer = self._copies[name], of_ranks[name][0]
                mean.copy_(torch.where(mean.isfinite(), mean.lerp(buffer, share), buffer))


def _float_buffers(network: nn.Module) -> dict[str, Tensor]:
    """Looked up each time, since a module may assign a new tensor to a buffer."""
    state = network.state_dict()
    names = (name for name, _ in network.named_buffers() if name in state)
    return {name: state[name] for name in names if state[name].is_floating_point()}
