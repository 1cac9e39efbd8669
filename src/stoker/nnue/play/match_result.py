"""A match's result: as text, as JSON, and in the folders of the runs whose nets played."""

from pathlib import Path
from typing import Any

from stoker.errors import SetupError
from stoker.messages import warn
from stoker.nnue.play.elo import LLR_BOUND, Estimate, Sprt, estimate_elo, excludes_zero
from stoker.nnue.play.match import Match, Tally
from stoker.run.folder import RunFolder
from stoker.run.report.matches import MatchResult
from stoker.terminal import format_table

_FEWEST_PAIRS = 10  # below which the interval is too unsure for a verdict


def result_as_json(match: Match, tally: Tally, sprt: Sprt | None, pgn: Path) -> dict[str, Any]:
    elo, error, is_rough = estimate_elo(tally.pentanomial)
    test = sprt and {
        "elo0": sprt.elo0,
        "elo1": sprt.elo1,
        "llr": sprt.llr(tally.pentanomial),
        "accepted": sprt.accepted(tally.pentanomial),
    }
    return {
        "a": match.sides[0].name,
        "b": match.sides[1].name,
        "elo": elo + 0.0,  # never -0.0
        "error": error,
        "rough": is_rough,
        "games": tally.games.total(),
        "wins": tally.games[2],
        "draws": tally.games[1],
        "losses": tally.games[0],
        "pentanomial": tally.pentanomial,
        "repeated_games": 2 * tally.repeated_pairs,
        "faults": dict(zip("ab", map(dict, tally.faults), strict=True)),
        "sprt": test,
        "pgn": str(pgn),
    }


def format_result(match: Match, tally: Tally, sprt: Sprt | None, pgn: Path) -> str:
    (a, b), estimate, games = match.sides, estimate_elo(tally.pentanomial), tally.games
    rough = ", rough because the pairs hardly vary" if estimate.is_rough else ""
    rows = [
        ("Elo", f"{estimate.elo:+z.1f} ± {estimate.error:.1f} (95%{rough})"),
        ("Games", f"{games.total():,}: {games[2]:,} won, {games[1]:,} drawn, {games[0]:,} lost"),
        ("Pairs", f"{tally.pentanomial} with 0 to 2 points"),
    ]
    if sprt:
        llr = f"LLR {sprt.llr(tally.pentanomial):z.2f} ({-LLR_BOUND:.2f}, {LLR_BOUND:.2f})"
        rows.append(("SPRT", f"[{sprt.elo0:g}, {sprt.elo1:g}], {llr}"))
    for side, faults in zip(match.sides, tally.faults, strict=True):
        if faults:
            kinds = ", ".join(f"{kind} {count:,}" for kind, count in sorted(faults.items()))
            rows.append(("Faults", f"{side.name}: {kinds}, counted as losses"))
    if tally.repeated_pairs:
        repeats = f"{2 * tally.repeated_pairs:,} games that repeat others. Raise --random-plies."
        rows.append(("Left out", repeats))
    table = format_table([*rows, ("PGN", pgn)])
    verdict = _verdict(match, tally, estimate, sprt)
    return f"{a.name} against {b.name}, at {match.limit}\n\n{table}\n\n{verdict}"


def _verdict(match: Match, tally: Tally, estimate: Estimate, sprt: Sprt | None) -> str:
    a, b = match.sides
    if sprt:
        return {
            "H1": f"H1 is accepted: {a.name} is more than {sprt.elo0:g} Elo ahead.",
            "H0": f"H0 is accepted: {a.name} is less than {sprt.elo1:g} Elo ahead.",
            None: "The SPRT is undecided. Give more --games to carry on.",
        }[sprt.accepted(tally.pentanomial)]
    if not excludes_zero(tally.pentanomial) or sum(tally.pentanomial) < _FEWEST_PAIRS:
        return "These games don't show which is stronger. Four times as many halve the interval."
    return f"{(a if estimate.elo > 0 else b).name} is stronger."


def save_in_runs(match: Match, tally: Tally) -> None:
    """For `stoker report`. A net that is not in a run's folder has no place for it."""
    elo, error, _ = estimate_elo(tally.pentanomial)
    a, b = match.sides
    for letter, side, opponent, own_elo in (("a", a, b, elo), ("b", b, a, -elo)):
        if side.net and (folder := _run_of(side.net)):
            result = MatchResult(
                net=side.net.resolve().relative_to(folder.path).as_posix(),
                sha256=side.sha256,
                opponent=opponent.name,
                elo=own_elo,
                error=error,
                games=tally.games.total(),
                faults=sum(faults.total() for faults in tally.faults),
                limit=str(match.limit),
            )
            try:
                result.save(folder, match.id + letter)
            except SetupError as failure:
                warn(f"`stoker report` won't show this match. {failure}")


def _run_of(net: Path) -> RunFolder | None:
    folders = map(RunFolder, net.resolve().parents[:2])  # it may be in the run's nets/
    return next((folder for folder in folders if folder.metrics.is_file()), None)
