"""A running UCI engine.

python-chess's own client can't send `eval`, and costs more for each move than a shallow search.
"""

import hashlib
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Literal, NamedTuple, Self, cast

from stoker import limits
from stoker.errors import ConfigError, SetupError
from stoker.messages import shorten

MATE = 32_000  # the score of a mate, less the moves to it; the default filter drops these
MAX_SCORE = 30_000

FaultKind = Literal["crash", "hang", "illegal move", "time forfeit", "no score"]

_HANDSHAKE_SECONDS = 10
_TICK_SECONDS = 0.1
_SHOWN_LINES = 5  # of an engine's last output, for messages
_KEPT_BYTES = 1000  # of each line, in which the score comes before the long variation
_CHESS960 = "uci_chess960"
_OPTION = re.compile(r"\s*option\s+name\s+(.+?)\s+type\s+(\w+)(.*)")
_RANGE = re.compile(r"\bmin\s+(-?\d+)\s+max\s+(-?\d+)")
_SCORE = re.compile(r"\bscore\s+(cp|mate)\s+([-+]?\d{1,18})\b")
_DEPTH = re.compile(r"\bdepth\s+(\d{1,9})\b")
_OTHER_LINE = re.compile(r"\bmultipv\s+(?![01]\b)")
_SWITCH = dict.fromkeys(("true", "on", "yes", "1"), "true") | dict.fromkeys(
    ("false", "off", "no", "0", ""), "false"
)


class EngineFault(SetupError):
    """An engine misbehaved. In a match, that loses it the game."""

    def __init__(self, kind: FaultKind, message: str) -> None:
        super().__init__(kind, message)  # both, so that it can be pickled
        self.kind, self.message = kind, message

    def __str__(self) -> str:
        return self.message


@dataclass(frozen=True)
class EngineSettings:
    program: str
    options: Mapping[str, str] = field(default_factory=dict)
    timeout: float = 60  # seconds, for any one answer

    def value_of(self, name: str) -> str | None:
        return {key.lower(): text for key, text in self.options.items()}.get(name.lower())

    def without_option(self, name: str) -> Self:
        others = {key: text for key, text in self.options.items() if key.lower() != name.lower()}
        return replace(self, options=others)

    def with_option(self, name: str, value: str) -> Self:
        return replace(self, options={**self.without_option(name).options, name: value})

    def identity(self) -> list[object]:
        """What decides the engine's play. A file counts by its content, wherever it lies."""
        options = {name.lower(): _content(value) for name, value in self.options.items()}
        return [_content(shutil.which(self.program) or self.program), sorted(options.items())]


def _content(text: str) -> str:
    try:
        if Path(text).is_file():
            return sha256_of(Path(text))
    except OSError:  # too long for a path, or unreadable
        pass
    return text


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Option(NamedTuple):
    name: str
    type: str
    details: str  # the rest of its line: its default, and its range or choices


class Search(NamedTuple):
    move: str
    score: int | None  # for the side to move
    depth: int


