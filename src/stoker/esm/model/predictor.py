"""A trunk with a linear head on its mean embedding, and the two files that store one."""

import json
from pathlib import Path
from typing import Literal, Self

import torch
from torch import Tensor, nn

from stoker.esm.data.labels import Task
from stoker.esm.model.architecture import CONFIG_NAME, Architecture, config_of, read_architecture
from stoker.esm.model.esm2 import Trunk
from stoker.esm.model.packing import Packed
from stoker.esm.model.predictor_config import PredictorConfig, read_predictor_config
from stoker.native.transfer import send
from stoker.run.folder import RunFolder
from stoker.weights import VarBuilder, linear, save_weights
from stoker.writing import write_atomically


class Predictor(nn.Module):
    def __init__(
        self, vb: VarBuilder, head: VarBuilder, architecture: Architecture, config: PredictorConfig
    ) -> None:
        super().__init__()
        self.config = config
        self.esm = Trunk(vb, architecture)
        self.head = linear(head / "head", architecture.width, config.task.outputs)

    @classmethod
    def load(cls, folder: Path, device: torch.device, dtype: torch.dtype) -> Self:
        config = read_predictor_config(folder)
        vb = VarBuilder.open(RunFolder(folder).weights, device=device)
        return cls(vb.to(dtype), vb, read_architecture(folder / CONFIG_NAME), config)

    def save(self, folder: Path) -> None:
        """transformers' EsmModel, and `Esm2.load`, read the trunk from these files too."""
        config = config_of(self.esm.architecture) | {"stoker": self.config.model_dump()}
        write_atomically(folder / CONFIG_NAME, json.dumps(config, indent=2) + "\n")
        save_weights(self, RunFolder(folder).weights)

    def freeze_all_but(self, tune: Literal["head", "all"] | int) -> None:
        self.esm.requires_grad_(tune == "all")
        if isinstance(tune, int):
            self.esm.encoder.layer[-tune:].requires_grad_()
            self.esm.encoder.emb_layer_norm_after.requires_grad_()

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.named_parameters() if weight.requires_grad}

    def embed(self, batch: Packed) -> Tensor:
        batch = batch.to(self.esm.device)
        return batch.mean(self.esm(batch))

    def forward(self, batch: Packed | Tensor) -> Tensor:
        """[sequences, outputs], from sequences or their mean embeddings, on any device."""
        means = send(batch, self.esm.device) if isinstance(batch, Tensor) else self.embed(batch)
        with torch.autocast(means.device.type, enabled=False):  # bfloat16 would cause ties
            outputs: Tensor = self.head(means.float())
        return outputs


def regression_values(outputs: Tensor, task: Task) -> Tensor:
    """A regression's predictions, in the labels' own unit."""
    return outputs[:, 0].double() * task.deviation + task.mean
