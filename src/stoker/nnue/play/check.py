"""Compare an engine's static evaluations with stoker's, and name the likely cause of a mismatch."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import chess
import numpy as np
from numpy.typing import NDArray

from stoker.errors import SetupError
from stoker.messages import shorten
from stoker.nnue.export.net import QuantisedNet
from stoker.nnue.play.agreement import (
    VIEWS,
    Fit,
    Values,
    View,
    evaluate,
    fit_factors,
    for_side_to_move,
)
from stoker.nnue.play.engine import Engine, EngineFault, EngineSettings
from stoker.nnue.play.mistakes import mistakes
from stoker.nnue.play.positions import spread_positions
from stoker.nnue.play.static_eval import (
    EvalReading,
    Evaluations,
    NoEvaluation,
    find_net_option,
    read_evaluations,
    with_net,
)
from stoker.terminal import format_table

_COMMANDS = ("eval", "raweval", "evaluate")
_PAWNS = {"Stockfish 15.1": 361}  # the units of engines that don't have 100 to a printed pawn
_SHOWN_POSITIONS = 5
_DIAGNOSED_POSITIONS = 64
_LEAST_SPREAD = 10  # times the allowed difference, for a check to mean much
_VIEW_NAMES = {"stm": "the side to move", "white": "White"}


@dataclass(frozen=True)
class CheckSettings:
    """What is None is found from the engine's answers."""

    engine: EngineSettings
    net_option: str | None
    command: str | None
    pattern: re.Pattern[str] | None
    unit: float | None  # stoker's evaluation for a printed 1
    tolerance: float


class Verdict(NamedTuple):
    agrees: bool
    text: str


def check_net(net: QuantisedNet, path: Path, settings: CheckSettings) -> Verdict:
    with Engine(settings.engine) as engine:
        option = find_net_option(engine, settings.net_option)
    loaded = with_net(settings.engine, option, path) if option else settings.engine
    try:
        comparison = _best_comparison(net, loaded, settings)
    except EngineFault as fault:
        reading = EvalReading(settings.command or "eval", settings.pattern)
        if option and fault.kind == "crash" and _without_net(settings, reading):
            raise SetupError(f"{path} was never loaded: the engine can't use it. {fault}") from None
        raise
    source = f"given as {option}" if option else "built in"
    heading = [
        ("Net", f"{path}, {net.architecture}"),
        ("Engine", f"{comparison.engine_name}, with the net {source}"),
        ("Reading", comparison.describe_reading()),
    ]
    if comparison.agrees:
        return Verdict(True, f"{format_table(heading)}\n\n{comparison.describe_agreement()}")
    cause = next(_causes(comparison, path, option, settings))
    parts = [format_table(heading), comparison.describe_mismatch(), f"Likely cause: {cause}"]
    return Verdict(False, "\n\n".join(parts))


