"""A small language model with tied weights, uneven token counts and a short last step."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from stoker.dtensors import is_dtensor

needs_fsdp = pytest.mark.skipif(torch.__version__ < "2.13", reason="sharded models need torch 2.13")

VOCABULARY, LENGTH, SEQUENCES, BATCH, BATCHES_PER_STEP = 13, 6, 23, 2, 5


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width, bias=False)
        self.up, self.gate = nn.Linear(width, width), nn.Linear(width, 1)  # leaves empty shards

    def forward(self, x):
        x = x + F.scaled_dot_product_attention(*self.qkv(self.norm(x)).chunk(3, -1), is_causal=True)
        return x + self.up(x).tanh() * self.gate(x).sigmoid()


class Transformer(nn.Module):
    def __init__(self, width=10):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.Sequential(Block(width), Block(width))
        self.head = nn.Linear(width, VOCABULARY, bias=False)
        self.embedding.weight = self.head.weight

    def forward(self, tokens):
        return self.head(self.blocks(self.embedding(tokens))).clone()


def shard(model, root=True, **options):
    from torch.distributed.fsdp import fully_shard

    for block in model.blocks:
        fully_shard(block, **options)
    return fully_shard(model, **options) if root else model


def sequences():
    """Tokens, and which of them count. The third batch has none, so its mean loss is NaN."""
    generator = torch.Generator().manual_seed(1)
    tokens = torch.randint(VOCABULARY, (SEQUENCES, LENGTH + 1), generator=generator)
    lengths = torch.randint(1, LENGTH + 1, (SEQUENCES, 1), generator=generator)
    lengths[4:6] = 0
    return tokens, torch.arange(LENGTH) < lengths


def loss_of(model, tokens, counted):
    losses = F.cross_entropy(model(tokens[:, :-1]).mT, tokens[:, 1:], reduction="none")
    return (losses * counted).sum() / counted.sum()


def update(model, optimizer, clip):
    norm = nn.utils.clip_grad_norm_(model.parameters(), clip) if clip else None
    optimizer.step()
    optimizer.zero_grad()
    return norm


def train(run, model, optimizer, steps, clip=0.3, after=lambda number: None):
    data = run.shard(DataLoader(list(zip(*sequences(), strict=True)), BATCH))
    for step in run.steps(data, steps=steps, batches_per_step=BATCHES_PER_STEP):
        for tokens, counted in step:
            run.backward(loss_of(model, tokens, counted), count=counted.sum())
        run.log(norm=update(model, optimizer, clip))
        after(step.number)


def train_plainly(model, optimizer, steps, clip=0.3):
    """The oracle: each step is one batch, in plain PyTorch. Returns the gradients' norms."""
    batches = list(
        zip(*(each.split(BATCH * BATCHES_PER_STEP) for each in sequences()), strict=True)
    )
    norms = []
    for step in range(steps):
        loss_of(model, *batches[step % len(batches)]).backward()
        norms.append(update(model, optimizer, clip))
    return norms


def whole(state):
    return {name: each.full_tensor() if is_dtensor(each) else each for name, each in state.items()}
