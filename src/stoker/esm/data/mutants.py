"""Read a wild type's variants: names such as `A24G:L30P`, or whole mutated sequences."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stoker.errors import DataError
from stoker.esm.data.labels import Label, read_labels
from stoker.esm.data.sequences import InputFile, Protein, first_line, make_protein, read_fasta
from stoker.esm.data.tables import DEFAULT_HEADERS, Header, open_table, unless_missing
from stoker.esm.model.architecture import RESIDUES
from stoker.messages import shorten
from stoker.reading import read_lines

AMINO_ACIDS = "ACDEFGHIKLMNPQRSTVWY"

_NAME_HEADERS = (
    *("mutant", "mutants", "mutation", "mutations", "variant", "variants"),
    *("substitution", "substitutions", "aa_substitutions", "hgvs_pro"),
)
_SEQUENCE_HEADERS = ("mutated_sequence", *DEFAULT_HEADERS["sequence"])
_MEASUREMENT_HEADERS = ("DMS_score", *DEFAULT_HEADERS["label"], "fitness", "score")
_THREE_LETTERS = "ALA CYS ASP GLU PHE GLY HIS ILE LYS LEU MET ASN PRO GLN ARG SER THR VAL TRP TYR"
_LETTERS = dict(zip(_THREE_LETTERS.split(), AMINO_ACIDS, strict=True)) | {x: x for x in RESIDUES}
_LETTER = "|".join(_LETTERS)
_SUBSTITUTION = re.compile(rf"({_LETTER})(-?\d{{1,9}})({_LETTER}|=)")
_STOP_OR_INDEL = re.compile(rf"(\*|TER)\d.*|({_LETTER})\d+(\*|-|_|TER|STOP|.*(DEL|INS|DUP|FS).*)")
_BETWEEN_SUBSTITUTIONS = re.compile(r"\bP\.|[\s:;,+/|\[\]()\"]")
_WILD_TYPE_NAMES = {"WT", "_WT", "WILDTYPE", "WILD-TYPE", "WILD_TYPE", "WILD TYPE", "P.=", "_SY"}


class Substitution(NamedTuple):
    position: int  # from 0, in the wild type's sequence
    old: str
    new: str


class Mutant(NamedTuple):
    name: str
    substitutions: tuple[Substitution, ...] | None  # None for a stop, an insertion or a deletion
    measured: float = math.nan
    line: int = 0


@dataclass(frozen=True)
class WildType:
    """Its first residue has the number `1 + offset` in the mutants' names."""

    sequence: str
    offset: int

    def name(self, substitutions: Sequence[Substitution]) -> str:
        names = (f"{old}{position + 1 + self.offset}{new}" for position, old, new in substitutions)
        return ":".join(names) or "WT"


def read_wild_type(file: InputFile, offset: int) -> WildType:
    proteins = read_fasta(file)
    if (first := next(proteins, None)) is None:
        raise DataError(f"{file.path}: expected the wild type's sequence, found none.")
    if second := next(proteins, None):
        problem = f"expected one sequence, the wild type, found {shorten(second.id)} too."
        raise file.error(second.line, f"{problem} Score each protein from a file of its own.")
    return WildType(first.sequence, offset)


def single_mutants(wild_type: WildType) -> list[Mutant]:
    changes = (
        (Substitution(position, old, new),)
        for position, old in enumerate(wild_type.sequence)
        for new in AMINO_ACIDS
        if new != old
    )
    return [Mutant(wild_type.name(change), change) for change in changes]


