"""Second copies of a network's weights: Ranger's slow weights, and the average for export."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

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


def look_ahead(slow: ShadowWeights, step: int) -> None:
    """Lookahead (Zhang et al. 2019), which with RAdam makes Ranger. `step` counts from 1."""
    if step % _LOOKAHEAD_STEPS == 0:
        slow.move_towards_network(_LOOKAHEAD_SHARE)
        slow.copy_to_network()
