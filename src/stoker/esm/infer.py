"""Embed or predict for a file of proteins of any size, resumably, on any number of processes.

Results are saved in parts, each named by a hash of its sequences, the model and the settings. So
the same command finds its earlier results, and a different command can't mistake them for its own.
"""

import hashlib
import shutil
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

from stoker.errors import ConfigError
from stoker.esm.data.labels import Task
from stoker.esm.data.protein_file import ProteinFile
from stoker.esm.data.sequences import Protein
from stoker.esm.model.architecture import find_model
from stoker.esm.model.esm2 import Trunk
from stoker.esm.model.packing import Packed, default_batch_tokens, map_in_batches, within_budget
from stoker.esm.model.predictor import Predictor, regression_values
from stoker.esm.writers import Results, Rows, write_embeddings, write_table
from stoker.run.folder import RunFolder
from stoker.run.run import Run
from stoker.terminal import Progress, say
from stoker.weights import VarBuilder
from stoker.writing import atomic_path

_PARTS_VERSION = "0.1.0"
_BATCHES_IN_PART = 4
_SAMPLED_WEIGHTS = 1024  # of each tensor, to tell one model from another


@dataclass(frozen=True)
class Resources:
    """The settings that decide a job's speed. They change its results only by rounding."""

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
    layers: Sequence[int],
    per_residue: bool,
    resources: Resources,
) -> None:
    source, architecture = find_model(name)
    layers = list(dict.fromkeys(map(architecture.resolve_layer, layers)))
    listed = ", ".join(map(str, layers))
    with open_job(output, resources.device) as run:
        run.print(
            f"Embedding with layer{'s' * (len(layers) > 1)} {listed} of {source} on {run.device}"
        )
        trunk = Trunk(
            VarBuilder.open(source, device=run.device, dtype=resources.dtype), architecture
        )

        def rows_of(batch: Packed) -> Iterable[Tensor]:
            hidden = trunk(batch, layers).float()
            return batch.per_residue(hidden) if per_residue else batch.mean(hidden)[:, None]

        parts = Parts(run, proteins, trunk, f"{architecture} {listed} {per_residue}")
        parts.compute(rows_of, resources.batch_tokens, "Embedding")
        if run.rank == 0:
            width = architecture.width
            with staged(run, output) as path:
                write_embeddings(
                    path, proteins, parts.results(), layers, width, per_residue=per_residue
                )
            rows = proteins.residues if per_residue else proteins.count
            each = f"{len(layers)} x " * (len(layers) > 1)
            run.print(f"Wrote {rows:,} x {each}{width} embeddings to {output}")


def predict(proteins: ProteinFile, output: Path, folder: Path, resources: Resources) -> None:
    with open_job(output, resources.device) as run:
        predictor = Predictor.load(folder, run.device, resources.dtype)
        task = predictor.config.task

        def rows_of(batch: Packed) -> Iterable[Tensor]:
            outputs: Tensor = predictor(batch)
            return outputs.split(list(batch.residues)) if task.per_residue else outputs[:, None]

        parts = Parts(run, proteins, predictor, "predictions" + " of residues" * task.per_residue)
        parts.compute(rows_of, resources.batch_tokens, "Predicting")
        if run.rank == 0:
            places = ["position", "residue"] * task.per_residue
            header = ["id", *places, "prediction", *(f"p({name})" for name in task.classes)]
            with staged(run, output) as path:
                write_table(path, header, _predictions(parts.results(), task))
            run.print(f"Wrote the predictions to {output}")


def _predictions(results: Results, task: Task) -> Iterator[Sequence[object]]:
    for protein, rows in results:
        for index, cells in enumerate(_predicted_cells(torch.from_numpy(rows), task)):
            place = (index + 1, protein.sequence[index]) if task.per_residue else ()
            yield protein.id, *place, *cells


def _predicted_cells(outputs: Tensor, task: Task) -> list[Sequence[object]]:
    """For each row, the prediction and then the probability of each class."""
    if task.multi_label:
        rows = outputs.sigmoid().numpy()
        return [(";".join(compress(task.classes, row > 0.5)), *row) for row in rows]
    if task.classes:
        return [(task.classes[row.argmax()], *row) for row in outputs.softmax(dim=1).numpy()]
    return [(value,) for value in regression_values(outputs, task).tolist()]


