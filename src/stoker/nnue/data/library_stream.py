"""Batches from a user's library: file after file, as the library gives them."""

import zlib
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from stoker.errors import ConfigError, DataError
from stoker.nnue.data.content import StoredContent
from stoker.nnue.data.expansion import Arrays
from stoker.nnue.data.files import read_head
from stoker.nnue.data.paths import Entry, find_files
from stoker.nnue.data.plugin import UserLibrary
from stoker.nnue.data.settings import FilterSettings, LoaderOptions, LoaderSettings

_MOST_POSITIONS = 1 << 15  # the interface numbers them in 16 bits


class LibraryStream:
    """The counterpart of SampleStream. The end of a file shows only when a load fails."""

    bad_records = 0

    def __init__(self, entries: Sequence[Entry], library: Path, options: LoaderOptions) -> None:
        _refuse_what_needs_our_decoders(options)
        self._paths, self._options = find_files(entries), options
        self._sizes_and_checksums = [_measure(path) for path in self._paths]
        self._library = UserLibrary(library, options.batch_size, options.scale)
        self._file = self._given = 0  # the current file, and the batches given from it
        self._loaded: int | None = None  # the batches that the library has read, if it is open

    def close(self) -> None:
        self._library.close()

    def start_epoch(self) -> None:
        self.go_to([[0, 0]])

    def next_batch(self, batch_number: int, wdl: float) -> Arrays | None:
        from_the_start = self._file == self._given == 0
        while self._file < len(self._paths):
            if self._load(wdl):
                arrays = self._library.copy_batch(
                    f"{self._paths[self._file]}, batch {self._given + 1}"
                )
                self._given += 1
                part = self._options.slice_of(len(arrays.target))
                return Arrays(arrays.stm[part], arrays.nstm[part], arrays.target[part])
            self.go_to([[self._file + 1, 0]])
        if from_the_start:
            self.start_epoch()
            raise self._no_batch()
        return None

    def _load(self, wdl: float) -> bool:
        """The interface can't seek, so resuming reads the current file again from its start."""
        if self._loaded != self._given:
            self._library.open_file(self._paths[self._file])
            if not all(self._library.load(wdl) for _ in range(self._given)):
                return False
        self._loaded = self._given + 1
        return self._library.load(wdl)

    def count_batches(self) -> int:
        self._loaded, total = None, 0
        for path in self._paths:
            self._library.open_file(path)
            while self._library.load(0.0):
                self._library.copy_batch(str(path))  # empty batches could go on for ever
                total += 1
        if not total:
            raise self._no_batch()
        return total

    def sizes_and_checksums(self) -> list[tuple[int, int]]:
        return self._sizes_and_checksums

    def place(self) -> list[list[int]]:
        return [[self._file, self._given]]

    def go_to(self, place: list[list[int]]) -> None:
        [[self._file, self._given]] = place
        self._library.close_file()
        self._loaded = None

    def _no_batch(self) -> DataError:
        more = f" and {len(self._paths) - 1} more" if len(self._paths) > 1 else ""
        return DataError(
            f"{self._paths[0]}{more}: {self._options.library} gave no batch of "
            f"{self._options.batch_size}. Such a library may drop a file's last, short batch: "
            "lower batch_size, or give longer files."
        )


def _refuse_what_needs_our_decoders(options: LoaderOptions) -> None:
    if options.batch_size > _MOST_POSITIONS:
        raise ConfigError(
            f"batch_size is {options.batch_size}, but a loader library numbers positions in 16 "
            f"bits. Use at most {_MOST_POSITIONS}."
        )
    usual = LoaderSettings(library=options.library)
    changed = [name for name, value in usual if getattr(options, name) != value]
    if options.filter == FilterSettings(usual=False):
        changed.remove("filter")
    if changed := changed + ["holdout"] * bool(options.holdout):
        raise ConfigError(
            f"{' and '.join(changed)} can't be used with a loader library, which does its own "
            "reading. Leave out one or the other. To validate, name separate files."
        )


def _measure(path: Path) -> tuple[int, int]:
    with closing(StoredContent(path)) as content:
        return content.size(), zlib.crc32(read_head(path, content))
