"""Comparing the ranks at a save, and keeping each one's state where they differ.

A checkpoint's entry for an object is rank 0's. If another rank's differs, the entry gains
"other_ranks", a list of theirs, and "any_world_size", which says whether rank 0's may stand in for
them. A tensor that rank 0 doesn't have is stored as "rank 1/NAME".
"""

import hashlib
import json
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from stoker.errors import CheckpointError, StokerError
from stoker.run.checkpoint.serialize import identity_of, is_plain, rename_tensors
from stoker.run.distributed.group import Group, SyncPoint
from stoker.run.distributed.strategy import Strategy
from stoker.weights.module_state import separate

Entry = dict[str, Any]  # packed
Tensors = dict[str, torch.Tensor]


class RankComparison:
    """For one save. Every rank makes the same calls. `tensors` are those of this rank's entries."""

    def __init__(self, group: Group, strategy: Strategy, tensors: Tensors) -> None:
        self._group, self._strategy, self._tensors = group, strategy, tensors
        self._digests = {name: _digest(tensor) for name, tensor in tensors.items()}
        self._names = {identity_of(tensor): name for name, tensor in tensors.items()}

    def require_equal_replicas(self, step: int) -> None:
        own = {}
        for name, parameter in self._strategy.replicated_parameters().items():
            if is_plain(parameter) and (stored := self._names.get(identity_of(parameter))):
                own[name] = self._digests[stored]
            elif is_plain(parameter) and parameter.requires_grad:
                own[name] = _digest(parameter)
        first, *others = self._group.all_gather(SyncPoint.SAVE, own)
        for rank, other in enumerate(others, 1):
            if names := [name for name in first if other.get(name, first[name]) != first[name]]:
                more = f" and {len(names) - 1} more" * (len(names) > 1)
                raise StokerError(
                    f"After step {step:,}, the model's replicas have drifted apart: rank 0 and "
                    f"rank {rank} differ in {names[0]}{more}. This step was not saved. Call the "
                    "model that run.wrap returns, and change its weights alike on every rank."
                )

    def join(self, entries: dict[str, Entry], sharded: Collection[str]) -> Tensors:
        """Add the other ranks' state to `entries`, and return the tensors for this rank to store.

        `sharded` names the optimizers of which each rank holds some parameters' state.
        """
        buffers = {self._names.get(identity_of(b)) for b in self._strategy.replicated_buffers()}
        differing = self._differing(entries, self._digests.__getitem__)
        if not differing:
            return {} if self._group.rank else self._tensors
        beyond_buffers = self._differing(
            entries, lambda n: "" if n in buffers else self._digests[n]
        )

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
            if name in sharded:
                entries[name] = _merge_shards([first, *others])
            else:
                is_portable = name not in beyond_buffers
                entries[name] = first | {"other_ranks": others, "any_world_size": is_portable}
        return to_store

    def _differing(self, entries: Mapping[str, Entry], digest: Callable[[str], str]) -> list[str]:
        own = {
            name: hashlib.sha256(json.dumps(rename_tensors(entry, digest)).encode()).digest()
            for name, entry in entries.items()
        }
        by_rank = self._group.all_gather(SyncPoint.SAVE, own)
        # What only some ranks track, such as an average on rank 0, is saved if rank 0 has it.
        shared = [name for name in by_rank[0] if all(name in each for each in by_rank)]
        return [name for name in shared if len({each[name] for each in by_rank}) > 1]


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


def _merge_shards(entries: list[Entry]) -> Entry:
    """The entry that an optimizer with the state of every parameter would have."""
    pairs = [pair for entry in entries for pair in entry["state"]["state"].get("pairs", ())]
    whole = {"$": "dict", "pairs": sorted(pairs, key=lambda pair: pair[0])}
    return entries[0] | {"state": entries[0]["state"] | {"state": whole}}


def _digest(tensor: torch.Tensor) -> str:
    (dense,) = separate({"": tensor}).values()
    digest = hashlib.sha256(f"{dense.dtype} {list(dense.shape)}".encode())
    if dense.numel():
        digest.update(dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy().data)
    return digest.hexdigest()
