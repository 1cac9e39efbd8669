"""Checkpoints: what goes into one, how it is stored, and how a run carries on from it."""
