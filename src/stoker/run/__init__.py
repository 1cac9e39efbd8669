"""The run context: config, devices, seeds, logs, checkpoints and launching."""
