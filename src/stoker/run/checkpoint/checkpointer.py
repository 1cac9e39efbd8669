"""What a checkpoint holds, and when each part of it is restored.

A resume runs the user's script from its first line:

1. `Run(...)` reads the newest checkpoint, and the training loop starts from its counters.
2. `run.track(name=obj)` loads the object's state at once.
3. `run.steps(loader)` loads the state of the loop, of its loader, and of the side loaders (the
   others from `run.shard`). If the script has changed a tracked object since (2), say by loading
   pretrained weights, that object is set back. An optimizer is not, before a script's first loop.
4. After the first step, the checkpoint is dropped from memory.

In a script with several loops, the objects are set back at the `run.steps` or the `run.save` that
took the checkpoint; `replay` finds that call. Nothing here calls the training loop.
"""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from stoker.data import ShardedLoader
from stoker.errors import CheckpointError, StokerError
from stoker.run.checkpoint.replay import Replay, ScriptPoint, SideLoaders
from stoker.run.checkpoint.serialize import Packer, same_state, unpack
from stoker.run.checkpoint.store import Checkpoint, CheckpointStore, Snapshot
from stoker.run.checkpoint.tracked import TrackedObject, TrackedObjects
from stoker.run.distributed.group import Group, SyncPoint
from stoker.run.logs import TextLog

State = Mapping[str, Any]


class Diverged(StokerError):
    """The loss or the weights are no longer finite, and must not be saved."""


class Checkpointer:
    def __init__(
        self, store: CheckpointStore, tracked: TrackedObjects, group: Group, log: TextLog, seed: int
    ) -> None:
        self._store, self._tracked, self._group, self._log = store, tracked, group, log
        self._seed, self._side_loaders = seed, SideLoaders()
        self._resumed = store.load_newest()  # None in a new run, and after the first step
        state = self._resumed.state if self._resumed else {}
        self.newest = self._resumed.path if self._resumed else None
        if state.get("seed", seed) != seed:
            raise CheckpointError(
                f"{self.newest} was trained with seed {state['seed']}, not {seed}. Change it back, "
                "or use another folder."
            )
        self.resumed_counters: State = state.get("progress", {})
        self.saved_step: int = self.resumed_counters.get("step", 0)
        self.saved_at = time.monotonic()
        point = ScriptPoint(len(state.get("loops", ())), state.get("saves_after_loop", 0))
        self.replay = Replay(point)

    def save(self, counters: State, loops: Sequence[State], current_loader: object) -> Path:
        """Every rank calls this, with the state of each loop that has begun."""
        loops_by_rank = self._group.all_gather(SyncPoint.SAVE, loops)

        def snapshot() -> Snapshot:
            if weight := self._tracked.find_diverged_weight():
                raise Diverged(f"After step {counters['step']:,}, {weight} is not finite.")
            packer = Packer()  # turns states into JSON, and collects their tensors
            by_loop = zip(*loops_by_rank, strict=True)
            side_loaders = self._side_loaders.state_dict(without=current_loader)
            state = {
                "seed": self._seed,
                "progress": counters,
                "saves_after_loop": self.replay.point.saves,
                "loops": [packer.pack(_one_if_equal(by_rank), "data") for by_rank in by_loop],
                "loaders": packer.pack(side_loaders, "loaders"),
                "tracked": {name: each.pack(packer) for name, each in self._tracked.items()},
            }
            return Snapshot(state, packer.tensors)

        self.newest = self._store.save(counters["step"], snapshot)
        self.saved_step, self.saved_at = counters["step"], time.monotonic()
        self._log.record(f"Saved {self.newest.name}.")
        return self.newest

    def track(self, name: str, obj: object) -> None:
        tracked = self._tracked.add(name, obj, loops_before=self.replay.point.loops)
        for change in self._restore(tracked):
            self._log.say(f"Changed {change}")
        if isinstance(obj, LRScheduler):  # its constructor may have reset the learning rate
            for other in self._tracked.values():
                if other.obj is getattr(obj, "optimizer", None):
                    self._restore(other)

    def track_side_loader(self, loader: ShardedLoader[Any]) -> None:
        self._side_loaders.add(loader, self.replay.point.loops)

    def begin_loop(self) -> State | None:
        """Return this rank's saved state of the loop that is beginning, if it has one."""
        index = self.replay.point.loops
        self.replay.count_loop()
        if (checkpoint := self._resumed) is None:
            return None
        loops = checkpoint.state["loops"]
        if index == len(loops) - 1:
            self._check_names(checkpoint, index)
        if self.replay.is_at_checkpoint:
            # A learning rate that a script sets by hand before its first loop takes precedence.
            self._undo_changes(checkpoint, optimizers=index > 0)
        return self._own_state(loops[index], checkpoint) if index < len(loops) else None

    def replay_save(self) -> bool:
        """Follow a call of `Run.save` outside a loop. Return True if an earlier start made it."""
        self.replay.count_save()
        if self._resumed and self.replay.is_at_checkpoint:
            self._undo_changes(self._resumed, optimizers=True)
        return self.replay.skips_save

    def end_resume(self) -> None:
        """A step has gone past the checkpoint, so nothing more is restored from it."""
        self._resumed = None
        self.replay.end()

    def _restore(self, tracked: TrackedObject) -> list[str]:
        """The one place where a tracked object is loaded. Returns its changed hyperparameters."""
        saved = self._resumed and self._resumed.state["tracked"].get(tracked.name)
        # A name may pass to a new object between two loops. The state is then the later object's.
        if self._resumed and saved and saved["loops_before"] <= tracked.loops_before:
            return tracked.load(self._resumed)
        return []

    def _undo_changes(self, checkpoint: Checkpoint, *, optimizers: bool) -> None:
        """Undo what the script has done so far, since the checkpoint includes those effects."""
        for tracked in self._tracked.values():
            if optimizers or not isinstance(tracked.obj, Optimizer):
                self._restore(tracked)
        saved = checkpoint.state.get("loaders", {})
        self._side_loaders.load_state_dict(unpack(saved, checkpoint.tensors, self._tracked.device))

    def _check_names(self, checkpoint: Checkpoint, loop_index: int) -> None:
        saved = checkpoint.state["tracked"]
        due = [name for name in saved if saved[name]["loops_before"] <= loop_index]
        if dropped := [name for name in due if name not in self._tracked]:
            raise CheckpointError(
                f"{checkpoint.path} holds {', '.join(dropped)}, which would be lost. Call "
                "run.track with the same names before run.steps, or use another folder."
            )
        if new := sorted(self._tracked.keys() - saved.keys()):
            self._log.warn(f"{checkpoint.path} has no state for {', '.join(new)}: starting anew.")

    def _own_state(self, by_rank: list[Any], checkpoint: Checkpoint) -> State:
        rank, world_size = self._group.rank, self._group.world_size
        if len(by_rank) not in (1, world_size):
            raise CheckpointError(
                f"{checkpoint.path}: each of {len(by_rank)} ranks had its own place in the data, "
                f"which can't be shared among {world_size}. Resume on {len(by_rank)}."
            )
        own: State = unpack(by_rank[rank % len(by_rank)], checkpoint.tensors, self._tracked.device)
        return own


def _one_if_equal(by_rank: Sequence[State]) -> list[State]:
    """Ranks that agree store one state, which resumes on any world size."""
    first, *others = by_rank
    return [first] if all(same_state(first, other) for other in others) else list(by_rank)
