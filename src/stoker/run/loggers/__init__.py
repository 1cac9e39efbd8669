"""Destinations for a run's metrics beside metrics.jsonl: trackers, TensorBoard, a user's own."""
