"""Named checkpoints, such as checkpoints/best: copies of a step's, which are never pruned.

A folder can't be replaced in one step. So the copy is made as .NAME.next before the step's
checkpoint counts, and takes its name afterwards, or at the next start if the process was killed.
"""

import re
import secrets
import shutil
from collections.abc import Iterable
from pathlib import Path

from stoker.errors import ConfigError, SetupError
from stoker.run.checkpoint.format import MANIFEST, copy_checkpoint, is_copy
from stoker.run.folder import RunFolder

_NAME = re.compile(r"(?!step-)[a-z]([\w.=-]{0,62}\w)?", re.ASCII | re.IGNORECASE)
_PENDING = ".next"
_DISCARDED = ".discarded.partial"  # so that `remove_partials` takes it too, at the next start


def check_name(name: object) -> None:
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise ConfigError(
            f"run.save: expected a name such as 'best' or 'epoch-3', found {name!r:.80}. It has "
            "up to 64 letters, digits and . = - _, starts with a letter, and not with 'step-'."
        )


def named_checkpoints(folder: RunFolder) -> list[Path]:
    paths = (manifest.parent for manifest in folder.checkpoints.glob(f"*/{MANIFEST}"))
    return sorted(path for path in paths if _NAME.fullmatch(path.name))


def prepare_names(folder: RunFolder, source: Path, names: Iterable[str]) -> None:
    for name in names:
        if (target := folder.checkpoints / name).exists() and not (target / MANIFEST).exists():
            raise SetupError(f"{target} is not a checkpoint. Move it, or choose another name.")
        if (pending := folder.checkpoints / f".{name}{_PENDING}").exists():
            discard(pending)
        copy_checkpoint(source, pending)


def finish_names(folder: RunFolder, newest: Path | None) -> None:
    """Put the prepared copies of `newest` in place. Any other is of a save that didn't finish."""
    for pending in list(folder.checkpoints.glob(f".*{_PENDING}")):
        if not (newest and is_copy(pending, newest)):
            discard(pending)
            continue
        target = pending.with_name(pending.name[1:].removesuffix(_PENDING))
        if target.exists():
            discard(target)
        _rename(pending, target)


def discard(path: Path) -> None:
    """Leave a checkpoint for `remove_discarded`, so that a kill leaves no half of one in view."""
    _rename(path, path.with_name(f".{path.name}.{secrets.token_hex(4)}{_DISCARDED}"))


def remove_discarded(folder: RunFolder) -> None:
    """Not every partial file: the script goes on meanwhile, and may be writing one."""
    for path in folder.checkpoints.glob(f".*{_DISCARDED}"):
        shutil.rmtree(path, ignore_errors=True)


def _rename(path: Path, target: Path) -> None:
    try:
        path.rename(target)
    except OSError as error:
        raise SetupError(f"Could not rename {path}: {error.strerror}.") from error
