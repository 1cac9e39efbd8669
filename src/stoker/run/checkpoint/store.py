"""`CheckpointStore`: where checkpoints are kept, and how the ranks write and read one together.

1. Rank 0 makes a hidden folder. Each rank copies the tensors that it is to store, and the loop goes
   on. Those for which there is no room are written first.
2. In a thread, each rank writes and syncs its own files.
3. When all have, rank 0 adds the manifest, syncs the folder and renames it. Only now does the
   checkpoint count, and only now are older ones pruned.

A run without sharded tensors also works where only rank 0 can see the folder: rank 0 then writes
and reads for all.
"""

import json
import os
import secrets
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from threading import Thread
from typing import Protocol

import torch

from stoker.errors import CheckpointError, SetupError
from stoker.run.checkpoint.exit_status import WriteFuture
from stoker.run.checkpoint.format import (
    Checkpoint,
    Damaged,
    Snapshot,
    added_by_user,
    open_verified,
    read_manifest,
    write_json_files,
)
from stoker.run.checkpoint.named import (
    discard,
    finish_names,
    named_checkpoints,
    prepare_names,
    remove_discarded,
)
from stoker.run.checkpoint.staging import Staging, spare_memory
from stoker.run.checkpoint.tensor_bytes import read_into
from stoker.run.checkpoint.writer import TensorWriter
from stoker.run.distributed.group import Group, SyncPoint
from stoker.run.folder import PROVISIONAL, RunFolder, is_provisional, move_aside
from stoker.run.logs import TextLog
from stoker.writing import atomic_path, remove_partials, write_atomically

MIN_BACKGROUND_BYTES = 64 << 10  # a smaller state is written at once


class CheckpointStore(Protocol):
    """Every rank calls each method, and gets the same result or an error."""

    def save(
        self,
        step: int,
        snapshot: Snapshot,
        names: Collection[str],
        *,
        background: bool,
        provisional: bool = False,
    ) -> Future[Path]:
        """Store rank 0's state and every rank's tensors, which may change once this returns.

        The future is done when they are durable. No other save begins before that. A
        `provisional` checkpoint is not resumed from, and replaces no other, until `confirm`.
        """

    def confirm(self) -> None:
        """Let the newest checkpoint count. Like `prune`, it needs no other rank."""

    def prune(self) -> None: ...

    def check(self, snapshot: Snapshot) -> None:
        """Raise if this could not be stored."""

    def load_newest(self) -> Checkpoint | None:
        """Its tensors can be read until `release`."""

    def release(self) -> None: ...


