"""Saving a run, and leading a script that starts from the top back to where it was."""

import json
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from stoker.data import ShardedLoader
from stoker.errors import CheckpointError
from stoker.run.checkpoint.serialize import Packer, unpack
from stoker.run.checkpoint.side_loaders import SideLoaders
from stoker.run.checkpoint.store import Checkpoint, CheckpointStore
from stoker.run.checkpoint.tracked import Tracked
from stoker.run.distributed.group import Meeting
from stoker.run.logs import Journal
from stoker.run.loops import Loop
from stoker.run.meter import Diverged
from stoker.run.steps import Stage


class Keeper:
    """A script may have several loops. On resume, those that were over take no step."""

    def __init__(
        self, folder: Path, keep: int, stage: Stage, tracked: Tracked, journal: Journal
    ) -> None:
        self.newest: Path | None = None
        self.saved_step, self.saved_at = 0, time.monotonic()
        self._store, self._keep = CheckpointStore(folder), keep
        self._stage, self._tracked, self._journal = stage, tracked, journal
        self._loops: list[Loop[Any]] = []
        self._side_loaders = SideLoaders()
        self._saves_after_loop = 0  # calls of `Run.save` since the last loop ended
        self._checkpoint = self._read()  # held until the run has gone past it
        if self._checkpoint:
            self._resume(self._checkpoint)

    @property
    def loops_begun(self) -> int:
        return len(self._loops)

    @property
    def is_catching_up(self) -> bool:
        """Whether the script has yet to reach the loop that the checkpoint was taken in."""
        return bool(self._checkpoint and len(self._loops) < len(self._checkpoint.state["loops"]))

    def track(self, name: str, thing: object) -> None:
        self._tracked.add(name, thing, len(self._loops))
        for change in self._restore(name):
            self._journal.say(f"Changed {change}")
        if isinstance(thing, LRScheduler):  # making it has set its optimizer's rate anew
            for other, entry in self._tracked.entries.items():
                if entry.thing is getattr(thing, "optimizer", None):
                    self._restore(other)

    def follow(self, loader: ShardedLoader[Any]) -> None:
        self._side_loaders.add(loader, len(self._loops))

    def begin(self, loop: Loop[Any]) -> bool:
        """Put a loop where it was. Returns False if a later one had already begun."""
        if self._loops:
            self._loops[-1].seal()
        index = len(self._loops)
        self._loops.append(loop)
        saves, self._saves_after_loop = self._saves_after_loop, 0
        if not self._checkpoint:
            return True
        records = self._checkpoint.state["loops"]
        if index == len(records) - 1:
            self._compare_names(self._checkpoint, index)
            # A rate that a script sets by hand before its first loop is meant to hold.
            self._restore_again(optimizers=index > 0)
        elif 0 < index == len(records) and saves < self._checkpoint.state["saves_after_loop"]:
            self._restore_again()  # the call that took the checkpoint was not made this time
        if index < len(records):
            self._load_loop(loop, records[index], self._checkpoint)
        return index >= len(records) - 1

    def repeats_save(self) -> bool:
        """Count a call of `Run.save` outside the loops, and tell if the checkpoint covers it."""
        self._saves_after_loop += 1
        if self.is_catching_up:
            return True
        if not (self._checkpoint and 0 < len(self._loops) == len(self._checkpoint.state["loops"])):
            return False
        to_come: int = self._checkpoint.state["saves_after_loop"] - self._saves_after_loop
        if to_come == 0:
            self._restore_again()
        return to_come >= 0

    def move_on(self) -> None:
        """Let go of the checkpoint, now that a step has gone past it."""
        self._checkpoint = None

    def save(self, *, ahead: bool = False) -> Path:
        """With `ahead`, the step under way counts as finished."""
        group = self._stage.group
        self._stage.meter.collect(Meeting.SAVE)
        own = [loop.state_dict(ahead=ahead and loop is self._loops[-1]) for loop in self._loops]
        records = group.collect(Meeting.SAVE, own)
        self.newest = group.on_first(lambda: self._write(records, ahead))
        self.saved_step, self.saved_at = self._stage.meter.step + ahead, time.monotonic()
        return self.newest

    def _write(self, records: list[list[dict[str, Any]]], ahead: bool) -> Path:
        """`records` holds the state of each loop, for each rank."""
        progress = self._stage.meter.state_dict()
        step = progress["step"] = self._stage.meter.step + ahead
        if weight := self._tracked.diverged():
            raise Diverged(f"After step {step:,}, {weight} is not finite.")
        packer = Packer()
        loops = [packer.pack(_distinct(by_rank), "data") for by_rank in zip(*records, strict=True)]
        source = self._loops[-1].source if self._loops else None
        state = {
            "seed": self._stage.seed,
            "progress": progress,
            "saves_after_loop": self._saves_after_loop,
            "loops": loops,
            "loaders": packer.pack(self._side_loaders.state_dict(without=source), "loaders"),
            "tracked": self._tracked.pack(packer),
        }
        path = self._store.write(step, state, packer.tensors)
        self._store.prune(self._keep)
        self._journal.record(f"Saved {path.name}.")
        return path

    def _read(self) -> Checkpoint | None:
        tensors: dict[str, torch.Tensor] = {}

        def read() -> Checkpoint | None:
            checkpoint = self._store.read_newest(self._journal.warn)
            tensors.update(checkpoint.tensors if checkpoint else {})
            return checkpoint and checkpoint._replace(tensors={})

        checkpoint = self._stage.group.on_first(read)
        return checkpoint and checkpoint._replace(tensors=self._stage.group.share(tensors))

    def _resume(self, checkpoint: Checkpoint) -> None:
        if checkpoint.state["seed"] != self._stage.seed:
            raise CheckpointError(
                f"{checkpoint.path} was trained with seed {checkpoint.state['seed']}, not "
                f"{self._stage.seed}. Change it back, or use another folder."
            )
        self._stage.meter.load_state_dict(checkpoint.state["progress"])
        self.newest, self.saved_step = checkpoint.path, self._stage.meter.step

    def _compare_names(self, checkpoint: Checkpoint, index: int) -> None:
        saved = checkpoint.state["tracked"]
        new = sorted(self._tracked.entries.keys() - saved.keys())
        due = [name for name in saved if saved[name]["loops_before"] <= index]
        if dropped := [name for name in due if name not in self._tracked.entries]:
            raise CheckpointError(
                f"{checkpoint.path} holds {', '.join(dropped)}, which would be lost. Call "
                "run.track with the same names before run.steps, or use another folder."
            )
        if new:
            self._journal.warn(
                f"{checkpoint.path} has no state for {', '.join(new)}: starting anew."
            )

    def _restore_again(self, *, optimizers: bool = True) -> None:
        """Undo what the script did on its way here, whose effects the checkpoint holds already."""
        for name, entry in self._tracked.entries.items():
            if optimizers or not isinstance(entry.thing, Optimizer):
                self._restore(name)
        if self._checkpoint:
            packed, tensors = self._checkpoint.state.get("loaders", {}), self._checkpoint.tensors
            self._side_loaders.load_state_dict(unpack(packed, tensors, self._stage.device))

    def _restore(self, name: str) -> list[str]:
        saved = self._checkpoint.state["tracked"].get(name) if self._checkpoint else None
        # A name may pass to a new object between loops. The state is then the later one's.
        if (
            self._checkpoint
            and saved
            and saved["loops_before"] <= self._tracked.entries[name].loops_before
        ):
            return self._tracked.restore(name, self._checkpoint)
        return []

    def _load_loop(self, loop: Loop[Any], packed: list[Any], checkpoint: Checkpoint) -> None:
        group = self._stage.group
        if len(packed) not in (1, group.world_size):
            raise CheckpointError(
                f"{checkpoint.path}: each of {len(packed)} ranks had its own place in the data, "
                f"which can't be shared among {group.world_size}. Resume on {len(packed)}."
            )
        own = packed[group.rank % len(packed)]
        try:
            loop.load_state_dict(unpack(own, checkpoint.tensors, self._stage.device))
        except CheckpointError as error:
            raise CheckpointError(f"{checkpoint.path}: {error}") from error


def _distinct(by_rank: Sequence[Mapping[str, Any]]) -> Sequence[Mapping[str, Any]]:
    """One state if the ranks agree, which frees it of their number. Else each rank's."""

    def content(state: Mapping[str, Any]) -> object:
        packer = Packer()
        tree = json.dumps(packer.pack(state, "data"))
        return tree, [tensor.tolist() for tensor in packer.tensors.values()]

    alike = all(content(other) == content(by_rank[0]) for other in by_rank[1:])
    return list(by_rank[:1] if alike else by_rank)
