"""When each part of a checkpoint is restored. `snapshots` says what the parts are.

A resume runs the user's script from its first line:

1. `Run(...)` opens the newest checkpoint, and the training loop starts from its counters.
2. `run.track(name=obj)` loads the object's state at once.
3. `run.steps(loader)` loads the state of the loop, of its loader, and of the side loaders (the
   others from `run.shard`). If the script has changed a tracked object since (2), say by loading
   pretrained weights, that object is set back. An optimizer is not, before a script's first loop,
   but its state is loaded again if its parameters were cast or moved.
   What the script may still have been setting up comes back only now: `requires_grad`, parameter
   groups that the run changed, and the learning rates of a changed schedule.
4. After the first step, the checkpoint is closed.

In a script with several loops, the objects are set back at the `run.steps` or the `run.save` that
took the checkpoint; `replay` finds that call. Nothing here calls the training loop.

A resume can't enter a step's body half way. So a checkpoint from inside one is provisional: the
step's end saves again, and it counts only if the script itself leaves the step, as by a `break`.
"""

import sys
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent import futures
from pathlib import Path
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from stoker.data import ShardedLoader
from stoker.errors import CheckpointError
from stoker.run.checkpoint.format import Checkpoint
from stoker.run.checkpoint.ranks import own_entry, own_loop
from stoker.run.checkpoint.replay import Replay, ScriptPoint
from stoker.run.checkpoint.schedules import restore_schedules
from stoker.run.checkpoint.snapshots import Snapshots, State
from stoker.run.checkpoint.store import CheckpointStore
from stoker.run.checkpoint.tracked import TrackedObject, TrackedObjects
from stoker.run.distributed.group import Group, SyncPoint
from stoker.run.distributed.launch import PeerError
from stoker.run.distributed.strategy import Strategy
from stoker.run.logs import TextLog
from stoker.run.signals import Terminated


