"""The data tools, on top of `stoker.nnue.data`. Only `panels` imports torch.

`inputs` reads training data and PGN alike. `census` counts it and `screen` shows the counts.
`convert` writes it through `encoding`, and `shuffle` does so by way of `piles`.
"""
