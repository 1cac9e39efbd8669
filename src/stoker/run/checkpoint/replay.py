"""Replaying a script that has several loops, up to the point where it took its checkpoint.

A resumed script starts from its first line. Loops that were over take no step, and the code
between them runs again without logging or saving. Where the script reaches the checkpoint's own
loop or `run.save()`, the checkpointer undoes what that code did to the tracked objects.
"""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from stoker.data import ShardedLoader
from stoker.data.batch_size import resume_side_loader


class ScriptPoint(NamedTuple):
    """A point in a script. A later point compares greater."""

    loops: int = 0  # calls of `Run.steps` that have begun
    saves: int = 0  # calls of `Run.save` since the last of those loops ended


class Replay:
    def __init__(self, checkpoint_point: ScriptPoint) -> None:
        self.point = ScriptPoint()
        self.is_at_checkpoint = False  # whether the call counted last is where to restore
        # A checkpoint from before the first loop leaves nothing to replay.
        self._target = checkpoint_point if checkpoint_point.loops else ScriptPoint()

    @property
    def skips_loop(self) -> bool:
        """Whether the loop counted last was over when the checkpoint was taken."""
        return 0 < self.point.loops < self._target.loops

    @property
    def skips_save(self) -> bool:
        """Whether the call of `Run.save` counted last took the checkpoint, or came before it."""
        return self.point <= self._target

    @property
    def is_before_checkpoint(self) -> bool:
        return self.point < self._target

    def count_loop(self) -> None:
        before, self.point = self.point, ScriptPoint(self.point.loops + 1)
        # The call of `Run.save` that took the checkpoint may not be made again: "save if best".
        save_was_left_out = before.loops == self._target.loops and before < self._target
        self.is_at_checkpoint = self.point.loops == self._target.loops or save_was_left_out

    def count_save(self) -> None:
        self.point = ScriptPoint(self.point.loops, self.point.saves + 1)
        self.is_at_checkpoint = self.point == self._target

    def end(self) -> None:
        self._target = ScriptPoint()


class SideLoaders:
    """The sharded loaders beside a loop's own, such as one for validation.

    Each pass over one is a new epoch, with its own order and augmentation. If it started anew, a
    resumed run would get other scores, and so another best model, learning rate or early stop.

    A loader's key says when the script makes it: "1.0" is the first after one loop has begun.
    """

    def __init__(self) -> None:
        self._loaders: WeakValueDictionary[str, ShardedLoader[Any]] = WeakValueDictionary()
        self._made: Counter[int] = Counter()

    def add(self, loader: ShardedLoader[Any], loops_begun: int) -> None:
        self._loaders[f"{loops_begun}.{self._made[loops_begun]}"] = loader
        self._made[loops_begun] += 1

    def state_dict(self, *, without: object) -> dict[str, Any]:
        loaders = self._loaders.items()
        return {key: loader.state_dict() for key, loader in loaders if loader is not without}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for key, loader in self._loaders.items():
            if key in state:
                resume_side_loader(loader, state[key])
