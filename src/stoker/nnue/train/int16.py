"""Training in int16: whether a run does so, and a step that keeps the tables in the kernel."""

from collections.abc import Mapping
from math import inf

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from stoker.errors import ConfigError
from stoker.native import is_available
from stoker.nnue.data.batch import SparseBatch
from stoker.nnue.kernels.fused_cpu import LossSettings, with_gradients
from stoker.nnue.kernels.int16_cpu import Int16Step, TableState, why_not_int16
from stoker.nnue.kernels.sparse_cpu import contiguous
from stoker.nnue.model.network import Network
from stoker.nnue.train.config import NnueConfig, NnueLoss
from stoker.terminal import format_bytes

MAX_WORKSPACE_BYTES = 4 << 30  # under `auto`
_MOMENTS = ("exp_avg", "exp_avg_sq")
_TRANSFORMER = ("input.", "factoriser", "features.")

Limits = Mapping[str, tuple[float, float]]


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
        if name.startswith(_TRANSFORMER) and name != "factoriser"
    }


class Int16Objective(nn.Module):
    """The loss, for `run.wrap`, with the feature transformer's gradient left in the kernel.

    Its parameters are the network's others, which autograd, DDP and the optimizer treat as usual.
    The ranks add up the integer gradients of the rows that they used, and `step` applies them.
    """

    def __init__(self, network: Network, loss: NnueLoss, *, across_ranks: bool) -> None:
        super().__init__()
        self._inputs_of, self._across_ranks = network._int16_inputs, across_ranks
        self._settings = LossSettings(loss.power, loss.l1, loss.win_rate)
        self._kernel = Int16Step(network.architecture, network.int16_factor or 0)
        self._tables, self._is_packed = network._tables(), False
        self.others = nn.ParameterList(
            each for name, each in network.named_parameters() if not name.startswith(_TRANSFORMER)
        )

    def forward(self, batch: SparseBatch) -> Tensor:
        kernel, inputs = self._kernel, self._inputs_of(batch)
        if inputs is None:
            raise ConfigError(
                "The network can't be trained in int16, since one of its layers is hooked or "
                "replaced. Set model.arithmetic to float32."
            )
        if not self._is_packed:
            for table in self._tables.values():
                table.data = contiguous(table.data)  # so that `update` changes it, and not a copy
            kernel.pack(inputs.tables)
        _, loss = kernel.forward(inputs, batch, self._settings, training=True)
        kernel.backward(across_ranks=self._across_ranks)
        (bias, *others), (of_bias, *of_others) = inputs.beside_tables, kernel.other_gradients()
        bias.grad = of_bias
        return with_gradients(loss, others, of_others)

    def step(self, optimizer: Optimizer, limits: Limits) -> Limits:
        """Call this before `optimizer.step`. Returns the limits that are still to be applied.

        AdamW and the clip take one pass over the tables, which also rounds them for the next step.
        So nothing else may change them. Another optimizer is given their gradients.
        """
        self._is_packed = type(optimizer) is torch.optim.AdamW
        if not self._is_packed:
            gradients = self._kernel.table_gradients()
            for table, gradient in zip(self._tables.values(), gradients, strict=True):
                table.grad = gradient
            return limits
        states = {}
        for name, table in self._tables.items():
            if not (state := optimizer.state[table]):
                state["step"] = torch.zeros((), dtype=torch.float32)
                state |= {moment: torch.zeros_like(table) for moment in _MOMENTS}
            state["step"] += 1
            for moment in _MOMENTS:
                state[moment] = contiguous(state[moment])
            table_limits = limits.get(name, (-inf, inf))
            states[name] = TableState(state["exp_avg"], state["exp_avg_sq"], table_limits)
        self._kernel.update(states, optimizer.param_groups[0], int(state["step"]))
        return {name: limits[name] for name in limits if name not in states}
