"""Read FASTA, and clean sequences for the model. Each change gets a warning with its line."""

import re
import sqlite3
from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from itertools import groupby
from pathlib import Path
from typing import Literal, NamedTuple

from stoker import limits
from stoker.errors import DataError
from stoker.esm.model.architecture import RESIDUES
from stoker.messages import shorten, warn
from stoker.reading import read_lines

LongPolicy = Literal["window", "cut", "refuse"]  # for a sequence longer than the model's context

_COMMENT = (";", "#")
_MAX_LINES_SHOWN = 5
_BLANK = re.compile(r"[\s\u200b\ufeff]+")
_NOT_A_LETTER = re.compile(r"[^A-Za-z.*?-]")
_CHAIN_BREAKS = ":/|"
_GAP = re.compile(r"[.-]")
_UNKNOWN = re.compile(f"[^{RESIDUES}.-]")
_MIN_DNA_LENGTH = 12  # a shorter run of A, C, G, T and N could well be a peptide


class InputFile:
    """A file's path, and its warnings: one for each kind of problem, however often it occurs."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._counts: Counter[str] = Counter()
        self._places: dict[str, list[str]] = {}

    def note(self, line: int, warning: str, detail: str = "") -> None:
        """Record a warning, for `warn` to issue."""
        self._counts[warning] += 1
        if self._counts[warning] <= _MAX_LINES_SHOWN:
            place = f"{line} ({shorten(detail, 40)})" if detail else str(line)
            self._places.setdefault(warning, []).append(place)

    def error(self, line: int, problem: str) -> DataError:
        return DataError(f"{self.path}, line {line}: {problem}")

    def warn(self) -> None:
        for warning, places in self._places.items():
            where = f"line{'s' * (len(places) > 1)} {', '.join(places)}"
            if others := self._counts[warning] - len(places):
                where += f" and {others:,} more"
            warn(f"{self.path}, {where}: {warning}")


class Protein(NamedTuple):
    id: str
    sequence: str
    line: int


class FastaRecord(NamedTuple):
    id: str  # the first word of the header, or line_N if it has none
    header: str
    line: int
    pieces: Iterator[tuple[int, str]]  # its numbered lines, valid until the next record is read


def first_line(path: Path) -> tuple[int, str]:
    """The number and text of the first line that is not blank or a comment, or else (0, "")."""
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise DataError(f"{path} is a pipe, but is read twice. Save it to a file first.")
    with closing(_content_lines(path)) as lines:
        return next(lines, (0, ""))


def read_fasta(file: InputFile) -> Iterator[Protein]:
    for record in read_records(file):
        if protein := make_protein(record.id, record.line, record.pieces, file):
            yield protein


def read_records(file: InputFile) -> Iterator[FastaRecord]:
    headers_seen = 0

    def record_of(line: tuple[int, str]) -> int:
        nonlocal headers_seen
        headers_seen += line[1].startswith(">")
        return headers_seen

    for _, lines in groupby(_content_lines(file.path), record_of):
        yield _record(lines, file)


def _record(lines: Iterator[tuple[int, str]], file: InputFile) -> FastaRecord:
    number, header = next(lines)
    if not header.startswith(">"):
        problem = f"expected a FASTA header such as '>P12345', found {shorten(header)!r}."
        raise file.error(number, f"{problem} Start the file with one.")
    words = header[1:].split(maxsplit=1)
    return FastaRecord(words[0] if words else f"line_{number}", header, number, lines)


def _content_lines(path: Path) -> Generator[tuple[int, str], None, None]:
    for number, line in read_lines(path):
        text = line.strip().removesuffix("\x1a")  # the end-of-file mark of DOS
        if text and not text.startswith(_COMMENT):
            yield number, text


def make_protein(
    name: str, line: int, pieces: Iterable[tuple[int, str]], file: InputFile
) -> Protein | None:
    """Join and clean the numbered lines of a sequence. None if no residue is left."""
    if len(name) > limits.PROTEIN_ID_LENGTH:
        problem = f"the id is longer than the limit of {limits.PROTEIN_ID_LENGTH:,} characters."
        raise file.error(line, problem)
    lines = _letters_of(name, pieces, file)
    if gap_line := next((number for number, text in lines if _GAP.search(text)), None):
        file.note(gap_line, "gaps ('-' or '.'), as in an alignment, were removed.", name)
    while lines and not lines[-1][1].rstrip("*.-"):
        lines.pop()
    if lines:
        lines[-1] = lines[-1][0], lines[-1][1].rstrip("*.-")  # a final * marks the stop codon
    for number, text in lines:
        if unknown := _UNKNOWN.search(text):
            warning = "letters that the model doesn't know were read as X."
            file.note(number, warning, f"{unknown[0]} in {name}")
            break
    sequence = _UNKNOWN.sub("X", _GAP.sub("", "".join(text for _, text in lines)))
    if not sequence:
        file.note(line, "empty sequences were left out.", name)
        return None
    nucleotides = sum(map(sequence.count, "ACGTUN"))
    if len(sequence) >= _MIN_DNA_LENGTH and nucleotides > 0.95 * len(sequence):
        warning = "this looks like DNA or RNA, but was read as protein. If it is, translate it."
        file.note(line, warning, name)
    return Protein(name, sequence, line)


def _letters_of(
    name: str, pieces: Iterable[tuple[int, str]], file: InputFile
) -> list[tuple[int, str]]:
    lines, length = [], 0
    for number, piece in pieces:
        text = _BLANK.sub("", piece)
        if odd := _NOT_A_LETTER.search(text):
            advice = "Remove it, or write X."
            if odd[0] in _CHAIN_BREAKS:
                advice = "Complexes are not supported: give each chain as a sequence of its own."
            raise file.error(
                number,
                f"expected amino-acid letters for {shorten(name)}, found {odd[0]!r} in "
                f"{shorten(text[max(odd.start() - 10, 0) :], 24)!r}. {advice}",
            )
        length += len(text)
        if length > limits.PROTEIN_RESIDUES:
            raise file.error(
                number,
                f"{shorten(name)} is longer than the limit of {limits.PROTEIN_RESIDUES:,} "
                "residues. Is it a genome?",
            )
        if text:
            lines.append((number, text.upper()))
    return lines


def fit_length(protein: Protein, max_residues: int, long: LongPolicy, file: InputFile) -> Protein:
    """Apply the policy for long sequences. Windows are made later, when a batch is packed."""
    if len(protein.sequence) <= max_residues:
        return protein
    if long == "refuse":
        raise file.error(
            protein.line,
            f"expected at most {max_residues:,} residues, found {len(protein.sequence):,} in "
            f"{shorten(protein.id)}. Choose `window` or `cut` for long sequences, or remove it.",
        )
    return protein._replace(sequence=protein.sequence[:max_residues]) if long == "cut" else protein


def describe_lengths(count: int, long_count: int, max_residues: int, long: LongPolicy) -> str:
    sequences = f"{count:,} sequence{'s' * (count != 1)}"
    if not long_count:
        return sequences
    treatment = "cut" if long == "cut" else "read in windows"
    longer = f"{long_count:,} of them longer than {max_residues:,} residues"
    return f"{sequences}, {longer} and {treatment}"


def note_duplicates(proteins: Iterable[Protein], file: InputFile) -> Iterator[Protein]:
    """Pass the proteins on, and note each repeated id."""
    # A database with no name spills to a temporary file, so memory stays flat.
    with closing(sqlite3.connect("")) as seen:
        seen.execute("CREATE TABLE ids (id TEXT PRIMARY KEY, line) WITHOUT ROWID")
        for protein in proteins:
            try:
                seen.execute("INSERT INTO ids VALUES (?, ?)", (protein.id, protein.line))
            except sqlite3.IntegrityError:
                [first] = seen.execute("SELECT line FROM ids WHERE id = ?", [protein.id]).fetchone()
                detail = f"{shorten(protein.id, 20)}, as on {first}"
                file.note(protein.line, "duplicate ids. Every sequence was kept.", detail)
            yield protein
