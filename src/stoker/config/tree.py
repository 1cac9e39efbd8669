"""Settings as a tree in which each value remembers where it was written."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from stoker.errors import ConfigError

Key = str | int
Keys = tuple[Key, ...]
Scalar = str | int | float | bool | None


@dataclass(slots=True)
class Source:
    name: str  # a file, or an override as it was typed
    folder: Path  # where its relative paths start
    is_override: bool = False
    rank: int = 0  # among the config's layers: the higher one wins


@dataclass(frozen=True, slots=True)
class Setting:
    value: "dict[Key, Setting] | list[Setting] | Scalar"
    source: Source
    line: int | None = None
    text: str = ""  # a scalar as it was written: 007 is the number 7, unless text is wanted
    is_added: bool = False  # by an override, under a key that no file has

    @property
    def place(self) -> str:
        return self.source.name if self.line is None else f"{self.source.name}, line {self.line}"

    @property
    def children(self) -> "dict[Key, Setting]":
        if isinstance(self.value, list):
            return dict(enumerate(self.value))
        return self.value if isinstance(self.value, dict) else {}

    def walk(self, keys: Keys = ()) -> "Iterator[tuple[Keys, Setting]]":
        yield keys, self
        for key, child in self.children.items():
            yield from child.walk((*keys, key))

    def without(self, *keys: Key) -> "Setting":
        return self.only(key for key in self.children if key not in keys)

    def only(self, keys: Iterable[Key]) -> "Setting":
        return replace(self, value={k: self.children[k] for k in keys if k in self.children})

    def show(self) -> str:
        """The value, in words that are short enough for a message."""
        if isinstance(self.value, dict):
            return "a section"
        if isinstance(self.value, list):
            return f"a list of {len(self.value)}"
        if self.value is None:
            return "nothing"
        return repr(shorten(self.value)) if isinstance(self.value, str) else self.text

    def error(self, problem: str) -> ConfigError:
        return ConfigError(f"{self.place}: {problem}")


def dotted(keys: Iterable[Key]) -> str:
    return shorten(".".join(map(str, keys)))


def shorten(text: str, length: int = 80) -> str:
    return text if len(text) <= length else f"{text[: length - 3]}..."
