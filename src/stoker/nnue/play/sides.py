"""The two sides of a match, and the checks that they are what the user meant.

An engine that fails to load a net often goes on with its own, and says nothing. The match then
gives a plausible Elo that means nothing. So each side is probed, with and without its net.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from stoker.errors import ConfigError, SetupError, StokerError
from stoker.messages import warn
from stoker.nnue.export.file import describe_net, read_net
from stoker.nnue.play.agreement import follows
from stoker.nnue.play.engine import Engine, EngineFault, EngineSettings, sha256_of
from stoker.nnue.play.game import Limit, uci_position
from stoker.nnue.play.positions import spread_positions
from stoker.nnue.play.static_eval import (
    EvalReading,
    Evaluations,
    NoEvaluation,
    find_net_option,
    net_options_of,
    read_evaluations,
    with_net,
)

BUILT_IN = "builtin"  # in place of a net's path

_EVALUATED_POSITIONS, _SEARCHED_POSITIONS = 64, 12
_MISSING_NET = "no-such-net.nnue"
_SKIP_ADVICE = "--no-verify plays without these checks."


@dataclass(frozen=True)
class Side:
    name: str
    bare: EngineSettings  # without the net
    net: Path | None = None
    net_option: str | None = None  # None if the engine has none
    sha256: str = ""  # of the net, which a run may replace during the match

    @property
    def engine(self) -> EngineSettings:
        if self.net and self.net_option:
            return with_net(self.bare, self.net_option, self.net)
        return self.bare


def make_side(name: str, engine: EngineSettings, net: Path | None, option: str | None) -> Side:
    """A net that is given as a UCI option counts as the side's net, and so is checked too."""
    if net is None and not engine.options:
        return Side(name, engine)
    with Engine(replace(engine, options={})) as running:
        if net:
            return Side(name, engine, net, find_net_option(running, option), sha256_of(net))
        candidates = [option] if option else net_options_of(running)
    for candidate in filter(engine.value_of, candidates):
        if (path := Path(engine.value_of(candidate) or "")).is_file():
            return Side(name, engine.without_option(candidate), path, candidate, sha256_of(path))
        known = running.options.get(candidate.lower())
        if known and not path.exists() and known.details.split() != ["default", str(path)]:
            raise ConfigError(
                f"The option {candidate}: expected a net, found no file {path}. For the engine's "
                "own net, leave the option out."
            )
    return Side(name, engine)


class _Probe(NamedTuple):
    """What an engine says of some positions, and so which net it has."""

    evaluations: Evaluations | None
    searches: list[tuple[str, int | None]]  # a move and a score; cut short by a fault
    repeats: bool  # whether a second search gave the same


def verify_sides(a: Side, b: Side, limit: Limit, reading: EvalReading) -> list[object]:
    """Returns those of the sides' answers that must be the same each time."""
    if a.engine.identity() == b.engine.identity():
        raise ConfigError(
            f"{a.name} and {b.name} are identical: the same engine, options and net. {_SKIP_ADVICE}"
        )
    probe_of, probes = partial(_probe, limit=limit, reading=reading), []
    for side in (a, b):
        try:
            probes.append(probe_of(side.engine))
        except EngineFault as fault:
            raise SetupError(f"{side.name} can't play. {fault}") from None
        _verify_net(side, probes[-1], probe_of)
    first, second = probes
    same = _same_evaluations(first, second)
    only_evaluations_tell = not first.repeats and a.bare.identity() == b.bare.identity()
    if same is not False and (_same_searches(first, second) or (same and only_evaluations_tell)):
        raise ConfigError(
            f"{a.name} and {b.name} are identical in play: they gave the same answers "
            f"for every position tried. Check the nets and the options. {_SKIP_ADVICE}"
        )
    if not all(probe.evaluations or probe.repeats for probe in probes):
        warn(
            "Could not make sure that the sides differ and have their nets: an engine prints no "
            "evaluation, and its searches don't repeat. Try --eval-command."
        )
    return [
        (probe.evaluations and probe.evaluations.printed, probe.repeats and probe.searches)
        for probe in probes
    ]


def _verify_net(side: Side, probe: _Probe, probe_of: Callable[[EngineSettings], _Probe]) -> None:
    if side.net is None or (is_followed := _is_followed(side.net, probe)):
        return
    program = side.bare.program
    advice = f"To play the engine's own net, give {BUILT_IN} in its place. {_SKIP_ADVICE}"
    check = f"stoker nnue check {side.net} --engine {program}"
    if not side.net_option:
        raise ConfigError(
            f"{side.net} was not loaded: {program} has no option for a net, and is not seen to "
            f"have this one built in. Name the option with --net-option. {advice}"
        )
    # What an engine falls back on when a load fails may not be what it starts with.
    missing = with_net(side.bare, side.net_option, side.net.with_name(_MISSING_NET))
    for settings in (side.bare, missing):
        try:
            fallback = probe_of(settings)
        except EngineFault:  # it can't play without a net
            continue
        same = _same_evaluations(probe, fallback)
        if same is not False and (_same_searches(probe, fallback) or (same and not probe.repeats)):
            raise ConfigError(
                f"{side.net} was not loaded: {program} plays the same without it. To see why: "
                f"{check}\n{advice}"
            )
    if is_followed is False:
        warn(f"{program} doesn't evaluate {side.net} as stoker does. To see why: {check}")


def _is_followed(path: Path, probe: _Probe) -> bool | None:
    """None if the engine prints no evaluations, or stoker can't read or recognise the net."""
    with suppress(StokerError):
        if probe.evaluations and (description := describe_net(path)):
            boards = spread_positions()[:_EVALUATED_POSITIONS]
            return follows(read_net(path, description), boards, probe.evaluations)
    return None


def _probe(settings: EngineSettings, limit: Limit, reading: EvalReading) -> _Probe:
    if settings.value_of("Threads"):
        settings = settings.with_option("Threads", "1")  # so that searches repeat
    boards, evaluations, searches = spread_positions(), None, []
    with Engine(settings) as engine:
        try:
            for board in boards[:_SEARCHED_POSITIONS] * 2:
                engine.new_game()
                search = engine.search(uci_position(board), limit.command())
                searches.append((search.move, search.score))
            evaluations = read_evaluations(engine, boards[:_EVALUATED_POSITIONS], reading)
        except NoEvaluation:
            pass
        except EngineFault:  # the games will count such faults, if it can search at all
            if not searches:
                raise
    first, second = searches[:_SEARCHED_POSITIONS], searches[_SEARCHED_POSITIONS:]
    return _Probe(evaluations, first, first[: len(second)] == second)


def _same_evaluations(a: _Probe, b: _Probe) -> bool | None:
    if a.evaluations and b.evaluations:
        return a.evaluations.printed == b.evaluations.printed
    return None


def _same_searches(a: _Probe, b: _Probe) -> bool:
    return a.searches == b.searches
