"""Merge a config's layers, the later winning: its `defaults`, the file, then the overrides."""

import os
import re
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import replace
from difflib import get_close_matches
from functools import reduce
from pathlib import Path

import stoker
from stoker import limits
from stoker.config import hydra, stored
from stoker.config.interpolation import Resolver, interpolate
from stoker.config.schema import LaunchSettings
from stoker.config.yaml_io import Key, Keys, Origin, Setting, YamlReader, dotted, read_scalar
from stoker.errors import ConfigError, StokerWarning
from stoker.messages import shorten

_SELF = "_self_"
_KEY_REFERENCE = re.compile(r"\$\{(?![ \t]*oc\.env[ \t]*:)")
_PREFIX = re.compile(r"--|\+\+?")  # of argparse's options and Hydra's overrides


def bundled_configs() -> dict[str, Path]:
    paths = Path(stoker.__file__).parent.glob("*/configs/*.yaml")
    return {path.stem: path for path in sorted(paths)}


def read_layers(name: str | os.PathLike[str], overrides: Iterable[str]) -> Setting:
    """Merge the layers, and resolve their references."""
    return resolve(merge_layers(name, overrides))


def resolve(root: Setting, defaults: Setting | None = None) -> Setting:
    """Resolve the references of merged layers. They may also name the keys of `defaults`."""
    resolved = interpolate(root, defaults)
    hydra.warn_of_missing_values(resolved)
    return resolved


def merge_layers(
    name: str | os.PathLike[str], overrides: Iterable[str], *, as_text: bool = False
) -> Setting:
    """Read and merge all the layers. `name` is a file, a run's folder or a bundled config.

    With `as_text`, nothing in them is a reference.
    """
    path = _find(os.fspath(name), Path())
    if path is None and os.path.isdir(name):  # noqa: PTH112, Path.is_dir can raise
        raise ConfigError(
            f"{name}: expected a config, found a folder with no config.yaml. If a script of your "
            "own made this run, start that script again to resume it."
        )
    if path is None:
        raise ConfigError(
            f"{name}: no such config file. The bundled configs are {', '.join(bundled_configs())}."
        )
    reader = YamlReader()
    groups: dict[Key, Path] = {}
    layers = list(_file_layers((path,), reader, groups))
    settings: dict[Key, Setting] = {}
    root = replace(next(each for each in layers if each.origin.name == str(path)), value=settings)
    for priority, layer in enumerate(layers):
        layer.origin.priority = priority
        resolver = Resolver(root)
        for key, new in (stored.as_text(layer) if as_text else layer).children.items():
            _merge(settings, (key,), new, resolver)
    for priority, override in enumerate(overrides, len(layers)):
        names, value = _parse_override(override, priority, reader, root)
        hydra.warn_of_override(names, _setting_at(root, names), value, groups)
        root = _apply(root, names, stored.as_text(value) if as_text else value, (), Resolver(root))
    return root


def warn_of_typos(root: Setting) -> None:
    """With no schema to refuse it, a mistyped override would add a key that nothing reads."""
    for keys, setting in root.walk():
        if setting.is_added and not setting.origin.may_add and (meant := _meant_key(root, keys)):
            problem = f"{setting.place}: {dotted(keys)} is a new key. Did you mean {dotted(meant)}?"
            warnings.warn(problem, StokerWarning, stacklevel=3)


def _meant_key(root: Setting, keys: Keys) -> Keys | None:
    """A similar key in the same section or, for one at the top, the same key in any section."""
    *parents, name = keys
    section = reduce(lambda setting, key: setting.children[key], parents, root)
    written = [str(key) for key, child in section.children.items() if not child.is_added]
    if near := get_close_matches(str(name), written, n=1, cutoff=0.75):
        return *parents, near[0]
    if parents or name in LaunchSettings.model_fields:
        return None
    return next((k for k, each in root.walk() if k[-1:] == keys and not each.is_added), None)


def _find(name: str, folder: Path) -> Path | None:
    if "\0" in name:
        return None
    start = folder / os.path.expanduser(name)  # noqa: PTH111, Path.expanduser raises on ~draft
    for path in (start, Path(f"{start}.yaml"), Path(f"{start}.yml"), start / "config.yaml"):
        if os.path.exists(path) and not path.is_dir():  # noqa: PTH110, Path.exists can raise
            return path
    return bundled_configs().get(name)


def _file_layers(
    chain: tuple[Path, ...], reader: YamlReader, groups: dict[Key, Path]
) -> Iterator[Setting]:
    """The layers of a file's `defaults`, in order, with its own settings last or at `_self_`.

    The file is the last of `chain`, and each of the others names the next in its `defaults`.
    The folder of each `group: name` is added to `groups`.
    """
    (file, comments), folder = reader.read_file(chain[-1]), chain[-1].parent
    if not isinstance(file.value, dict):
        raise file.error(f"expected `key: value` lines, found {file.show()}.")
    hydra.warn_of_package(comments, file)
    own = [stored.upgrade(file.without("defaults"), chain[-1], comments)]  # until it is yielded
    for entry, group, name in _default_names(file.value.get("defaults")):
        if name == _SELF:
            if not own:
                raise entry.error(f"defaults: {_SELF} is listed twice. Keep one.")
            yield own.pop()
            continue
        path = _find(name, folder)
        if path is None:
            problem = hydra.explain_default(name) or f"there is no file {folder / shorten(name)}."
            raise entry.error(f"defaults: {problem}")
        if group is not None:
            groups[group] = path.parent
        if any(path.samefile(parent) for parent in chain):
            cycle = " -> ".join(map(str, (*chain, path)))
            raise entry.error(f"defaults form a cycle: {cycle}. Remove one of its links.")
        if reader.files_read > limits.CONFIG_FILES:
            raise entry.error(f"defaults may bring in at most {limits.CONFIG_FILES} files.")
        yield from _file_layers((*chain, path), reader, groups)
    yield from own


