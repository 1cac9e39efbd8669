"""Whole NNUE training against `embedding_bag`, and the sparse layer alone with many inputs.

Every contestant gets the same loader, batches, starting weights and fused AdamW.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from importlib.resources import files

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag, pad

from benchmarks.timing import median_seconds
from stoker.nnue import BatchLoader, Network, SparseBatch, SparseLinear
from stoker.terminal import format_count

Row = tuple[str, str, str]  # what was measured, the figure, and its goal

GAMES = str(files("stoker.nnue") / "configs" / "demo.vf")
EAGER, COMPILED = "eager embedding_bag", "compiled embedding_bag"


class BagLayer(nn.Module):
    """A SparseLinear with SCReLU, as it is usually written. Its last row stands for padding."""

    def __init__(self, like: SparseLinear) -> None:
        super().__init__()
        self.weight = nn.Parameter(pad(like.weight.detach(), (0, 0, 0, 1)))
        self.bias = copy.deepcopy(like.bias)

    def forward(self, indices: Tensor) -> Tensor:
        padding = len(self.weight) - 1
        rows = torch.where(indices < 0, padding, indices.int())
        sums = embedding_bag(rows, self.weight, mode="sum", padding_idx=padding)
        return (sums + self.bias).clamp(0, 1).square()


class BagNetwork(nn.Module):
    def __init__(self, like: Network) -> None:
        super().__init__()
        self.input, self.output = BagLayer(like.input), copy.deepcopy(like.layers[0])

    def loss(self, batch: SparseBatch) -> Tensor:
        sides = self.input(torch.stack([batch.stm, batch.nstm], dim=1).flatten(0, 1))
        output = self.output(sides.view(len(batch.target), -1)).squeeze(1)
        return (output.sigmoid() - batch.target).square().mean()


def training(device: torch.device) -> Iterator[Row]:
    on_card = device.type == "cuda"
    size, steps = (16384, 50) if on_card else (64, 2)
    for hidden in (256, 1024) if on_card else (16,):
        seconds = _time_training(Network(hidden).to(device), size, steps)
        ours = seconds.pop("stoker")
        yield (
            f"NNUE training, hidden {hidden}",
            f"{format_count(size * steps / ours)} positions/s",
            "",
        )
        for peer, goal in ((EAGER, "at least 5x"), (COMPILED, "")):
            yield f"  against {peer}", f"{seconds[peer] / ours:.2f}x as fast", goal
    seconds = _time_layer(SparseLinear(45_056, hidden, activation="screlu").to(device), 2 * size)
    yield f"SparseLinear(45056, {hidden})", f"{1e3 * seconds['stoker']:.3g} ms, both passes", ""
    yield f"  against {EAGER}", f"{seconds[EAGER] / seconds['stoker']:.2f}x as fast", ""


def _time_training(network: Network, size: int, steps: int) -> dict[str, float]:
    device, losses = network.input.weight.device, {}

    def contestant(name: str, model: Network | BagNetwork) -> Callable[[], None]:
        loader = loaders.enter_context(BatchLoader(GAMES, size, device=device))
        optimizer, loss_of = torch.optim.AdamW(model.parameters(), fused=True), model.loss
        if name == COMPILED:  # a rehearsal need not wait for a C++ compiler
            backend = "inductor" if device.type == "cuda" else "aot_eager"
            loss_of = torch.compile(loss_of, backend=backend, dynamic=False)

        def train() -> None:
            for _ in range(steps):
                while (batch := loader.next_batch()[1]).size < size:  # it would need compiling
                    pass
                (loss := loss_of(batch)).backward()
                optimizer.step()
                optimizer.zero_grad()
            losses.setdefault(name, []).append(loss.item())  # waits for the device

        return train

    models = {"stoker": network, EAGER: BagNetwork(network), COMPILED: BagNetwork(network)}
    with ExitStack() as loaders:
        seconds = median_seconds({name: contestant(name, model) for name, model in models.items()})
    for peer in (EAGER, COMPILED):
        torch.testing.assert_close(losses["stoker"][0], losses[peer][0], rtol=0.02, atol=0)
    return seconds


def _time_layer(layer: SparseLinear, size: int) -> dict[str, float]:
    indices = torch.randint(layer.in_features, (size, 32), device=layer.weight.device)

    def contestant(module: nn.Module) -> Callable[[], float]:
        return lambda: torch.autograd.grad(module(indices).sum(), module.weight)[0][0, 0].item()

    return median_seconds({"stoker": contestant(layer), EAGER: contestant(BagLayer(layer))}, 9)
