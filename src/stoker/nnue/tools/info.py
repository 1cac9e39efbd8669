"""What `stoker nnue info` shows of data files: tables and bar charts."""

from collections.abc import Sequence
from pathlib import Path

from rich.columns import Columns
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from stoker.nnue.data.formats import TEXT
from stoker.nnue.tools.stats import DataStats
from stoker.terminal import format_bytes, format_table, printable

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
