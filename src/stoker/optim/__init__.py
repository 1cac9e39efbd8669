"""AdamW with a quarter of the state."""

from stoker.optim.adamw import AdamW8bit

__all__ = ["AdamW8bit"]
