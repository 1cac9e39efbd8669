"""AdamW with 8-bit moments: a quarter of the optimizer state."""

from stoker.optim.adamw import AdamW8bit

__all__ = ["AdamW8bit"]
