"""The chess tools, built on `stoker.nnue.data`. Only `plots` imports torch.

`info`, `convert` and `shuffle` read training data and PGN alike through `inputs`. `stats` counts
what `info` shows, and `plots` draws the chess panels of `stoker report`.
"""
