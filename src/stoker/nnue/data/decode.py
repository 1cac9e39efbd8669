"""Call the C decoders. Their records are described in csrc/formats/formats_api.h.

Give `from_buffer` an array, not its `.data`, and never keep in a variable what it returns for a
memoryview. A traceback keeps variables, and CPython can crash if it collects a borrowed memoryview.
"""

import re
from dataclasses import asdict, dataclass
from typing import Any, Literal, cast

import numpy as np
from numpy.typing import NDArray

from stoker import native
from stoker.errors import DataError
from stoker.messages import shorten
from stoker.nnue.data.formats import Dialect, Format
from stoker.nnue.data.settings import FilterSettings, Part, ReadingSettings

Bytes = bytes | memoryview
Records = NDArray[np.void]  # an array of either struct
Struct = Literal["ChessSample", "ChessPosition"]  # for training, and for the data tools

CACHE_LINE = 64

# The limits of a filter without rules. Every other field of ChessFilter is then zero.
_KEEP_ALL = {
    "max_ply": (1 << 31) - 1,
    "max_score": 32767,
    "max_pieces": 32,
    "max_disagreement": 32767,
}


@dataclass(frozen=True)
class DecodeReport:
    kept: int  # positions that passed the filter
    seen: int  # valid positions, before the filter
    bad_records: int
    bad_bytes: int
    fault: str | None  # a description of the first bad record
    fault_offset: int
    games: int  # counted only in PGN
    other_variants: int  # PGN games that were skipped

    @classmethod
    def from_c(cls, report: Any) -> "DecodeReport":
        fault = _fault_text(report.fault) if report.fault else None
        counts = report.kept, report.seen, report.bad_records, report.bad_bytes
        return cls(*counts, fault, report.fault_offset, report.games, report.other_variants)


class Decoder:
    """Decodes and filters blocks of any format. Several threads may use one decoder at once."""

    def __init__(
        self, settings: ReadingSettings, struct: Struct, holdout: float = 0.0, part: Part = "train"
    ) -> None:
        self.settings, self.holdout, self.part = settings, holdout, part
        self._library, self._struct = native.load(), struct
        self.dtype = self._library.dtype(struct)
        self._options: dict[Dialect, Any] = {}

    def options_for(self, dialect: Dialect) -> Any:
        """A `DecodeOptions *`, which is valid for as long as the caller refers to it."""
        if dialect not in self._options:
            options = self._library.ffi.new("DecodeOptions *", self._option_fields(dialect))
            self._options[dialect] = options
        return self._options[dialect]

    def decode_into(
        self, output: Records, dialect: Dialect, data: Bytes, seed: int
    ) -> DecodeReport:
        """Write as many records as fit. If the report's `kept` is more, retry with more room."""
        ffi, options = self._library.ffi, self.options_for(dialect)
        report = self._library.c.stoker_decode(
            options, ffi.from_buffer(data), len(data), seed, ffi.from_buffer(output), len(output)
        )
        return DecodeReport.from_c(report)

    def decode(self, dialect: Dialect, data: Bytes, seed: int = 0) -> tuple[Records, DecodeReport]:
        records = np.empty(3 * len(data) // dialect.format.position_bytes, self.dtype)
        report = self.decode_into(records, dialect, data, seed)
        if report.kept > len(records):
            records = np.empty(report.kept, self.dtype)
            self.decode_into(records, dialect, data, seed)
        return records[: report.kept], report

    def count(self, dialect: Dialect, data: Bytes, seed: int = 0) -> DecodeReport:
        return self.decode_into(np.empty(0, self.dtype), dialect, data, seed)

    def _option_fields(self, dialect: Dialect) -> dict[str, object]:
        settings, by_pieces = self.settings, self.settings.filter.skip_by_pieces or ()
        is_full, table = self._struct == "ChessPosition", dialect.table
        return {
            "format": c_enum("format", dialect.format.name),
            "columns": c_enum("columns", dialect.columns),
            "table": asdict(table) | {"separator": ord(table.separator)} if table else {},
            "signed_results": dialect.signed_results,
            "keep_unlabelled": dialect.is_unlabelled and is_full,
            "score_view": c_enum("perspective", settings.score_view or "default"),
            "result_view": c_enum("perspective", settings.result_view or "default"),
            "filter": {
                **_KEEP_ALL,
                **filter_rules(settings.filter, dialect.format),
                "skip_randomly": _as_32_bit_fraction(settings.filter.skip_randomly),
                "has_rare_rules": bool(by_pieces) or settings.filter.max_disagreement is not None,
                "skip_by_pieces": list(map(_as_32_bit_fraction, by_pieces)),
            },
            "holdout": _as_32_bit_fraction(self.holdout),
            "keep_holdout": self.part == "holdout",
            "full_positions": is_full,
            "skip_bad": settings.skip_bad,
        }


def lenient_decoder(settings: ReadingSettings) -> Decoder:
    """A decoder for inspecting a file's first bytes. It filters nothing and skips bad records."""
    lenient = {"filter": FilterSettings(usual=False), "skip_bad": True}
    return Decoder(settings.model_copy(update=lenient), "ChessPosition")


def filter_rules(settings: FilterSettings, format: Format) -> dict[str, float]:
    """The format's default rules, overridden by the rules that `settings` sets."""
    chosen = settings.model_dump(exclude={"usual"}, exclude_defaults=True)
    return {**(format.default_filter if settings.usual else {}), **chosen}


def find_boundary(format: Format, data: Bytes) -> int:
    """An early offset in `data`, a slice of a file, at which decoding can start; 0 if none."""
    library, code = native.load(), c_enum("format", format.name)
    return int(library.c.stoker_find_boundary(code, library.ffi.from_buffer(data), len(data)))


def read_fen(fen: str) -> Records:
    """An array of one ChessSample, without labels.

    Only the board and the side to move are read, so EPD and lines of text data will do too.
    """
    fields = " ".join(re.split(r"[\s|;,]+", fen.strip().strip("\"'"), maxsplit=2)[:2])
    library, text, sample = native.load(), fields.encode(errors="replace"), empty_samples(1)
    pointer = library.ffi.from_buffer("ChessSample[]", sample)
    report = library.c.stoker_read_fen(text, len(text), pointer)
    if report.fault:
        found = _fault_text(report.fault) + (f" (see rank {report.rank})" if report.rank else "")
        raise DataError(f"expected a position, found {found}: {shorten(fields)!r}")
    return sample


def empty_samples(count: int) -> Records:
    """Allocate aligned samples. One that straddles two cache lines takes twice as long to draw."""
    dtype = native.load().dtype("ChessSample")
    memory = np.empty(count * dtype.itemsize + CACHE_LINE, np.uint8)
    return memory[-memory.ctypes.data % CACHE_LINE :][: count * dtype.itemsize].view(dtype)


def copy_samples(samples: Records, to: Records) -> None:
    """Copy to the start of `to` as bytes, because NumPy would copy field by field."""
    to.view(np.uint8)[: samples.nbytes] = samples.view(np.uint8)


def c_enum(prefix: str, name: str) -> int:
    return int(getattr(native.load().c, f"{prefix}_{name}".upper()))


def _fault_text(fault: Any) -> str:
    return cast(bytes, native.load().ffi.string(fault)).decode("ascii")


def _as_32_bit_fraction(share: float) -> int:
    return int(share * (1 << 32))