def _default_names(defaults: Setting | None) -> Iterator[tuple[Setting, Key | None, str]]:
    """Each entry, its group if it has one, and the name of its file."""
    if defaults is None or defaults.value is None:
        return
    for entry in defaults.value if isinstance(defaults.value, list) else [defaults]:
        if isinstance(entry.value, dict) and all(name.text for name in entry.value.values()):
            for group, name in entry.value.items():
                suffix = "" if name.text.endswith((".yaml", ".yml")) else ".yaml"
                if name.value is not None:
                    yield name, group, f"{group}/{name.text}{suffix}"
        elif entry.text:
            yield entry, None, entry.text
        elif any(isinstance(names.value, list) for names in entry.children.values()):
            raise entry.error(
                "defaults: stoker lacks Hydra's `group: [a, b]`. Give each file its own entry."
            )
        else:
            raise entry.error(f"defaults: expected a path or `group: name`, found {entry.show()}.")


def _merge(section: dict[Key, Setting], keys: Keys, new: Setting, resolver: Resolver) -> None:
    """Sections merge key by key. Anything else, a list included, is replaced whole.

    `section` holds the last of `keys`. It changes in place, so `resolver` sees each key merged.
    """
    key = keys[-1]
    old = section.get(key)
    if old is not None and isinstance(new.value, dict):
        old = _copy_of_target(old, keys, resolver)
    if old is None:
        section[key] = replace(new, is_added=new.origin.is_override)
    elif not isinstance(old.value, dict):
        section[key] = new
    elif isinstance(new.value, dict):
        merged = dict(old.value)
        section[key] = replace(old, value=merged)
        for name, child in new.value.items():
            _merge(merged, (*keys, name), child, resolver)
    elif new.value is not None or new.text:  # a section with no keys left in it changes nothing
        section[key] = new


def _copy_of_target(old: Setting, keys: Keys, resolver: Resolver) -> Setting:
    """Keys set below a `${section}` change a copy of that section, as it is merged so far."""
    if not (isinstance(old.value, str) and _KEY_REFERENCE.match(old.value)):
        return old
    target = resolver.target(old, keys).value
    return replace(old, value=target, text="") if isinstance(target, dict | list) else old


def _parse_override(
    override: str, priority: int, reader: YamlReader, root: Setting
) -> tuple[list[str], Setting]:
    origin = Origin(
        f"override {shorten(override)}", Path.cwd(), is_override=True, priority=priority
    )
    key, equals, text = (part.strip() for part in override.partition("="))
    names = key.split(".")
    is_written = names[0] in root.children  # a file's own key may start with anything
    if not is_written and (prefix := _PREFIX.match(key)):
        names[0], origin.may_add = names[0][prefix.end() :], prefix[0] != "--"
    if not equals or not all(names) or (not is_written and names[0].startswith(("~", "-", "+"))):
        problem = hydra.explain_override(override) or "expected KEY=VALUE, such as optim.lr=3e-4."
        raise origin.error(problem)
    if len(names) > limits.CONFIG_DEPTH:
        raise origin.error(f"a key may have at most {limits.CONFIG_DEPTH} parts.")
    if names[0] == "defaults":
        raise origin.error("only a file can have defaults.")
    if text.startswith(("[", "{", '"', "'")):
        return names, reader.read_text(text, origin)
    return names, Setting(read_scalar(text), origin, text=text)  # so *.bin and a#b stay text


def _setting_at(setting: Setting | None, names: list[str]) -> Setting | None:
    for name in names:
        setting = setting and setting.children.get(name)
    return setting


def _apply(
    old: Setting | None, names: list[str], new: Setting, keys: Keys, resolver: Resolver
) -> Setting:
    """Set the key path `names` below `old` to `new`. `keys` is the path to `old`."""
    if not names:
        section = {} if old is None else {keys[-1]: old}
        _merge(section, keys, new, resolver)
        return section[keys[-1]]
    if old is None or old.value is None:
        old = Setting({}, new.origin, is_added=old is None)
    old = _copy_of_target(old, keys, resolver)
    children = old.children
    key = next((key for key in children if str(key) == names[0]), names[0])
    if not isinstance(old.value, dict) and key not in children:
        raise new.error(f"{dotted(keys)} is {old.show()}, which has no {shorten(names[0])!r}.")
    children = children | {key: _apply(children.get(key), names[1:], new, (*keys, key), resolver)}
    return replace(old, value=children if isinstance(old.value, dict) else [*children.values()])
