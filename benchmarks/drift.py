"""How far 8-bit optimizers stray from float32 AdamW while they train a small transformer.

Drift is the distance from float32's final weights, over the distance that those travelled. The
text is Python's own standard library, so figures differ a little between Python versions.

Training magnifies any difference, most of all through ReLU's corner. So float32 state is run too,
which differs from torch only in rounding: no optimizer can be expected to drift less.
"""

import argparse
import re
import sysconfig
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.optimizer import import_bitsandbytes
from stoker import AdamW8bit
from stoker.terminal import Progress, format_table, say

VOCABULARY, WIDTH, CONTEXT, BATCH_SIZE = 2048, 64, 32, 8
OTHER_SEEDS = (1, 2)
DRIFT_GOAL = 0.5  # times bitsandbytes'


class Transformer(nn.Module):
    def __init__(self, activation: str) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                WIDTH, 4, 4 * WIDTH, 0, activation, batch_first=True, norm_first=True
            )
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))

    def forward(self, passages: Tensor) -> Tensor:
        """The loss in predicting each next word of [passages, CONTEXT + 1]."""
        x = self.words(passages[:, :-1]) + self.places.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        for layer in self.layers:
            x = layer(x, mask, is_causal=True)
        return F.cross_entropy(self.head(x).flatten(0, 1), passages[:, 1:].flatten())


def read_passages() -> tuple[Tensor, Tensor]:
    """Training and validation passages. Rare words share the number 0."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    words = re.findall(r"\w+|\S", "".join(file.read_text("utf-8") for file in files))
    common = Counter(words).most_common(VOCABULARY - 1)
    numbers = {word: number for number, (word, _) in enumerate(common, start=1)}
    passages = torch.tensor([numbers.get(word, 0) for word in words]).unfold(
        0, CONTEXT + 1, CONTEXT
    )
    passages = passages[torch.randperm(len(passages), generator=torch.Generator().manual_seed(0))]
    return passages[512:], passages[:512]


def train(
    make_optimizer: Callable[..., torch.optim.Optimizer],
    seed: int,
    options: argparse.Namespace,
    passages: tuple[Tensor, Tensor],
) -> tuple[Tensor, float]:
    """How each weight moved, and the final validation loss."""
    (training, validation), steps = passages, options.steps
    torch.manual_seed(seed)
    model = Transformer(options.activation)
    start = nn.utils.parameters_to_vector(model.parameters()).detach()
    optimizer = make_optimizer(model.parameters(), lr=1e-3, weight_decay=0.01)
    with Progress("Training", steps, "steps") as progress:
        for batch in torch.randint(len(training), (steps, BATCH_SIZE)):
            model(training[batch]).backward()
            optimizer.step()
            optimizer.zero_grad()
            progress.advance()
    with torch.no_grad():
        return nn.utils.parameters_to_vector(model.parameters()) - start, model(validation).item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--activation", choices=("gelu", "relu"), default="gelu")
    options, passages = parser.parse_args(), read_passages()
    torch.set_num_threads(1)
    exact, exact_loss = train(torch.optim.AdamW, 0, options, passages)
    rows, drifts = [("", "drift", "validation loss"), ("float32", "", f"{exact_loss:.4f}")], []
    peers = {
        "stoker": AdamW8bit,
        "bitsandbytes": import_bitsandbytes().optim.AdamW8bit,
        "stoker, float32 state": partial(AdamW8bit, state_bits=32),
    }
    for name, make_optimizer in peers.items():
        moved, loss = train(make_optimizer, 0, options, passages)
        drifts.append(((moved - exact).norm() / exact.norm()).item())
        rows.append((name, f"{drifts[-1]:.2%}", f"{loss:.4f}"))
        say(f"{name} drifted {drifts[-1]:.2%}")
    for seed in OTHER_SEEDS:
        _, loss = train(torch.optim.AdamW, seed, options, passages)
        rows.append((f"float32, seed {seed}", "", f"{loss:.4f}"))
    print(format_table(rows, right=(1, 2)))
    print(
        f"\nDrift is {drifts[0] / drifts[1]:.2f} times bitsandbytes' (goal: at most {DRIFT_GOAL})."
    )
    print("Goal: a loss that is nearer to float32's than those of other seeds are.")


if __name__ == "__main__":
    main()
