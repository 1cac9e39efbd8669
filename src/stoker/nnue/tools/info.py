"""`stoker nnue info`: statistics of data files, collected in bounded memory, and their display."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from rich.columns import Columns
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from stoker import native
from stoker.nnue.data.blocks import PositionBlock, read_positions
from stoker.nnue.data.decode import Records
from stoker.nnue.data.files import DataFile
from stoker.nnue.data.formats import TEXT, Format
from stoker.nnue.data.settings import FilterSettings, ReadingSettings
from stoker.nnue.tools.inputs import ReadProgress
from stoker.terminal import format_bytes, format_table, printable

_SCORE_STEP = 10
_BIN_STARTS = _SCORE_STEP * np.arange(-1024, 1024)
_MAX_HASHES, _MAX_ARRAYS = 1 << 21, 1 << 12
_SCALES = np.geomspace(10, 10_000, 700)
_MIN_TO_FIT = 200  # positions with a score and a result

_BAR_WIDTH = 17
_EIGHTHS = " ▏▎▍▌▋▊▉"
_SCORE_BINS = 11
_BIN_WIDTHS = (20, 40, 100, 200, 400, 1000, 2000)
_PIECE_BINS = [(2, 4), *((low, low + 2) for low in range(5, 29, 3)), (29, 31), (32, 32)]
_RESULT_NAMES = {
    "white_won": "White won",
    "black_won": "Black won",
    "stm_won": "Mover won",
    "stm_lost": "Mover lost",
    "drawn": "Drawn",
    "unknown": "Unknown",
}

Row = tuple[str, ...]


class Histograms:
    """Counts of positions by result, pieces and score. Labels are for the side to move."""

    def __init__(self) -> None:
        dtype = native.load().dtype("Histograms")
        self._words = np.zeros(dtype.itemsize // 8, np.int64)  # every field is a 64-bit count
        [self._counts] = self._words.view(dtype)
        self.outcomes, self.pieces = self._counts["outcomes"], self._counts["pieces"]

    def add(self, positions: Records) -> None:
        library = native.load()
        library.c.stoker_add_to_histograms(
            library.ffi.from_buffer("ChessPosition[]", positions),
            len(positions),
            library.ffi.from_buffer("Histograms *", self._words),
        )

    def merge(self, other: "Histograms") -> None:
        self._words += other._words

    @property
    def positions(self) -> int:
        return int(self.pieces.sum())

    @property
    def mates(self) -> int:
        return int(self._counts["mates"].sum())

    @property
    def without_score(self) -> int:
        return int(self._counts["without_score"])

    def score_histogram(self, width: int) -> dict[int, int]:
        """Counts by each bin's lowest score, without mates. `width` is a multiple of 10."""
        counts = self._counts["scores"].sum(axis=0)
        histogram: Counter[int] = Counter()
        for low, count in zip(_BIN_STARTS[counts > 0], counts[counts > 0], strict=True):
            histogram[int(low) // width * width] += int(count)
        return histogram

    def fit_scale(self) -> int | None:
        """The scale at which `sigmoid(score/scale)` predicts results with the least squared error.

        None if there are too few positions, or if the scores hardly predict the results.
        """
        lost, drawn, won, _ = self._counts["scores"]
        counts = lost + drawn + won
        if counts.sum() < _MIN_TO_FIT:
            return None
        used = counts > 0
        scores = _BIN_STARTS[used] + (_SCORE_STEP - 1) / 2
        leads = np.tanh(scores / (2 * _SCALES[:, None]))  # 2*sigmoid - 1, as results are -1, 0, 1
        gains = (leads * (2 * (won - lost)[used] - leads * counts[used])).sum(axis=1)
        best = int(gains.argmax())
        is_clear = 0 < best < len(_SCALES) - 1 and gains[best] > 0.01 * (won + lost).sum()
        return round(_SCALES[best]) if is_clear else None


class BoardSample:
    """Counts duplicates from a sample: the distinct boards whose hashes are under a limit.

    The limit halves whenever the sample grows too large. All copies of a board share a hash, so
    repeated boards and single boards are sampled at the same rate.
    """

    def __init__(self) -> None:
        self._halvings = 0
        self._hashes: list[NDArray[np.uint64]] = [np.empty(0, np.uint64)]
        self._held = self._positions = 0
        self._has_repeats = False

    @property
    def is_exact(self) -> bool:
        self._compact()
        return not self._halvings

    def add(self, positions: Records) -> None:
        library, hashes = native.load(), np.empty(len(positions), np.uint64)
        count = library.c.stoker_sample_hashes(
            library.ffi.from_buffer("ChessPosition[]", positions),
            len(positions),
            self._limit,
            library.ffi.from_buffer("uint64_t[]", hashes),
        )
        self._hold(hashes[:count].copy(), len(positions))

    def merge(self, other: "BoardSample") -> None:
        self._halvings = max(self._halvings, other._halvings)
        self._has_repeats |= other._has_repeats
        self._hold(np.concatenate(other._hashes), other._positions)

    def duplicates(self) -> int:
        """How many positions repeat an earlier one."""
        self._compact()
        return max(self._positions - (self._held << self._halvings), 0) if self._has_repeats else 0

    @property
    def _limit(self) -> int:
        return (1 << 64 - self._halvings) - 1

    def _hold(self, hashes: NDArray[np.uint64], positions: int) -> None:
        self._hashes.append(hashes)
        self._held += len(hashes)
        self._positions += positions
        if self._held > 2 * _MAX_HASHES or len(self._hashes) > _MAX_ARRAYS:
            self._compact()

    def _compact(self) -> None:
        hashes = np.concatenate(self._hashes)
        hashes.sort()
        distinct = np.append(hashes[:1], hashes[1:][hashes[1:] != hashes[:-1]])
        self._has_repeats |= len(distinct) < len(hashes)
        while (held := np.count_nonzero(distinct <= self._limit)) > _MAX_HASHES:
            self._halvings += 1
        self._hashes, self._held = [distinct[:held]], int(held)


@dataclass
class DataStats:
    """Statistics of one file, or of several together."""

    formats: set[Format] = field(default_factory=set)
    stored_bytes: int = 0
    every: Histograms = field(default_factory=Histograms)
    kept: Histograms = field(default_factory=Histograms)  # by the default filter
    boards: BoardSample = field(default_factory=BoardSample)
    games: int = 0  # counted only in PGN
    other_variants: int = 0
    bad_records: int = 0
    first_fault: str | None = None

    def merge(self, other: "DataStats") -> None:
        self.formats |= other.formats
        self.stored_bytes += other.stored_bytes
        self.every.merge(other.every)
        self.kept.merge(other.kept)
        self.boards.merge(other.boards)
        self.games += other.games
        self.other_variants += other.other_variants
        self.bad_records += other.bad_records
        self.first_fault = self.first_fault or other.first_fault

    def results(self) -> dict[str, int]:
        """Counts of results by colour, or for the side to move if a format has no colours."""
        white, black = self.every.outcomes  # by the side to move: lost, drawn, won, unknown
        if all(format.default_perspective for format in self.formats):
            lost, drawn, won, unknown = (white + black[[2, 1, 0, 3]]).tolist()
            return {"white_won": won, "drawn": drawn, "black_won": lost, "unknown": unknown}
        lost, drawn, won, unknown = (white + black).tolist()
        return {"stm_won": won, "drawn": drawn, "stm_lost": lost, "unknown": unknown}

    def as_json(self) -> dict[str, Any]:
        return {
            "format": "+".join(sorted(format.name for format in self.formats)),
            "bytes": self.stored_bytes,
            "positions": self.every.positions,
            "kept_by_filter": self.kept.positions,
            "corrupt": self.bad_records,
            "first_fault": self.first_fault,
            "other_variants": self.other_variants,
            "duplicates": self.boards.duplicates(),
            "duplicates_exact": self.boards.is_exact,
            "scale": self.kept.fit_scale(),
            "results": self.results(),
            "without_score": self.every.without_score,
            "mate_scores": self.every.mates,
            "scores": self.every.score_histogram(100),
            "pieces": {at: int(count) for at, count in enumerate(self.every.pieces) if count},
        }


def collect_stats(file: DataFile, settings: ReadingSettings, progress: ReadProgress) -> DataStats:
    """Read a whole file. `settings` must have no filter, and must skip bad records."""
    stats = DataStats({file.format}, file.path.stat().st_size)
    for block, kept in _unfiltered_and_filtered(file, settings):
        stats.every.add(block.positions)
        stats.boards.add(block.positions)
        stats.kept.add(kept.positions)
        stats.bad_records += block.bad_records
        stats.first_fault = stats.first_fault or block.first_fault
        stats.games += block.games
        stats.other_variants += block.other_variants
        progress.add(block)
    return stats


def _unfiltered_and_filtered(
    file: DataFile, settings: ReadingSettings
) -> Iterator[tuple[PositionBlock, PositionBlock]]:
    blocks = read_positions(file, settings)
    if not file.format.default_filter:
        return ((block, block) for block in blocks)
    default = settings.model_copy(update={"filter": FilterSettings()})
    return zip(blocks, read_positions(file, default), strict=True)


def file_row(path: Path, stats: DataStats) -> Row:
    """One file's row in the table that is shown for several files."""
    counts = stats.every.positions, stats.kept.positions, stats.bad_records
    [format] = stats.formats
    size, scale = format_bytes(stats.stored_bytes), str(stats.kept.fit_scale() or "-")
    return format.name, size, *(f"{count:,}" for count in counts), scale, str(path)


def show(total: DataStats, files: Sequence[Row]) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    if len(files) > 1:
        heading = ("format", "size", "positions", "after filter", "corrupt", "scale", "file")
        console.print(
            format_table([heading, *files], right=range(1, 6)), "", sep="\n", soft_wrap=True
        )
    titles = sorted("text" if format == TEXT else format.title for format in total.formats)
    name = printable(files[0][-1]) if len(files) == 1 else f"All {len(files)} files"
    details = f"  {', '.join(titles)}, {format_bytes(total.stored_bytes)}\n"
    console.print(Text.assemble((name, "bold"), (details, "dim")), soft_wrap=True)
    console.print(_summary_table(total))
    if total.every.positions:
        ascii_only = console.options.ascii_only
        results = {_RESULT_NAMES[key]: count for key, count in total.results().items() if count}
        scores = _chart("Score for the side to move", _score_bins(total), "cyan", ascii_only)
        pieces = _chart("Pieces on the board", _piece_bins(total), "magenta", ascii_only)
        console.print("", _chart("Result", results, "green", ascii_only), "", sep="\n")
        console.print(Columns([scores, pieces] if _score_bins(total) else [pieces], padding=(0, 4)))
    if total.first_fault:
        fault = printable(total.first_fault)
        console.print(Text.assemble(("\nFirst fault: ", "red"), fault), soft_wrap=True)


def _summary_table(stats: DataStats) -> RenderableType:
    every, table = stats.every, Table.grid(padding=(0, 2))
    table.add_column()
    table.add_column(justify="right", style="bold")
    table.add_column(justify="right")
    table.add_column(style="dim")

    def add_share(name: str, count: int, remark: str) -> None:
        table.add_row(name, f"{count:,}", f"{count / max(every.positions, 1):.1%}", remark)

    games = f"in {stats.games:,} games" if stats.games and len(stats.formats) == 1 else ""
    table.add_row("Positions", f"{every.positions:,}", "", games)
    if any(format.default_filter for format in stats.formats):
        add_share("After the filter", stats.kept.positions, "what training uses by default")
    if every.without_score:
        add_share("Without a score", every.without_score, "")
    add_share("Mate scores", every.mates, "beyond 10000")
    estimated = "" if stats.boards.is_exact else ", estimated"
    add_share("Duplicates", stats.boards.duplicates(), f"repeats of a board{estimated}")
    if stats.other_variants:
        table.add_row("Other variants", f"{stats.other_variants:,}", "", "games left out")
    corrupt = Text(f"{stats.bad_records:,}", "red" if stats.bad_records else "")
    table.add_row("Corrupt", corrupt, "", "records or games")
    scale = stats.kept.fit_scale()
    remark = "for loss.scale" if scale else "the scores don't predict the results"
    table.add_row("Suggested scale", str(scale or "none"), "", remark)
    return table


def _score_bins(stats: DataStats) -> dict[str, int]:
    """The narrowest round bins about zero that leave at most a sixth in the two outermost."""
    counts, half = stats.every.score_histogram(10), _SCORE_BINS // 2
    if not counts:
        return {}
    for width in _BIN_WIDTHS:
        bins = dict.fromkeys(range(-half, half + 1), 0)
        for low, count in counts.items():
            bins[max(-half, min((low + width // 2) // width, half))] += count
        if bins[-half] + bins[half] <= sum(counts.values()) / 6:
            break
    edge = half * width - width // 2
    names = {-half: f"< -{edge}", 0: "0", half: f">= {edge}"}
    return {names.get(at, f"{at * width:+}"): count for at, count in bins.items()}


def _piece_bins(stats: DataStats) -> dict[str, int]:
    return {
        f"{low}-{high}" if high > low else str(high): int(stats.every.pieces[low : high + 1].sum())
        for low, high in _PIECE_BINS
    }


def _chart(title: str, counts: dict[str, int], colour: str, ascii_only: bool) -> RenderableType:
    table = Table.grid(padding=(0, 1))
    table.title = Text(title, "bold not italic", justify="left")
    table.add_column(justify="right")
    table.add_column(justify="right")
    table.add_column(width=_BAR_WIDTH, style=colour)
    for name, count in counts.items():
        whole, part = divmod(round(8 * _BAR_WIDTH * count / max(counts.values())), 8)
        bar = "#" * whole if ascii_only else "█" * whole + _EIGHTHS[part].strip()
        table.add_row(name, f"{count / sum(counts.values()):.1%}", bar)
    return table
