"""Streaming writers of results: .npz, .safetensors, .h5, .csv and .tsv."""

import csv
import json
import math
import re
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker import limits
from stoker.errors import ConfigError
from stoker.esm.data.protein_file import ProteinFile
from stoker.esm.data.sequences import Protein
from stoker.lazy import require_extra
from stoker.writing import atomic_path, refuse_overwriting

Rows = NDArray[np.float32]
Results = Iterable[tuple[Protein, Rows]]  # a protein has one row, or one for each residue

TABLE_SUFFIXES = (".csv", ".tsv")
_HDF5_SUFFIXES = (".h5", ".hdf5")
EMBEDDING_SUFFIXES = (".npz", ".safetensors", *_HDF5_SUFFIXES, *TABLE_SUFFIXES)

_NUMBER_OR_SIGN = re.compile(r"[+-]?[0-9]+(\.[0-9]+)?|[+-]")
# A spreadsheet set to another language starts a cell after a semicolon, too.
_BEFORE_FORMULA = re.compile(r"(^|[;\t\r\n])(?=[ \"]*[-=+@\uff0d\uff1d\uff0b\uff20])")


def check_output(output: Path, suffixes: Sequence[str], *sources: Path) -> None:
    if output.suffix.lower() not in suffixes or output.is_dir():
        endings = f"{', '.join(suffixes[:-1])} or {suffixes[-1]}"
        raise ConfigError(f"Expected the output to be a file ending in {endings}, found {output}.")
    if output.suffix.lower() in _HDF5_SUFFIXES:
        require_extra("hdf5", "Writing HDF5")
    refuse_overwriting(output, sources)


def check_room_for_ids(output: Path, proteins: ProteinFile) -> None:
    if output.suffix.lower() == ".safetensors" and (
        sum(map(len, _ids_in_header(proteins))) > limits.HEADER_BYTES - 1000
    ):
        raise ConfigError(f"{proteins.count:,} ids don't fit a safetensors header. Write an .npz.")


def escape_formula(cell: str) -> str:
    """Put an apostrophe before text that a spreadsheet would take for a formula."""
    return cell if _NUMBER_OR_SIGN.fullmatch(cell) else _BEFORE_FORMULA.sub(r"\1'", cell)


def write_table(output: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    separator = "\t" if output.suffix.lower() == ".tsv" else ","
    with atomic_path(output) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter=separator, lineterminator="\n")
        for row in chain([header], rows):
            writer.writerow(
                escape_formula(cell) if isinstance(cell, str) else str(cell) for cell in row
            )


def write_embeddings(
    output: Path,
    proteins: ProteinFile,
    results: Results,
    layers: Sequence[int],
    width: int,
    *,
    per_residue: bool,
) -> None:
    """A row of `results` has the layers side by side. Only several get an axis or a column."""
    several = len(layers) > 1
    row_shape = (len(layers), width) if several else (width,)
    if output.suffix.lower() in TABLE_SUFFIXES:
        places = ["position", "residue"] * per_residue + ["layer"] * several
        header = ["id", *places, *map(str, range(width))]
        write_table(output, header, _table_rows(results, layers, per_residue))
        return
    if output.suffix.lower() in _HDF5_SUFFIXES:
        with atomic_path(output) as partial:
            _write_hdf5(partial, results, layers, (-1, *row_shape) if per_residue else row_shape)
        return
    arrays = []
    if several:
        arrays.append(_Array("layers", "<i8", (len(layers),), [np.array(layers, "<i8").tobytes()]))
    if per_residue:
        lengths = (len(protein.sequence).to_bytes(8, "little") for protein in proteins)
        arrays.append(_Array("lengths", "<i8", (proteins.count,), lengths))
    shape = (proteins.residues if per_residue else proteins.count, *row_shape)
    arrays.append(_Array("embeddings", "<f4", shape, (rows.tobytes() for _, rows in results)))
    write = _write_npz if output.suffix.lower() == ".npz" else _write_safetensors
    with atomic_path(output) as partial:
        write(partial, proteins, arrays)


def _table_rows(
    results: Results, layers: Sequence[int], per_residue: bool
) -> Iterator[Sequence[object]]:
    for protein, rows in results:
        for index, row in enumerate(rows):
            place = (index + 1, protein.sequence[index]) if per_residue else ()
            for layer, values in zip(layers, row.reshape(len(layers), -1), strict=True):
                yield protein.id, *place, *[layer] * (len(layers) > 1), *values


def _write_hdf5(
    path: Path, results: Results, layers: Sequence[int], shape: tuple[int, ...]
) -> None:
    """A dataset for each protein, with its id as `original_id`, which is what biotrainer reads."""
    import h5py

    with h5py.File(path, "w", track_order=True) as file:
        file.attrs["layers"] = layers
        for protein, rows in results:
            name = protein.id.replace("/", "_")  # a slash would make a group
            while name in file:
                name += f"_line_{protein.line}"
            file.create_dataset(name, data=rows.reshape(shape)).attrs["original_id"] = protein.id


class _Array(NamedTuple):
    """An array in pieces. NumPy and safetensors write only arrays that are all in memory."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    pieces: Iterable[bytes]


def _write_npz(path: Path, proteins: ProteinFile, arrays: list[_Array]) -> None:
    text = f"<U{proteins.longest_id}"
    ids = (np.array(protein.id, text).tobytes() for protein in proteins)
    with zipfile.ZipFile(path, "w") as archive:
        for name, dtype, shape, pieces in [_Array("ids", text, (proteins.count,), ids), *arrays]:
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                header = {"descr": dtype, "fortran_order": False, "shape": shape}
                np.lib.format.write_array_header_1_0(file, header)
                file.writelines(pieces)


def _write_safetensors(path: Path, proteins: ProteinFile, arrays: list[_Array]) -> None:
    entries, end = {}, 0
    for name, dtype, shape, _ in arrays:
        start, end = end, end + math.prod(shape) * np.dtype(dtype).itemsize
        kind = {"<i8": "I64", "<f4": "F32"}[dtype]
        entries[name] = {"dtype": kind, "shape": shape, "data_offsets": [start, end]}
    with path.open("wb") as file:
        file.seek(8)
        file.write(json.dumps(entries)[:-1].encode() + b', "__metadata__": {"ids": "[')
        file.writelines(_ids_in_header(proteins))
        file.write(b']"}}')
        file.write(b" " * (-file.tell() % 8))
        header_bytes = file.tell() - 8
        for array in arrays:
            file.writelines(array.pieces)
        file.seek(0)
        file.write(header_bytes.to_bytes(8, "little"))


def _ids_in_header(proteins: ProteinFile) -> Iterator[bytes]:
    """The items of a JSON list that is itself inside a JSON string, as metadata must be."""
    for index, protein in enumerate(proteins):
        yield b"," * (index > 0) + json.dumps(json.dumps(protein.id))[1:-1].encode()
