"""Inference over a file of any size, on any number of processes, that a kill doesn't undo.

Results are kept in parts, each named by a hash of its sequences, the model and the settings. So
the same command finds its earlier work, and another command can't mistake that for its own.
"""

import hashlib
import shutil
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from stoker import __version__
from stoker.errors import ConfigError
from stoker.esm.data.sequences import Protein
from stoker.esm.data.source import ProteinFile
from stoker.esm.model.packing import Packed, default_batch_tokens, map_in_batches, within_budget
from stoker.esm.writers import Rows
from stoker.run.run import Run
from stoker.terminal import Progress, say
from stoker.writing import atomic_path

_BATCHES_IN_PART = 4
_SAMPLED_WEIGHTS = 1024  # of each tensor, to tell one model from another


@contextmanager
def open_job(output: Path, device: str) -> Iterator[Run]:
    """A run in a folder beside `output`. The folder stays only if it holds unfinished work."""
    folder = output.with_name(f"{output.name}.parts")
    if folder.exists() and not (folder / ".lock").exists() and any(folder.glob("*")):
        raise ConfigError(f"{folder} is in the way of the work on {output}. Move it.")
    # The ranks meet only at the end, which they may reach hours apart.
    run = Run(folder, device=device, timeout=1e6)
    try:
        with run:
            yield run
        if run.rank == 0:
            shutil.rmtree(folder, ignore_errors=True)
    except BaseException:
        if run.rank == 0 and any(folder.glob("*.npz")):
            say(f"The work so far is in {folder}. Give the same command to carry on.")
        elif run.rank == 0:
            shutil.rmtree(folder, ignore_errors=True)
        raise


@contextmanager
def staged(run: Run, output: Path) -> Iterator[Path]:
    """Where to write `output` first, so that a kill leaves no half of it outside the job."""
    path = run.dir / f"output{output.suffix}"
    yield path
    with atomic_path(output) as partial:
        shutil.move(path, partial)


class _Part(NamedTuple):
    path: Path
    proteins: list[Protein]


class Parts:
    def __init__(self, run: Run, proteins: ProteinFile, model: nn.Module, settings: str) -> None:
        self._run, self._proteins = run, proteins
        self._hash = hashlib.sha256(f"{__version__} {settings} {proteins.max_residues}".encode())
        for tensor in model.state_dict().values():
            sample = tensor.flatten()[:: max(tensor.numel() // _SAMPLED_WEIGHTS, 1)]
            self._hash.update(str(tensor.dtype).encode())  # weights may be the same in both
            self._hash.update(sample.float().cpu().numpy().tobytes())

    @torch.no_grad()
    def compute(
        self, function: Callable[[Packed], Iterable[Tensor]], batch_tokens: int | None, title: str
    ) -> None:
        """Make the parts that are missing. `function` gives each sequence of a batch its rows."""
        run, proteins = self._run, self._proteins
        # Ranks take turns at the missing parts, so one list must serve them all.
        found = run.dir.glob("*.npz") if run.rank == 0 else ()
        earlier = set(run.gather([path.name for path in found if _is_whole(path)]))
        done = self._residues_in(earlier)
        if done:
            run.print(f"Resuming: {done / proteins.residues:.0%} was done before.")
        missing = (part for part in self._plan() if part.path.name not in earlier)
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
        run.gather(None)  # waits for the others

    def results(self) -> Iterator[tuple[Protein, Rows]]:
        for path, group in self._plan():
            with np.load(path) as part:
                yield from zip(group, np.split(part["rows"], part["ends"][:-1]), strict=True)

    def _plan(self) -> Iterator[_Part]:
        """It doesn't depend on the batch size, which may have to shrink for a resume."""
        budget = _BATCHES_IN_PART * default_batch_tokens(self._run.device)
        for group in within_budget(self._proteins, lambda each: len(each.sequence) + 2, budget):
            content = self._hash.copy()
            content.update(" ".join(protein.sequence for protein in group).encode())
            yield _Part(self._run.dir / f"{content.hexdigest()[:32]}.npz", group)

    def _residues_in(self, names: set[str]) -> int:
        parts = (part for part in self._plan() if part.path.name in names) if names else ()
        return sum(len(protein.sequence) for part in parts for protein in part.proteins)


def _save(path: Path, results: list[Tensor]) -> None:
    ends = np.cumsum([len(rows) for rows in results])
    with atomic_path(path) as partial, partial.open("wb") as file:
        np.savez(file, rows=torch.cat(results).float().cpu().numpy(), ends=ends)


def _is_whole(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except (OSError, zipfile.BadZipFile):
        return False
