"""Shard and resume any DataLoader."""

from stoker.data.sharding import ShardedLoader, shard

__all__ = ["ShardedLoader", "shard"]
