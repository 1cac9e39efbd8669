"""From a file of proteins to a file of embeddings or predictions."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from stoker.esm.data.labels import Task
from stoker.esm.data.source import ProteinFile
from stoker.esm.model.architecture import find_model
from stoker.esm.model.esm2 import Trunk
from stoker.esm.model.packing import Packed
from stoker.esm.model.predictor import Predictor
from stoker.esm.parts import Parts, open_job, staged
from stoker.esm.train.metrics import values_of
from stoker.esm.writers import Results, write_embeddings, write_table
from stoker.weights import VarBuilder


@dataclass(frozen=True)
class Resources:
    """What decides a job's speed, and its results only by rounding."""

    device: str = "auto"
    bf16: bool = False
    batch_tokens: int | None = None

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.bf16 else torch.float32


def embed(
    proteins: ProteinFile,
    output: Path,
    name: str,
    layer: int,
    per_residue: bool,
    resources: Resources,
) -> None:
    source, architecture = find_model(name)
    layer = architecture.resolve_layer(layer)
    with open_job(output, resources.device) as run:
        run.print(f"Embedding with layer {layer} of {source} on {run.device}")
        trunk = Trunk(
            VarBuilder.open(source, device=run.device, dtype=resources.dtype), architecture
        )

        def rows_of(batch: Packed) -> Iterable[Tensor]:
            hidden = trunk(batch, layer).float()
            return batch.per_residue(hidden) if per_residue else batch.mean(hidden)[:, None]

        parts = Parts(run, proteins, trunk, f"{architecture} {layer} {per_residue}")
        parts.compute(rows_of, resources.batch_tokens, "Embedding")
        if run.rank == 0:
            width = architecture.width
            with staged(run, output) as path:
                write_embeddings(path, proteins, parts.results(), width, per_residue=per_residue)
            rows = proteins.residues if per_residue else proteins.count
            run.print(f"Wrote {rows:,} x {width} embeddings to {output}")


def predict(proteins: ProteinFile, output: Path, folder: Path, resources: Resources) -> None:
    with open_job(output, resources.device) as run:
        predictor = Predictor.load(folder, run.device, resources.dtype)
        task = predictor.usage.task

        def rows_of(batch: Packed) -> Tensor:
            outputs: Tensor = predictor(batch)
            return outputs[:, None]

        parts = Parts(run, proteins, predictor, "predictions")
        parts.compute(rows_of, resources.batch_tokens, "Predicting")
        if run.rank == 0:
            header = ["id", "prediction", *(f"p({name})" for name in task.classes)]
            with staged(run, output) as path:
                write_table(path, header, _predictions(parts.results(), task))
            run.print(f"Wrote the predictions to {output}")


def _predictions(results: Results, task: Task) -> Iterator[Sequence[object]]:
    for protein, rows in results:
        outputs = torch.from_numpy(rows)
        if task.classes:
            probabilities = outputs[0].softmax(dim=0).numpy()
            yield protein.id, task.classes[probabilities.argmax()], *probabilities
        else:
            yield protein.id, values_of(outputs, task).item()
