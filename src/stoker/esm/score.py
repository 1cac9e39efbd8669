"""Zero-shot effects of substitutions (Meier et al. 2021): log p(mutant) - log p(wild type).

Several substitutions add up, each with the rest of the sequence as in the wild type, which is how
ProteinGym scores them.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from stoker.errors import WeightsError
from stoker.esm.data.mutants import AMINO_ACIDS, Mutant, WildType
from stoker.esm.data.sequences import Protein
from stoker.esm.heat_map import save_heat_map
from stoker.esm.infer import Parts, Resources, open_job, staged
from stoker.esm.model.architecture import CONTEXT, MASK, TOKENS, find_model
from stoker.esm.model.esm2 import Esm2
from stoker.esm.model.packing import Packed
from stoker.esm.train.metrics import spearman
from stoker.esm.writers import Rows, write_table
from stoker.run.run import Run

_MASK_TOKEN = TOKENS[MASK]


class _Passes:
    """What the model reads: the wild type with each position masked in turn, or else as it is."""

    max_residues = CONTEXT

    def __init__(self, sequence: str, masked: Sequence[int] | None) -> None:
        self._sequence, self._masked = sequence, masked
        self.residues = sum(len(protein.sequence) for protein in self)

    def __iter__(self) -> Iterator[Protein]:
        sequence = self._sequence
        if self._masked is None:
            yield Protein("", sequence, 0)
        for position in self._masked or ():
            # In a long protein, the window that has the position nearest to its middle.
            start = max(min(position - CONTEXT // 2, len(sequence) - CONTEXT), 0)
            before, after = sequence[start:position], sequence[position + 1 : start + CONTEXT]
            yield Protein("", before + _MASK_TOKEN + after, 0)


def score(
    wild_type: WildType,
    mutants: Sequence[Mutant],
    output: Path,
    name: str,
    *,
    masked: bool,
    plot: Path | None,
    resources: Resources,
) -> None:
    with open_job(output, resources.device) as run:
        source, _ = find_model(name)
        run.print(f"Scoring with {source} on {run.device}")
        model = Esm2.load(name, device=run.device, dtype=resources.dtype)
        if model.lm_head is None:
            raise WeightsError(
                f"{name} has no lm_head, which scores need and a fine-tuned run doesn't keep. Name "
                "a pretrained model, or use `stoker esm predict`."
            )
        positions = sorted({each.position for m in mutants for each in m.substitutions or ()})
        effects = _effects(run, model, wild_type.sequence, positions if masked else None, resources)
        if run.rank != 0:
            return
        scores = [_sum_effects(effects, mutant) for mutant in mutants]
        cells = ("" if math.isnan(value) else np.float32(value) for value in scores)
        with staged(run, output) as path:
            write_table(
                path, ["mutant", "score"], zip((m.name for m in mutants), cells, strict=True)
            )
        run.print(f"Wrote the scores to {output}")
        if plot:
            save_heat_map(plot, wild_type, effects[:, list(map(TOKENS.index, AMINO_ACIDS))])
            run.print(f"Wrote the heat map to {plot}")
        _print_correlation(scores, [mutant.measured for mutant in mutants])


def _print_correlation(scores: Sequence[float], measurements: Sequence[float]) -> None:
    """Over the mutants that have both."""
    pairs = torch.tensor([scores, measurements], dtype=torch.float64)
    pairs = pairs[:, pairs.isfinite().all(dim=0)]
    if (count := pairs.shape[1]) > 1:
        print(f"Spearman {spearman(*pairs):.4f} with the {count:,} measurements")


def _effects(
    run: Run, model: Esm2, sequence: str, masked: Sequence[int] | None, resources: Resources
) -> Rows:
    """[residues, tokens], on rank 0: the effect of each token at each position that was read."""

    def logits_of(batch: Packed) -> Iterable[Tensor]:
        hidden = model(batch)
        if masked is None:
            return batch.per_residue(model.logits(hidden))
        return model.logits(hidden[batch.tokens == MASK])[:, None]

    parts = Parts(run, _Passes(sequence, masked), model, f"{model.architecture} logits")
    parts.compute(logits_of, resources.batch_tokens, "Scoring")
    logits = np.full((len(sequence), len(TOKENS)), np.nan, np.float32)
    if run.rank == 0 and (found := [rows for _, rows in parts.results()]):
        logits[slice(None) if masked is None else masked] = np.concatenate(found)
    own = logits[np.arange(len(sequence)), list(map(TOKENS.index, sequence))]
    effects: Rows = logits - own[:, None]  # the softmax's denominator cancels
    return effects


def _sum_effects(effects: Rows, mutant: Mutant) -> float:
    if mutant.substitutions is None:
        return math.nan
    return math.fsum(effects[at, TOKENS.index(new)] for at, _, new in mutant.substitutions)