def read_mutants(
    file: InputFile, wild_type: WildType, label_column: str | None
) -> tuple[list[Mutant], str | None]:
    """From a table, from FASTA, or from a list with a name or a sequence on each line.

    Also returns the header of the measurements, if there are any.
    """
    measured_in = None
    if first_line(file.path)[1].startswith(">"):
        header, mutants = None, [_of_sequence(each, wild_type, file) for each in read_fasta(file)]
    else:
        header, rows = open_table(file, (*_NAME_HEADERS, *_SEQUENCE_HEADERS))
        if header:
            column = _measurement_column(header, label_column, file)
            table = list(rows)
            measured = _measurements(header, table, column, file, is_named=bool(label_column))
            mutants = _of_table(header, table, wild_type, measured, file)
            measured_in = header.cells[column] if measured and column is not None else None
        else:
            mutants = list(_of_lines(wild_type, file))
    if label_column and not header:
        raise DataError(f"{file.path}: expected a table, as --label-column is given, found none.")
    _check_letters(mutants, wild_type, file)
    mutants = [_unless_unknown(mutant, file) for mutant in mutants]
    if all(mutant.substitutions is None for mutant in mutants):
        file.warn()
        raise DataError(f"{file.path}: expected substitutions such as A24G, found none.")
    return mutants, measured_in


def _unless_unknown(mutant: Mutant, file: InputFile) -> Mutant:
    """Many scans write a stop as X, and a `*` within a sequence is read as X."""
    if all(new != "X" or old == "X" for _, old, new in mutant.substitutions or ()):
        return mutant
    warning = "changes to X, a stop or an unknown residue, were given no score."
    file.note(mutant.line, warning, mutant.name)
    return mutant._replace(substitutions=None)


def _of_lines(wild_type: WildType, file: InputFile) -> Iterator[Mutant]:
    for line, whole in read_lines(file.path):
        text = whole.strip().strip('"\x1a')
        if text.strip(",;") and not text.startswith("#"):
            yield _of_text(text, line, wild_type, file)


def _of_text(text: str, line: int, wild_type: WildType, file: InputFile) -> Mutant:
    if text.isalpha() and len(text) == len(wild_type.sequence):
        return _of_cell(text, line, wild_type, file)
    return Mutant(text, _parse(text, line, wild_type.offset, file), line=line)


def _of_table(
    header: Header,
    rows: list[tuple[int, list[str]]],
    wild_type: WildType,
    measured: Mapping[int, float],
    file: InputFile,
) -> list[Mutant]:
    names, sequences = header.find(_NAME_HEADERS), header.find(_SEQUENCE_HEADERS)
    mutated = header.find(["mutated_sequence"])
    mutants = []
    for line, cells in rows:
        if names is not None and cells[names]:
            mutant = _of_text(cells[names], line, wild_type, file)
            if mutated is not None:
                _check_sequence(mutant, cells[mutated].upper(), wild_type, file)
        elif sequences is not None and cells[sequences]:
            mutant = _of_cell(cells[sequences], line, wild_type, file)
        else:
            file.note(line, "rows with no mutant were left out. Write WT for the wild type.")
            continue
        mutants.append(mutant._replace(measured=measured.get(line, math.nan)))
    return mutants


def _measurement_column(header: Header, name: str | None, file: InputFile) -> int | None:
    if (column := header.find([name] if name else _MEASUREMENT_HEADERS)) is not None:
        return column
    if name:
        found = shorten(", ".join(header.cells), 200)
        raise file.error(header.line, f"expected a column headed {name!r}, found {found}.")
    used = {header.find(each) for each in (_NAME_HEADERS, _SEQUENCE_HEADERS, DEFAULT_HEADERS["id"])}
    others = [index for index, cell in enumerate(header.cells) if cell and index not in used]
    if len(others) > 1:
        file.note(header.line, "to compare the scores with a column, give --label-column.")
    return others[0] if len(others) == 1 else None


def _measurements(
    header: Header,
    rows: list[tuple[int, list[str]]],
    column: int | None,
    file: InputFile,
    *,
    is_named: bool,
) -> dict[int, float]:
    """By line. A column that was not asked for is no reason to give no scores."""
    if column is None:
        return {}
    cells = ((line, unless_missing(row[column])) for line, row in rows)
    labels = [Label(text, line, file, header.separator) for line, text in cells if text]
    try:
        _, values = read_labels(labels, "regression")
    except DataError:
        if is_named:
            raise
        file.note(header.line, "the measurements are not all numbers, so they were not used.")
        return {}
    return {label.line: value for label, value in zip(labels, values, strict=True)}


