"""`resume_from`: making an earlier checkpoint, or another run's, the newest in a run's folder.

The run as it was is first copied to superseded-N inside the folder, so nothing is lost. The folder
then notes the setting, and a start that repeats it, as after a crash, carries on as usual.
"""

import json
import os
import shutil
from contextlib import suppress
from itertools import count
from pathlib import Path

from stoker.errors import CheckpointError, SetupError
from stoker.messages import shorten
from stoker.run.checkpoint.format import (
    MANIFEST,
    STATE,
    copy_checkpoint,
    is_copy,
    read_checkpoint,
)
from stoker.run.checkpoint.named import discard, finish_names, named_checkpoints
from stoker.run.folder import PROVISIONAL, RunFolder
from stoker.run.logs import MetricsFile, TextLog
from stoker.writing import atomic_path, write_atomically


def apply_resume_from(folder: RunFolder, wanted: int | str | None, log: TextLog) -> None:
    """On rank 0, which holds the folder's lock."""
    note = json.dumps({"version": 1, "resume_from": str(wanted)})
    try:
        if wanted is None:
            folder.resumed_from.unlink(missing_ok=True)
        elif folder.confirmed_checkpoints() and _has_text(folder.resumed_from, note):
            log.say(
                f"An earlier start has applied resume_from={wanted}, so this one carries on from "
                f"step {folder.resume_step():,}. To go back again, delete {folder.resumed_from}."
            )
        else:
            finish_names(folder, _newest(folder))
            _make_newest(folder, _find(folder, wanted), log)
            if newest := _newest(folder):  # it counts, as it was asked for
                (newest / PROVISIONAL).unlink(missing_ok=True)
            write_atomically(folder.resumed_from, note)
    except OSError as error:
        raise SetupError(f"Could not apply resume_from: {error}.") from error


def _find(folder: RunFolder, wanted: int | str) -> Path:
    """A step, a name in the folder, or the path of a checkpoint or of a run."""
    steps = {step: path for (step, _), path in folder.checkpoint_paths().items()}
    steps |= folder.confirmed_checkpoints()  # only these resume exactly
    text = str(wanted)
    path = Path(text).expanduser()
    own = steps.get(int(text)) if text.isdecimal() else folder.checkpoints / path
    of_run = RunFolder(path).confirmed_checkpoints() if os.path.isdir(path) else {}  # noqa: PTH112
    for each in filter(None, (own, path, of_run.get(max(of_run, default=0)))):
        if os.path.isfile(each / MANIFEST):  # noqa: PTH113, Path's raises on a long name
            return each.resolve()
    names = [path.name for path in (*steps.values(), *named_checkpoints(folder))]
    raise CheckpointError(
        f"resume_from: expected a step, a checkpoint's name or a path to one, found "
        f"{shorten(repr(wanted), 200)}. "
        + (f"{folder} has {', '.join(names)}." if names else f"{folder} has no checkpoint yet.")
    )


def _make_newest(folder: RunFolder, source: Path, log: TextLog) -> None:
    """After a kill at any point, doing this again gives the same folder."""
    step = read_checkpoint(source).state["progress"]["step"]
    if (newest := _newest(folder)) and is_copy(source, newest):
        return
    is_own = source.parent == folder.checkpoints.resolve()
    if newest or folder.has_results():
        log.say(f"Kept the run as it was in {_copy_run(folder)}")
        _remove_results(folder, after=step if is_own else -1)
    # Names come first: once `source` is the newest, a start that repeats this does nothing.
    for path in named_checkpoints(folder):
        if (not is_own or _step_of(path) > step) and not is_copy(path, source):
            discard(path)
    if not is_own:
        _take_names(folder, RunFolder.containing(source), step)
    for (at, _), path in folder.checkpoint_paths().items():
        if (not is_own or at >= step) and not is_copy(path, source):
            discard(path)
    if not is_own:
        _take_history(folder, RunFolder.containing(source))
    if not ((newest := _newest(folder)) and is_copy(source, newest)):
        copy_checkpoint(source, folder.next_checkpoint_path(step))
    MetricsFile(folder.metrics, step).close()  # which drops the later rows
    log.say(f"Going on from {source}, at step {step:,}.")


def _copy_run(folder: RunFolder) -> Path:
    """All that stoker or its recipes would write over."""
    paths = (folder.path / f"superseded-{number}" for number in count(1))
    target = next(path for path in paths if not path.exists())
    files = [folder.config, folder.log, folder.metrics, folder.weights, folder.net]
    with atomic_path(target) as partial:
        (copy := RunFolder(partial)).checkpoints.mkdir(parents=True)
        for path in (*folder.checkpoint_paths().values(), *named_checkpoints(folder)):
            copy_checkpoint(path, copy.checkpoints / path.name)
        for path in filter(Path.is_file, (*files, *folder.path.glob("*.json"))):
            shutil.copyfile(path, partial / path.name)
        for path in filter(Path.is_dir, (folder.nets, folder.tensorboard)):
            shutil.copytree(path, partial / path.name, symlinks=True)
    return target


def _remove_results(folder: RunFolder, *, after: int) -> None:
    """They would pass for those of the run that goes on. Trackers begin a new run of theirs."""
    nets = folder.nets.glob("step-" + "[0-9]" * 8 + ".*")
    later_nets = [path for path in nets if int(path.name[5:13]) > after]
    net_json = folder.net.with_name(f"{folder.net.name}.json")
    for path in (folder.weights, folder.net, net_json, folder.status, folder.loggers, *later_nets):
        path.unlink(missing_ok=True)


def _take_names(folder: RunFolder, origin: RunFolder, step: int) -> None:
    """A script that resumes with its best score expects checkpoints/best, and may never beat it."""
    for path in named_checkpoints(origin):
        if _step_of(path) <= step and not (own := folder.checkpoints / path.name).exists():
            copy_checkpoint(path, own)


def _take_history(folder: RunFolder, origin: RunFolder) -> None:
    """With its config, a recipe's run is checked as any resume is."""
    folder.metrics.unlink(missing_ok=True)
    for theirs, own in ((origin.metrics, folder.metrics), (origin.config, folder.config)):
        if origin.was_started() and theirs.is_file():
            with atomic_path(own) as partial:
                shutil.copyfile(theirs, partial)


def _newest(folder: RunFolder) -> Path | None:
    return next(reversed(folder.checkpoint_paths().values()), None)


def _step_of(checkpoint: Path) -> int:
    """Of a damaged one, 0: it stays where it is."""
    with suppress(FileNotFoundError, ValueError, LookupError, TypeError):
        return int(json.loads((checkpoint / STATE).read_bytes())["progress"]["step"])
    return 0


def _has_text(path: Path, text: str) -> bool:
    return path.is_file() and path.read_bytes() == text.encode()
