"""Shard and resume any DataLoader.

An epoch is the sequence of batches that one process would see for a seed. One of the `sources`
makes a loader give that sequence again at will, `dealing` hands it to the ranks in turn, and
`sharding` keeps the position in it.
"""

from stoker.data.sharded_loader import ShardedLoader, shard

__all__ = ["ShardedLoader", "shard"]
