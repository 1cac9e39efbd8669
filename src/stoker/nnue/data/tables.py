"""Find the FEN, the score and the result among the columns of a table, by its heading."""

import csv
import re
from dataclasses import dataclass

from stoker.messages import shorten

ABSENT = -1

_FEN = re.compile(r"(?:[1-8pnbrqk]{1,8}/){7}[1-8pnbrqk]{1,8}[^|,;\t\"']*", re.IGNORECASE)
_EPD_LABEL = re.compile(r"[\s;](c9|ce)\s")
_SEPARATORS = "|,;\t"
_PADDING = " \"'"
_ADVICE = "Head the columns to train on `fen`, `score` and `result`."

# A column's name is divided into words, so `eval_cp`, `Game result` and `gameResult` are known.
_NAMES = {
    "fen": {"fen", "epd", "position", "pos", "board"},
    "score": {"score", "eval", "evaluation", "cp", "centipawn", "centipawns", "ce"},
    "result": {"result", "res", "wdl", "outcome", "c9"},
    "mate": {"mate"},
}
_OTHER_WORDS = {
    *("id", "idx", "index", "unnamed", "number", "count", "hash", "key", "weight", "type"),
    *("ply", "plies", "move", "moves", "bestmove", "bm", "pv", "line", "halfmove", "fullmove"),
    *("depth", "seldepth", "nodes", "knodes", "time", "clock", "elo", "rating", "date", "turn"),
    *("is", "has", "check", "capture", "quiet", "phase", "pieces", "material", "opening", "eco"),
    *("side", "color", "colour", "reason", "termination", "event", "site", "url", "comment"),
}


@dataclass(frozen=True)
class Table:
    """The columns of each field, from 0. A space as the separator stands for any blanks."""

    separator: str
    fen: int
    score: int = ABSENT
    result: int = ABSENT
    mate: int = ABSENT


class AmbiguousTable(ValueError):
    """Nothing says what the columns hold."""


def possible_tables(heading: str, row: str) -> tuple[list[Table], str | None]:
    """The ways to read a text's columns, likeliest first, and a warning if that takes a guess.

    `row` is its first line of data. There is no way if the text is not a table, or if it has a FEN
    first and no names for the columns.
    """
    if not (fen := _FEN.search(row)) or _EPD_LABEL.search(row, fen.start()):
        return [], None
    separator, column, width = _row_shape(row, fen)
    names = _column_names(heading, separator, column, width)
    if names is None:
        if column and width - column < 3:
            raise AmbiguousTable
        return _by_order(separator, column, [column + 1, column + 2]) if column else [], None
    cells = _split(row, separator) if separator != " " else []
    boards = [at for at, cell in enumerate(cells) if at in names and _FEN.search(cell)]
    boards.sort(key=lambda at: (_role(names[at]) != "fen", len(_words(names[at]))))
    column, *other_boards = boards or [column]
    others = {at: name for at, name in names.items() if at not in (column, *other_boards)}
    found = _find_labels(others)
    if not found and (unknown := [at for at, name in others.items() if _role(name) is None]):
        listed = shorten(", ".join(repr(names[at]) for at in unknown))
        guess = f"no column is named as a score or a result, so {listed} are read by their values."
        return _by_order(separator, column, unknown), f"{guess} {_ADVICE}"
    missing = {"score", "result"} - found.keys()
    unused = {at: name for at, name in others.items() if at not in found.values()}
    doubtful = [at for at, name in unused.items() if _may_be_label(name, missing)]
    ignored = [repr(names[at]) for at in sorted(doubtful + other_boards)]
    ignored += [f"column {at + 1}" for at in range(column, width) if missing and at not in names]
    used = ({"FEN": column} if other_boards or not found else {}) | found
    read = " and ".join(f"the {role} from {names[at]!r}" for role, at in used.items())
    warning = f"reading {read}, and ignoring {shorten(', '.join(ignored))}. {_ADVICE}"
    return [Table(separator, column, **found)], warning if ignored else None


def _find_labels(names: dict[int, str]) -> dict[str, int]:
    """The column of each label that has one."""
    found: dict[str, int] = {}
    for at in sorted(names, key=lambda at: len(_words(names[at]))):  # `score`, then `static_score`
        if (role := _role(names[at])) in ("score", "result", "mate"):
            found.setdefault(role, at)
    if "score" not in found:
        found.pop("mate", None)  # by itself, it is likely a flag
    return found


def _may_be_label(name: str, missing: set[str]) -> bool:
    """Whether an ignored column might be the score or the result that the user meant."""
    if (role := _role(name)) is None:
        return bool(missing)
    words = set(_words(name))
    return role in ("score", "result") or any(words & _NAMES[label] for label in missing)


def _row_shape(row: str, fen: re.Match[str]) -> tuple[str, int, int]:
    """The row's separator, the column of its FEN, and its number of columns."""
    before, after = row[: fen.start()], row[fen.end() :]
    neighbours = before.rstrip(_PADDING)[-1:] or after.lstrip(_PADDING)[:1]
    if neighbours and neighbours in _SEPARATORS:
        cells = _split(f"{before}\0{after}", neighbours)
        column = next(at for at, cell in enumerate(cells) if "\0" in cell)
        return neighbours, column, len(cells)
    column = len(before.strip(_PADDING).split())
    return " ", column, column + 1 + len(row[fen.start() :].split()[6:])


def _split(line: str, separator: str) -> list[str]:
    if separator == " ":
        return line.split()
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def _column_names(heading: str, separator: str, fen: int, width: int) -> dict[int, str] | None:
    """Each column's name, from the last line of the heading that is not a title or a rule."""
    for line in reversed(heading.splitlines()):
        line = line.lstrip("\ufeff").removeprefix("#")
        own = next((each for each in separator + _SEPARATORS if each in line and each != " "), " ")
        cells = [cell.strip(_PADDING + "\t") for cell in _split(line, own)]
        # R leaves out the name of the index, so the FEN's name says how the others line up.
        fens = [at for at, cell in enumerate(cells) if _role(cell) == "fen"]
        is_label = [_role(cell) in ("score", "result") for cell in cells]
        is_prose = own == " " and not (any(is_label) and (fens or separator == " "))
        if is_prose or len(cells) < 2:
            continue
        has_known_name = any(cell and " " not in cell and _role(cell) for cell in cells)
        is_named = any(is_label) or has_known_name
        if len(cells) == width and (fen in fens or (is_named and not is_label[fen])):
            return dict(enumerate(cells))
        if fens and fens[0] <= fen and (own != " " or all(map(_role, cells))):
            return dict(enumerate(cells, fen - fens[0]))
    return None


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[cC]9|[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


def _role(name: str) -> str | None:
    """What a column of this name holds: a key of `_NAMES`, "other", or None if it is unknown."""
    words = set(_words(name))
    if not name or words & _OTHER_WORDS:
        return "other"
    return next((role for role in ("result", "mate", "score", "fen") if words & _NAMES[role]), None)


def _by_order(separator: str, fen: int, columns: list[int]) -> list[Table]:
    """Of two columns, the first is likelier the score. One alone is tried as the result first."""
    first, second = [*columns, ABSENT][:2]
    score_first = Table(separator, fen, score=first, result=second)
    result_first = Table(separator, fen, score=second, result=first)
    return [result_first, score_first] if second == ABSENT else [score_first, result_first]