def _parse(text: str, line: int, offset: int, file: InputFile) -> tuple[Substitution, ...] | None:
    if text.upper() in _WILD_TYPE_NAMES:
        return ()
    substitutions = []
    for part in list(filter(None, _BETWEEN_SUBSTITUTIONS.split(text.upper()))) or [text]:
        if match := _SUBSTITUTION.fullmatch(part):
            old = _LETTERS[match[1]]
            new = _LETTERS.get(match[3], old)
            substitutions.append(Substitution(int(match[2]) - 1 - offset, old, new))
        elif _STOP_OR_INDEL.fullmatch(part):
            file.note(line, "stops, insertions and deletions were given no score.", text)
            return None
        else:
            raise file.error(
                line,
                "expected substitutions such as A24G or A24G:L30P, or a sequence as long as the "
                f"wild type, found {shorten(text, 40)!r}. A table needs a column headed 'mutant' "
                "with such names, or else 'mutated_sequence'.",
            )
    if len({each.position for each in substitutions}) < len(substitutions):
        problem = f"{shorten(text, 40)} changes one position twice."
        raise file.error(line, f"{problem} Give each mutant a line of its own.")
    return tuple(substitutions)


def _of_cell(text: str, line: int, wild_type: WildType, file: InputFile) -> Mutant:
    protein = make_protein(f"line_{line}", line, [(line, text)], file)
    return _of_sequence(protein or Protein("", "", line), wild_type, file)


def _of_sequence(protein: Protein, wild_type: WildType, file: InputFile) -> Mutant:
    if len(protein.sequence) != len(wild_type.sequence):
        raise file.error(
            protein.line,
            f"expected {len(wild_type.sequence):,} residues, as in the wild type, found "
            f"{len(protein.sequence):,}. Insertions and deletions can't be scored: remove them.",
        )
    pairs = enumerate(zip(wild_type.sequence, protein.sequence, strict=True))
    changes = tuple(
        Substitution(position, old, new) for position, (old, new) in pairs if old != new
    )
    return Mutant(wild_type.name(changes), changes, line=protein.line)


def _check_sequence(mutant: Mutant, sequence: str, wild_type: WildType, file: InputFile) -> None:
    """A table with both columns shows whether the FASTA file is its wild type."""
    if mutant.substitutions is None or len(sequence) != len(wild_type.sequence):
        return
    changes = {position: new for position, _, new in mutant.substitutions}
    if sequence != "".join(changes.get(*each) for each in enumerate(wild_type.sequence)):
        warning = (
            "mutated_sequence is not the wild type with this mutant's changes, and was not used."
        )
        file.note(mutant.line, warning, mutant.name)


def _check_letters(mutants: Sequence[Mutant], wild_type: WildType, file: InputFile) -> None:
    sequence, offset = wild_type.sequence, wild_type.offset
    for mutant in mutants:
        for position, old, _ in mutant.substitutions or ():
            if not 0 <= position < len(sequence):
                found = f"its residues are numbered {1 + offset} to {len(sequence) + offset}"
            elif sequence[position] != old:
                found = f"it has {sequence[position]} there"
            else:
                continue
            raise file.error(
                mutant.line,
                f"{shorten(mutant.name, 40)} expects {old} at {position + 1 + offset} of the wild "
                f"type, but {found}. {_numbering_advice(mutants, wild_type)}",
            )


def _numbering_advice(mutants: Sequence[Mutant], wild_type: WildType) -> str:
    sequence = wild_type.sequence
    stated = {each[:2] for mutant in mutants for each in mutant.substitutions or ()}
    first, last = min(stated)[0], max(stated)[0]
    offsets = [
        wild_type.offset - shift
        for shift in range(-first, len(sequence) - last)
        if all(sequence[position + shift] == old for position, old in stated)
    ]
    if len(offsets) == 1:
        return f"With --offset {offsets[0]}, every mutant fits."
    return "Check the wild type, or give --offset if its first residue is not number 1."
