"""The ESM-2 model, its tokens and its prediction head."""