@dataclass(frozen=True)
class _Comparison:
    net: QuantisedNet
    ours: Values
    engine_name: str
    printed: Evaluations
    reading: EvalReading
    settings: CheckSettings

    @cached_property
    def view(self) -> View:
        return max(VIEWS, key=lambda view: abs(self.ours @ self.theirs_as(view)))

    @property
    def unit(self) -> float:
        """Whole numbers are taken for the net's own units, and others for pawns."""
        if self.settings.unit or not self.printed.decimals:
            return self.settings.unit or 1
        return _PAWNS.get(self.engine_name, 100)

    def theirs_as(self, view: View) -> Values:
        return for_side_to_move(self.printed, spread_positions(), view)

    @cached_property
    def theirs(self) -> Values:
        return self.theirs_as(self.view) * self.unit

    @property
    def allowed(self) -> float:
        is_rounded = self.printed.decimals or self.unit != 1
        rounding = self.unit * 10.0**-self.printed.decimals / 2 if is_rounded else 0
        return self.settings.tolerance + rounding + 1e-6

    @cached_property
    def differs(self) -> NDArray[np.bool_]:
        return ~(np.abs(self.theirs - self.ours) <= self.allowed)

    @cached_property
    def fit(self) -> Fit | None:
        theirs = self.theirs_as(self.view)
        return fit_factors(self.ours, theirs, spread_positions(), self.printed.decimals)

    @property
    def agrees(self) -> bool:
        is_scaled = self.fit and self.fit.by_material and self.fit.factors.min() > 0
        return bool(is_scaled or not self.differs.any())

    def describe_reading(self) -> str:
        unit = "" if self.unit == 1 else f", times {self.unit:g}"
        line, view = shorten(" ".join(self.printed.line.split()), 50), _VIEW_NAMES[self.view]
        return f'`{self.reading.command}` prints "{line}": for {view}{unit}'

    def describe_agreement(self) -> str:
        count = len(self.ours)
        if self.fit and self.differs.any():
            factors = self.fit.factors * self.unit
            return (
                f"All {count} positions agree, once the net's output is scaled by material, from "
                f"{factors.min():.2f} to {factors.max():.2f} times.\nSo the engine reads the net "
                "rightly, but its overall scale could not be checked."
            )
        largest = np.abs(self.theirs - self.ours).max()
        closeness = f", within {largest:.2g}" if largest else " exactly"
        text = f"All {count} positions agree{closeness}."
        if self.ours.std() < _LEAST_SPREAD * self.allowed:
            text += (
                "\nBut this net's evaluations hardly vary, so that proves little. Train it more."
            )
        return text

    def describe_mismatch(self) -> str:
        boards = spread_positions()
        worst = np.argsort(-np.abs(self.theirs - self.ours), kind="stable")[: self.differs.sum()]
        rows = [
            (f"{self.ours[i]:+.0f}", f"{self.theirs[i]:+z.0f}", boards[i].fen())
            for i in worst[:_SHOWN_POSITIONS]
        ]
        table = format_table([("stoker", "engine", "position"), *rows], right={0, 1})
        return f"{len(worst)} of {len(boards)} positions differ. For the side to move:\n{table}"


def _best_comparison(
    net: QuantisedNet, loaded: EngineSettings, settings: CheckSettings
) -> _Comparison:
    """An engine whose `eval` is adjusted or absent may have another command for its net alone."""
    ours = evaluate(net, spread_positions())
    comparisons, failures = list[_Comparison](), list[SetupError]()
    for command in [settings.command] if settings.command else _COMMANDS:
        reading = EvalReading(command, settings.pattern)
        try:
            with Engine(loaded) as engine:
                printed = read_evaluations(engine, spread_positions(), reading)
        except (NoEvaluation, EngineFault) as failure:
            if isinstance(failure, EngineFault) and not (failures or comparisons):
                raise
            failures.append(failure)
            continue
        comparisons.append(
            comparison := _Comparison(net, ours, engine.name, printed, reading, settings)
        )
        if not comparison.differs.any():
            return comparison
    if not comparisons:
        raise failures[0]
    # The last that agrees, or else the last: later commands are likelier to give the net alone.
    return max(reversed(comparisons), key=lambda comparison: comparison.agrees)


def _without_net(settings: CheckSettings, reading: EvalReading) -> Evaluations | None:
    with suppress(NoEvaluation, EngineFault), Engine(settings.engine) as engine:
        return read_evaluations(engine, spread_positions()[:_DIAGNOSED_POSITIONS], reading)
    return None


def _causes(
    comparison: _Comparison, path: Path, option: str | None, settings: CheckSettings
) -> Iterator[str]:
    """The explanations that fit, best first. There is always one."""
    yield from _scale_causes(comparison)
    printed = comparison.printed.printed
    own = _without_net(settings, comparison.reading) if option else None
    if own and own.printed == printed[:_DIAGNOSED_POSITIONS]:
        has_spaces = " " in str(path.absolute())
        spaces = " Some engines can't take a path with spaces." if has_spaces else ""
        yield (
            f"the net was never loaded. The engine evaluates the same without {option}, so it "
            f"kept its own net. It may expect another size or layout.{spaces}"
        )
    if len(set(printed)) == 1:
        yield (
            "the net was never loaded, or the wrong number is read, since it is the same for "
            "every position. See --eval-pattern."
        )
    yield from _misreadings(comparison)
    yield from _partial_causes(comparison)
    ours, theirs = comparison.ours, comparison.theirs
    correlation = np.corrcoef(ours, theirs)[0, 1] if ours.std() else 0
    advice = " It has no option for a net: build it with this one, or give --net-option."
    cause = (
        "the engine has another net, reads this one in another layout, or adds terms of its own "
        f"to the number that is read (the correlation is {correlation:.2f})."
    )
    yield cause if option else cause + advice


