"""Merge a config's layers, the later winning: its `defaults`, the file, then the overrides."""

import os
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path

import stoker
from stoker import limits
from stoker.config.yaml_io import Keys, Origin, Setting, YamlReader, dotted, read_scalar
from stoker.errors import ConfigError, StokerWarning
from stoker.messages import shorten


def bundled_configs() -> dict[str, Path]:
    paths = Path(stoker.__file__).parent.glob("*/configs/*.yaml")
    return {path.stem: path for path in sorted(paths)}


def read_layers(name: str | os.PathLike[str], overrides: Iterable[str]) -> Setting:
    """Read and merge all the layers. `name` is a file, a run's folder or a bundled config."""
    path = _find(os.fspath(name), Path())
    if path is None:
        raise ConfigError(
            f"{name}: no such config file. The bundled configs are {', '.join(bundled_configs())}."
        )
    reader = YamlReader()
    layers = list(_file_layers((path,), reader))
    root = replace(layers[-1], value={})
    for priority, layer in enumerate(layers):
        layer.origin.priority = priority
        root = _merge(root, layer)
    for priority, override in enumerate(overrides, len(layers)):
        names, value = _parse_override(override, priority, reader)
        root = _apply(root, names, value, ())
    return root


def warn_of_typos(root: Setting) -> None:
    """With no schema to refuse it, a mistyped override would add a key that nothing reads."""
    for keys, section in root.walk():
        names = {str(key): child for key, child in section.children.items()}
        written = [name for name, child in names.items() if not child.is_added]
        for name in sorted(names.keys() - written):
            for near in get_close_matches(name, written, n=1, cutoff=0.75):
                added, meant = dotted((*keys, name)), dotted((*keys, near))
                problem = f"{names[name].place}: {added} is a new key. Did you mean {meant}?"
                warnings.warn(problem, StokerWarning, stacklevel=3)


def _find(name: str, folder: Path) -> Path | None:
    if "\0" in name:
        return None
    start = folder / os.path.expanduser(name)  # noqa: PTH111, Path.expanduser raises on ~draft
    for path in (start, Path(f"{start}.yaml"), Path(f"{start}.yml"), start / "config.yaml"):
        if os.path.exists(path) and not path.is_dir():  # noqa: PTH110, Path.exists can raise
            return path
    return bundled_configs().get(name)


def _file_layers(chain: tuple[Path, ...], reader: YamlReader) -> Iterator[Setting]:
    """The layers of a file's `defaults`, in order, and then its own settings.

    The file is the last of `chain`, and each of the others names the next in its `defaults`.
    """
    own, folder = reader.read_file(chain[-1]), chain[-1].parent
    if not isinstance(own.value, dict):
        raise own.error(f"expected `key: value` lines, found {own.show()}.")
    for entry, name in _default_names(own.value.get("defaults")):
        path = _find(name, folder)
        if path is None:
            raise entry.error(f"defaults: there is no file {folder / shorten(name)}.")
        if any(path.samefile(parent) for parent in chain):
            cycle = " -> ".join(map(str, (*chain, path)))
            raise entry.error(f"defaults form a cycle: {cycle}. Remove one of its links.")
        if reader.files_read > limits.CONFIG_FILES:
            raise entry.error(f"defaults may bring in at most {limits.CONFIG_FILES} files.")
        yield from _file_layers((*chain, path), reader)
    yield own.without("defaults")


def _default_names(defaults: Setting | None) -> Iterator[tuple[Setting, str]]:
    if defaults is None or defaults.value is None:
        return
    for entry in defaults.value if isinstance(defaults.value, list) else [defaults]:
        if isinstance(entry.value, dict) and all(name.text for name in entry.value.values()):
            for group, name in entry.value.items():
                suffix = "" if name.text.endswith((".yaml", ".yml")) else ".yaml"
                if name.value is not None:
                    yield name, f"{group}/{name.text}{suffix}"
        elif entry.text:
            yield entry, entry.text
        else:
            raise entry.error(f"defaults: expected a path or `group: name`, found {entry.show()}.")


def _merge(old: Setting | None, new: Setting) -> Setting:
    """Sections merge key by key. Anything else, a list included, is replaced whole."""
    if old is None or not isinstance(old.value, dict):
        return new
    if new.value is None and not new.text:
        return old  # a heading whose lines were all commented out
    if not isinstance(new.value, dict):
        return new
    merged = dict(old.value)
    for key, child in new.value.items():
        merged[key] = _merge(merged.get(key), child)
    return replace(old, value=merged)


def _parse_override(override: str, priority: int, reader: YamlReader) -> tuple[list[str], Setting]:
    origin = Origin(
        f"override {shorten(override)}", Path.cwd(), is_override=True, priority=priority
    )
    key, equals, text = (part.strip() for part in override.partition("="))
    names = key.split(".")
    if not equals or not all(names):
        raise origin.error("expected KEY=VALUE, such as optim.lr=3e-4.")
    if len(names) > limits.CONFIG_DEPTH:
        raise origin.error(f"a key may have at most {limits.CONFIG_DEPTH} parts.")
    if names[0] == "defaults":
        raise origin.error("only a file can have defaults.")
    if text.startswith(("[", "{", '"', "'")):
        return names, reader.read_text(text, origin)
    return names, Setting(read_scalar(text), origin, text=text)  # so *.bin and a#b stay text


def _apply(old: Setting | None, names: list[str], new: Setting, keys: Keys) -> Setting:
    """Set the key path `names` below `old` to `new`. `keys` is the path to `old`."""
    if not names:
        return _merge(old, new) if old else replace(new, is_added=True)
    if old is None or old.value is None:
        old = Setting({}, new.origin, is_added=old is None)
    children = old.children
    key = next((key for key in children if str(key) == names[0]), names[0])
    if not isinstance(old.value, dict) and key not in children:
        raise new.error(f"{dotted(keys)} is {old.show()}, which has no {shorten(names[0])!r}.")
    children = children | {key: _apply(children.get(key), names[1:], new, (*keys, key))}
    return replace(old, value=children if isinstance(old.value, dict) else [*children.values()])
