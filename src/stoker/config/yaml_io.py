"""Parse YAML into a tree of `Setting`s that know their file and line, and dump plain data as YAML.

The tree is built from the parser's events. `yaml.load` forgets lines, takes `1e-3` for text and
`010` for 8, and lets a key be set twice. `yaml.compose` builds a whole document before its size and
depth can be checked against the limits.
"""

import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path
from typing import Any

import yaml

from stoker import limits
from stoker.errors import ConfigError, DataError
from stoker.messages import shorten
from stoker.reading import read_lines

Key = str | int
Keys = tuple[Key, ...]
Scalar = str | int | float | bool | None

_WORDS: dict[str, Scalar] = {
    **dict.fromkeys(["", "~", "null"]),
    **dict.fromkeys(["true", "yes", "on"], True),
    **dict.fromkeys(["false", "no", "off"], False),
    **{word: float(word.replace(".", "")) for word in [".inf", "+.inf", "-.inf", ".nan"]},
}
_DIGITS = r"[0-9]+(_[0-9]+)*"
_DECIMAL = re.compile(rf"[-+]?{_DIGITS}")
_OTHER_BASE = re.compile(r"[-+]?0(x[0-9a-fA-F]+|o[0-7]+|b[01]+)")
_FLOAT = re.compile(rf"[-+]?({_DIGITS}(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
# The parser takes a no-break space for a letter, so one in the indentation would silently move a
# key out of its section.
_UNICODE_SPACE = re.compile(r"[ \t-]*+(?:[\w.-]+:)?([^\S \t])")
_MAX_NUMBER_LENGTH = 100  # characters
_TAG_PREFIX = "tag:yaml.org,2002:"
_DATA_TAGS = {_TAG_PREFIX + name for name in ("str", "int", "float", "bool", "null", "seq", "map")}
_PACKAGE = Path(__file__).parents[1]
_Parser = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


@dataclass(slots=True)
class Origin:
    """The file or override that a setting came from."""

    name: str  # a file, or an override as it was typed
    folder: Path  # where relative paths start
    is_override: bool = False
    may_add: bool = False  # an override with Hydra's +, whose new key is no typo
    priority: int = 0  # among the config's layers: the higher one wins

    def error(self, problem: str, line: int | None = None) -> ConfigError:
        return Setting(None, self, line).error(problem)


@dataclass(frozen=True, slots=True)
class Setting:
    """A section, list or scalar of a config, with the place where it was written."""

    value: "dict[Key, Setting] | list[Setting] | Scalar"
    origin: Origin
    line: int | None = None
    text: str = ""  # a scalar as it was written: 007 is the number 7, unless text is wanted
    is_added: bool = False  # by an override, under a key that no file has

    @property
    def place(self) -> str:
        return self.origin.name if self.line is None else f"{self.origin.name}, line {self.line}"

    @property
    def children(self) -> "dict[Key, Setting]":
        if isinstance(self.value, list):
            return dict(enumerate(self.value))
        return self.value if isinstance(self.value, dict) else {}

    @property
    def may_be_path(self) -> bool:
        """A word of a bundled config, such as its recipe's name, is no path in stoker's folder."""
        if not isinstance(self.value, str):
            return False
        folder = self.origin.folder
        is_bundled = folder.is_relative_to(_PACKAGE)
        return not is_bundled or self.value in (path.name for path in folder.iterdir())

    def plain(self) -> Any:
        if isinstance(self.value, dict):
            return {key: child.plain() for key, child in self.value.items()}
        return [item.plain() for item in self.value] if isinstance(self.value, list) else self.value

    def walk(self, keys: Keys = ()) -> "Iterator[tuple[Keys, Setting]]":
        yield keys, self
        for key, child in self.children.items():
            yield from child.walk((*keys, key))

    def without(self, *keys: Key) -> "Setting":
        return self.only(key for key in self.children if key not in keys)

    def only(self, keys: Iterable[Key]) -> "Setting":
        return replace(self, value={k: self.children[k] for k in keys if k in self.children})

    def show(self) -> str:
        """A short description of the value, for an error message."""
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


def read_scalar(text: str) -> Scalar:
    """Convert unquoted text to a number, a boolean or None, if it spells one."""
    if len(text) > _MAX_NUMBER_LENGTH:
        return text
    if _DECIMAL.fullmatch(text):
        return int(text)
    if _OTHER_BASE.fullmatch(text):
        return int(text, 0)
    if _FLOAT.fullmatch(text):
        return float(text)
    return _WORDS.get(text.lower(), text)


class YamlReader:
    """Reads the files and overrides of one config, and applies the limits to their total."""

    def __init__(self) -> None:
        self.files_read = self._bytes = self._values = 0

    def read_file(self, path: Path) -> tuple[Setting, list[str]]:
        """The file's settings, and the comment lines above them."""
        self.files_read += 1
        origin = Origin(str(path), path.absolute().parent)
        lines = []
        try:
            for number, line in read_lines(path):
                self._bytes += len(line.encode()) + 1
                if self._bytes > limits.CONFIG_BYTES:
                    problem = f"a config may be at most {limits.CONFIG_BYTES:,} bytes long."
                    raise origin.error(problem, number)
                lines.append(line and _check_spaces(line, origin, number))
        except DataError as error:
            raise ConfigError(str(error)) from error
        comments = takewhile(lambda line: line.startswith("#"), filter(None, map(str.strip, lines)))
        return self.read_text("\n".join([*lines, ""]), origin), list(comments)

    def read_text(self, text: str, origin: Origin) -> Setting:
        document = _Document(text, origin, max_values=limits.CONFIG_NODES - self._values)
        try:
            root = document.read()
        except yaml.MarkedYAMLError as error:
            raise _syntax_error(error, text, origin) from None
        except (yaml.YAMLError, UnicodeError) as error:
            odd = yaml.reader.Reader.NON_PRINTABLE.search(text)
            line = text.count("\n", 0, odd.start()) + 1 if odd and not origin.is_override else None
            problem = f"expected text, found the character {odd[0]!r}." if odd else str(error)
            raise origin.error(problem, line) from None
        self._values += document.values
        return root


def _check_spaces(line: str, origin: Origin, number: int) -> str:
    content = line.lstrip()
    indent = line[: len(line) - len(content)]
    if not content or (content[0] == "#" and indent.startswith("\t")):
        return ""  # the parser refuses a tab even in a blank line or before a comment
    if odd := _UNICODE_SPACE.match(line):
        raise origin.error(f"expected a plain space, found U+{ord(odd[1]):04X}.", number)
    return line


def _syntax_error(error: yaml.MarkedYAMLError, text: str, origin: Origin) -> ConfigError:
    problem = f"not valid YAML: {error.problem}"
    if origin.is_override or error.problem_mark is None:
        return origin.error(f"{problem}. Put quotes around text.")
    lines = text.split("\n")
    index = min(error.problem_mark.line, len(lines) - 2)
    if re.match(r"[ -]*\t", lines[index]):
        problem = "found a tab. Indent with spaces"
    elif error.context and error.context_mark and error.context_mark.line < index:
        problem += f" ({error.context} from line {error.context_mark.line + 1})"
    if "escape" in problem or "hexdecimal" in problem:
        problem += ". Put a path with backslashes in single quotes"
    return origin.error(f"{problem}.", index + 1)


class _Document:
    """Builds the tree of one YAML document, and stops as soon as it passes a limit."""

    def __init__(self, text: str, origin: Origin, max_values: int) -> None:
        self.values = 0  # keys and values, with aliases expanded
        self._alias_length = 0  # characters that aliases expand to
        self._events: Iterator[yaml.Event] = yaml.parse(text, _Parser)
        self._origin, self._max_values = origin, max_values
        self._anchors: dict[str, Setting] = {}

    def read(self) -> Setting:
        nodes = (
            self._node(event, 0) for event in self._events if isinstance(event, yaml.NodeEvent)
        )
        roots = (node for node in nodes if node.value is not None)
        root, second = next(roots, Setting({}, self._origin)), next(roots, None)
        if second:
            raise second.error("a second document starts here. Remove the `---` before it.")
        return replace(root, line=None)

    def _node(self, event: yaml.Event, depth: int) -> Setting:
        mark = None if self._origin.is_override else event.start_mark
        here = Setting(None, self._origin, mark.line + 1 if mark else None)
        if isinstance(event, yaml.AliasEvent):
            return self._alias(str(event.anchor), here, depth)
        self._count(here, depth)
        if (tag := getattr(event, "tag", None)) and tag not in _DATA_TAGS:
            shown = shorten(tag.replace(_TAG_PREFIX, "!!"))
            raise here.error(f"a config holds only plain data. Remove the tag {shown}.")
        if isinstance(event, yaml.ScalarEvent):
            node = Setting(_scalar(event), here.origin, here.line, event.value)
        elif isinstance(event, yaml.SequenceStartEvent):
            node = Setting(list(self._items(depth + 1)), here.origin, here.line)
        else:
            node = Setting(_section(self._items(depth + 1)), here.origin, here.line)
        if anchor := getattr(event, "anchor", None):
            self._anchors[anchor] = node
        return node

    def _items(self, depth: int) -> Iterator[Setting]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield self._node(event, depth)

    def _alias(self, name: str, here: Setting, depth: int) -> Setting:
        if name not in self._anchors:
            raise here.error(
                f"*{shorten(name)} names no value that is complete by here. "
                "Put quotes around text that starts with *."
            )
        for keys, setting in self._anchors[name].walk():
            self._count(here, depth + len(keys))
            self._alias_length += len(setting.text) + (len(str(keys[-1])) if keys else 0)
        if self._alias_length > limits.CONFIG_BYTES:
            raise here.error(f"aliases may stand for at most {limits.CONFIG_BYTES:,} bytes in all.")
        return self._anchors[name]

    def _count(self, here: Setting, depth: int) -> None:
        self.values += 1
        if self.values > self._max_values:
            raise here.error(
                f"a config may hold at most {limits.CONFIG_NODES:,} keys and values, "
                "counting all that each alias stands for."
            )
        if depth > limits.CONFIG_DEPTH:
            raise here.error(f"a config may be nested at most {limits.CONFIG_DEPTH} deep.")


def _scalar(event: yaml.ScalarEvent) -> Scalar:
    if event.tag == f"{_TAG_PREFIX}str" or (event.style and not event.tag):
        return event.value
    value = read_scalar(event.value)
    return float(value) if event.tag == f"{_TAG_PREFIX}float" and type(value) is int else value


def _section(items: Iterator[Setting]) -> dict[Key, Setting]:
    own: dict[Key, Setting] = {}
    inherited: dict[Key, Setting] = {}
    for name, value in zip(items, items, strict=True):
        if isinstance(name.value, dict | list):
            raise name.error(f"expected a key, found {name.show()}.")
        key = name.value if type(name.value) is int else name.text
        if key in own:
            first = f" The first is on line {own[key].line}." if own[key].line else ""
            raise name.error(f"duplicate key {shorten(str(key))!r}.{first} Keep one.")
        if key != "<<":
            own[key] = Setting(value.value, value.origin, name.line, value.text)
            continue
        for parent in value.value if isinstance(value.value, list) else [value]:
            if not isinstance(parent.value, dict):
                raise name.error(f"<<: expected a section to merge, found {parent.show()}.")
            inherited.update({k: v for k, v in parent.value.items() if k not in inherited})
    return inherited | own


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.Node:
        # Double quotes escape control characters, and keep text such as 010 from being a number.
        style = '"' if read_scalar(text) != text or not text.isprintable() else None
        return self.represent_scalar(f"{_TAG_PREFIX}str", text, style)

    def represent_items(self, items: list[object]) -> yaml.Node:
        fits_a_line = len(str(items)) < 80 or not any(isinstance(item, str) for item in items)
        return self.represent_sequence(f"{_TAG_PREFIX}seq", items, flow_style=fits_a_line)


_Dumper.add_representer(str, _Dumper.represent_text)
_Dumper.add_representer(list, _Dumper.represent_items)


def escape(text: str) -> str:
    """The spelling of `text` in which no `${` starts a reference."""
    return re.sub(r"(?<!\\)(\\*+)\$\{", r"\1\1\\${", text)


def escaped(value: object) -> object:
    """Plain data with `escape` applied to each text value."""
    if isinstance(value, dict):
        return {key: escaped(value[key]) for key in value}
    if isinstance(value, list | tuple):
        return list(map(escaped, value))
    return escape(value) if isinstance(value, str) else value


def to_yaml(settings: object) -> str:
    """Dump plain data so that, as a config, it reads back the same."""
    return yaml.dump(
        escaped(settings), Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=sys.maxsize
    )
