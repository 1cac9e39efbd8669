"""The nnue recipe: its config, its training loop and its summary."""
