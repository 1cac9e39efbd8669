"""A file of proteins that is checked once as a whole, and then read as often as needed."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from stoker.errors import DataError
from stoker.esm.data.sequences import (
    InputFile,
    LongPolicy,
    Protein,
    describe_lengths,
    first_line,
    fit_length,
    note_duplicates,
    read_fasta,
)
from stoker.esm.data.tables import is_table, read_table
from stoker.messages import shorten


@dataclass
class ProteinFile:
    """FASTA or a table. The constructor reads it all, so that errors come before any long work."""

    path: Path
    max_residues: int
    long: LongPolicy
    columns: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.file = InputFile(self.path)
        self._is_table = self._detect_table()
        self._stamp = self._size_and_mtime()
        self.count = self.residues = self.longest_id = self._long_count = 0
        for whole in note_duplicates(self._read(self.file), self.file):
            protein = fit_length(whole, self.max_residues, self.long, self.file)
            self.count += 1
            self.residues += len(protein.sequence)
            self.longest_id = max(self.longest_id, len(protein.id))
            self._long_count += len(whole.sequence) > self.max_residues
        if not self.count:
            self.file.warn()
            raise DataError(f"{self.path}: expected protein sequences, found none.")

    def __iter__(self) -> Iterator[Protein]:
        self._require_unchanged()
        already_noted = InputFile(self.path)
        for protein in self._read(already_noted):
            yield fit_length(protein, self.max_residues, self.long, already_noted)
        self._require_unchanged()

    def __str__(self) -> str:
        return describe_lengths(self.count, self._long_count, self.max_residues, self.long)

    def _detect_table(self) -> bool:
        number, line = first_line(self.path)
        if not line or line.startswith(">"):
            return False
        if not is_table(self.path, self.columns):
            raise self.file.error(
                number,
                "expected a FASTA header such as '>P12345', or a table with a column headed "
                f"'sequence', found {shorten(line)!r}. Give the file that has the sequences.",
            )
        return True

    def _read(self, file: InputFile) -> Iterator[Protein]:
        if not self._is_table:
            return read_fasta(file)
        rows = read_table(file, self.columns, labelled=False)
        return filter(None, (row.protein(file) for row in rows))

    def _size_and_mtime(self) -> tuple[int, int] | None:
        status = self.path.stat() if self.path.exists() else None
        return (status.st_size, status.st_mtime_ns) if status else None

    def _require_unchanged(self) -> None:
        if self._size_and_mtime() != self._stamp:
            raise DataError(f"{self.path} changed while it was read. Give the command again.")
