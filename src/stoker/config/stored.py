"""The config.yaml that a run writes. Format 1 has no header, and its `${...}` is plain text."""

import re
from dataclasses import replace
from pathlib import Path

from stoker.config.yaml_io import Setting, escape, to_yaml
from stoker.errors import ConfigError
from stoker.messages import check_version

FORMAT_VERSION = 2

_HEADER = re.compile(r"# stoker config, format ([0-9]{1,9})")
_RUN_KEYS = {"dir", "device", "threads", "checkpoint_every", "keep", "log_every", "timeout"}


def to_stored_yaml(settings: object) -> str:
    return f"# stoker config, format {FORMAT_VERSION}\n{to_yaml(settings)}"


def upgrade(file: Setting, path: Path, comments: list[str]) -> Setting:
    """A file's settings in the newest format. `comments` are the lines at its top."""
    for header in filter(None, map(_HEADER.fullmatch, comments)):
        check_version(path, int(header[1]), FORMAT_VERSION, ConfigError)
        return file
    return as_text(file) if _was_written_by_a_run(file, path) else file


def as_text(setting: Setting) -> Setting:
    """The setting with each `${` escaped."""
    if isinstance(setting.value, str):
        return replace(setting, value=escape(setting.value), text=escape(setting.value))
    if isinstance(setting.value, list):
        return replace(setting, value=list(map(as_text, setting.value)))
    if isinstance(setting.value, dict):
        return replace(setting, value={k: as_text(child) for k, child in setting.value.items()})
    return setting


def _was_written_by_a_run(file: Setting, path: Path) -> bool:
    """A user's own config.yaml may be beside a run's files too, but doesn't spell out `run`."""
    run = file.children.get("run")
    if path.name != "config.yaml" or run is None or not run.children.keys() >= _RUN_KEYS:
        return False
    results = ("log.txt", "checkpoints", "model.safetensors")
    return any(path.with_name(name).exists() for name in results)