class Checkpointer:
    def __init__(
        self,
        store: CheckpointStore,
        tracked: TrackedObjects,
        group: Group,
        strategy: Strategy,
        log: TextLog,
        seed: int,
    ) -> None:
        self._store, self._tracked, self._group, self._log = store, tracked, group, log
        self._restored: set[str] = set()  # the names whose state has found its object
        self._resumed = store.load_newest()  # None in a new run, and after the first step
        state = self._resumed.state if self._resumed else {}
        self.newest = self._resumed.path if self._resumed else None  # that is known to be durable
        self.names: set[str] = set()  # for the next checkpoint
        self._writing: futures.Future[Path] | None = None
        self._provisional: weakref.finalize[..., Checkpointer] | None = None
        self._before_step: Path | None = None  # the newest checkpoint before the provisional ones
        if state.get("seed", seed) != seed:
            raise CheckpointError(
                f"{self.newest} was trained with seed {state['seed']}, not {seed}. Change it back, "
                "or use another folder."
            )
        if state.get("within_step"):
            log.say(
                f"{self.newest} was saved inside a step, and holds the state at that call. Unless "
                "the call was the last thing in its step, the run may differ from an unbroken one."
            )
        self.resumed_counters: State = state.get("progress", {})
        self.saved_step: int = self.resumed_counters.get("step", 0)
        self.saved_at, self._durable_step = time.monotonic(), self.saved_step
        point = ScriptPoint(len(state.get("loops", ())), state.get("saves_after_loop", 0))
        self.replay = Replay(point)
        self._snapshots = Snapshots(tracked, group, strategy, log, seed, self.replay)

    def save(
        self,
        counters: State,
        loops: Sequence[State],
        current_loader: object,
        *,
        background: bool,
        within_step: bool = False,
    ) -> None:
        """Every rank calls this, with the state of each loop that has begun."""
        own_names, self.names = self.names, set()
        self.wait()
        if not self._provisional:
            self._before_step = self.newest
        names = sorted(set().union(*self._group.all_gather(SyncPoint.SAVE, own_names)))
        snapshot = self._snapshots.take(counters, loops, current_loader)
        if within_step:
            snapshot.state["within_step"] = True
        self._writing = self._store.save(
            counters["step"], snapshot, names, background=background, provisional=within_step
        )
        self.end_body()
        if within_step:  # the finalizer is for a run that is never closed
            self._provisional = weakref.finalize(self, _unless_failed, self._store.confirm)
        self.saved_step, self.saved_at = counters["step"], time.monotonic()
        self.poll()

    def end_body(self) -> None:
        """A step's body has run to its end, so a checkpoint from inside it will never count."""
        if self._provisional:
            self._provisional.detach()
            self._provisional = None

    def close(self, error: BaseException | None) -> None:
        """`error` is what has ended the run."""
        was_killed = isinstance(error, PeerError | KeyboardInterrupt | Terminated)
        if self._provisional and not was_killed:
            self._store.confirm()
            if not isinstance(error, Exception):
                self._store.prune()
            elif self.newest and self._before_step and self._before_step != self.newest:
                self._log.say(
                    f"The next start goes on from {self.newest.name}, without what its step does "
                    "after run.save. To repeat that step, set resume_from to "
                    f"{self._before_step.name}."
                )
        self.end_body()

    def poll(self) -> None:
        """Raise the error of a write that has failed in the background."""
        if self._writing and self._writing.done():
            written, self._writing = self._writing, None
            step, self.saved_step = self.saved_step, self._durable_step
            self.newest = written.result()
            self.saved_step = self._durable_step = step

    def wait(self) -> None:
        """Return when the last checkpoint is durable, or raise why it is not."""
        self.join()
        self.poll()

    def join(self) -> None:
        """Let a write end, and keep its error for `poll`."""
        futures.wait([self._writing] if self._writing else [])

    def try_save(self, counters: State, loops: Sequence[State], current_loader: object) -> None:
        """All of a save but the writing, so that what would keep one from being taken fails now."""
        if not any(each.is_meta for each in self._tracked.parameters()):  # else it is a dry run
            self._store.check(self._snapshots.take(counters, loops, current_loader))

    def track(self, name: str, obj: object) -> None:
        tracked = self._tracked.add(name, obj, loops_before=self.replay.point.loops)
        is_restored = self._restore(tracked, is_final=not self.replay.is_before_checkpoint)
        if isinstance(obj, LRScheduler):
            for other in self._tracked.values():
                if isinstance(other.obj, Optimizer) and other.obj is getattr(
                    obj, "optimizer", None
                ):
                    other.add_scheduler(obj)
                    if is_restored:  # the scheduler's constructor may have reset the learning rate
                        self._restore(other, is_final=not self.replay.is_before_checkpoint)

    def holds(self, name: str) -> bool:
        """Whether the checkpoint being resumed has a tracked object of this name."""
        return self._resumed is not None and name in self._resumed.state["tracked"]

    def resumed_loader_state(self) -> object:
        """The state of the first loop's loader in the checkpoint being resumed, or None."""
        if self._resumed is None:
            return None
        loop = own_loop(self._resumed, 0, self._group, self._tracked.device)
        return loop["position"] if loop else None

    def track_side_loader(self, loader: ShardedLoader[Any]) -> None:
        self._snapshots.side_loaders.add(loader, self.replay.point.loops)

    def begin_loop(self, length: object) -> State | None:
        """Return this rank's saved state of the loop that is beginning, if it has one."""
        index = self.replay.point.loops
        self.replay.count_loop()
        self._snapshots.begin_loop()
        if (checkpoint := self._resumed) is None:
            return None
        loops = checkpoint.state["loops"]
        if index == len(loops) - 1:
            self._check_names(checkpoint, index)
        own = own_loop(checkpoint, index, self._group, self._tracked.device)
        if self.replay.is_at_checkpoint:
            has_new_length = own is not None and own.get("length") != length
            # A learning rate that a script sets by hand before its first loop takes precedence.
            self._undo_changes(checkpoint, optimizers=index > 0, has_new_length=has_new_length)
        return own

    def replay_save(self, name: str | None) -> bool:
        """Follow a call of `Run.save` outside a loop. Return True if an earlier start made it."""
        self.replay.count_save()
        if self._resumed and self.replay.is_at_checkpoint:
            self._undo_changes(self._resumed, optimizers=True)
            if name:  # which the script may have gained since
                return self._group.on_rank_zero(self._resumed.path.with_name(name).exists)
        return self.replay.skips_save

    def end_resume(self) -> None:
        """A step has gone past the checkpoint, so nothing more is restored from it."""
        saved = self._resumed.state["tracked"] if self._resumed else {}
        if lost := [name for name in saved if name not in self._restored]:
            self._log.warn(
                f"{self.newest} holds {', '.join(lost)}, tracked in a step that this start did not "
                "repeat, and so not restored. Make and track it before run.steps."
            )
        self._resumed = None
        self._store.release()
        self.replay.end()

    def _restore(self, tracked: TrackedObject, *, is_final: bool) -> bool:
        """The one place where a tracked object is loaded. Returns whether it was.

        Until `is_final`, the script may yet add parameter groups of its own.
        """
        name = tracked.name
        if not self._resumed or not (saved := self._resumed.state["tracked"].get(name)):
            return False
        # A name may pass to a new object in a later loop. The state is only for one of them.
        is_successor = saved["loops_before"] < tracked.loops_before and name in self._restored
        if is_successor or saved["loops_before"] > tracked.loops_before:
            return False
        entry = own_entry(saved, self._group, f"{self._resumed.path}: {name}")
        if "groups" in entry and not is_final:
            return False
        tracked.load(self._resumed, entry, self._tracked.named_tensors)
        self._restored.add(name)
        for change in tracked.changes:
            self._log.say_once(f"Changed {change}")
        if is_final and tracked.casts:
            (keys, saved_dtype, dtype), *others = tracked.casts
            names = ".".join(map(str, (name, *keys))) + f" and {len(others)} more" * bool(others)
            self._log.warn(
                f"{names}: saved as {saved_dtype}, and now cast to {dtype}. If the run itself "
                "changed the dtype, set that one before run.steps."
            )
        return True

    def _undo_changes(
        self, checkpoint: Checkpoint, *, optimizers: bool, has_new_length: bool = False
    ) -> None:
        """Undo what the script has done so far, since the checkpoint includes those effects."""
        # Optimizers come last, as their groups may have parameters that a tracked dict regains.
        for each in sorted(self._tracked.values(), key=lambda t: isinstance(t.obj, Optimizer)):
            if optimizers or not (isinstance(each.obj, Optimizer) and each.entry):
                self._restore(each, is_final=True)
            elif each.has_converted_parameters:
                groups = each.obj.param_groups  # with any learning rate that was set by hand
                self._restore(each, is_final=True)
                each.obj.param_groups = groups
        for warning in restore_schedules(self._tracked, checkpoint, has_new_length=has_new_length):
            self._log.warn(warning)
        self._snapshots.restore_others(checkpoint)

    def _check_names(self, checkpoint: Checkpoint, loop_index: int) -> None:
        saved = checkpoint.state["tracked"]
        due = [name for name in saved if saved[name]["loops_before"] <= loop_index]
        due = [name for name in due if not (self._group.rank and "only_rank_0" in saved[name])]
        if dropped := [name for name in due if name not in self._tracked]:
            raise CheckpointError(
                f"{checkpoint.path} holds {', '.join(dropped)}, which would be lost. Call "
                "run.track with the same names before run.steps, or use another folder."
            )
        if new := sorted(self._tracked.keys() - saved.keys()):
            self._log.warn(f"{checkpoint.path} has no state for {', '.join(new)}: starting anew.")


def _unless_failed(confirm: Callable[[], None]) -> None:
    if not hasattr(sys, "last_value"):  # which an uncaught exception sets
        confirm()
