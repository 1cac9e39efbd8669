"""Labelled FASTA, as FLIP and biotrainer publish it: `>id TARGET=1.0 SET=train VALIDATION=False`.

A file with no TARGET holds a label for each residue in place of each sequence.
"""

import re
from collections.abc import Iterator

from stoker import limits
from stoker.esm.data.sequences import FastaRecord, InputFile, read_records
from stoker.esm.data.tables import TableRow, unless_missing
from stoker.messages import shorten

_ATTRIBUTE = re.compile(r"(?<=\s)([A-Z_]+|(?i:target|set|validation|mask))=")


def read_labelled_fasta(file: InputFile, *, by_id: bool) -> Iterator[TableRow]:
    """With `by_id`, the sequences are elsewhere."""
    has_targets = any("TARGET" in _attributes(record) for record in read_records(file))
    for record in read_records(file):
        attributes, body = _attributes(record), read_body(record, file)
        if "INTERACTOR" in attributes:
            raise file.error(
                record.line,
                "expected a label of one protein, found INTERACTOR. Pairs of proteins are not "
                "supported.",
            )
        if not has_targets and not by_id:
            raise file.error(
                record.line,
                f"expected TARGET=LABEL in the header, found {shorten(record.header)!r}. Give a "
                "FASTA file of sequences as data.sequences, and its labels here: a table of ids "
                "and labels, or FASTA with a label for each residue.",
            )
        yield TableRow(
            record.id,
            record.line,
            sequence=body,
            label=attributes.get("TARGET", "") if has_targets else body,
            split=attributes.get("SET"),
            separator=" ",
            validation=attributes.get("VALIDATION"),
            mask=attributes.get("MASK"),
        )


def read_body(record: FastaRecord, file: InputFile) -> str:
    """The lines below a header, joined."""
    lines, length = [], 0
    for number, text in record.pieces:
        lines.append(text)
        if (length := length + len(text)) > 32 * limits.PROTEIN_RESIDUES:
            raise file.error(number, f"{shorten(record.id)} is too long for a protein's labels.")
    return "".join(lines)


def _attributes(record: FastaRecord) -> dict[str, str]:
    """A value runs up to the next name, so it may have spaces in it."""
    _, *parts = _ATTRIBUTE.split(record.header)
    pairs = zip(parts[::2], parts[1::2], strict=True)
    return {name.upper(): unless_missing(value.strip()) for name, value in pairs}