@contextmanager
def open_job(output: Path, device: str) -> Iterator[Run]:
    """A run in a folder beside `output`. The folder stays only if it holds unfinished work."""
    folder = output.with_name(f"{output.name}.parts")
    marker = folder / ".stoker-parts"  # the lock's file alone won't do: filelock may remove it
    if any(folder.glob("*")) and not (RunFolder(folder).lock_file.exists() or marker.exists()):
        raise ConfigError(
            f"{folder} is needed for the unfinished parts of {output}, but holds other files. "
            "Move it, or choose another output."
        )
    # The ranks synchronise only at the end, which they may reach hours apart.
    run = Run(folder, device=device, timeout=1e6)
    try:
        with run:
            if run.rank == 0:
                marker.touch()
            yield run
        if run.rank == 0:
            shutil.rmtree(folder, ignore_errors=True)
    except BaseException:
        if run.rank == 0 and any(folder.glob("*.npz")):
            say(f"The work so far is in {folder}. Give the same command to resume.")
        elif run.rank == 0:
            shutil.rmtree(folder, ignore_errors=True)
        raise


@contextmanager
def staged(run: Run, output: Path) -> Iterator[Path]:
    """Write `output` in the job's folder first, so that a kill leaves no partial file outside."""
    path = run.dir / f"output{output.suffix}"
    yield path
    with atomic_path(output) as partial:
        shutil.move(path, partial)


class Proteins(Protocol):
    """The input of a job, which can be read again and again."""

    residues: int  # the length of all its sequences
    max_residues: int  # that the model sees at once

    def __iter__(self) -> Iterator[Protein]: ...


class Parts:
    """The saved parts of one job. A change to what is hashed discards users' unfinished work."""

    def __init__(self, run: Run, proteins: Proteins, model: nn.Module, settings: str) -> None:
        self._run, self._proteins = run, proteins
        described = f"{_PARTS_VERSION} {settings} {proteins.max_residues}"
        self._hash = hashlib.sha256(described.encode())
        for tensor in model.state_dict().values():
            sample = tensor.flatten()[:: max(tensor.numel() // _SAMPLED_WEIGHTS, 1)]
            self._hash.update(str(tensor.dtype).encode())  # the values may be equal in two dtypes
            self._hash.update(sample.float().cpu().numpy().tobytes())

    @torch.no_grad()
    def compute(
        self, function: Callable[[Packed], Iterable[Tensor]], batch_tokens: int | None, title: str
    ) -> None:
        """Compute the missing parts. `function` returns the rows of each sequence in a batch."""
        run, proteins = self._run, self._proteins
        # Missing parts are assigned round-robin, so all ranks must use rank 0's list.
        found = run.dir.glob("*.npz") if run.rank == 0 else ()
        earlier = set(run.gather([path.name for path in found if _is_intact(path)]))
        saved = (group for path, group in self._plan() if path.name in earlier) if earlier else ()
        done = sum(len(protein.sequence) for group in saved for protein in group)
        if done:
            run.print(f"Resuming: {done / proteins.residues:.0%} was done before.")
        missing = ((path, group) for path, group in self._plan() if path.name not in earlier)
        show = run.rank == 0
        with Progress(title, proteins.residues, "residues", completed=done, show=show) as progress:
            for index, (path, group) in enumerate(missing):
                sequences = [protein.sequence for protein in group]
                if index % run.world_size == run.rank:
                    rows = map_in_batches(
                        function, sequences, run.device, batch_tokens, proteins.max_residues
                    )
                    _save(path, rows)
                progress.advance(sum(map(len, sequences)))
        run.gather(None)  # a barrier

    def results(self) -> Iterator[tuple[Protein, Rows]]:
        for path, group in self._plan():
            with np.load(path) as part:
                yield from zip(group, np.split(part["rows"], part["ends"][:-1]), strict=True)

    def _plan(self) -> Iterator[tuple[Path, list[Protein]]]:
        """Each part's file and proteins: the same for any batch size, which a resume may shrink."""
        budget = _BATCHES_IN_PART * default_batch_tokens(self._run.device)
        for group in within_budget(self._proteins, lambda each: len(each.sequence) + 2, budget):
            content = self._hash.copy()
            content.update(" ".join(protein.sequence for protein in group).encode())
            yield self._run.dir / f"{content.hexdigest()[:32]}.npz", group


def _save(path: Path, results: list[Tensor]) -> None:
    ends = np.cumsum([len(rows) for rows in results])
    with atomic_path(path) as partial, partial.open("wb") as file:
        np.savez(file, rows=torch.cat(results).float().cpu().numpy(), ends=ends)


def _is_intact(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except (OSError, zipfile.BadZipFile):
        return False
