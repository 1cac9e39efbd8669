"""Open and measure data files, each once, however many loaders read it.

Measuring a streamed file takes a pass over it. Whatever else needs every block before training
starts, which is counting positions and sampling them for validation, is done in that same pass.
"""

import hashlib
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from stoker.errors import DataError
from stoker.messages import warn
from stoker.nnue.data.blocks import Block, check_report, cut_block
from stoker.nnue.data.content import Content, StreamedContent, open_content
from stoker.nnue.data.decode import Decoder, lenient_decoder
from stoker.nnue.data.files import (
    SKIP_ADVICE,
    DataFile,
    Entry,
    Listing,
    block_edges,
    list_paths,
    name_files,
    read_head,
    same_file_key,
    stamp_of,
)
from stoker.nnue.data.formats import RECORD_BYTES, TEXT, VIRI, detect
from stoker.nnue.data.permutation import order_seed
from stoker.nnue.data.score_check import check_labels
from stoker.nnue.data.settings import ReadingSettings
from stoker.terminal import Progress, say

Visitor = Callable[[Block, int], None]  # gets each block of a streamed file, and its index


def open_files(paths: Sequence[Path], settings: ReadingSettings) -> list[DataFile]:
    """For the tools, which say what is passed over in an archive."""
    return Catalog(log=say).open(paths, settings)


class Catalog:
    """The files that have been opened. All who share a catalog must read with the same settings.

    Args:
        legacy: Find files, and the columns of text, as runs with a loader state before version 3.
        counter: Counts the positions of each streamed file, as it is measured, into `counts`.
        log: Gets a line about the files that are passed over in archives.
    """

    def __init__(
        self,
        *,
        legacy: bool = False,
        counter: Decoder | None = None,
        log: Callable[[str], None] | None = None,
    ) -> None:
        self.legacy, self._counter, self._log = legacy, counter, log
        self.counts: dict[Path, int] = {}
        self._files: dict[Path, DataFile] = {}
        self._head_digests: dict[Path, bytes] = {}  # among many files, checksums can collide

    def switched(self, *, legacy: bool) -> "Catalog":
        """A catalog with the other rules. Only text has to be opened again."""
        other = Catalog(legacy=legacy)
        other._files = {path: file for path, file in self._files.items() if file.format != TEXT}
        return other

    def find(self, entries: Iterable[Entry]) -> list[Path]:
        return Listing(entries, legacy=self.legacy).files

    def overlap_key(self, path: Path) -> object:
        """Equal for the paths to one file, and for open files that start with the same data."""
        return self._head_digests.get(path) or same_file_key(path)

    def open(
        self, paths: Sequence[Path], settings: ReadingSettings, visit: Visitor | None = None
    ) -> list[DataFile]:
        """Identify and measure the files. Only those that weren't open yet are visited.

        A file that is visibly truncated is refused now, rather than late in the first epoch.
        """
        sizes = {path: path.stat().st_size for path in paths if path not in self._files}
        decoder = lenient_decoder(settings)
        suspects = defaultdict(list)  # paths by warning, so that a thousand files give only one
        skipped: list[Path] = []
        is_slow = len(sizes) > 100 or sum(sizes.values()) > 1 << 24
        with Progress("Opening data", sum(sizes.values()), "bytes", show=is_slow) as progress:
            for path in sizes:
                stamp = stamp_of(path)
                with closing(open_content(path)) as content:
                    head = read_head(path, content)
                    dialect, start = detect(path, head, decoder, tables=not self.legacy)
                    is_streamed = isinstance(content, StreamedContent)
                    edges = np.array([start], np.int64)
                    file = DataFile(path, dialect, is_streamed, zlib.crc32(head), edges, 0, {stamp})
                    file = self._measure(file, content, settings, visit, progress)
                    if not settings.skip_bad:
                        _refuse_truncated(file, content)
                    if isinstance(content, StreamedContent):
                        skipped += [path / name.lstrip("/") for name in content.skipped]
                self._files[path], self._head_digests[path] = file, hashlib.sha256(head).digest()
                for warning in check_labels(dialect, head[start:], decoder):
                    suspects[warning].append(path)
        for warning, suspect_paths in suspects.items():
            warn(f"{name_files(suspect_paths)}: {warning}")
        if skipped and self._log:
            self._log(f"Skipped in archives as notes, hidden files or links: {list_paths(skipped)}")
        if sizes:
            self._warn_of_copies(dict.fromkeys(paths))
        return [replace(self._files[path]) for path in paths]  # readers tell files by identity

    def _warn_of_copies(self, paths: Iterable[Path]) -> None:
        """As of a file beside its compressed form, or of parts beside the file that joins them."""
        first: dict[object, Path] = {}
        copies = [path for path in paths if first.setdefault(self.overlap_key(path), path) != path]
        if copies:
            more = f", and {len(copies) - 1} more files repeat others" if len(copies) > 1 else ""
            warn(
                f"{copies[0]} starts with the same data as {first[self.overlap_key(copies[0])]}"
                f"{more}. All are read, so positions come twice. Unless that is meant, leave out "
                "the copies."
            )

    def _measure(
        self,
        file: DataFile,
        content: Content,
        settings: ReadingSettings,
        visit: Visitor | None,
        progress: Progress,
    ) -> DataFile:
        """Complete a file that has only its first edge, and no fingerprint."""
        found = block_edges(file.path, file.format, content, int(file.edges[0]), settings.skip_bad)
        edges, stored_bytes = [next(found)], 0
        if isinstance(content, StreamedContent):
            visitors = [each for each in (visit, self._counter and self._count) if each]
            content.keep_from = edges[0]
            for edge in found:
                if visitors:
                    block = cut_block(file, content.read, edges[-1], edge)
                    for visitor in visitors:
                        visitor(block, len(edges) - 1)
                edges.append(edge)
                content.keep_from = edge
                progress.advance(content.stored_bytes - stored_bytes)
                stored_bytes = content.stored_bytes
        edges += found
        progress.advance(max(file.path.stat().st_size - stored_bytes, 0))
        fingerprint = content.fingerprint(edges[-1])
        return replace(file, edges=np.array(edges, np.int64), fingerprint=fingerprint)

    def _count(self, block: Block, index: int) -> None:
        if self._counter:
            path, seed = block.file.path, order_seed(block.file.checksum, index)
            report = self._counter.count(block.file.dialect, block.data, seed)
            check_report(block, report, self._counter.settings)
            self.counts[path] = report.kept + (self.counts[path] if index else 0)


def _refuse_truncated(file: DataFile, content: Content) -> None:
    if file.format.layout == "records" and (excess := file.size % RECORD_BYTES):
        offset, found = file.size - excess, f"a last record of {excess} bytes rather than 32"
    elif file.format == VIRI and (
        file.size % 4 or (not file.is_streamed and any(content.read(file.size - 4, 4)))
    ):
        offset, found = file.size, "that the file ends in the middle of a game"
    else:
        return
    raise DataError(
        f"{file.path}, byte {offset}: expected {file.format.title}, found {found}. "
        f"It seems cut short. {SKIP_ADVICE}"
    )
