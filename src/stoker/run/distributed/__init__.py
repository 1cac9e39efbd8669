"""Several processes: launching them, their collectives, and how they share a model."""
