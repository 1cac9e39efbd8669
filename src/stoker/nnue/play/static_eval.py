"""Giving an engine a net and reading its static evaluations. UCI has a standard for neither."""

import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import chess

from stoker.errors import ConfigError, SetupError
from stoker.messages import shorten
from stoker.nnue.play.engine import Engine, EngineSettings
from stoker.nnue.play.game import uci_position

_NET_OPTION = re.compile(r"eval.*(file|path|net)|nnue|net(work)?(\b|_|file|path)|weights")
_NUMBER = r"([-+]?\d+(?:\.\d+)?)(?![\w.]*\w)"
_PATTERNS = [  # first those that name the net's own output, before an engine adjusts it
    re.compile(rf"{label}[\s:=]*(?:is\s+)?(?:cp\s+)?{_NUMBER}", re.IGNORECASE)
    for label in (
        r"\bNNUE evaluation",
        r"\b(?:raw|unscaled|not normali[sz]ed|unnormali[sz]ed)[a-z _()]*?",
        r"\b(?:nnue|net|network)(?:[ _]?(?:eval|evaluation|score|output))?",
        r"(?:static|eval|evaluation|score)(?: \([a-z ']*\))?",
    )
] + [re.compile(rf"^\s*(?:info string\s+)?{_NUMBER}(?:\s*cp)?\s*$")]
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_LATE_SECONDS = (0.05, 0.25, 1.0)  # some engines answer `isready` before an earlier command


class NoEvaluation(SetupError):
    """The engine printed no evaluation."""


@dataclass(frozen=True)
class EvalReading:
    command: str = "eval"
    pattern: re.Pattern[str] | None = None  # its first group is the number


class Evaluations(NamedTuple):
    printed: list[float]
    decimals: int
    line: str  # the one that the first number came from


def net_options_of(engine: Engine) -> list[str]:
    """The options that may take a net's path, by their names."""
    if "evalfile" in engine.options:
        return [engine.options["evalfile"].name]
    texts = (option for option in engine.options.values() if option.type == "string")
    return [option.name for option in texts if _NET_OPTION.search(option.name.lower())]


def find_net_option(engine: Engine, named: str | None) -> str | None:
    """The option that takes a net's path. None for an engine whose net is built in."""
    if named:
        return named
    if len(names := net_options_of(engine)) > 1:
        raise ConfigError(
            f"The engine {engine.settings.program} has the options {' and '.join(names)}. Name the "
            "one for the net with --net-option."
        )
    return names[0] if names else None


def with_net(settings: EngineSettings, option: str, net: Path) -> EngineSettings:
    if settings.value_of(option) is not None:
        raise ConfigError(f"The option {option} is set to the net. Leave it out of --option.")
    return settings.with_option(option, str(net.absolute()))


def read_evaluations(
    engine: Engine, boards: Sequence[chess.Board], reading: EvalReading
) -> Evaluations:
    engine.new_game()
    pattern, line = _choose_pattern(engine, boards[0], reading)
    numbers = [_evaluate(engine, board, reading.command, pattern) for board in boards]
    decimals = max(len(number.partition(".")[2]) for number in numbers)
    return Evaluations(list(map(float, numbers)), decimals, line)


def _choose_pattern(
    engine: Engine, board: chess.Board, reading: EvalReading
) -> tuple[re.Pattern[str], str]:
    lines = engine.ask(f"position {uci_position(board)}", reading.command)
    for seconds in _LATE_SECONDS:
        time.sleep(seconds)
        lines += engine.ask()
        for pattern in [reading.pattern] if reading.pattern else _PATTERNS:
            for line in lines:
                if _number_in(line, pattern):
                    return pattern, _COLOUR.sub("", line).strip()
    shown = "".join(f"\n  {shorten(line)}" for line in [*filter(str.strip, lines)][-5:])
    raise NoEvaluation(
        f"The engine {engine.settings.program} printed no evaluation for `{reading.command}`. "
        "Name its command with --eval-command, or show where the number is with --eval-pattern. "
        + (f"It printed:{shown}" if shown else "It printed nothing.")
    )


def _evaluate(engine: Engine, board: chess.Board, command: str, pattern: re.Pattern[str]) -> str:
    lines = engine.answers(f"position {uci_position(board)}", command)
    number = next(filter(None, (_number_in(line, pattern) for line in lines)))
    engine.ask()  # which drops the rest of the answer
    return number


def _number_in(line: str, pattern: re.Pattern[str]) -> str | None:
    found = pattern.search(_COLOUR.sub("", line).rstrip())
    number = (found[1] or "").strip() if found else ""
    return number if re.fullmatch(r"[-+]?\d{1,18}(\.\d+)?", number) else None
