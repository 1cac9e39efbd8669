"""Training with the fused GPU step: whether a run does so, the step's self-check, and its use."""

import copy
import math
from contextlib import ExitStack
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer

from stoker.native.gpu import Kernel, has_triton_backend
from stoker.nnue.data.batch import PackedBatch
from stoker.nnue.data.decode import empty_samples
from stoker.nnue.kernels.fused_cpu import LossSettings, with_gradients
from stoker.nnue.kernels.fused_gpu import GpuStep, has_gpu_step
from stoker.nnue.model.network import Network
from stoker.nnue.train.config import NnueConfig, NnueLoss
from stoker.nnue.train.objective import Limits, Objective
from stoker.weights import VarBuilder

_MAX_CHECKED_POSITIONS = 16384
_TOLERANCE = 1e-4  # of a tensor's largest value
_CORNER_MARGIN = 1e-5  # well above the rounding error of a dense layer's output


def takes_gpu_step(config: NnueConfig, device: torch.device) -> bool:
    """On a GPU, this compiles the kernels for the config's network and loss, and checks them."""
    model = config.model
    if model.custom_head or config.data.library or not has_gpu_step(model.architecture):
        return False
    kernel = Kernel("The NNUE step", partial(_self_check, config), fallback="separate layers")
    return has_triton_backend(device) and kernel.runs_on(device)


class GpuObjective(Objective):
    """For packed batches. With AdamW on one process, the kernels also take the optimizer's step.

    Otherwise autograd gives their gradients to the parameters and to DDP.
    """

    def __init__(self, network: Network, config: NnueConfig, world_size: int) -> None:
        super().__init__()
        self.network, self._loss = network, _loss_settings(config.loss)
        self.keeps_gradients = world_size == 1 and config.optim.name == "adamw"
        self._capacity = math.ceil(config.data.batch_size / world_size)

    @cached_property
    def _kernel(self) -> GpuStep:
        """Made in the first step, when the weights are on the device and restored."""
        return _kernel_for(self.network, self._loss, self._capacity)

    def forward(self, batch: PackedBatch) -> Tensor:
        kernel = self._kernel
        kernel.backward(batch)
        if self.keeps_gradients:
            return kernel.loss
        parameters: dict[str, Tensor] = dict(self.network.named_parameters())
        gradients = [kernel.gradients[name] for name in parameters]
        return with_gradients(kernel.loss, list(parameters.values()), gradients)

    def step(self, optimizer: Optimizer, limits: Limits) -> Limits:
        if not self.keeps_gradients:
            return super().step(optimizer, limits)
        self._kernel.update(optimizer, limits)
        return {}


def _loss_settings(loss: NnueLoss) -> LossSettings:
    return LossSettings(loss.power, loss.l1, loss.win_rate)


def _kernel_for(network: Network, loss: LossSettings, capacity: int) -> GpuStep:
    for parameter in network.parameters():
        parameter.data = parameter.data.contiguous()
    return GpuStep(network.architecture, loss, dict(network.named_parameters()), capacity)


