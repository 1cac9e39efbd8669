"""Parts of errors and warnings that several packages share."""

import warnings
from typing import TYPE_CHECKING, NamedTuple

from stoker.errors import StokerError, StokerWarning

if TYPE_CHECKING:
    from pydantic import ValidationError

REINSTALL_COMMAND = "pip install --force-reinstall --no-deps ."

_COMPILERS = {
    "Windows": "install mingw-w64's gcc and put it on PATH (MSVC can't build it)",
    "Darwin": "install clang, with `xcode-select --install`",
}


def compiler_advice(system: str) -> str:
    """How to get a compiler for the C library. `system` is as the platform module names it."""
    return _COMPILERS.get(system, "install gcc (9 or later) or clang")


def warn(message: str) -> None:
    warnings.warn(message, StokerWarning, stacklevel=3)


def check_version(what: object, found: object, newest: int, error: type[StokerError]) -> None:
    """Refuse a stored format that a later release wrote."""
    if isinstance(found, int) and found > newest:
        raise error(
            f"{what} has format version {found}, but this stoker reads up to {newest}. "
            "Upgrade stoker."
        )


class Problem(NamedTuple):
    key: str  # dotted; empty if the whole object is at fault
    message: str  # without a full stop
    found: object
    kind: str  # pydantic's error type, such as "missing"


def first_problem(error: "ValidationError") -> Problem:
    first = error.errors()[0]
    message = first["msg"].removeprefix("Value error, ").removesuffix(".")
    return Problem(".".join(map(str, first["loc"])), message, first["input"], first["type"])


def shorten(text: str, length: int = 80) -> str:
    return text if len(text) <= length else f"{text[: length - 3]}..."