class FolderStore:
    def __init__(self, folder: RunFolder, keep: int, group: Group, log: TextLog) -> None:
        self._folder, self._keep, self._group, self._log = folder, keep, group, log
        self.staging = Staging()
        self._ranks_on_machine = group.sharing(None).local_world_size  # srun doesn't give it
        self._thread_group: Group | None = None
        self._is_shared = group.world_size == 1  # whether all ranks are known to see the folder
        self._newest: Path | None = None
        self._loaded: Path | None = None

    def save(
        self,
        step: int,
        snapshot: Snapshot,
        names: Collection[str],
        *,
        background: bool,
        provisional: bool = False,
    ) -> Future[Path]:
        group, tensors = self._group, dict(snapshot.tensors)
        self.check(snapshot)
        if not self._is_shared:
            tensors = group.gather_tensors(tensors)
            tensors = {} if group.rank else tensors
        state = json.dumps(snapshot.state, allow_nan=False)
        own_bytes = sum(tensor.nbytes for tensor in tensors.values())
        (all_bytes,) = group.all_reduce_sum(SyncPoint.SAVE, own_bytes)
        background = background and all_bytes >= MIN_BACKGROUND_BYTES
        with ExitStack() as unfinished:  # on rank 0: renames the folder, or removes it on an error
            path, hidden = group.on_rank_zero(partial(self._begin, step, unfinished))
            writer = TensorWriter(hidden, group.rank, tensors, snapshot.pieces, self._newest)
            if background:
                group = self._thread_group = self._thread_group or group.duplicate()
                copies = self.staging.copy(tensors, self._room_for_copies(snapshot, all_bytes))
                live = tensors.keys() - copies.keys()
                tensors.update(copies)
                if live:
                    with self._write_errors(path):
                        writer.write_first(live)
            rest = unfinished.pop_all()

        def finish() -> Path:
            with rest:
                checksums, weight_map = self._finish_files(group, writer, path)

                def commit() -> None:
                    with rest:
                        write_json_files(hidden, state, checksums, weight_map)
                        prepare_names(self._folder, hidden, names)
                        if provisional:
                            (hidden / PROVISIONAL).touch()
                    self._log.record(f"Saved {' as '.join([path.name, *names])}.")
                    finish_names(self._folder, path)
                    if provisional:
                        remove_discarded(self._folder)
                    else:
                        self.prune()

                group.on_rank_zero(commit)
            self._newest = path
            return path

        future = WriteFuture()
        if background:
            # Not a daemon, so that a script that ends without closing its run still finishes it.
            Thread(target=self._complete, args=(future, finish), name="stoker-checkpoint").start()
        else:
            future.set_result(finish())
        return future

    def check(self, snapshot: Snapshot) -> None:
        if self._is_shared:
            return
        blind = self._blind_ranks()
        (is_sharded,) = self._group.all_reduce_sum(SyncPoint.SAVE, bool(snapshot.pieces))
        if blind and is_sharded:
            raise SetupError(
                f"Each rank saves its own shards, but rank {blind[0]} can't see rank 0's "
                f"{self._folder}. Put the run's folder on a disk that all machines share."
            )

    def load_newest(self) -> Checkpoint | None:
        """The newest whole checkpoint. Damaged ones after it are moved aside, with a warning."""
        group, damaged = self._group, dict[Path, str]()
        paths = group.on_rank_zero(self._list_checkpoints)
        blind = self._blind_ranks() if paths else []
        for path in reversed(paths):
            if damage := self._find_damage(path, blind):
                damaged[path] = damage
                continue
            checkpoint = group.on_rank_zero(partial(self._open, path, damaged))
            self._newest = self._loaded = path
            return self._send_tensors(checkpoint, blind) if blind else checkpoint
        if damaged:
            named = group.on_rank_zero(lambda: named_checkpoints(self._folder))
            raise CheckpointError(
                "\n  ".join(["Every checkpoint is damaged:", *damaged.values()])
                + "\nBring one back from a copy, "
                + "".join(f"set resume_from to {path.name}, " for path in named[:1])
                + "or start again (--restart, or another folder)."
            )
        return None

    def release(self) -> None:
        self._loaded = None

    def confirm(self) -> None:
        if self._group.rank == 0 and self._newest:
            with suppress(OSError):  # the next start says so if it has to fall back
                (self._newest / PROVISIONAL).unlink()

    def prune(self) -> None:
        """Leave the newest checkpoint of each of the last `keep` steps, and one that counts."""
        if self._group.rank:
            return
        paths = self._folder.checkpoint_paths()
        by_step = {step: path for (step, _), path in paths.items()}
        newest = {step: by_step[step] for step in list(by_step)[-self._keep :]}
        confirmed = self._folder.confirmed_checkpoints()
        kept = {*newest.values(), *map(confirmed.get, newest), self._loaded}
        for (step, _), path in reversed(paths.items()):
            if path not in kept:
                with suppress(SetupError, OSError):
                    if step in newest:
                        _move_user_files(path, newest[step])
                    discard(path)
        remove_discarded(self._folder)

    def _begin(self, step: int, unfinished: ExitStack) -> tuple[Path, Path]:
        self._folder.before_checkpoint(step)
        hidden = unfinished.enter_context(
            atomic_path(path := self._folder.next_checkpoint_path(step))
        )
        hidden.mkdir()
        return path, hidden

    def _room_for_copies(self, snapshot: Snapshot, all_bytes: float) -> float:
        """Half of the spare memory. And a rank's shards and their copy stay within two thirds of
        the whole state, which leaves room for its gradients and gathered layers.
        """
        kept = len(self.staging.block)
        if not snapshot.pieces:
            return (spare_memory() + kept) / 2
        on_host = sum(tensor.nbytes for tensor in snapshot.tensors.values() if tensor.is_cpu)
        share = spare_memory() / self._ranks_on_machine + kept
        return min(share / 2, all_bytes * 2 / 3 - on_host)

    def _finish_files(
        self, group: Group, writer: TensorWriter, path: Path
    ) -> tuple[dict[str, str], dict[str, str]]:
        """The checksums and the weight map of all ranks' files, once those are on the disk."""
        failure = None
        try:
            with self._write_errors(path):
                writer.finish()
        except SetupError as error:
            failure = str(error)
        results = group.all_gather(SyncPoint.SAVE, (failure, writer.checksums, writer.weight_map))
        checksums, weight_map = dict[str, str](), dict[str, str]()
        for failure, own_checksums, own_weight_map in results:
            if failure:
                raise SetupError(failure)
            checksums |= own_checksums
            weight_map |= own_weight_map
        return checksums, weight_map

    @contextmanager
    def _write_errors(self, path: Path) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            where = f" on rank {self._group.rank}" * (self._group.world_size > 1)
            raise SetupError(
                f"Could not write {path}{where}: {error.strerror or error}."
            ) from error

    def _complete(self, future: Future[Path], finish: Callable[[], Path]) -> None:
        try:
            future.set_result(finish())
        except BaseException as error:
            # Said at once, as the script may never come back to the run.
            self._log.say(f"A checkpoint was not saved: {error}")
            future.set_exception(error)

    def _list_checkpoints(self) -> list[Path]:
        paths = list(self._folder.checkpoint_paths().values())
        finish_names(self._folder, paths[-1] if paths else None)
        remove_partials(self._folder.checkpoints)
        while paths and is_provisional(paths[-1]):
            aside = move_aside(path := paths.pop(), "unfinished").name
            self._log.say(
                f"{path.name} was saved inside a step that was cut short, so the run repeats that "
                f"step. It is now {aside}, which resume_from accepts."
            )
        return [path for path in paths if not is_provisional(path)]

    def _find_damage(self, path: Path, blind: list[int]) -> str | None:
        """The ranks that see the files share out the work of checking them."""
        group, damage = self._group, None
        readers = [rank for rank in range(group.world_size) if rank not in blind]
        if group.rank in readers:
            try:
                manifest = read_manifest(path)
                manifest.verify(list(manifest.checksums)[readers.index(group.rank) :: len(readers)])
            except Damaged as error:
                damage = str(error)
        return next(filter(None, group.all_gather(SyncPoint.START, damage)), None)

    def _open(self, path: Path, damaged: dict[Path, str]) -> Checkpoint:
        checkpoint = open_verified(read_manifest(path))
        for bad, damage in damaged.items():
            aside = move_aside(bad, "damaged").name
            self._log.warn(f"{damage} It is now {aside}. Falling back to {path.name}.")
        return checkpoint

    def _send_tensors(self, checkpoint: Checkpoint, blind: list[int]) -> Checkpoint:
        """The ranks that can't read the files keep the tensors in memory."""
        group, tensors = self._group, dict(checkpoint.tensors)
        for name, stored in checkpoint.tensors.items():
            sent = {}
            if group.rank == 0:
                empty = torch.empty(stored.shape, dtype=stored.dtype, device="cpu")
                sent[name] = read_into(empty, stored)
            received = group.broadcast_tensors(sent)
            if group.rank in blind:
                tensors |= received
        return checkpoint._replace(tensors=tensors)

    def _blind_ranks(self) -> list[int]:
        """The ranks that can't see a file that rank 0 makes in the folder."""
        if self._is_shared:
            return []
        with ExitStack() as cleanup:

            def make_file() -> Path:
                path = self._folder.path / f".{secrets.token_hex(8)}.partial"
                write_atomically(path, b"")
                cleanup.callback(path.unlink, missing_ok=True)
                return path

            is_seen = os.path.exists(self._group.on_rank_zero(make_file))  # noqa: PTH110
            by_rank = self._group.all_gather(SyncPoint.SAVE, is_seen)
        self._is_shared = all(by_rank)
        return [rank for rank, sees in enumerate(by_rank) if not sees]


def _move_user_files(source: Path, target: Path) -> None:
    """A script may write to the folder that `Run.save` returns, just before the step's own save."""
    with suppress(CheckpointError):
        read_manifest(source)  # without which stoker's files would pass for the user's
        for path in added_by_user(source):
            if not os.path.lexists(target / path.name):
                path.rename(target / path.name)