def _self_check(config: NnueConfig, device: torch.device) -> None:
    """Steps of the very kernels that the run will launch, against the CPU's and torch's AdamW."""
    random, loss = np.random.default_rng(0), _loss_settings(config.loss)
    size = min(config.data.batch_size, _MAX_CHECKED_POSITIONS)
    reference = _random_network(config, random)
    kernel = _kernel_for(network := copy.deepcopy(reference).to(device), loss, size)
    repeated, other, short = (
        _off_corners(_random_batch(count, random), reference)
        for count in (size, size, size // 3 + 1)
    )
    kernel.backward(repeated)
    first = {name: gradient.clone() for name, gradient in kernel.gradients.items()}
    _check_gradients(kernel, reference, other, loss)
    kernel.backward(repeated)
    if not all(torch.equal(kernel.gradients[name], first[name]) for name in first):
        raise ArithmeticError("two passes over one batch gave different gradients")
    _check_gradients(kernel, reference, short, loss)  # which must read nothing that others left
    _check_updates(kernel, network, reference)


def _check_gradients(
    kernel: GpuStep, reference: Network, batch: PackedBatch, loss: LossSettings
) -> None:
    kernel.backward(batch)
    expected = reference.loss(batch.expanded(), loss.power, l1=loss.l1, win_rate=loss.win_rate)
    _compare("the loss", kernel.loss, expected)
    names, parameters = zip(*reference.named_parameters(), strict=True)
    for name, gradient in zip(names, torch.autograd.grad(expected, parameters), strict=True):
        _compare(f"the gradient of {name}", kernel.gradients[name], gradient)


def _check_updates(kernel: GpuStep, network: Network, reference: Network) -> None:
    """Each setting is large enough to show, and each tensor has limits of its own that it meets."""
    ours, theirs = (
        AdamW(each.parameters(), betas=(0.8, 0.9), eps=0.01, weight_decay=0.5, fused=True)
        for each in (network, reference)
    )
    parameters, limits = dict(reference.named_parameters()), {}
    for name, parameter in parameters.items():
        largest = parameter.detach().abs().max().item()
        limits[name] = (-0.7 * largest, 0.8 * largest)
        kernel.gradients[name].div_(kernel.gradients[name].abs().max() + 1e-30)
    for lr in (0.02, 0.01):
        for name, parameter in parameters.items():
            parameter.grad = kernel.gradients[name].mul_(-0.5).to("cpu", copy=True)
        ours.param_groups[0]["lr"] = theirs.param_groups[0]["lr"] = lr
        kernel.update(ours, limits)
        theirs.step()
        reference.clip_weights(limits)
    for name, found in network.named_parameters():
        _compare(f"the updated {name}", found, parameters[name])
        for key, expected in theirs.state[parameters[name]].items():
            _compare(f"AdamW's {key} of {name}", ours.state[found][key], expected)


@torch.no_grad()
def _compare(what: str, found: Tensor, expected: Tensor) -> None:
    error, largest = (found.cpu() - expected).abs().max(), expected.abs().max()
    if not error <= _TOLERANCE * largest:
        raise ArithmeticError(f"{what} is off by {error:.3g}, in values of up to {largest:.3g}")


def _random_network(config: NnueConfig, random: np.random.Generator) -> Network:
    """Its accumulators are exact in any order of addition, and off the activation's corners.

    In each layer but the last, outputs fall below 0, between 0 and 1, and above 1.
    """
    model, last = config.model, f"layers.{len(config.model.layers)}."
    network = Network(**model.shape(), factoriser=model.factoriser, weights=VarBuilder.zeros())
    for name, parameter in network.named_parameters():
        values = torch.from_numpy(random.integers(-128, 129, parameter.shape, np.int16)) / 1024
        if name.endswith("bias") and not name.startswith(last):
            values = 4 * values + 0.5 + 1 / 2048
        elif name.startswith("layers.") and name.endswith("weight"):
            values *= (4 if name.startswith(last) else 8) / math.sqrt(parameter.shape[1])
        parameter.data = values
    return network


@torch.no_grad()
def _off_corners(batch: PackedBatch, network: Network) -> PackedBatch:
    """Repeats other positions in place of those where a further layer gives almost -1, 0 or 1.

    An activation's derivative jumps there, so a rounding error would change whole gradients.
    """
    architecture, expanded = network.architecture, batch.expanded()
    own = torch.arange(batch.size), architecture.heads(expanded.stm).long()
    is_clear = torch.ones(batch.size, dtype=torch.bool)

    def note(layer: nn.Module, inputs: object, outputs: Tensor) -> None:
        found = outputs.view(batch.size, architecture.output_buckets, -1)[own]
        distances = (found - found.round().clamp(-1, 1)).abs()
        is_clear.logical_and_(distances.amin(dim=1) > _CORNER_MARGIN)

    with ExitStack() as hooks:
        for layer in list(network.layers)[:-1]:
            hooks.enter_context(layer.register_forward_hook(note))
        network(expanded)
    return PackedBatch(batch.samples[np.resize(is_clear.nonzero().numpy(), batch.size)])


def _random_batch(size: int, random: np.random.Generator) -> PackedBatch:
    """Two kings and up to 30 more pieces. The targets are far from any output, most of them low."""
    counts = random.integers(2, 33, (size, 1))
    is_occupied = random.permuted(np.arange(64) < counts, axis=1)
    pieces = random.integers(5, size=(size, 32)) + 8 * random.integers(2, size=(size, 32))
    own_king = random.integers(counts)
    their_king = (own_king + random.integers(1, counts)) % counts
    np.put_along_axis(pieces, np.hstack([own_king, their_king]), np.array([5, 13]), axis=1)
    pieces[np.arange(32) >= counts] = 0
    samples = empty_samples(size)
    as_bytes = samples.view(np.uint8).reshape(size, -1)
    as_bytes[:, :8] = np.packbits(is_occupied, axis=1, bitorder="little")
    as_bytes[:, 8:24] = pieces[:, ::2] + 16 * pieces[:, 1::2]
    targets = 0.02 * random.random(size) + 0.98 * (np.arange(size) % 5 == 4)
    return PackedBatch.of(samples, targets.astype(np.float32))
