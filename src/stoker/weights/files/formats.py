"""Tell a weights file's format from its first bytes, and name the usual impostors."""

import codecs
import os
import stat
import weakref
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, Literal

from stoker.errors import WeightsError
from stoker.weights.files.header import GET_AGAIN, LENGTH_BYTES, Header, header_length, parse_header

SNIFF_BYTES = 256
_ZIP_MAGIC = b"PK\x03\x04"
_PICKLE_STARTS = tuple(bytes([0x80, protocol]) for protocol in range(2, 6))
_IMPOSTORS = {
    (b"version https://git-lfs", b"version https://hawser"): (
        "is a Git LFS pointer, not the weights. Run `git lfs pull` in its repository."
    ),
    (b"<!doctype", b"<html", b"<head", b"<body", b"<?xml", b"<!--"): (
        "is an HTML page, not the weights. Download the file itself: on the Hub, its address "
        "has /resolve/ where the page's has /blob/."
    ),
    (b"gguf",): "is a GGUF file, which stoker doesn't read. Use the model's safetensors.",
    (b"\x1f\x8b\x08", b"\x28\xb5\x2f\xfd"): "is compressed. Unpack it first.",
}


@contextmanager
def naming_failures(path: Path) -> Iterator[None]:
    """Turn an OSError into a WeightsError with the path."""
    try:
        yield
    except OSError as error:
        raise WeightsError(f"Could not read {path}: {error.strerror or error}.") from error


class HeldFile:
    """A file that stays open, so that a new file under the same name changes nothing here."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with naming_failures(path):
            self.file = path.open("rb")
        weakref.finalize(self, self.file.close)
        self._stamp = self._current_stamp()

    def require_unchanged(self) -> None:
        """Reading a mapping of a file that was rewritten in place can kill the process."""
        if self._current_stamp() != self._stamp:
            raise WeightsError(f"{self.path} was rewritten while it was open. Open it again.")

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self.file.fileno())
        return status.st_size, status.st_mtime_ns


def format_of(path: Path) -> Literal["safetensors", "torch", "npz"]:
    with naming_failures(path):
        if not stat.S_ISREG(path.stat().st_mode):
            raise WeightsError(f"{path} is not an ordinary file. Save the weights to one first.")
        with path.open("rb") as file:
            start = file.read(SNIFF_BYTES)
        if is_zip(start):
            return "npz" if _holds_arrays(path) else "torch"
    if start.startswith(_PICKLE_STARTS) and not _is_safetensors(start):
        return "torch"
    refuse_impostor(start, str(path))
    return "safetensors"


def refuse_impostor(start: bytes, where: str) -> None:
    """Raise if these first bytes are those of something that is often mistaken for weights."""
    if not start:
        raise WeightsError(f"{where} is empty. {GET_AGAIN}")
    text = start.removeprefix(codecs.BOM_UTF8).lstrip().lower()
    for signatures, explanation in _IMPOSTORS.items():
        if text.startswith(signatures) and not _is_safetensors(start):
            raise WeightsError(f"{where} {explanation}")


def read_header(file: BinaryIO, where: str) -> Header:
    size = os.fstat(file.fileno()).st_size
    length = header_length(file.read(SNIFF_BYTES), size, where)
    file.seek(LENGTH_BYTES)
    return parse_header(file.read(length), size, where)


def is_zip(start: bytes) -> bool:
    return start.startswith(_ZIP_MAGIC) and not _is_safetensors(start)


def _is_safetensors(start: bytes) -> bool:
    """The low bytes of a header's length can spell any signature, but its high ones are zero."""
    return start[4:].startswith(b"\0\0\0\0{")


def _holds_arrays(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return all(name.endswith(".npy") for name in archive.namelist())
    except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
        raise WeightsError(
            f"{path} is cut short or damaged: expected a zip directory at the end of its "
            f"{path.stat().st_size:,} bytes ({error}). {GET_AGAIN}"
        ) from error
