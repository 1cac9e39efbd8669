"""A trunk with a linear head on each sequence's mean or on each residue, and its files."""

import json
from pathlib import Path
from typing import Literal, Self

import torch
from torch import Tensor, nn

from stoker.esm.data.labels import Task
from stoker.esm.model.architecture import (
    CONFIG_NAME,
    CONTEXT,
    TOKENS,
    Architecture,
    config_of,
    read_architecture,
)
from stoker.esm.model.esm2 import Trunk
from stoker.esm.model.packing import Packed
from stoker.esm.model.predictor_config import PredictorConfig, read_predictor_config
from stoker.native.transfer import send
from stoker.run.folder import RunFolder
from stoker.weights import VarBuilder, linear, save_weights
from stoker.writing import write_atomically

VOCABULARY_NAME, TOKENIZER_NAME = "vocab.txt", "tokenizer_config.json"


class Predictor(nn.Module):
    """In training the head reads `(embedding - centre) * scale`. `save` folds those into it."""

    centre: Tensor
    scale: Tensor

    def __init__(
        self, vb: VarBuilder, head: VarBuilder, architecture: Architecture, config: PredictorConfig
    ) -> None:
        super().__init__()
        self.config = config
        self.esm = Trunk(vb, architecture)
        self.head = linear(head / "head", architecture.width, config.task.outputs)
        ones = torch.ones(architecture.width, device=self.esm.device)
        self.register_buffer("centre", torch.zeros_like(ones), persistent=False)
        self.register_buffer("scale", ones, persistent=False)

    @classmethod
    def load(cls, folder: Path, device: torch.device, dtype: torch.dtype) -> Self:
        config = read_predictor_config(folder)
        vb = VarBuilder.open(RunFolder(folder).weights, device=device)
        return cls(vb.to(dtype), vb, read_architecture(folder / CONFIG_NAME), config)

    @torch.no_grad()
    def save(self, folder: Path) -> None:
        """transformers reads these files too, as a token classifier with its tokenizer."""
        task = self.config.task
        weight = self.head.weight.cpu().double() * self.scale.cpu()
        bias = self.head.bias.cpu() - weight @ self.centre.cpu().double()
        heads = {
            "head.weight": weight,
            "head.bias": bias,
            "classifier.weight": weight * task.deviation,  # in the labels' own unit
            "classifier.bias": bias * task.deviation + task.mean,
            # transformers' sequence classifier has another kind of head, which it would start at
            # random. A tensor of the wrong shape makes it refuse the run instead.
            "classifier.out_proj.bias": torch.empty(0),
        }
        names = task.classes or ("value",)
        config = config_of(self.esm.architecture) | {
            "architectures": ["EsmForTokenClassification"],
            "id2label": dict(enumerate(names)),
            "label2id": {name: index for index, name in enumerate(names)},
            "stoker": self.config.model_dump(),
        }
        tokenizer = {"tokenizer_class": "EsmTokenizer", "model_max_length": CONTEXT + 2}
        write_atomically(folder / VOCABULARY_NAME, "\n".join(TOKENS))
        write_atomically(folder / TOKENIZER_NAME, json.dumps(tokenizer, indent=2) + "\n")
        write_atomically(folder / CONFIG_NAME, json.dumps(config, indent=2) + "\n")
        tensors = self.state_dict() | {name: tensor.float() for name, tensor in heads.items()}
        save_weights(tensors, RunFolder(folder).weights)

    def freeze_all_but(self, tune: Literal["head", "all"] | int) -> None:
        self.esm.requires_grad_(tune == "all")
        if isinstance(tune, int):
            self.esm.encoder.layer[-tune:].requires_grad_()
            self.esm.encoder.emb_layer_norm_after.requires_grad_()

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.named_parameters() if weight.requires_grad}

    def embed(self, batch: Packed) -> Tensor:
        """[rows, width]. A row is a sequence or, if the task says so, a residue."""
        batch = batch.to(self.esm.device)
        hidden: Tensor = self.esm(batch)
        return hidden[batch.residue_rows] if self.config.task.per_residue else batch.mean(hidden)

    def forward(self, batch: Packed | Tensor) -> Tensor:
        """[rows, outputs], from sequences or their embeddings, on any device."""
        rows = send(batch, self.esm.device) if isinstance(batch, Tensor) else self.embed(batch)
        with torch.autocast(rows.device.type, enabled=False):  # bfloat16 would cause ties
            outputs: Tensor = self.head((rows.float() - self.centre) * self.scale)
        return outputs


def regression_values(outputs: Tensor, task: Task) -> Tensor:
    """A regression's predictions, in the labels' own unit."""
    return outputs[:, 0].double() * task.deviation + task.mean
