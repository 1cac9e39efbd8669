"""Atomic writes: every file is written beside its target, synced, then renamed."""

import errno
import os
import re
import secrets
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from stoker.errors import ConfigError, SetupError

_PARTIAL = ".partial"
# How network and shared-folder mounts say that they don't sync folders.
_NO_FSYNC = {errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EBADF}
# `Path` drops one of the two slashes. A single letter is a Windows drive.
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:[/\\]")


@contextmanager
def atomic_path(target: Path) -> Iterator[Path]:
    """Yield a path at which to make a file or a folder, which then becomes `target` in one step.

    If the block fails, the partial output is removed and `target` stays as it was.
    """
    refuse_url(target)
    destination = target.resolve()  # write to a link's target, and keep the link
    partial = destination.with_name(f".{destination.name[:64]}.{secrets.token_hex(4)}{_PARTIAL}")
    try:
        if destination.exists() and not (destination.is_file() or destination.is_dir()):
            raise ConfigError(f"{target} is a device or a pipe. Name an ordinary file.")
        destination.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        for made in [*partial.rglob("*"), partial]:
            if not made.is_symlink():  # which may lead nowhere, or to another's file
                _sync(made)
        partial.replace(destination)
        _sync(destination.parent)
    except OSError as error:
        raise SetupError(f"Could not write {target}: {error.strerror or error}.") from error
    finally:
        _remove(partial)


def write_atomically(target: Path, content: bytes | str) -> None:
    with atomic_path(target) as partial:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)


def remove_partials(folder: Path) -> None:
    """Remove the partial files of killed writers. Nothing else may be writing in `folder`."""
    for partial in folder.glob(f".*{_PARTIAL}"):
        _remove(partial)


def refuse_overwriting(output: Path, inputs: Iterable[Path]) -> None:
    """Raise if `output` is one of `inputs`, under any name."""
    if output.exists() and any(path.exists() and output.samefile(path) for path in inputs):
        raise ConfigError(f"{output} is also an input. Choose another name for the output.")


def refuse_url(path: str | os.PathLike[str]) -> None:
    """Raise for a URL such as s3://bucket/run, which would become the local folder s3:/bucket."""
    if _URL.match(text := os.fspath(path)):
        raise ConfigError(
            f"{text}: expected a local path, found a URL. Use a local or mounted folder, and copy "
            "files to or from there."
        )


def _sync(path: Path) -> None:
    if os.name == "nt" and path.is_dir():
        return  # Windows can't open a folder, and syncs only a file that is open for writing
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
        if sys.platform == "darwin":  # whose fsync leaves the data in the drive's cache
            import fcntl

            with suppress(OSError):  # network and FAT volumes lack it
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    except OSError as error:
        if not (error.errno in _NO_FSYNC and path.is_dir()):
            raise
    finally:
        os.close(descriptor)


def _remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()
