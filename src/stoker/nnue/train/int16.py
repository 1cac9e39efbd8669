"""Training in int16: whether a run does so, and a step that keeps the tables in the kernel."""

from math import inf

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.optim import Optimizer

from stoker.errors import ConfigError
from stoker.native import is_available
from stoker.nnue.data.batch import SparseBatch
from stoker.nnue.kernels.fused_cpu import LossSettings, with_gradients
from stoker.nnue.kernels.int16_cpu import Int16Step, why_not_int16
from stoker.nnue.kernels.sparse_cpu import contiguous
from stoker.nnue.model.network import Network
from stoker.nnue.train.config import NnueConfig, NnueLoss
from stoker.nnue.train.objective import Limits, Objective
from stoker.terminal import format_bytes

MAX_WORKSPACE_BYTES = 4 << 30  # under `auto`
_MOMENTS = ("exp_avg", "exp_avg_sq")


def int16_factor(config: NnueConfig, device: torch.device, *, was_float: bool) -> int | None:
    """The integer for 1.0 if the run trains in int16. `was_float` is for a run that is resumed."""
    arithmetic = config.model.arithmetic
    if arithmetic == "float32" or (arithmetic == "auto" and was_float):
        return None
    reason = _why_not(config, device)
    if reason and arithmetic == "int16":
        raise ConfigError(f"model.arithmetic is int16, but {reason}. Use auto or float32.")
    return None if reason else int(_factors(config).pop())


def _why_not(config: NnueConfig, device: torch.device) -> str | None:
    model = config.model
    if device.type != "cpu":
        return f"that is for the CPU, and the device is {device}"
    if reason := why_not_int16(model.architecture, has_custom_head=bool(model.custom_head)):
        return reason
    if not is_available():
        return "stoker was installed without its C library"
    factor, *others = sorted(_factors(config))
    if others or not (factor.is_integer() and factor < 1 << 15):
        found = ", ".join(f"{each:g}" for each in (factor, *others))
        return f"the feature transformer needs one whole factor in the layout, which has {found}"
    needed = Int16Step(model.architecture, int(factor)).workspace_bytes(config.data.batch_size)
    if model.arithmetic == "auto" and needed > MAX_WORKSPACE_BYTES:
        return f"a batch would take {format_bytes(needed)}"
    return None


def _factors(config: NnueConfig) -> set[float]:
    """An engine that is given floats rounds them itself, presumably by `export.qa`."""
    return {
        float(entry.factor if entry.is_integer else config.export.qa)
        for name, entry in config.layout.saved.items()
        if name.startswith(("input.", "features."))
    }


class Int16Objective(Objective):
    """The gradients stay in the kernel until `step` applies them.

    The ranks add them up there too: of the tables, only the integers of the rows that were used.
    Just the PSQT, this module's only parameter, is left to autograd and DDP.
    """

    def __init__(self, network: Network, loss: NnueLoss, *, across_ranks: bool) -> None:
        super().__init__()
        self.psqt = network.psqt if network.architecture.psqt else None
        self.keeps_gradients = self.psqt is None
        self._weights_of, self._inputs_of = network._int16_weights, network._int16_inputs
        self._settings = LossSettings(loss.power, loss.l1, loss.win_rate)
        self._kernel = Int16Step(network.architecture, network.int16_factor or 0)
        self._across_ranks = across_ranks
        self._weights: dict[str, Tensor] = {}
        self._kernel_updates = False  # the weights, which it then keeps packed
        self._step_counts: list[NDArray[np.float32]] = []  # views of those in AdamW's state

    def forward(self, batch: SparseBatch) -> Tensor:
        kernel, inputs = self._kernel, self._inputs_of(batch)
        if not self._kernel_updates:
            self._bind(batch)
            kernel.pack()
        _, value = kernel.forward(batch, inputs, self._settings, training=True)
        kernel.backward(across_ranks=self._across_ranks)
        loss = torch.tensor(value, dtype=torch.float32)
        if inputs.added_outputs is None:
            return loss
        return with_gradients(
            loss, [inputs.added_outputs], [kernel.of_outputs / max(batch.size, 1)]
        )

    def positions_on_all_ranks(self, own: int) -> int:
        return self._kernel.positions

    def step(self, optimizer: Optimizer, limits: Limits) -> Limits:
        """AdamW and the clip take one pass over the tables, and round them for the next step.

        So nothing else may change them. Any other optimizer is given the gradients.
        """
        if type(optimizer) is torch.optim.AdamW:
            self._update(optimizer, limits)
            limits = {name: limits[name] for name in limits if name not in self._weights}
        else:
            for name, gradient in self._kernel.gradients().items():
                self._weights[name].grad = gradient
        is_done = self.keeps_gradients and self._kernel_updates
        return limits if is_done else super().step(optimizer, limits)

    def _bind(self, batch: SparseBatch) -> None:
        if (weights := self._weights_of(batch)) is None:
            raise ConfigError(
                "The network can't be trained in int16, since one of its layers is hooked or "
                "replaced. Set model.arithmetic to float32."
            )
        for weight in weights.values():
            weight.data = contiguous(weight.data)  # so that `update` changes it, and not a copy
        self._weights = weights
        self._kernel.bind(weights)

    def _update(self, optimizer: Optimizer, limits: Limits) -> None:
        if not self._kernel_updates:
            self._bind_optimizer(optimizer, limits)
            self._kernel_updates = True
        for count in self._step_counts:
            count += 1
        self._kernel.update(optimizer.param_groups[0], int(self._step_counts[0]))

    def _bind_optimizer(self, optimizer: Optimizer, limits: Limits) -> None:
        """The optimizer holds the state, as if it took the steps itself."""
        for name, weight in self._weights.items():
            if not (state := optimizer.state[weight]):
                state["step"] = torch.zeros((), dtype=torch.float32)
                state |= {moment: torch.zeros_like(weight) for moment in _MOMENTS}
            state |= {moment: contiguous(state[moment]) for moment in _MOMENTS}
            moments = [state[moment] for moment in _MOMENTS]
            self._kernel.bind_optimizer(name, moments, limits.get(name, (-inf, inf)))
            self._step_counts.append(state["step"].numpy())
