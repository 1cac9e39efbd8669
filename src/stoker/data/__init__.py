"""Shard and resume any DataLoader.

An epoch is the sequence of batches that one process would see for a seed. To follow a batch, read:

    sharded_loader   `shard`, and the state that is saved and loaded, which `saved_state` checks
    assignment       which rank takes which batch, and the `EpochReader` interface
    map_style        the reader for a map-style dataset; `sampler` gives it the indices
    iterable         the reader for an IterableDataset or a plain iterable; `stream_pass` runs the
                     stream, and `replay` checks a resume
    subclass         wraps either for a DataLoader subclass, which `overrides` classifies
    presharded       wraps any of them for a loader that gives only this rank's batches
    seeding          which loaders of a run draw alike

The readers share `workers`, `rng`, `checksums`, `changes`, `working_copy` and `introspection`.
"""

from stoker.data.sharded_loader import ShardedLoader, shard

__all__ = ["ShardedLoader", "shard"]
