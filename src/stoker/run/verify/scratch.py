"""`Scratch`: the folder in which a script runs, so that it leaves the user's files alone. No torch.

Under `tree`, each path stands for the real one of that name. The working folder's small files are
copies, and all else is a link, so relative paths read what they would, `../data` included.
"""

import os
import shutil
from collections import deque
from contextlib import suppress
from itertools import islice
from pathlib import Path

from filelock import FileLock

from stoker.run.folder import RunFolder

_COPIED_ENTRIES = 2000
_COPIED_BYTES = 100 << 20


class Scratch:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.tree = path / "tree"
        self._copy = path / "copy"
        self._opened = self.tree / ".opened"  # lists the run folders that the script has opened
        self._made = self.tree / ".made"  # newer than all that was copied

    def records(self, rank: int) -> Path:
        return self.path / f"records-{rank}.jsonl"

    def output(self, rank: int) -> Path:
        return self.path / f"output-{rank}.txt"

    def inside(self, real: Path) -> Path:
        """The path that stands for an absolute one."""
        normal = Path(os.path.normpath(real))
        return normal if normal.is_relative_to(self.tree) else self.tree.joinpath(*normal.parts[1:])

    def reset(self, working: Path) -> None:
        """Make `tree` anew, with nothing that the script has written."""
        for folder in filter(Path.exists, (self.tree, self._copy)):
            shutil.rmtree(folder)
        self.inside(working).mkdir(parents=True)
        for parent in working.parents:
            _link_entries(parent, self.inside(parent))
        _link_entries(working, self.inside(working))
        self._copy_small_files(self.inside(working))
        self._made.touch()

    def keep_copy(self) -> None:
        shutil.copytree(self.tree, self._copy, symlinks=True)

    def restore_copy(self) -> None:
        shutil.rmtree(self.tree)
        self._copy.rename(self.tree)

    def has_opened_a_run(self) -> bool:
        return self._opened.exists()

    def run_folder(self, asked: Path) -> Path:
        """The folder to use for `asked`. It holds no earlier run, and no link leads out of it."""
        folder = self.inside(asked)
        with FileLock(self.path / "lock"), self._opened.open("a+") as opened:
            opened.seek(0)
            if (line := f"{str(folder)!a}\n") not in opened.readlines():
                for part in [*reversed(folder.parents), folder]:
                    if part.is_relative_to(self.tree) and part.is_symlink():
                        _replace_link_with_folder(part)
                if folder.is_dir():
                    self._remove_earlier_run(folder)
                    self._copy_small_files(folder)
                opened.write(line)
        return folder

    def written_files(self) -> list[Path]:
        """The files that the script has made or changed since `reset`."""
        paths = (Path(folder, name) for folder, _, names in os.walk(self.tree) for name in names)
        files = (path for path in paths if path.parent != self.tree and not path.is_symlink())
        return sorted(path for path in files if path.is_file() and self._is_new(path))

    def _is_new(self, path: Path) -> bool:
        return not path.is_symlink() and path.stat().st_mtime_ns > self._made.stat().st_mtime_ns

    def _remove_earlier_run(self, path: Path) -> None:
        folder = RunFolder(path)
        # A folder in which no run was started, or which is the project itself, may hold inputs.
        holds_only_results = folder.was_started() and not Path.cwd().is_relative_to(path)
        own = [folder.log, folder.metrics, folder.checkpoints, folder.tensorboard, folder.lock_file]
        for entry in list(path.iterdir()) if holds_only_results else own:
            if entry not in own and self._is_new(entry):
                continue
            if entry.is_dir() and not entry.is_symlink():
                shutil.rmtree(entry)
            else:
                entry.unlink(missing_ok=True)

    def _copy_small_files(self, folder: Path) -> None:
        """Replace the links in `folder` with copies, breadth first, up to the limits."""
        entries_left, bytes_left = _COPIED_ENTRIES, _COPIED_BYTES
        waiting = deque(sorted(filter(Path.is_symlink, folder.iterdir())))
        while waiting:
            real = (link := waiting.popleft()).readlink()
            # What can't be read stays a link, which fails only if the script uses it.
            if not os.access(real, os.R_OK) or real.is_symlink():
                continue
            if real.is_file() and (size := real.stat().st_size) <= bytes_left // 4:
                link.unlink()
                shutil.copy2(real, link)
                bytes_left -= size
            elif self._is_worth_copying(real) and (count := _count(real)) <= entries_left:
                _replace_link_with_folder(link)
                waiting += sorted(link.iterdir())
                entries_left -= count

    def _is_worth_copying(self, real: Path) -> bool:
        if not real.is_dir() or real.name.startswith(".") or real == self.path or real.is_mount():
            return False
        run = RunFolder(real.parent)
        is_checkpoints = real == run.checkpoints and run.was_started()
        return not (is_checkpoints or (real / "pyvenv.cfg").exists())


def _count(folder: Path) -> int:
    """Its entries, as far as the limit."""
    with os.scandir(folder) as entries:
        return sum(1 for _ in islice(entries, _COPIED_ENTRIES + 1))


def _link_entries(real: Path, folder: Path) -> None:
    with suppress(PermissionError, FileNotFoundError, NotADirectoryError):
        for entry in real.iterdir():
            if not (folder / entry.name).exists():
                (folder / entry.name).symlink_to(entry)


def _replace_link_with_folder(link: Path) -> None:
    """So that what is added to the folder stays in the scratch folder."""
    real = link.resolve()
    link.unlink()
    link.mkdir()
    _link_entries(real, link)