def _scale_causes(comparison: _Comparison) -> Iterator[str]:
    differences = comparison.theirs - comparison.ours
    if np.ptp(differences) <= 2 * comparison.allowed < comparison.ours.std():
        yield (
            f"an offset. The engine's evaluations are stoker's {differences.mean():+.0f}: a bonus "
            "for the move, or an output bias that is read with another factor."
        )
    if not comparison.fit:
        return
    factor = comparison.fit.factors.mean() * comparison.unit
    if factor < 0:
        yield "the sign. The engine's evaluations are for the wrong side."
    scale = comparison.net.scale
    yield (
        f"the scale. The engine's evaluations are {factor:.3f} times stoker's, as if its scale "
        f"were {factor * scale:.0f} and not {scale}. If it only prints in other units, give "
        f"--eval-unit {comparison.unit / factor:.4g}."
    )


def _misreadings(comparison: _Comparison) -> Iterator[str]:
    """Each mistake that gives the engine's numbers, first as they are and then in any scale."""
    boards, decimals = spread_positions()[:_DIAGNOSED_POSITIONS], comparison.printed.decimals
    views = [comparison.theirs_as(view)[: len(boards)] for view in VIEWS]
    scaled = []
    for text, evaluations in mistakes(comparison.net):
        values = evaluations(boards)
        if (np.abs(values - comparison.ours[: len(boards)]) <= comparison.allowed).all():
            continue  # it makes no difference to this net
        for theirs in views:
            if (np.abs(theirs * comparison.unit - values) <= comparison.allowed).all():
                yield f"the engine {text}."
            elif fit_factors(values, theirs, boards, decimals):
                scaled.append(f"the engine {text}. Its scale differs too.")
    yield from scaled


def _partial_causes(comparison: _Comparison) -> Iterator[str]:
    """Groups of positions that hold every mismatch."""
    architecture, differs = comparison.net.architecture, comparison.differs
    rows = architecture.features.num_features
    groups = defaultdict[str, defaultdict[str, list[int]]](lambda: defaultdict(list))
    for index, board in enumerate(spread_positions()):
        kings = [board.king(chess.WHITE) or 0, (board.king(chess.BLACK) or 0) ^ 56]
        wings = {"a to d" if chess.square_file(king) < 4 else "e to h" for king in kings}
        labels: dict[str, Iterable[object]] = {
            "the side to move being": [chess.COLOR_NAMES[board.turn].title()],
            "output bucket": [architecture.head_table[board.occupied.bit_count()]],
            "mirroring, for a king on the files": wings,
            "king bucket": {architecture.features.king_table[king][0] // rows for king in kings},
            "the king buckets, for a king on rank": {king // 8 + 1 for king in kings},
        }
        for kind, names in labels.items():
            for name in names:
                groups[kind][str(name)].append(index)
    for kind, members in groups.items():
        wrong = {
            name: indices for name, indices in members.items() if differs[indices].mean() > 0.8
        }
        covered = {index for indices in wrong.values() for index in indices}
        if len(wrong) < len(members) and covered >= set(np.flatnonzero(differs)):
            names = ", ".join(sorted(wrong, key=lambda name: (len(name), name)))
            yield f"{kind} {names}. All other positions agree."
    sizes = np.abs(comparison.ours)
    if differs.mean() < 0.5 and sizes[differs].min() > np.median(sizes):
        yield "a clamp or an overflow in the engine. Only large evaluations differ."
    if (largest := np.abs(comparison.theirs - comparison.ours).max()) < comparison.ours.std() / 20:
        yield (
            f"rounding. No difference passes {largest:.0f}, so the net is read rightly, but the "
            f"arithmetic is not quite the same. To accept that, give "
            f"--tolerance {np.ceil(largest):.0f}."
        )
