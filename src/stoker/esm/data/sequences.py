"""Sequences as people write them, made fit for the model. Each change is noted with its line."""

import re
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import Literal, NamedTuple

from stoker import limits
from stoker.esm.data.findings import Findings, shortened
from stoker.esm.model.alphabet import RESIDUES

Long = Literal["window", "cut", "refuse"]

_BLANK = re.compile(r"[\s\u200b\ufeff]+")
_NO_LETTER = re.compile(r"[^A-Za-z.*?-]")
_GAP = re.compile(r"[.-]")
_UNKNOWN = re.compile(f"[^{RESIDUES}.-]")
_SHORTEST_DNA = 12  # a shorter run of A, C, G, T and N could well be a peptide


class Protein(NamedTuple):
    id: str
    sequence: str
    line: int


def make_protein(
    name: str, line: int, pieces: Iterable[tuple[int, str]], findings: Findings
) -> Protein | None:
    """Join the numbered lines of a sequence. If no residue is left, there is no protein."""
    if len(name) > limits.PROTEIN_ID_LENGTH:
        problem = f"the id is longer than the limit of {limits.PROTEIN_ID_LENGTH:,} characters."
        raise findings.error(line, problem)
    lines = _letters_of(name, pieces, findings)
    if gap_line := next((number for number, text in lines if _GAP.search(text)), None):
        findings.note(gap_line, "gaps ('-' or '.'), as in an alignment, were removed.", name)
    while lines and not lines[-1][1].rstrip("*.-"):
        lines.pop()
    if lines:
        lines[-1] = lines[-1][0], lines[-1][1].rstrip("*.-")  # a final * marks the stop codon
    for number, text in lines:
        if unknown := _UNKNOWN.search(text):
            finding = "letters that the model doesn't know were read as X."
            findings.note(number, finding, f"{unknown[0]} in {name}")
            break
    sequence = _UNKNOWN.sub("X", _GAP.sub("", "".join(text for _, text in lines)))
    if not sequence:
        findings.note(line, "empty sequences were left out.", name)
        return None
    if len(sequence) >= _SHORTEST_DNA and sum(map(sequence.count, "ACGTUN")) > 0.95 * len(sequence):
        finding = "this looks like DNA or RNA, but was read as protein. If it is, translate it."
        findings.note(line, finding, name)
    return Protein(name, sequence, line)


def _letters_of(
    name: str, pieces: Iterable[tuple[int, str]], findings: Findings
) -> list[tuple[int, str]]:
    lines, length = [], 0
    for number, piece in pieces:
        text = _BLANK.sub("", piece)
        if odd := _NO_LETTER.search(text):
            raise findings.error(
                number,
                f"expected amino-acid letters for {shortened(name)}, found {odd[0]!r} in "
                f"{shortened(text[max(odd.start() - 10, 0) :], 24)!r}. Remove it, or write X.",
            )
        length += len(text)
        if length > limits.PROTEIN_RESIDUES:
            raise findings.error(
                number,
                f"{shortened(name)} is longer than the limit of {limits.PROTEIN_RESIDUES:,} "
                "residues. Is it a genome?",
            )
        if text:
            lines.append((number, text.upper()))
    return lines


def fit_length(protein: Protein, most: int, long: Long, findings: Findings) -> Protein:
    """Apply the choice for long sequences. Windows are made later, when a batch is packed."""
    if len(protein.sequence) <= most:
        return protein
    if long == "refuse":
        raise findings.error(
            protein.line,
            f"expected at most {most:,} residues, found {len(protein.sequence):,} in "
            f"{shortened(protein.id)}. Choose `window` or `cut` for long sequences, or remove it.",
        )
    return protein._replace(sequence=protein.sequence[:most]) if long == "cut" else protein


def describe_lengths(count: int, long_count: int, most: int, long: Long) -> str:
    sequences = f"{count:,} sequence{'s' * (count != 1)}"
    if not long_count:
        return sequences
    treatment = "cut" if long == "cut" else "read in windows"
    return f"{sequences}, {long_count:,} of them longer than {most:,} residues and {treatment}"


def noting_duplicates(proteins: Iterable[Protein], findings: Findings) -> Iterator[Protein]:
    # A database with no name spills to a temporary file, so memory stays flat.
    with closing(sqlite3.connect("")) as seen:
        seen.execute("CREATE TABLE ids (id TEXT PRIMARY KEY, line) WITHOUT ROWID")
        for protein in proteins:
            try:
                seen.execute("INSERT INTO ids VALUES (?, ?)", (protein.id, protein.line))
            except sqlite3.IntegrityError:
                [first] = seen.execute("SELECT line FROM ids WHERE id = ?", [protein.id]).fetchone()
                detail = f"{shortened(protein.id, 20)}, as on {first}"
                findings.note(protein.line, "duplicate ids. Every sequence was kept.", detail)
            yield protein
