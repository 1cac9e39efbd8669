"""Tokenise sequences and pack them end to end, without padding. Long ones become windows."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple, Self, TypeVar

import torch
from torch import Tensor

from stoker.errors import DataError
from stoker.esm.model.architecture import CLS, CONTEXT, EOS, MASK, TOKENS
from stoker.native.transfer import send

T = TypeVar("T")

_IDS = {token.upper(): index for index, token in enumerate(TOKENS)}
_TOKEN = re.compile(r"<\w+>|\S")


def encode(sequence: str) -> list[int]:
    """Token ids, without cls or eos. Letter case is ignored, and `<mask>` is one token."""
    tokens = _TOKEN.findall(sequence.upper())
    if not tokens:
        raise DataError("Expected a protein sequence, found an empty one.")
    try:
        return [_IDS[token] for token in tokens]
    except KeyError as error:
        [token] = error.args
        raise DataError(
            f"Residue {tokens.index(token) + 1} of {sequence[:20]!r}: expected an amino acid or "
            f"<mask>, found {token!r}. Write X for a residue that is not known."
        ) from None


class Window(NamedTuple):
    """The residues that the model sees at once, and those of them whose results are kept."""

    seen: range
    kept: range


def windows(length: int, size: int) -> list[Window]:
    """The fewest evenly spaced windows that overlap by a quarter or more.

    Each residue is kept from the window in which it lies furthest from the edge.
    """
    if length <= size:
        return [Window(range(length), range(length))]
    gaps = math.ceil((length - size) / (size - size // 4))
    starts = [(length - size) * index // gaps for index in range(gaps + 1)]
    borders = [0, *((left + size + right) // 2 for left, right in pairwise(starts)), length]
    return [
        Window(range(start, start + size), range(*kept))
        for start, kept in zip(starts, pairwise(borders), strict=True)
    ]


@dataclass(frozen=True)
class Packed:
    tokens: Tensor  # [tokens]: cls, residues and eos of each window in turn
    masked_share: Tensor  # [tokens]: the fraction of the token's window that is <mask>
    residue_rows: Tensor  # [residues]: the index of each residue's token
    lengths: tuple[int, ...]  # tokens in each window
    residues: tuple[int, ...]  # residues in each sequence

    @classmethod
    def of(cls, sequences: Sequence[str], window: int = CONTEXT) -> Self:
        _require_list(sequences)
        pieces: list[list[int]] = []
        rows: list[int] = []
        residues = []
        start = 0
        for ids in map(encode, sequences):
            residues.append(len(ids))
            for seen, kept in windows(len(ids), window):
                pieces.append([CLS, *ids[seen.start : seen.stop], EOS])
                first = start + 1 + kept.start - seen.start
                rows += range(first, first + len(kept))
                start += len(pieces[-1])
        lengths = tuple(map(len, pieces))
        shares = torch.tensor([piece.count(MASK) / len(piece) for piece in pieces])
        return cls(
            tokens=torch.tensor([token for piece in pieces for token in piece]),
            masked_share=shares.repeat_interleave(torch.tensor(lengths)),
            residue_rows=torch.tensor(rows),
            lengths=lengths,
            residues=tuple(residues),
        )

    def to(self, device: torch.device) -> Self:
        return replace(
            self,
            tokens=send(self.tokens, device),
            masked_share=send(self.masked_share, device),
            residue_rows=send(self.residue_rows, device),
        )

    def per_residue(self, per_token: Tensor) -> list[Tensor]:
        """From [tokens, n] to [residues, n] for each sequence: no cls or eos, windows joined."""
        return list(per_token[self.residue_rows].split(self.residues))

    def mean(self, per_token: Tensor) -> Tensor:
        """From [tokens, n] to [sequences, n]: the mean over each sequence's residues."""
        return torch.stack([rows.mean(dim=0) for rows in self.per_residue(per_token)])


def within_budget(items: Iterable[T], cost: Callable[[T], int], budget: int) -> Iterator[list[T]]:
    """Consecutive groups that cost at most `budget`. An item that costs more goes alone."""
    group: list[T] = []
    spent = 0
    for item in items:
        if group and spent + cost(item) > budget:
            yield group
            group, spent = [], 0
        group.append(item)
        spent += cost(item)
    if group:
        yield group


def default_batch_tokens(device: torch.device) -> int:
    """A CPU is fastest while a batch stays in its caches, and a GPU needs more to be kept busy."""
    return 2048 if device.type == "cpu" else 16384


def batches_by_length(sequences: Sequence[str], batch_tokens: int) -> Iterator[list[int]]:
    """Indices of batches within the budget, longest first, so equal lengths are adjacent."""
    order = sorted(range(len(sequences)), key=lambda index: -len(sequences[index]))
    return within_budget(order, lambda index: len(sequences[index]) + 2, batch_tokens)


def map_in_batches(
    function: Callable[[Packed], Iterable[Tensor]],
    sequences: Sequence[str],
    device: torch.device,
    batch_tokens: int | None = None,
    window: int = CONTEXT,
) -> list[Tensor]:
    """Apply `function` batch by batch. Returns its result for each of `sequences`, in order."""
    _require_list(sequences)
    results: dict[int, Tensor] = {}
    for indices in batches_by_length(sequences, batch_tokens or default_batch_tokens(device)):
        batch = Packed.of([sequences[index] for index in indices], window).to(device)
        results.update(zip(indices, function(batch), strict=True))
    return [results[index] for index in range(len(sequences))]


def _require_list(sequences: Sequence[str]) -> None:
    if isinstance(sequences, str):
        raise DataError("Expected a list of sequences, found one string. Put it in a list.")
    if len(sequences) == 0:
        raise DataError("Expected at least one sequence, found none.")
