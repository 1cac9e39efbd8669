"""YAML, read as data only and within limits, and written so that it reads back the same.

The tree is built from the parser's events, since PyYAML's own loader forgets lines, takes `1e-3`
for text and `010` for 8, and lets a key be set twice.
"""

import itertools
import re
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import yaml

from stoker import limits
from stoker.config.tree import Key, Scalar, Setting, Source, shorten
from stoker.errors import ConfigError, DataError
from stoker.reading import read_lines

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
# Text pasted from a web page has these, and the parser would take them for letters.
_ODD_SPACE = re.compile(r"[ \t-]*+(?:[\w.-]+:)?([^\S \t])")
_LONGEST_NUMBER = 100  # characters
_STANDARD = "tag:yaml.org,2002:"
_DATA_TAGS = {_STANDARD + name for name in ("str", "int", "float", "bool", "null", "seq", "map")}
_Parser = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def read_scalar(text: str) -> Scalar:
    """What unquoted text stands for."""
    if len(text) > _LONGEST_NUMBER:
        return text
    if _DECIMAL.fullmatch(text):
        return int(text)
    if _OTHER_BASE.fullmatch(text):
        return int(text, 0)
    if _FLOAT.fullmatch(text):
        return float(text)
    return _WORDS.get(text.lower(), text)


class Reader:
    """Reads the files and overrides of one config, and holds them together to the limits."""

    def __init__(self) -> None:
        self.ranks = itertools.count()
        self._bytes = self._values = 0

    def read_file(self, path: Path) -> Setting:
        source = Source(str(path), path.absolute().parent)
        lines = []
        try:
            for number, line in read_lines(path):
                self._bytes += len(line.encode()) + 1
                if self._bytes > limits.CONFIG_BYTES:
                    problem = f"a config may be at most {limits.CONFIG_BYTES:,} bytes long."
                    raise Setting(None, source, number).error(problem)
                lines.append(line and _checked_spaces(line, source, number))
        except DataError as error:
            raise ConfigError(str(error)) from error
        return self.read_text("\n".join([*lines, ""]), source)

    def read_text(self, text: str, source: Source) -> Setting:
        document = _Document(text, source, room=limits.CONFIG_NODES - self._values)
        try:
            root = document.read()
        except yaml.MarkedYAMLError as error:
            raise _syntax_error(error, text, source) from None
        except (yaml.YAMLError, UnicodeError) as error:
            odd = yaml.reader.Reader.NON_PRINTABLE.search(text)
            line = text.count("\n", 0, odd.start()) + 1 if odd and not source.is_override else None
            problem = f"expected text, found the character {odd[0]!r}." if odd else str(error)
            raise Setting(None, source, line).error(problem) from None
        self._values += document.values
        return root


def _checked_spaces(line: str, source: Source, number: int) -> str:
    content = line.lstrip()
    indent = line[: len(line) - len(content)]
    if not content or (content[0] == "#" and indent.startswith("\t")):
        return ""  # the parser would refuse a tab even here
    if odd := _ODD_SPACE.match(line):
        found = f"U+{ord(odd[1]):04X}"
        raise Setting(None, source, number).error(f"expected a plain space, found {found}.")
    return line


def _syntax_error(error: yaml.MarkedYAMLError, text: str, source: Source) -> ConfigError:
    problem = f"not valid YAML: {error.problem}"
    if source.is_override or error.problem_mark is None:
        return Setting(None, source).error(f"{problem}. Put quotes around text.")
    lines = text.split("\n")
    index = min(error.problem_mark.line, len(lines) - 2)
    if re.match(r"[ -]*\t", lines[index]):
        problem = "found a tab. Indent with spaces"
    elif lines[index].startswith("```"):
        problem = "found a Markdown fence. Remove the lines that start with ```"
    elif error.context and error.context_mark and error.context_mark.line < index:
        problem += f" ({error.context} from line {error.context_mark.line + 1})"
    if "escape" in problem or "hexdecimal" in problem:
        problem += ". Put a path with backslashes in single quotes"
    return Setting(None, source, index + 1).error(f"{problem}.")


class _Document:
    def __init__(self, text: str, source: Source, room: int) -> None:
        self.values = 0  # an alias counts as all that it stands for
        self._repeated = 0  # the length of all the text that aliases stand for
        self._events: Iterator[yaml.Event] = yaml.parse(text, _Parser)
        self._source, self._room = source, room
        self._anchors: dict[str, Setting] = {}

    def read(self) -> Setting:
        nodes = (
            self._node(event, 0) for event in self._events if isinstance(event, yaml.NodeEvent)
        )
        roots = (node for node in nodes if node.value is not None)
        root, second = next(roots, Setting({}, self._source)), next(roots, None)
        if second:
            raise second.error("a second document starts here. Remove the `---` before it.")
        return replace(root, line=None)

    def _node(self, event: yaml.Event, depth: int) -> Setting:
        mark = None if self._source.is_override else event.start_mark
        here = Setting(None, self._source, mark.line + 1 if mark else None)
        if isinstance(event, yaml.AliasEvent):
            return self._alias(str(event.anchor), here, depth)
        self._count(here, depth)
        if (tag := getattr(event, "tag", None)) and tag not in _DATA_TAGS:
            shown = shorten(tag.replace(_STANDARD, "!!"))
            raise here.error(f"a config holds only plain data. Remove the tag {shown}.")
        if isinstance(event, yaml.ScalarEvent):
            node = Setting(_scalar(event), here.source, here.line, event.value)
        elif isinstance(event, yaml.SequenceStartEvent):
            node = Setting(list(self._items(depth + 1)), here.source, here.line)
        else:
            node = Setting(_section(self._items(depth + 1)), here.source, here.line)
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
            self._repeated += len(setting.text) + (len(str(keys[-1])) if keys else 0)
        if self._repeated > limits.CONFIG_BYTES:
            raise here.error(f"aliases may stand for at most {limits.CONFIG_BYTES:,} bytes in all.")
        return self._anchors[name]

    def _count(self, here: Setting, depth: int) -> None:
        self.values += 1
        if self.values > self._room:
            raise here.error(
                f"a config may hold at most {limits.CONFIG_NODES:,} keys and values, "
                "counting all that each alias stands for."
            )
        if depth > limits.CONFIG_DEPTH:
            raise here.error(f"a config may be nested at most {limits.CONFIG_DEPTH} deep.")


def _scalar(event: yaml.ScalarEvent) -> Scalar:
    if event.tag == f"{_STANDARD}str" or (event.style and not event.tag):
        return event.value
    value = read_scalar(event.value)
    return float(value) if event.tag == f"{_STANDARD}float" and type(value) is int else value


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
            own[key] = Setting(value.value, value.source, name.line, value.text)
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
        # Double quotes spell out whatever a terminal would obey, or a parser would misread.
        style = '"' if read_scalar(text) != text or not text.isprintable() else None
        return self.represent_scalar(f"{_STANDARD}str", text, style)

    def represent_items(self, items: list[object]) -> yaml.Node:
        fits_a_line = len(str(items)) < 80 or not any(isinstance(item, str) for item in items)
        return self.represent_sequence(f"{_STANDARD}seq", items, flow_style=fits_a_line)


_Dumper.add_representer(str, _Dumper.represent_text)
_Dumper.add_representer(list, _Dumper.represent_items)


def to_yaml(settings: object) -> str:
    return yaml.dump(
        settings, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=sys.maxsize
    )
