"""`stoker train` against loops with `embedding_bag`, and the sparse layer alone with many inputs.

`stoker train` is the whole command, with its clipping, logs, validation and checkpoints, on more
games than its shuffle buffer holds. The peers are bare loops with the same data and fused AdamW.
"""

import copy
import json
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from importlib.resources import files
from pathlib import Path
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag, pad

from benchmarks.timing import median_seconds
from stoker.cli import main as stoker
from stoker.nnue import BatchLoader, Network, SparseBatch, SparseLinear
from stoker.terminal import format_count

Row = tuple[str, str, str]  # what was measured, the figure, and its goal

GAMES = files("stoker.nnue") / "configs" / "demo.vf"
COPIES = 16  # of the games, to fill several shuffle buffers
LAYERS = ["model.layers=[16, 32]", "model.output_buckets=8", "model.pairwise=true"]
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
    size, steps = (16384, 2000) if on_card else (64, 40)
    with tempfile.TemporaryDirectory() as folder:
        games = Path(folder, "games.vf")
        games.write_bytes(GAMES.read_bytes() * (COPIES if on_card else 1))
        for hidden in (256, 1024) if on_card else (16,):
            settings = [f"model.hidden={hidden}", f"data.batch_size={size}", f"train.steps={steps}"]
            (ours, loss), (unfused, unfused_loss) = (
                _time_command(games, [*settings, f"run.device={device}"], fused=fused)
                for fused in (True, False)
            )
            torch.testing.assert_close(loss, unfused_loss, rtol=0.02, atol=0)
            yield f"stoker train, hidden {hidden}", f"{format_count(ours)} positions/s", ""
            yield "  against its separate layers", f"{ours / unfused:.2f}x as fast", "at least 1x"
            peers = _time_peers(games, Network(hidden).to(device), size, steps // 40)
            for peer, goal in ((EAGER, "at least 5x"), (COMPILED, "")):
                yield f"  against {peer}", f"{ours / peers[peer]:.2f}x as fast", goal
        (ours, _), (unfused, _) = (
            _time_command(games, [*LAYERS, *settings, f"run.device={device}"], fused=fused)
            for fused in (True, False)
        )
        yield "  with output buckets and further layers", f"{format_count(ours)} positions/s", ""
        yield "    against its separate layers", f"{ours / unfused:.2f}x as fast", "at least 1x"
    seconds = _time_layer(SparseLinear(45_056, hidden, activation="screlu").to(device), 2 * size)
    yield f"SparseLinear(45056, {hidden})", f"{1e3 * seconds['stoker']:.3g} ms, both passes", ""
    yield f"  against {EAGER}", f"{seconds[EAGER] / seconds['stoker']:.2f}x as fast", ""


def _time_command(games: Path, settings: list[str], *, fused: bool) -> tuple[float, float]:
    """Positions a second from the first logged loss to the last, and the last validation loss."""
    unfused = patch("stoker.nnue.train.recipe.takes_gpu_step", return_value=False)
    with (
        tempfile.TemporaryDirectory() as folder,
        nullcontext() if fused else unfused,
    ):
        fixed = [f"run.dir={folder}/run", f"data.train={games}", "optim.lr=1e-3"]
        stoker(["train", "nnue-demo", *fixed, *settings], standalone_mode=False)
        lines = Path(folder, "run", "metrics.jsonl").read_text("utf-8").splitlines()
    rows = [json.loads(line) for line in lines]
    first, *_, last = (row for row in rows if "loss" in row)  # for each, the host has waited
    speed = (last["samples"] - first["samples"]) / (last["seconds"] - first["seconds"])
    return speed, rows[-1]["val_loss"]


def _time_peers(games: Path, network: Network, size: int, steps: int) -> dict[str, float]:
    """Positions a second."""
    device = network.input.weight.device

    def contestant(name: str) -> Callable[[], float]:
        loader = BatchLoader(games, size, device=device)
        model, (_, sample) = BagNetwork(network), loaders.enter_context(loader).next_batch()
        optimizer, loss_of = torch.optim.AdamW(model.parameters(), fused=True), model.loss
        if name == COMPILED:  # a rehearsal need not wait for a C++ compiler
            backend = "inductor" if device.type == "cuda" else "aot_eager"
            loss_of = torch.compile(loss_of, backend=backend, dynamic=False)
        torch.testing.assert_close(loss_of(sample), network.loss(sample))

        def train() -> float:
            for _ in range(steps):
                while (batch := loader.next_batch()[1]).size < size:  # it would need compiling
                    pass
                (loss := loss_of(batch)).backward()
                optimizer.step()
                optimizer.zero_grad()
            return loss.item()  # waits for the device

        return train

    with ExitStack() as loaders:
        seconds = median_seconds({name: contestant(name) for name in (EAGER, COMPILED)})
    return {name: size * steps / each for name, each in seconds.items()}


def _time_layer(layer: SparseLinear, size: int) -> dict[str, float]:
    indices = torch.randint(layer.in_features, (size, 32), device=layer.weight.device)

    def contestant(module: nn.Module) -> Callable[[], float]:
        return lambda: torch.autograd.grad(module(indices).sum(), module.weight)[0][0, 0].item()

    return median_seconds({"stoker": contestant(layer), EAGER: contestant(BagLayer(layer))}, 9)
