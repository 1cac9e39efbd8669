"""Play two sides against each other, in pairs of games that share an opening."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import astuple, dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import chess

from stoker.errors import SetupError, StokerError
from stoker.messages import warn
from stoker.nnue.play.elo import Sprt, estimate_elo
from stoker.nnue.play.engine import Engine, EngineFault
from stoker.nnue.play.game import BLACK_WON, Adjudication, Limit, play_game, uci_position
from stoker.nnue.play.game_file import job_id, open_game_file
from stoker.nnue.play.match_pgn import Record, format_game, read_pairs, record_of
from stoker.nnue.play.openings import Openings
from stoker.nnue.play.sides import Side
from stoker.nnue.play.workers import play_in_order
from stoker.terminal import Progress, say

_SHORT_DEPTH, _SHORT_NODES = 5, 2000

_Versions = dict[Path, tuple[int, int] | None]


@dataclass(frozen=True)
class Match:
    sides: tuple[Side, Side]
    limit: Limit
    rules: Adjudication
    openings: Openings
    answers: Sequence[object] = ()  # of `verify_sides`: they show a new engine behind a script

    @cached_property
    def id(self) -> str:
        engines = [side.engine.identity() for side in self.sides]
        settings = astuple(self.limit), astuple(self.rules), self.openings.identity()
        return job_id(engines, self.answers, *settings)

    @property
    def short_limit(self) -> Limit:
        """For searches outside the games: brief, and of a kind that the engines must know."""
        if self.limit.nodes:
            return Limit(nodes=min(self.limit.nodes, _SHORT_NODES))
        return Limit(depth=min(self.limit.depth or _SHORT_DEPTH, _SHORT_DEPTH))


@dataclass
class Tally:
    """Counts for the first side. A pair that repeats an earlier one, move for move, is left out."""

    pentanomial: list[int] = field(default_factory=lambda: [0] * 5)
    games: Counter[int] = field(default_factory=Counter)  # by half points
    faults: tuple[Counter[str], Counter[str]] = field(
        default_factory=lambda: (Counter(), Counter())
    )
    repeated_pairs: int = 0
    _seen: set[bytes] = field(default_factory=set)

    @property
    def played_pairs(self) -> int:
        return sum(self.pentanomial) + self.repeated_pairs

    def add(self, as_white: Record, as_black: Record) -> None:
        if (moves := as_white.moves + as_black.moves) in self._seen:
            self.repeated_pairs += 1
            return
        self._seen.add(moves)
        half_points = as_white.result, 2 - as_black.result
        self.pentanomial[sum(half_points)] += 1
        self.games.update(half_points)
        for record, earned in zip((as_white, as_black), half_points, strict=True):
            if record.fault:
                loser = 1 if earned else 0  # a fault always loses the game
                self.faults[loser][record.fault] += 1


class _Pair(NamedTuple):
    games: list[str]  # as PGN
    faults: list[tuple[int, str, EngineFault]]  # the side, what came of it, and the fault


def play_match(match: Match, pgn: Path, pairs: int, sprt: Sprt | None, jobs: int) -> Tally:
    """Play until `pgn` has this many pairs or the SPRT ends. Pairs count in their own order."""
    tally, reported = Tally(), set()

    def is_decided() -> bool:
        return bool(sprt and sprt.accepted(tally.pentanomial))

    with open_game_file(pgn) as file:
        end = 0
        for as_white, as_black, end in read_pairs(pgn, match.id):  # noqa: B007
            tally.add(as_white, as_black)
        file.keep(end)
        if done := tally.played_pairs:
            say(f"{pgn} has {2 * done:,} games of this match already.")
        if is_decided():
            return tally
        worker = partial(_start_worker, match, _versions(match))
        played = play_in_order(worker, range(done, pairs), jobs)
        total = None if sprt else 2 * pairs
        try:
            with closing(played), Progress("Playing", total, "games", completed=2 * done) as bar:
                for games, faults in played:
                    file.append("".join(games).encode())
                    tally.add(*map(record_of, games))
                    for side, outcome, fault in faults:
                        if (key := (side, outcome, fault.kind)) not in reported:
                            reported.add(key)
                            name, where = match.sides[side].name, f"round {tally.played_pairs}"
                            warn(f"{name} {outcome} in {where} ({fault.kind}). {fault}")
                    bar.note = _progress_note(tally, sprt)
                    bar.advance(2)
                    if is_decided():
                        break
        except (StokerError, KeyboardInterrupt, SystemExit):
            if tally.played_pairs:
                say(f"{2 * tally.played_pairs:,} games are in {pgn}. The same command carries on.")
            raise
    return tally


def _progress_note(tally: Tally, sprt: Sprt | None) -> str:
    elo, error, _ = estimate_elo(tally.pentanomial)
    llr = f"  LLR {sprt.llr(tally.pentanomial):z.2f}" if sprt else ""
    return f"Elo {elo:+z.0f} ± {error:.0f}{llr}"


def _versions(match: Match) -> _Versions:
    """The size and the time of each net and program, which an engine reads at every start."""
    paths = [path for side in match.sides for path in (side.net, Path(side.bare.program)) if path]
    found = {path: path.stat() if path.exists() else None for path in paths}
    return {path: stat and (stat.st_size, stat.st_mtime_ns) for path, stat in found.items()}


class _Players:
    """One process's two engines. One that has made a fault is started again."""

    def __init__(self, match: Match, versions: _Versions) -> None:
        self._match, self._versions = match, versions
        self._engines: dict[int, Engine] = {}

    def close(self) -> None:
        for side in list(self._engines):
            self._stop(side)

    def play_pair(self, number: int) -> _Pair:
        match, pair = self._match, _Pair([], [])
        opening = match.openings.draw(number, partial(self._score, pair))
        for white in (0, 1):
            engines = self._engine(white), self._engine(1 - white)
            game = play_game(*engines, opening, match.limit, match.rules)
            if game.fault:
                loser = white if game.ending.result == BLACK_WON else 1 - white
                self._stop(loser)
                pair.faults.append((loser, "lost", game.fault))
            names = match.sides[white].name, match.sides[1 - white].name
            pgn = format_game(game, match.id, f"{number + 1}.{white + 1}", names, match.limit)
            pair.games.append(pgn)
        return pair

    def _score(self, pair: _Pair, board: chess.Board) -> int:
        """An opening is lopsided only if both sides find it so."""
        scores = []
        for side in (0, 1):
            engine = self._engine(side)
            try:
                engine.new_game(board.chess960)
                search = engine.search(uci_position(board), self._match.short_limit.command())
                scores.append(search.score or 0)
            except EngineFault as fault:  # outside a game, so there is none to lose
                pair.faults.append((side, "could not score an opening", fault))
                self._stop(side)
                return 0
        return min(scores, key=abs)

    def _engine(self, side: int) -> Engine:
        if side not in self._engines:
            self._engines[side] = Engine(self._match.sides[side].engine)
            for path, version in _versions(self._match).items():
                if version != self._versions[path]:
                    raise SetupError(f"{path} has changed during the match. Play with a copy.")
        return self._engines[side]

    def _stop(self, side: int) -> None:
        self._engines.pop(side).close()


@contextmanager
def _start_worker(match: Match, versions: _Versions) -> Iterator[Callable[[int], _Pair]]:
    with closing(_Players(match, versions)) as players:
        yield players.play_pair
