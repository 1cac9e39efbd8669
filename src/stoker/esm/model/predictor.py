"""A trunk with a linear head on its mean embedding, and the two files that store one."""

import json
from pathlib import Path
from typing import Literal, Self

import torch
from torch import Tensor, nn

from stoker.esm.model.architecture import (
    CONFIG_NAME,
    Architecture,
    config_of,
    read_architecture,
)
from stoker.esm.model.esm2 import Trunk
from stoker.esm.model.packing import Packed
from stoker.esm.model.usage import WEIGHTS_NAME, Usage, read_usage
from stoker.native.transfer import send
from stoker.weights import VarBuilder, linear, save_weights
from stoker.writing import write_atomically


class Predictor(nn.Module):
    def __init__(
        self, vb: VarBuilder, head: VarBuilder, architecture: Architecture, usage: Usage
    ) -> None:
        super().__init__()
        self.usage = usage
        self.esm = Trunk(vb, architecture)
        self.head = linear(head / "head", architecture.width, usage.task.outputs)

    @classmethod
    def load(cls, folder: Path, device: torch.device, dtype: torch.dtype) -> Self:
        usage = read_usage(folder)
        vb = VarBuilder.open(folder / WEIGHTS_NAME, device=device)
        return cls(vb.to(dtype), vb, read_architecture(folder / CONFIG_NAME), usage)

    def save(self, folder: Path) -> None:
        """transformers' EsmModel, and `Esm2.load`, read the trunk from these files too."""
        config = config_of(self.esm.architecture) | {"stoker": self.usage.model_dump()}
        write_atomically(folder / CONFIG_NAME, json.dumps(config, indent=2) + "\n")
        save_weights(self, folder / WEIGHTS_NAME)

    def freeze_all_but(self, tune: Literal["head", "all"] | int) -> None:
        self.esm.requires_grad_(tune == "all")
        if isinstance(tune, int):
            self.esm.encoder.layer[-tune:].requires_grad_()
            self.esm.encoder.emb_layer_norm_after.requires_grad_()

    def trained(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.named_parameters() if weight.requires_grad}

    def embed(self, batch: Packed) -> Tensor:
        batch = batch.to(self.esm.device)
        return batch.mean(self.esm(batch))

    def forward(self, batch: Packed | Tensor) -> Tensor:
        """[sequences, outputs], from sequences or from their mean embeddings, on any device."""
        means = send(batch, self.esm.device) if isinstance(batch, Tensor) else self.embed(batch)
        with torch.autocast(means.device.type, enabled=False):  # bfloat16 would tie predictions
            outputs: Tensor = self.head(means.float())
        return outputs
