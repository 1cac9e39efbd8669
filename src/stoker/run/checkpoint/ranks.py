"""Comparing the ranks at a save, and keeping each one's state where they differ.

A checkpoint's entry for an object is rank 0's. If another rank's differs, the entry gains
"other_ranks", a list of theirs, and "any_world_size", which says whether rank 0's may stand in for
them. A tensor that rank 0 doesn't have is stored as "rank 1/NAME". The entry of what only rank 0
tracks has "only_rank_0".
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from stoker.dtensors import is_dtensor
from stoker.errors import CheckpointError, StokerError
from stoker.run.checkpoint.format import Checkpoint
from stoker.run.checkpoint.serialize import (
    Packer,
    identity_of,
    is_plain,
    rename_tensors,
    same_state,
    unpack,
)
from stoker.run.checkpoint.tensor_bytes import digest
from stoker.run.checkpoint.tracked import TrackedObjects
from stoker.run.distributed.group import Group, SyncPoint
from stoker.run.distributed.strategy import Strategy

Entry = dict[str, Any]  # packed
Tensors = dict[str, torch.Tensor]


class _Summary(NamedTuple):
    """Digests of one rank's entry."""

    whole: str
    but_buffers: str  # without the buffers of replicated models
    state: str
    start: str | None  # of the state, before this process's steps
    was_portable: bool  # whether it was restored from ranks that rank 0 could stand in for


class RankComparison:
    """For one save. Every rank makes the same calls. `tensors` are those of this rank's entries."""

    def __init__(self, group: Group, strategy: Strategy, tensors: Tensors) -> None:
        self._group, self._strategy, self._tensors = group, strategy, tensors
        self._digests = _digests(tensors)
        self._names = {identity_of(tensor): name for name, tensor in tensors.items()}
        self.left_out: set[str] = set()  # tracked on a rank other than 0, but not on all

    def require_equal_replicas(self, step: int) -> None:
        """A frozen parameter may differ, as in an average that only rank 0 updates."""
        own = {}
        for name, parameter in self._strategy.replicated_parameters().items():
            if is_plain(parameter) and parameter.requires_grad:
                stored = self._names.get(identity_of(parameter))
                own[name] = self._digests[stored] if stored else digest(parameter)
        first, *others = self._group.all_gather(SyncPoint.SAVE, own)
        for rank, other in enumerate(others, 1):
            if names := [name for name in first if other.get(name, first[name]) != first[name]]:
                more = f" and {len(names) - 1} more" * (len(names) > 1)
                raise StokerError(
                    f"After step {step:,}, the model's replicas have drifted apart: rank 0 and "
                    f"rank {rank} differ in {names[0]}{more}. This step was not saved. Call the "
                    "model that run.wrap returns, and change its weights alike on every rank."
                )

    def join(self, entries: dict[str, Entry], tracked: TrackedObjects) -> Tensors:
        """Add the other ranks' state to `entries`, and return this rank's tensors to store."""
        differing = self._differing(entries, tracked)
        if not differing:
            return {} if self._group.rank else self._tensors
        of_rank_zero = self._group.on_rank_zero(lambda: {d: n for n, d in self._digests.items()})
        to_store = {} if self._group.rank else self._tensors

        def stored_name(name: str) -> str:
            if self._digests[name] in of_rank_zero:
                return of_rank_zero[self._digests[name]]
            to_store[stored := f"rank {self._group.rank}/{name}"] = self._tensors[name]
            return stored

        own = {name: entries[name] for name in differing}
        if self._group.rank:
            own = {name: rename_tensors(entry, stored_name) for name, entry in own.items()}
        by_rank = self._group.all_gather(SyncPoint.SAVE, own)
        for name in differing:
            first, *others = (each[name] for each in by_rank)
            if name in tracked and tracked[name].is_sharded:
                entries[name] = _merge_shards([first, *others])
            else:
                entries[name] = first | {"other_ranks": others, "any_world_size": differing[name]}
        return to_store

    def _differing(self, entries: dict[str, Entry], tracked: TrackedObjects) -> dict[str, bool]:
        """The entries that differ, and for each whether rank 0's may stand in for the others."""
        buffers = {self._names.get(identity_of(b)) for b in self._strategy.replicated_buffers()}
        but_buffers = {n: "" if n in buffers else each for n, each in self._digests.items()}
        own = {
            name: _Summary(
                whole=_digest_packed(entry, self._digests),
                but_buffers=_digest_packed(entry, but_buffers),
                state=_digest_packed(entry["state"], self._digests),
                start=tracked[name].start if name in tracked else None,
                was_portable=name in tracked and tracked[name].entry.get("any_world_size", False),
            )
            for name, entry in entries.items()
        }
        first, *others = by_rank = self._group.all_gather(SyncPoint.SAVE, own)
        shared = [name for name in first if all(name in each for each in others)]
        self.left_out = {name for each in others for name in each if name not in shared}
        for name in (first.keys() - shared) & entries.keys():
            entries[name]["only_rank_0"] = True
        by_name = {name: [each[name] for each in by_rank] for name in shared}
        return {
            name: _is_portable(summaries)
            for name, summaries in by_name.items()
            if len({each.whole for each in summaries}) > 1
        }


