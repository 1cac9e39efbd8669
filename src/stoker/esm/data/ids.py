"""Finding a protein by the id that a table or a list gives for it."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from stoker.errors import DataError
from stoker.esm.data.fasta import read_records
from stoker.esm.data.findings import Findings, shortened
from stoker.esm.data.sequences import Protein, make_protein
from stoker.esm.data.tables import Row

_UNIPROT = re.compile(r"(?:sp|tr)\|([^|]+)\|([^|]+)")

_Found = tuple[Protein, Findings]


class Match(NamedTuple):
    row: Row
    protein: Protein
    source: Findings  # of the file that has the sequence


def short_ids(name: str) -> tuple[str, ...]:
    """The accession and the entry name in UniProt's `sp|P69905|HBA_HUMAN`."""
    match = _UNIPROT.fullmatch(name)
    return match.groups() if match else ()


def look_up(rows: list[Row], table: Findings, files: list[Findings]) -> list[Match]:
    """The protein of each row that has one in the FASTA `files`."""
    matches = _matches({_plain(row.id).casefold() for row in rows}, files)
    found = []
    for row in rows:
        if match := _only_match(row, matches, table):
            found.append(Match(row, *match))
        else:
            table.note(row.line, "rows whose id is not in data.sequences were left out.", row.id)
    if rows and not found:
        raise _no_match(rows[0], table, files[0])
    return found


def _no_match(row: Row, table: Findings, fasta: Findings) -> DataError:
    first = next(read_records(fasta), None)
    if first is None:
        return DataError(f"{fasta.path}: expected protein sequences, found none.")
    return table.error(
        row.line,
        f"expected ids of {fasta.path}, such as {shortened(first.id)!r}, found "
        f"{shortened(row.id)!r}, and no other row matches either. Check data.id_column.",
    )


def _plain(name: str) -> str:
    return " ".join(name.removeprefix(">").split())


def _matches(wanted: set[str], files: Iterable[Findings]) -> dict[str, list[_Found]]:
    """Only the wanted records are checked and kept, as a file may be a whole database."""
    matches: dict[str, list[_Found]] = {}
    for findings in files:
        for record in read_records(findings):
            names = {record.id, _plain(record.header), *short_ids(record.id)}
            keys = wanted.intersection(map(str.casefold, names))
            if keys and (protein := make_protein(record.id, record.line, record.pieces, findings)):
                for key in keys:
                    matches.setdefault(key, []).append((protein, findings))
    return matches


def _only_match(row: Row, matches: Mapping[str, list[_Found]], table: Findings) -> _Found | None:
    name = _plain(row.id)
    close = matches.get(name.casefold(), [])
    best = [match for match in close if match[0].id == name] or close
    if len(different := {match[0].sequence: match for match in best}) > 1:
        places = [f"{file.path}, line {protein.line}" for protein, file in different.values()]
        raise table.error(
            row.line,
            f"expected one sequence for {shortened(row.id)}, found different ones in "
            f"{' and '.join(places[:2])}. Give each an id of its own.",
        )
    return best[0] if best else None
