"""The results that `stoker nnue match` leaves in a run's folder, and their table."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from pydantic import BaseModel

from stoker import limits
from stoker.errors import DataError
from stoker.messages import check_version, warn
from stoker.run.folder import RunFolder
from stoker.terminal import format_table
from stoker.writing import write_atomically

FORMAT_VERSION = 1


class MatchResult(BaseModel):
    version: int = FORMAT_VERSION
    net: str  # its path within the run's folder
    sha256: str  # of the net that played, which the run may since have replaced
    opponent: str
    elo: float
    error: float
    games: int
    faults: int  # games that either side lost by a crash, a hang, an illegal move or time
    limit: str

    def save(self, folder: RunFolder, name: str) -> None:
        write_atomically(folder.matches / f"{name}.json", self.model_dump_json(indent=2) + "\n")


def format_matches(folders: Sequence[Path]) -> str:
    """A row for each match of each run, or nothing."""
    rows = []
    for folder in map(RunFolder, folders):
        for result in sorted(_read_results(folder), key=lambda result: -result.elo):
            net = folder.path / result.net
            notes = [f"{result.faults:,} games lost by faults"] if result.faults else []
            if not net.is_file() or hashlib.sha256(net.read_bytes()).hexdigest() != result.sha256:
                notes.append("the net has since been replaced")
            name = folder.path if net == folder.net else net
            elo = f"{result.elo:+z.0f} ± {result.error:.0f}"
            cells = elo, f"{result.games:,}", result.limit, "; ".join(notes)
            rows.append((name, result.opponent, *cells))
    heading = ("match", "against", "Elo (95%)", "games", "search", "")
    return format_table([heading, *rows], right={2, 3}) if rows else ""


def _read_results(folder: RunFolder) -> Iterator[MatchResult]:
    for path in sorted(folder.matches.glob("*.json")):
        try:
            with path.open("rb") as file:
                stored = json.loads(file.read(limits.CONFIG_BYTES))
            version = stored.get("version") if isinstance(stored, dict) else None
            check_version(path, version, FORMAT_VERSION, DataError)
            yield MatchResult.model_validate(stored)
        except DataError as error:
            warn(str(error))
        except (OSError, ValueError, RecursionError):
            warn(f"{path} is left out: expected a match's result. Give the match's command again.")