def note_starts(tracked: TrackedObjects, group: Group, strategy: Strategy) -> None:
    """Keep a digest of each new or restored object, to see later if only rank 0 has changed it."""
    if group.world_size == 1:
        return
    trained = {each for each in strategy.replicated_parameters().values() if each.requires_grad}
    for each in tracked.values():
        tensors = each.named_tensors().values()
        all_ranks_change_it = isinstance(each.obj, Optimizer) or not trained.isdisjoint(tensors)
        if not (each.start or all_ranks_change_it or any(map(is_lazy, tensors))):
            with suppress(CheckpointError):  # the trial save reports what can't be packed
                packed = (packer := Packer()).pack(each.state(), each.name)
                each.start = _digest_packed(packed, _digests(packer.tensors))


def one_if_equal(by_rank: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """Ranks that agree on a loop store one state, which resumes on any world size."""
    first, *others = by_rank
    return [first] if all(same_state(first, other) for other in others) else list(by_rank)


def own_loop(
    checkpoint: Checkpoint, index: int, group: Group, device: torch.device
) -> dict[str, Any] | None:
    """This rank's state of a loop, if that had begun."""
    if index >= len(loops := checkpoint.state["loops"]):
        return None
    if len(by_rank := loops[index]) not in (1, group.world_size):
        raise CheckpointError(
            f"{checkpoint.path}: each of {len(by_rank)} ranks had its own place in the data, "
            f"which can't be shared among {group.world_size}. Resume on {len(by_rank)}."
        )
    own: dict[str, Any] = unpack(by_rank[group.rank % len(by_rank)], checkpoint.tensors, device)
    return own


def own_entry(entry: Entry, group: Group, what: str) -> Entry:
    """This rank's entry, from one that `RankComparison.join` made."""
    by_rank: list[Entry] = [entry, *entry.get("other_ranks", ())]
    if len(by_rank) == group.world_size:
        return by_rank[group.rank]
    if not entry.get("any_world_size", True):
        raise CheckpointError(
            f"{what} differed between its {len(by_rank)} ranks, and can't be shared among "
            f"{group.world_size}. Resume on {len(by_rank)}."
        )
    return entry


def _is_portable(by_rank: Sequence[_Summary]) -> bool:
    """Whether only buffers differ, or only rank 0 has changed what began alike: a best score."""
    first, *others = by_rank
    began_alike = first.was_portable or len({each.start for each in by_rank}) == 1
    others_are_idle = began_alike and all(each.state == each.start for each in others)
    return others_are_idle or len({each.but_buffers for each in by_rank}) == 1


def _merge_shards(entries: list[Entry]) -> Entry:
    """The entry that an optimizer with the state of every parameter would have."""
    pairs = [pair for entry in entries for pair in entry["state"]["state"].get("pairs", ())]
    whole = {"$": "dict", "pairs": sorted(pairs, key=lambda pair: pair[0])}
    return entries[0] | {"state": entries[0]["state"] | {"state": whole}}


def _digest_packed(packed: object, digests: Mapping[str, str]) -> str:
    text = json.dumps(rename_tensors(packed, digests.__getitem__))
    return hashlib.sha256(text.encode()).hexdigest()


def _digests(tensors: Tensors) -> dict[str, str]:
    """A DTensor is one value on all ranks. `sharded` compares its replicas."""
    return {n: f"DTensor {n}" if is_dtensor(t) else digest(t) for n, t in tensors.items()}
