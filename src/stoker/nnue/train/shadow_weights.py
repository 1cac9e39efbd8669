"""Second copies of a network's weights: Ranger's slow weights, and the average for export."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from stoker.run.run import Run

_LOOKAHEAD_STEPS, _LOOKAHEAD_SHARE = 6, 0.5


class ShadowWeights:
    """A copy of the parameters, for `run.track`. Its updates depend only on the step's number."""

    def __init__(self, network: nn.Module) -> None:
        self._pairs = {
            name: (parameter, parameter.detach().clone())
            for name, parameter in network.named_parameters()
        }

    def state_dict(self) -> dict[str, Tensor]:
        return {name: copy for name, (_, copy) in self._pairs.items()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        for name, (_, copy) in self._pairs.items():
            copy.copy_(state[name])

    @torch.no_grad()
    def move_towards_network(self, share: float) -> None:
        for parameter, copy in self._pairs.values():
            copy.lerp_(parameter, share)

    @torch.no_grad()
    def copy_to_network(self) -> None:
        for parameter, copy in self._pairs.values():
            parameter.copy_(copy)


class AveragedBuffers:
    """The mean of a network's float buffers, such as a custom head's statistics of batch norm."""

    def __init__(self, network: nn.Module) -> None:
        self._network = network
        self._means = {name: buffer.clone() for name, buffer in self._buffers().items()}

    def __len__(self) -> int:
        return len(self._means)

    def state_dict(self) -> dict[str, Tensor]:
        return dict(self._means)

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        for name, mean in self._means.items():
            mean.copy_(state[name])

    def move_towards_network(self, share: float, run: Run) -> None:
        """Rank 0's buffers count, as in the model, so that all ranks hold the same mean."""
        of_ranks = run.gather({name: buffer[None] for name, buffer in self._buffers().items()})
        for name, mean in self._means.items():
            buffer = of_ranks[name][0]
            mean.copy_(torch.where(mean.isfinite(), mean.lerp(buffer, share), buffer))

    def copy_to_network(self) -> None:
        self._network.load_state_dict(self._means, strict=False)

    def _buffers(self) -> dict[str, Tensor]:
        """Looked up each time, since a module may assign a new tensor to a buffer."""
        state = self._network.state_dict()
        names = (name for name, _ in self._network.named_buffers() if name in state)
        return {name: state[name] for name in names if state[name].is_floating_point()}


def look_ahead(slow: ShadowWeights, step: int) -> None:
    """Lookahead (Zhang et al. 2019), which with RAdam makes Ranger. `step` counts from 1."""
    if step % _LOOKAHEAD_STEPS == 0:
        slow.move_towards_network(_LOOKAHEAD_SHARE)
        slow.copy_to_network()
