"""Read PGN files. csrc/formats/pgn.c replays their games."""

import re
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from stoker import limits, native
from stoker.errors import DataError
from stoker.messages import warn
from stoker.nnue.data.blocks import PositionBlock
from stoker.nnue.data.decode import Decoder, DecodeReport, Records, lenient_decoder
from stoker.nnue.data.files import (
    BLOCK_BYTES,
    SKIP_ADVICE,
    SeekableContent,
    open_content,
    read_head,
)
from stoker.nnue.data.formats import BINPACK, Dialect, Format
from stoker.nnue.data.permutation import order_seed
from stoker.nnue.data.score_check import is_contradicted
from stoker.nnue.data.settings import ReadingSettings
from stoker.reading import quote_bytes

PGN = Format("pgn", "PGN", "games", 40, "stm", BINPACK.default_filter)

_TAG = re.compile(rb'(?:^|(?<=[\r\n]))(?:\xef\xbb\xbf)?[ \t]*\[[ \t]*\w+[ \t]*"[^\r\n\0]*"[ \t]*\]')
_FIRST_MOVE = re.compile(rb"(?:^|[\r\n])(?:\xef\xbb\xbf)?[ \t]*1\. *N?[a-h][1-4][^\r\n\0/]{6}")
_PART_OF_A_GAME = re.compile(rb"[\[}]")  # text before the first game is a title if it has none
_QUOTED_BYTES = 40


@dataclass(frozen=True)
class PgnFile:
    format: ClassVar[Format] = PGN
    path: Path
    start: int  # the offset of the first game, after any title
    line: int  # its line number
    size: int | None  # None for a streamed file


def open_pgn(path: Path, settings: ReadingSettings) -> PgnFile | None:
    """Open a PGN file, or return None if the file is not PGN."""
    with closing(open_content(path)) as content:
        head = read_head(path, content)
        if b"\0" in head[:256]:  # as in every binary format
            return None
        starts = [found.start() for mark in (_TAG, _FIRST_MOVE) if (found := mark.search(head))]
        if not starts:
            return None
        size = content.size() if isinstance(content, SeekableContent) else None
    start = 0 if _PART_OF_A_GAME.search(head[: min(starts)]) else min(starts)
    file = PgnFile(path, start, 1 + _count_lines(head[:start]), size)
    positions, _ = _decode(lenient_decoder(settings), head[file.start :], is_last=True, seed=0)
    if is_contradicted(positions, "score"):
        advice = "Leave out" if settings.score_view == "white" else "Give"
        warn(
            f"{path}: the material suggests that Black's scores have the wrong sign. "
            f"{advice} --score-view white."
        )
    return file


def read_pgn(file: PgnFile, settings: ReadingSettings) -> Iterator[PositionBlock]:
    decoder, offset, size = Decoder(settings, "ChessPosition"), file.start, BLOCK_BYTES
    line, any_bad = file.line, False
    with closing(open_content(file.path)) as content:
        for index in count():
            text = content.read(offset, size)
            is_last = len(text) < size
            positions, report = _decode(decoder, text, is_last, order_seed(file.path.name, index))
            decoded, fault = DecodeReport.from_c(report.decoded), None
            if decoded.fault and not any_bad:
                any_bad, fault = True, _describe_fault(file.path, line, text, decoded)
                if not settings.skip_bad:
                    raise DataError(f"{fault} {SKIP_ADVICE}")
            data, counts = text[: report.consumed], (decoded.seen, decoded.bad_records)
            yield PositionBlock(
                positions, data, *counts, fault, report.games, report.other_variants
            )
            if is_last:
                return
            offset += len(data)
            line += _count_lines(data)
            size = BLOCK_BYTES if data else 2 * size  # no whole game fitted, so read more
            if size > limits.PGN_GAME_BYTES:
                raise DataError(
                    f"{file.path}, line {line}: expected PGN, found a game longer than the "
                    f"limit of {limits.PGN_GAME_BYTES:,} bytes. Remove it."
                )


def _decode(decoder: Decoder, text: bytes, is_last: bool, seed: int) -> tuple[Records, Any]:
    library = native.load()
    positions = np.empty(len(text) // 2, decoder.dtype)  # no move is shorter than two bytes
    report = library.c.stoker_decode_pgn(
        decoder.options_for(Dialect(BINPACK)),  # PGN has binpack's filter and perspective
        text,
        len(text),
        is_last,
        seed,
        library.ffi.from_buffer("ChessPosition[]", positions),
        len(positions),
    )
    return positions[: report.decoded.kept], report


def _describe_fault(path: Path, first_line: int, text: bytes, decoded: DecodeReport) -> str:
    quoted = re.split(rb"[\r\n]", text[decoded.fault_offset :][:_QUOTED_BYTES])[0]
    line = first_line + _count_lines(text[: decoded.fault_offset])
    return f"{path}, line {line}: expected PGN, found {decoded.fault}: {quote_bytes(quoted)}."


def _count_lines(text: bytes) -> int:
    return text.count(b"\n") or text.count(b"\r")
