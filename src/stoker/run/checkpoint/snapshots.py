"""What a checkpoint holds: the counters, the loops, the tracked objects, and a little more.

That is the state that no script tracks: the side loaders, and which parameters are frozen.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from stoker.dtensors import is_dtensor
from stoker.errors import StokerError
from stoker.run.checkpoint.format import Checkpoint, Snapshot
from stoker.run.checkpoint.ranks import Entry, RankComparison, Tensors, note_starts, one_if_equal
from stoker.run.checkpoint.replay import Replay, SideLoaders
from stoker.run.checkpoint.serialize import Packer, unpack
from stoker.run.checkpoint.sharded import assign_shards
from stoker.run.checkpoint.tracked import TrackedObjects, find_diverged_weight
from stoker.run.checkpoint.trainable import RequiresGrad, frozen_with_gradient, give_zero_gradients
from stoker.run.distributed.group import Group, SyncPoint
from stoker.run.distributed.strategy import Strategy
from stoker.run.logs import TextLog

State = Mapping[str, Any]

_LOADERS = "side loaders"  # beside the names of tracked objects, which are keywords


class Diverged(StokerError):
    """The loss or the weights are no longer finite, and must not be saved."""


class Snapshots:
    def __init__(
        self,
        tracked: TrackedObjects,
        group: Group,
        strategy: Strategy,
        log: TextLog,
        seed: int,
        replay: Replay,
    ) -> None:
        self._tracked, self._group, self._strategy = tracked, group, strategy
        self._log, self._seed, self._replay = log, seed, replay
        self.side_loaders, self._requires_grad = SideLoaders(), RequiresGrad()
        self._warned_of: set[str] = set()

    def begin_loop(self) -> None:
        """Note how the script has set things up, so that a snapshot can say what has changed."""
        self._requires_grad.begin_loop(self._parameters().values())
        for tracked in self._tracked.values():
            if tracked.container:
                tracked.container.begin_loop()
        note_starts(self._tracked, self._group, self._strategy)

    def take(self, counters: State, loops: Sequence[State], current_loader: object) -> Snapshot:
        """Every rank calls this, with the state of each loop that has begun."""
        named = self._tracked.named_tensors()
        parameters = self._tracked.with_optimized(named)
        own = loops, find_diverged_weight(parameters)
        loops_by_rank, diverged = zip(*self._group.all_gather(SyncPoint.SAVE, own), strict=True)
        by_loop = zip(*loops_by_rank, strict=True)
        if weight := next(filter(None, diverged), None):
            raise Diverged(f"After step {counters['step']:,}, {weight} is not finite.")
        packer = Packer()  # turns states into JSON, and collects their tensors
        packed_loops = [packer.pack(one_if_equal(by_rank), "data") for by_rank in by_loop]
        side_loaders = packer.pack(self.side_loaders.state_dict(without=current_loader), "loaders")
        entries = {name: each.pack(packer, named) for name, each in self._tracked.items()}
        entries[_LOADERS], tensors = {"state": side_loaders}, packer.tensors
        shards, pieces = assign_shards(tensors, self._group, counters["step"])
        if self._group.world_size > 1:
            tensors = self._join_ranks(counters["step"], entries, tensors)
        tensors = {name: each for name, each in tensors.items() if not is_dtensor(each)} | shards
        loaders = entries.pop(_LOADERS)
        state = {
            "seed": self._seed,
            "progress": counters,
            "saves_after_loop": self._replay.point.saves,
            "loops": packed_loops,
            "loaders": loaders["state"],
            "loaders_of_other_ranks": [each["state"] for each in loaders.get("other_ranks", ())],
            "requires_grad": self._requires_grad.changes(parameters),
            "frozen_with_gradient": frozen_with_gradient(parameters),
            "tracked": entries,
        }
        return Snapshot(state, tensors, pieces)

    def restore_others(self, checkpoint: Checkpoint) -> None:
        """Restore the state that no script tracks. The tracked objects come first."""
        state, parameters = checkpoint.state, self._parameters()
        if "requires_grad" in state:
            self._requires_grad.restore(parameters, state["requires_grad"])
        give_zero_gradients(parameters, state.get("frozen_with_gradient", ()))
        by_rank = [state.get("loaders", {}), *state.get("loaders_of_other_ranks", ())]
        saved = by_rank[self._group.rank if len(by_rank) == self._group.world_size else 0]
        self.side_loaders.load_state_dict(unpack(saved, checkpoint.tensors, self._tracked.device))
        note_starts(self._tracked, self._group, self._strategy)

    def _join_ranks(self, step: int, entries: dict[str, Entry], tensors: Tensors) -> Tensors:
        ranks = RankComparison(self._group, self._strategy, tensors)
        ranks.require_equal_replicas(step)
        to_store = ranks.join(entries, self._tracked)
        for name in entries:
            if name != _LOADERS and not entries[name].get("any_world_size", True):
                self._log.say_once(
                    f"{name} differs between the ranks, so each rank's is saved, and the run will "
                    f"resume only on {self._group.world_size} processes."
                )
        if names := sorted(ranks.left_out - self._warned_of):
            self._warned_of.update(names)
            self._log.warn(
                f"Only some ranks track {', '.join(names)}, and no checkpoint holds the state of "
                "any but rank 0. Call run.track with the same names on every rank."
            )
        return to_store

    def _parameters(self) -> Tensors:
        return self._tracked.with_optimized(self._tracked.named_tensors())
