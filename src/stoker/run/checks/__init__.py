"""Warnings about a loop that runs without an error, but would not resume exactly."""