class Engine:
    """Starts the program and sets its options. Use it in a `with` block."""

    def __init__(self, settings: EngineSettings) -> None:
        self.settings = settings
        self.name = Path(settings.program).name
        self.options: dict[str, Option] = {}  # by their names in lower case
        self._last_lines = deque[bytes](maxlen=limits.ENGINE_ANSWER_LINES)
        self._chess960 = False
        try:
            # In a session of its own, it gets no Ctrl-C, which would look like a crash.
            self._process = subprocess.Popen(
                [settings.program],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except OSError as error:
            raise SetupError(
                f"Could not start the engine {settings.program}: {error.strerror or error}. "
                "Give the path of a UCI engine's program."
            ) from error
        self._input = cast(IO[bytes], self._process.stdin)
        self._output = cast(IO[bytes], self._process.stdout)
        self._ticks, self._deadline = 0, math.inf  # each is written by one thread
        self._hung, self._closed = False, threading.Event()
        threading.Thread(target=self._kill_when_late, daemon=True).start()
        try:
            self._handshake()
            for name, value in settings.options.items():
                self._set_option(name, value)
            self.ask()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._closed.set()
        self._kill()
        with suppress(OSError):  # it flushes into a closed pipe
            self._input.close()
        self._output.close()
        self._process.wait()

    def new_game(self, chess960: bool = False) -> None:
        if chess960 != self._chess960:
            if _CHESS960 not in self.options:
                raise ConfigError(
                    f"The engine {self.settings.program} can't play Chess960: it has no option "
                    "UCI_Chess960. Use standard starts, and a book with standard castling."
                )
            name = self.options[_CHESS960].name
            self.ask(f"setoption name {name} value {str(chess960).lower()}")
            self._chess960 = chess960
        self.ask("ucinewgame")

    def search(self, position: str, limit: str, seconds: float | None = None) -> Search:
        """The score is the last exact one, and a bound only if the search gave nothing else."""
        self._send(f"position {position}", go := f"go {limit}", seconds=seconds)
        # Each line wakes this process, with cold caches, so lines are only collected here.
        lines, read = self._last_lines, self._output.readline
        lines.clear()
        while b"bestmove" not in (line := read(limits.LINE_BYTES)).partition(b"string")[0]:
            if not line:
                raise self._fault(go, seconds)
            lines.append(line[:_KEPT_BYTES])
        self._deadline = math.inf
        words = line.partition(b"bestmove")[2].decode(errors="replace").split()
        return Search(words[0] if words else "", *_last_score(lines))

    def ask(self, *commands: str) -> list[str]:
        """Send the commands, and return what the engine prints until it is ready again."""
        return self._read_until("readyok", *commands, "isready")

    def answers(self, *commands: str, seconds: float | None = None) -> Iterator[str]:
        """Send the commands, and yield lines until the caller has enough or the time is up."""
        self._send(*commands, seconds=seconds)
        while line := self._output.readline(limits.LINE_BYTES):
            self._last_lines.append(line[:_KEPT_BYTES])
            yield line.decode(errors="replace")
        raise self._fault(commands[-1], seconds)

    def _send(self, *commands: str, seconds: float | None) -> None:
        self._deadline = self._ticks + 1 + (seconds or self.settings.timeout) / _TICK_SECONDS
        try:
            self._input.write(os.fsencode("\n".join(commands) + "\n"))
            self._input.flush()
        except OSError:  # it has died, and its last output may say why
            pass

    def _read_until(self, end: str, *commands: str, seconds: float | None = None) -> list[str]:
        lines = deque[str](maxlen=limits.ENGINE_ANSWER_LINES)
        for line in self.answers(*commands, seconds=seconds):
            if line.rstrip().endswith(end):
                break
            lines.append(line.rstrip())
        self._deadline = math.inf
        return list(lines)

    def _handshake(self) -> None:
        seconds = min(self.settings.timeout, _HANDSHAKE_SECONDS)
        for line in self._read_until("uciok", "uci", seconds=seconds):
            if option := _OPTION.match(line):
                self.options[option[1].lower()] = Option(*option.groups())
            elif line.startswith("id name "):
                self.name = line.removeprefix("id name ").strip()

    def _set_option(self, name: str, value: str) -> None:
        if name.lower() == _CHESS960:
            raise ConfigError(f"{name} is set for each game. Choose the starts with --variant.")
        if (option := self.options.get(name.lower())) is None:
            known = ", ".join(each.name for each in self.options.values()) or "none"
            raise ConfigError(
                f"The engine {self.settings.program} does not support option {name}. "
                f"It has: {known}."
            )
        setting = "" if option.type == "button" else f" value {_checked_value(option, value)}"
        self.ask(f"setoption name {option.name}{setting}")

    def _fault(self, command: str, seconds: float | None) -> EngineFault:
        seconds = seconds or self.settings.timeout
        engine, command = f"The engine {self.settings.program}", shorten(command)
        if self._hung:
            advice = (
                "Shorten its search, or raise --timeout."
                if command.startswith("go")
                else "Check that it is a UCI engine that runs on this machine."
            )
            message = f"{engine} didn't answer `{command}` within {seconds:.3g} s. {advice}"
            return EngineFault("hang", message)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        last = (line.decode(errors="replace") for line in list(self._last_lines)[-_SHOWN_LINES:])
        output = "".join(f"\n  {shorten(line.strip(), 200)}" for line in last)
        return EngineFault(
            "crash",
            f"{engine} died with status {self._process.returncode} at `{command}`. "
            + (f"Its last output:{output}" if output else "It printed nothing."),
        )

    def _kill_when_late(self) -> None:
        """Ticks are counted, not a clock read, so that a suspended job finds no engine hung."""
        while not self._closed.wait(_TICK_SECONDS):
            self._ticks += 1
            if self._ticks >= self._deadline:
                self._hung = True
                self._kill()
                return

    def _kill(self) -> None:
        with suppress(OSError):
            if sys.platform == "win32":
                self._process.kill()
            else:  # with its children, since the program may be a script that starts the engine
                os.killpg(self._process.pid, signal.SIGKILL)


def _checked_value(option: Option, value: str) -> str:
    """Engines ignore a value that they can't use, and say nothing."""
    expected, chosen = "one line", None if re.search(r"[\r\n]", value) else value
    if option.type == "check":
        expected, chosen = "true or false", _SWITCH.get(value.lower())
    elif option.type == "combo":
        choices = re.split(r"\s+var\s+", option.details)[1:]
        expected = f"one of {', '.join(choices)}"
        chosen = {choice.lower(): choice for choice in choices}.get(value.lower())
    elif option.type == "spin" and (bounds := _RANGE.search(option.details)):
        expected = f"a whole number from {bounds[1]} to {bounds[2]}"
        is_number = re.fullmatch(r"[-+]?\d{1,20}", value)
        chosen = value if is_number and int(bounds[1]) <= int(value) <= int(bounds[2]) else None
    if chosen is None:
        raise ConfigError(f"The option {option.name}: expected {expected}, found {value!r}.")
    return chosen


def _last_score(lines: deque[bytes]) -> tuple[int | None, int]:
    """The score of the best line, and its depth."""
    found: tuple[int | None, int] = None, 0
    for raw in reversed(lines):
        line = raw.decode(errors="replace").partition("string")[0]  # the rest is free text
        if (score := _SCORE.search(line)) and not _OTHER_LINE.search(line):
            depth, is_exact = _DEPTH.search(line), "bound" not in line
            if is_exact or found[0] is None:
                found = _to_score(*score.groups()), int(depth[1]) if depth else 0
            if is_exact:
                break
    return found


def _to_score(kind: str, text: str) -> int:
    number = int(text)
    if kind == "cp":
        return max(-MAX_SCORE, min(number, MAX_SCORE))
    distance = min(abs(number), MATE - MAX_SCORE - 1)
    return MATE - distance if number > 0 else distance - MATE
