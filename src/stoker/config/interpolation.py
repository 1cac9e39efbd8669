"""Resolve `${a.b}` and `${oc.env:NAME}` in a merged config, with the meaning that OmegaConf gives.

OmegaConf itself knows no lines, has no bound on what references expand to, and can't leave one
reference as text while it resolves the others. The tests use it as their oracle.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from difflib import get_close_matches
from typing import NamedTuple

from stoker import limits
from stoker.config.yaml_io import Key, Keys, Scalar, Setting, dotted
from stoker.messages import shorten, warn

_MAX_WARNINGS = 5
_OPENING = re.compile(r"(?<!\\)(\\*+)(\$\{)")
_OPENING_OR_QUOTE = {quote: re.compile(rf"(?<!\\)(\\*+)(\$\{{|{quote})") for quote in "'\""}
_SEPARATOR = re.compile(r"[/\\]")
_BRACE = re.compile(r"[{}]")
_RESOLVER = re.compile(r"[ \t]*+([A-Za-z_][\w.-]*+)[ \t]*+:")
_NAME = r"""(?:\\[\\.\[\]:=]|[^\\{}()\[\]:.\s'"])++"""
_PATH = re.compile(rf"(\.*+)(?:{_NAME}|\[{_NAME}\])(?:\.{_NAME}|\[{_NAME}\])*+")
_PATH_TEXT = re.compile(r"(?:[^${}]|\$(?!\{))*+")
_ARGUMENT_TEXT = re.compile(r"""(?:\\[\\()\[\]{}:=, \t]|[^${}\[\],'" \t]|\$(?!\{))*+""")
_SPACES = re.compile(r"[ \t]*+")
_UNSIGNED, _DIGITS = r"(0|[1-9](_?[0-9]){0,99})", r"[0-9](_?[0-9])*+"
_INTEGER = re.compile(rf"[-+]?{_UNSIGNED}")
_FLOAT = re.compile(
    rf"[-+]?(({_UNSIGNED}\.?|{_UNSIGNED}?\.{_DIGITS})(e[-+]?{_DIGITS})?|inf|nan)", re.IGNORECASE
)
_WORDS: dict[str, Scalar] = {"null": None, "true": True, "false": False}


def interpolate(root: Setting, defaults: Setting | None = None) -> Setting:
    """The config with each `${...}` resolved. `defaults` has the keys that no layer need set."""
    resolver = Resolver(root, defaults)
    resolved = resolver.expand(_Node(root, ()))
    problems = list(resolver.problems)
    for problem in problems[:_MAX_WARNINGS]:
        warn(problem)
    if more := len(problems[_MAX_WARNINGS:]):
        warn(f"{root.place}: {more:,} more of the form ${{...}} stay text.")
    return resolved


class _Node(NamedTuple):
    setting: Setting
    keys: Keys | None  # None once it is resolved, so that no result is read as `${...}` again


class _UnresolvedError(Exception):
    """Why a `${...}` stays text."""


class Resolver:
    """Follows the references of one config, and applies the limits to what they stand for."""

    def __init__(self, root: Setting, defaults: Setting | None = None) -> None:
        self.problems: dict[str, None] = {}  # in order, each once
        self._root, self._defaults = root, defaults
        self._followed: dict[Keys, _Node] = {}
        self._waiting: list[Keys | None] = []
        self._values = self._characters = 0
        self._latest = root  # the reference that a passed limit is reported at

    def target(self, setting: Setting, keys: Keys) -> Setting:
        """What the setting at `keys` stands for. References inside a section or a list remain."""
        self._followed.clear()  # more may have been merged into the config since the last call
        target = self._follow(_Node(setting, keys)).setting
        self._latest = setting
        for below, each in target.walk():
            self._count(each, len(below), is_copy=True)
        return target

    def expand(self, node: _Node, depth: int = 0, *, is_copy: bool = False) -> Setting:
        """The node's value, with no reference left in it."""
        target = self._follow(node)
        setting = target.setting
        if target is not node and not is_copy:
            self._latest, is_copy = node.setting, True
        self._count(setting, depth, is_copy)
        if not isinstance(setting.value, dict | list):
            return setting
        with self._working_on(target):
            items = {
                key: self.expand(_child(target, key, child), depth + 1, is_copy=is_copy)
                for key, child in setting.children.items()
            }
        value = items if isinstance(setting.value, dict) else list(items.values())
        return replace(node.setting, value=value, text="")

    def _count(self, setting: Setting, depth: int, is_copy: bool) -> None:
        keys = setting.value if isinstance(setting.value, dict) else ()
        self._values += 1 + len(keys)
        if is_copy:
            self._characters += len(setting.text) + sum(len(str(key)) for key in keys)
        if self._values > limits.CONFIG_NODES:
            raise self._latest.error(
                f"a config may hold at most {limits.CONFIG_NODES:,} keys and values, "
                "counting all that each ${...} stands for."
            )
        if is_copy and depth > limits.CONFIG_DEPTH:
            raise self._latest.error(f"a config may be nested at most {limits.CONFIG_DEPTH} deep.")
        if self._characters > limits.CONFIG_BYTES:
            raise self._latest.error(
                f"${{...}} may stand for at most {limits.CONFIG_BYTES:,} bytes in all."
            )

    def written(self, node: _Node, reference: Setting) -> str:
        """The node's value as Python prints it, for a place among the text of `reference`."""
        self._latest = reference
        return str(self.expand(node, is_copy=True).plain())

    def _follow(self, node: _Node) -> _Node:
        setting, keys = node
        if keys is None or not (isinstance(setting.value, str) and "${" in setting.value):
            return node
        if keys not in self._followed:
            with self._working_on(node):
                self._followed[keys] = _Text(self, setting, keys).read()
        return self._followed[keys]

    @contextmanager
    def _working_on(self, node: _Node) -> Iterator[None]:
        if node.keys is not None and node.keys in self._waiting:
            cycle = [*self._waiting[self._waiting.index(node.keys) :], node.keys]
            is_section = isinstance(node.setting.value, dict | list)
            raise (self._latest if is_section else node.setting).error(
                f"${{...}} forms a cycle: {' -> '.join(dotted(keys) for keys in cycle if keys)}. "
                "Remove one of its links, or write \\${ for the text ${."
            )
        with self.deeper(node.setting, node.keys):
            yield

    @contextmanager
    def deeper(self, where: Setting, keys: Keys | None = None) -> Iterator[None]:
        if len(self._waiting) >= limits.CONFIG_REFERENCE_DEPTH:
            raise where.error(
                f"${{...}} may lead through at most {limits.CONFIG_REFERENCE_DEPTH} levels of "
                "references and sections. Refer to the value itself."
            )
        self._waiting.append(keys)
        try:
            yield
        finally:
            self._waiting.pop()

    def look_up(self, path: str, start: Keys) -> _Node:
        """The target of a path such as a.b[0], or of ..a from the setting at `start`."""
        if not (match := _PATH.fullmatch(path)):
            raise _UnresolvedError("is not of the form ${a.b} or ${oc.env:NAME}")
        dots = len(match[1])
        if dots > len(start):
            raise _UnresolvedError("names no key")
        names = [re.sub(r"\\(.)", r"\1", name) for name in re.findall(_NAME, path)]
        keys = [*(start[:-dots] if dots else ()), *names]
        try:
            return self._descend(_Node(self._root, ()), keys)
        except _UnresolvedError as error:
            if self._defaults is None:
                raise
            try:
                return self._descend(_Node(self._defaults, None), keys)
            except _UnresolvedError:
                raise error from None

    def _descend(self, node: _Node, names: list[Key]) -> _Node:
        for name in names:
            key = int(name) if isinstance(name, str) and _INTEGER.fullmatch(name) else name
            value = node.setting.value
            if isinstance(value, list) and isinstance(key, int) and -len(value) <= key < len(value):
                node = _child(node, key % len(value), value[key])
            elif isinstance(value, dict) and (name in value or key in value):
                key = name if name in value else key
                node = _child(node, key, value[key])
            else:
                raise _UnresolvedError(f"names no key{self._hint(str(name), value)}")
            node = self._follow(node)
        return node

    def _hint(self, name: str, section: object) -> str:
        if len(self.problems) >= _MAX_WARNINGS or not isinstance(section, dict):
            return ""
        if name in os.environ:
            return f" (the environment variable is ${{oc.env:{name}}})"
        near = get_close_matches(shorten(name), [shorten(str(key)) for key in section], n=1)
        return f" (did you mean {near[0]}?)" if near else ""


def _child(parent: _Node, key: Key, setting: Setting) -> _Node:
    return _Node(setting, None if parent.keys is None else (*parent.keys, key))


class _Text:
    """Reads the text of one setting from left to right, and evaluates each `${...}` in it."""

    def __init__(self, resolver: Resolver, setting: Setting, keys: Keys) -> None:
        self._resolver, self._setting, self._keys = resolver, setting, keys
        self._text, self._at = str(setting.value), 0

    def read(self) -> _Node:
        """A reference alone is its target, of any type. Among text, it is written out."""
        pieces: list[str | _Node] = []
        while match := _OPENING.search(self._text, self._at):
            before = self._text[self._at : match.start()]
            self._at = match.end()
            try:
                pieces += [before, *self._opening(match)]
            except _UnresolvedError as error:
                self._at = self._closing_brace(match.end())
                pieces += [before, self._text[match.start() : self._at]]
                self._report(self._text[match.start(2) : self._at], str(error))
        pieces = [piece for piece in [*pieces, self._text[self._at :]] if piece]
        if len(pieces) > 1 or isinstance(only := pieces[0], str):
            return self._joined(pieces)
        if isinstance(only.setting.value, dict | list):
            return only
        return self._result(only.setting.value, only.setting.text, start=only.setting)

    def _result(self, value: Scalar, text: str = "", start: Setting | None = None) -> _Node:
        """A resolved scalar. If it is a path that begins with `start`, it has the same folder."""
        origin = self._setting.origin
        if start and start.may_be_path:
            origin = replace(origin, folder=start.origin.folder)
        text = value if isinstance(value, str) else text or str(value)
        return _Node(replace(self._setting, value=value, origin=origin, text=text), None)

    def _joined(self, pieces: list[str | _Node]) -> _Node:
        """The pieces as one text. As a path, it starts from where its first folder was written."""
        text = "".join(each if isinstance(each, str) else self._written(each) for each in pieces)
        first = next(filter(None, pieces), "")
        if isinstance(first, str):
            return self._result(text)
        end = len(first.setting.text)
        is_start = end == len(text) or _SEPARATOR.search(text[: end + 1])
        return self._result(text, start=first.setting if is_start else None)

    def _written(self, node: _Node) -> str:
        return self._resolver.written(node, self._setting)

    def _opening(self, match: re.Match[str]) -> list[str | _Node]:
        """Before `${`, two backslashes stand for one, and one more makes it text."""
        pairs, is_escaped = divmod(len(match[1]), 2)
        return ["\\" * pairs, match[2] if is_escaped else self._reference()]

    def _reference(self) -> _Node:
        """From after a `${` to after its `}`."""
        if resolver := _RESOLVER.match(self._text, self._at):
            if resolver[1] != "oc.env":
                raise _UnresolvedError(
                    "has the form of a resolver of Hydra or OmegaConf, and stoker has only oc.env"
                )
            self._at = resolver.end()
            return self._environment_variable()
        path = self._take(_PATH_TEXT)
        while self._skip("${"):
            path += self._written(self._nested()) + self._take(_PATH_TEXT)
        self._expect("}")
        return self._resolver.look_up(path.strip(" \t"), self._keys)

    def _nested(self) -> _Node:
        with self._resolver.deeper(self._setting):
            return self._reference()

    def _environment_variable(self) -> _Node:
        name = self._argument().setting.text
        default = self._argument() if self._skip(",") else None
        self._expect("}")
        if name.isprintable() and name in os.environ:
            return self._result(os.environ[name])
        if default is None:
            raise self._setting.error(
                f"the environment variable {shorten(name)} is not set. Set it, or give a default: "
                f"${{oc.env:{shorten(name)},DEFAULT}}."
            )
        return default

    def _argument(self) -> _Node:
        """An argument of oc.env, which is text or null."""
        self._take(_SPACES)
        for quote in _OPENING_OR_QUOTE:
            if self._skip(quote):
                return self._quoted(quote)
        pieces: list[str | _Node] = []
        while True:
            spaces = self._take(_SPACES)
            if self._skip("${"):
                pieces += [spaces, self._nested()]
            elif text := self._take(_ARGUMENT_TEXT):
                pieces += [spaces, re.sub(r"\\([\\()\[\]{}:=, \t])", r"\1", text)]
            else:
                break
        match pieces:
            case [_, str(word)]:
                value = _argument_value(word)
                return self._result(None if value is None else str(value))
            case [_, _Node(Setting(value=None))]:
                return self._result(None)
        return self._joined(pieces)

    def _quoted(self, quote: str) -> _Node:
        pieces: list[str | _Node] = []
        while match := _OPENING_OR_QUOTE[quote].search(self._text, self._at):
            pieces.append(self._text[self._at : match.start()])
            self._at = match.end()
            if match[2] == quote and len(match[1]) % 2 == 0:
                self._take(_SPACES)
                return self._joined([*pieces, match[1][::2]])
            with self._resolver.deeper(self._setting):
                pieces += self._opening(match)
        raise _UnresolvedError("lacks a closing quote")

    def _take(self, pattern: re.Pattern[str]) -> str:
        match = pattern.match(self._text, self._at)
        taken = match[0] if match else ""
        self._at += len(taken)
        return taken

    def _skip(self, token: str) -> bool:
        is_next = self._text.startswith(token, self._at)
        self._at += len(token) * is_next
        return is_next

    def _expect(self, token: str) -> None:
        if not self._skip(token):
            raise _UnresolvedError("is not of the form ${a.b} or ${oc.env:NAME}")

    def _closing_brace(self, start: int) -> int:
        depth = 1
        for brace in _BRACE.finditer(self._text, start):
            depth += 1 if brace[0] == "{" else -1
            if not depth:
                return brace.end()
        return len(self._text)

    def _report(self, reference: str, reason: str) -> None:
        problem = (
            f"{self._setting.place}: {shorten(reference)} {reason}, so it stays text. "
            "If text is meant, write \\${ for ${."
        )
        self._resolver.problems[problem] = None


def _argument_value(word: str) -> Scalar:
    """An unquoted argument by OmegaConf's grammar, in which `yes` and `007` are text."""
    if _INTEGER.fullmatch(word):
        return int(word)
    return float(word) if _FLOAT.fullmatch(word) else _WORDS.get(word.lower(), word)
