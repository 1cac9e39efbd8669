"""Calling the C decoders. Their records are described in csrc/nnue/data/chess_data_api.h."""

from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from stoker import native
from stoker.nnue.data.formats import Dialect, Format
from stoker.nnue.data.settings import FilterSettings, Part, ReadingSettings

Records = NDArray[np.void]

NO_SCORE = -32768
RESULT_WIN = 60000  # a loss is 0 and a draw is half of this
NO_RESULT = 65535

_BOARD = [("occupied", "<u8"), ("pieces", "u1", 16)]
_LABEL = [("score", "<i2"), ("result", "<u2")]

# ChessSample: the board turned for the side to move, with that side's score and result.
SAMPLE = np.dtype([*_BOARD, *_LABEL, ("unused", "<u4")])

# ChessPosition: the board as in marlinformat, White's score and result, and a viriformat move.
# Where a format doesn't say, ply is -1, move is 0, and en_passant is 64.
POSITION = np.dtype(
    [
        *_BOARD,
        ("ply", "<i4"),
        *_LABEL,
        ("move", "<u2"),
        ("clock", "<u2"),
        ("black_to_move", "?"),
        ("en_passant", "u1"),
        ("unused", "<u2"),
    ]
)

CACHE_LINE = 64

_OPEN_FILTER = {"max_ply": (1 << 31) - 1, "max_score": 32767, "max_pieces": 32}


@dataclass(frozen=True)
class Report:
    kept: int
    seen: int  # sound positions, before the filter
    bad_records: int
    bad_bytes: int
    fault: str | None  # what was found in the first bad record
    fault_offset: int


class Decoder:
    """Decodes blocks of any format to `dtype` records. Several threads may use one at once."""

    def __init__(
        self,
        settings: ReadingSettings,
        dtype: np.dtype[np.void],
        holdout: float = 0.0,
        part: Part = "train",
    ) -> None:
        self.settings, self.dtype, self.holdout, self.part = settings, dtype, holdout, part
        self._library = native.load()
        self._options: dict[Dialect, Any] = {}

    def options_for(self, dialect: Dialect) -> Any:
        """A `DecodeOptions *`, which is valid for as long as the caller refers to it."""
        if dialect not in self._options:
            options = self._library.ffi.new("DecodeOptions *", self._describe(dialect))
            self._options[dialect] = options
        return self._options[dialect]

    def decode_into(self, output: Records, dialect: Dialect, data: memoryview, seed: int) -> Report:
        """Write as many as fit. If the report's `kept` is more, call again with more room."""
        ffi, options = self._library.ffi, self.options_for(dialect)
        report = self._library.c.stoker_decode(
            options,
            ffi.from_buffer("uint8_t[]", data),
            len(data),
            seed,
            ffi.from_buffer(output.data),
            len(output),
        )
        fault = cast(bytes, ffi.string(report.fault)).decode() if report.fault else None
        return Report(
            report.kept,
            report.seen,
            report.bad_records,
            report.bad_bytes,
            fault,
            report.fault_offset,
        )

    def decode(self, dialect: Dialect, data: memoryview, seed: int = 0) -> tuple[Records, Report]:
        records = np.empty(3 * len(data) // dialect.format.position_bytes, self.dtype)
        report = self.decode_into(records, dialect, data, seed)
        if report.kept > len(records):
            records = np.empty(report.kept, self.dtype)
            self.decode_into(records, dialect, data, seed)
        return records[: report.kept], report

    def count(self, dialect: Dialect, data: memoryview, seed: int = 0) -> Report:
        return self.decode_into(np.empty(0, self.dtype), dialect, data, seed)

    def _describe(self, dialect: Dialect) -> dict[str, object]:
        settings = self.settings
        return {
            "format": _constant("format", dialect.format.name),
            "columns": _constant("columns", dialect.columns),
            "signed_results": dialect.signed_results,
            "score_view": _constant("view", settings.score_view or "usual"),
            "result_view": _constant("view", settings.result_view or "usual"),
            "filter": {
                **_OPEN_FILTER,
                **filter_rules(settings.filter, dialect.format),
                "skip_randomly": _of_32_bits(settings.filter.skip_randomly),
            },
            "holdout": _of_32_bits(self.holdout),
            "keep_holdout": self.part == "holdout",
            "full_positions": self.dtype == POSITION,
            "skip_bad": settings.skip_bad,
        }


def empty_samples(count: int) -> Records:
    """Aligned, because a sample that straddles two cache lines takes twice as long to draw."""
    memory = np.empty(count * SAMPLE.itemsize + CACHE_LINE, np.uint8)
    return memory[-memory.ctypes.data % CACHE_LINE :][: count * SAMPLE.itemsize].view(SAMPLE)


def copy_samples(samples: Records, to: Records) -> None:
    """To the start of `to`, as bytes: NumPy would copy them field by field."""
    to.view(np.uint8)[: samples.nbytes] = samples.view(np.uint8)


def lenient_decoder(settings: ReadingSettings | None = None) -> Decoder:
    """For a look at a file's first bytes: it keeps every sound position, and passes the others."""
    everything = {"filter": FilterSettings(usual=False), "skip_bad": True}
    return Decoder((settings or ReadingSettings()).model_copy(update=everything), POSITION)


def filter_rules(settings: FilterSettings, format: Format) -> dict[str, float]:
    """The rules that apply to this format: those that are set, over its usual ones."""
    chosen = settings.model_dump(exclude={"usual"}, exclude_defaults=True)
    return {**(format.usual_filter if settings.usual else {}), **chosen}


def find_boundary(format: Format, data: memoryview) -> int:
    """An early offset at which `data`, cut from a file, can be decoded; 0 if there is none."""
    library = native.load()
    pointer = library.ffi.from_buffer("uint8_t[]", data)
    return int(library.c.stoker_find_boundary(_constant("format", format.name), pointer, len(data)))


def _constant(kind: str, name: str) -> int:
    return int(getattr(native.load().c, f"{kind}_{name}".upper()))


def _of_32_bits(share: float) -> int:
    return int(share * (1 << 32))
