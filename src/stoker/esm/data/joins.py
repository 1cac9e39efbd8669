"""Find each row's sequence in FASTA files, by its id."""

import re
from collections.abc import Iterable, Mapping, Sequence

from stoker.errors import DataError
from stoker.esm.data.sequences import InputFile, Protein, make_protein, read_records
from stoker.esm.data.tables import TableRow
from stoker.messages import shorten

_UNIPROT = re.compile(r"(?:sp|tr)\|([^|]+)\|([^|]+)")

Found = tuple[Protein, InputFile]  # with the table or FASTA file that has the sequence


def join_by_id(
    rows: Sequence[TableRow], table: InputFile, fastas: Sequence[InputFile]
) -> list[tuple[TableRow, Found]]:
    """The rows whose id is in one of `fastas`, each with its protein."""
    matches = _find_records({_normalized_id(row.id).casefold() for row in rows}, fastas)
    found = []
    for row in rows:
        if match := _unique_match(row, matches, table):
            found.append((row, match))
        else:
            table.note(row.line, "rows whose id is not in data.sequences were left out.", row.id)
    if rows and not found:
        raise _no_match_error(rows[0], table, fastas[0])
    return found


def _no_match_error(row: TableRow, table: InputFile, fasta: InputFile) -> DataError:
    first = next(read_records(fasta), None)
    if first is None:
        return DataError(f"{fasta.path}: expected protein sequences, found none.")
    return table.error(
        row.line,
        f"expected ids of {fasta.path}, such as {shorten(first.id)!r}, found "
        f"{shorten(row.id)!r}, and no other row matches either. Check data.id_column.",
    )


def _normalized_id(name: str) -> str:
    return " ".join(name.removeprefix(">").split())


def _find_records(wanted: set[str], files: Iterable[InputFile]) -> dict[str, list[Found]]:
    """Only the wanted records are checked and kept, as a file may be a whole database."""
    matches: dict[str, list[Found]] = {}
    for file in files:
        for record in read_records(file):
            names = {record.id, _normalized_id(record.header), *short_ids(record.id)}
            keys = wanted.intersection(map(str.casefold, names))
            if keys and (protein := make_protein(record.id, record.line, record.pieces, file)):
                for key in keys:
                    matches.setdefault(key, []).append((protein, file))
    return matches


def _unique_match(
    row: TableRow, matches: Mapping[str, list[Found]], table: InputFile
) -> Found | None:
    name = _normalized_id(row.id)
    close = matches.get(name.casefold(), [])
    best = [match for match in close if match[0].id == name] or close
    if len(different := {match[0].sequence: match for match in best}) > 1:
        places = [f"{file.path}, line {protein.line}" for protein, file in different.values()]
        raise table.error(
            row.line,
            f"expected one sequence for {shorten(row.id)}, found different ones in "
            f"{' and '.join(places[:2])}. Give each an id of its own.",
        )
    return best[0] if best else None


def short_ids(name: str) -> tuple[str, ...]:
    """The accession and the entry name in UniProt's `sp|P69905|HBA_HUMAN`."""
    match = _UNIPROT.fullmatch(name)
    return match.groups() if match else ()
