"""Hydra's syntax that stoker lacks, recognised so that a message can name it.

What can have no other meaning is an error. What is also a valid key or value gets a warning.
"""

import re
from collections.abc import Mapping
from pathlib import Path

from stoker.config.yaml_io import Key, Setting, dotted
from stoker.messages import warn

_MAX_WARNINGS = 5
_SWEEP = re.compile(r"[^,]+(,[^,]+)+|(choice|range|interval|glob|sort|shuffle|tag)\(.*\)")
_IN_DEFAULTS = {
    r"override\s": "`override`. List the file after those that it should win over",
    r"optional\s": "`optional`. List only files that exist",
    r"/?hydra/": "own configuration. Remove the entry",
    r".*@": "`@package`. A file's keys merge at the top level, so write the section in it",
    r".*\$\{": "`${...}` in defaults. Name the file itself",
    r".*\?\?\?": "`???`, for a choice on the command line. Name the file itself",
    r"/[^/]+/[^/]+$": "`/group`, from the top of its search path. Give a path from this file",
}


def explain_default(name: str) -> str | None:
    """The problem with an entry of `defaults` that names no file, if it is in Hydra's syntax."""
    found = (advice for pattern, advice in _IN_DEFAULTS.items() if re.match(pattern, name))
    return next((f"stoker lacks Hydra's {advice}." for advice in found), None)


def explain_override(override: str) -> str | None:
    """The problem with an override that is not KEY=VALUE, if it is in Hydra's syntax."""
    if re.match(r"~[\w.]+(=|$)", override):
        return "stoker lacks Hydra's ~KEY, which deletes a key. KEY=null sets it to nothing."
    if override in ("-m", "--multirun"):
        return "stoker lacks Hydra's sweeps. Start one run for each value."
    return None


def warn_of_override(
    names: list[str], old: Setting | None, new: Setting, groups: Mapping[Key, Path]
) -> None:
    """`groups` has the folder of each `group: name` in the config's defaults."""
    key = ".".join(names)
    is_file = key in groups and any(path.stem == new.text for path in groups[key].glob("*.y*ml"))
    is_number = old is not None and isinstance(old.value, int | float)
    if is_file or (old is None and re.search("[/@]", names[0])):
        warn(
            f"{new.place}: this sets the key {dotted(names)}. It doesn't choose a file, as "
            "Hydra's config groups do: name the file in `defaults`."
        )
    elif is_number and isinstance(new.value, str) and _SWEEP.fullmatch(new.value):
        warn(
            f"{new.place}: this sets {dotted(names)} to text, as stoker lacks Hydra's sweeps. "
            "Start one run for each value."
        )


def warn_of_package(comments: list[str], file: Setting) -> None:
    """`comments` are the lines at the top of the file."""
    if any(re.match(r"#\s*@package\s+(?!_global_\s*$)\S", line) for line in comments):
        warn(
            f"{file.place}: stoker lacks Hydra's `# @package`, so this file's keys merge at the "
            "top level. Write the section in the file."
        )


def warn_of_missing_values(root: Setting) -> None:
    missing = [(keys, setting) for keys, setting in root.walk() if setting.value == "???"]
    for keys, setting in missing[:_MAX_WARNINGS]:
        warn(
            f"{setting.place}: {dotted(keys)} is ???, Hydra's mark of a value that must be given, "
            f"which stoker reads as text. Add {dotted(keys)}=... to the command."
        )
