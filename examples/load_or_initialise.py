"""One constructor makes a new model, loads a saved one, or puts a new head on a saved trunk."""

import tempfile

import torch
from torch import nn

import stoker
from stoker.weights import Normal, embedding, layer_norm, linear


class Tagger(nn.Module):
    def __init__(self, vb: stoker.VarBuilder, head: str, classes: int) -> None:
        super().__init__()
        self.embed = embedding(vb / "embed", 100, 16, init=Normal(std=0.02))
        self.layers = nn.ModuleList(linear(vb / "layers" / n, 16, 16) for n in range(2))
        self.norm = layer_norm(vb / "norm", 16)
        self.scale = nn.Parameter(vb.get("scale", 16, init=0.1))
        self.heads = nn.ModuleDict({head: linear(vb / "heads" / head, 16, classes)})

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        hidden = self.embed(tokens)
        for layer in self.layers:
            hidden = hidden + self.scale * layer(hidden).relu()
        [head] = self.heads.values()
        return head(self.norm(hidden))


with tempfile.TemporaryDirectory() as folder:
    new = Tagger(stoker.VarBuilder.fresh(seed=1), "words", 100)
    stoker.save_weights(new, folder)

    loaded = Tagger(stoker.VarBuilder.open(folder), "words", 100)
    tokens = torch.arange(10)
    print("same outputs:", torch.allclose(loaded(tokens), new(tokens)))

    saved = stoker.VarBuilder.open(folder)
    tuned = Tagger(saved.otherwise(stoker.VarBuilder.fresh(seed=2)), "tags", 3)
    print("same trunk:", torch.equal(tuned.embed.weight, new.embed.weight))
    print("left behind:", saved.unused())
