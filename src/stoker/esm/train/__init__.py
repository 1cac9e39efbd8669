"""The esm recipe: its config and its fine-tuning loop."""
