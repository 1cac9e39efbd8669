"""Working with users' UCI engines: `generate`, `match` and `check`. No torch.

`generate` and `match` share `engine`, `game`, `openings`, `workers` and `game_file`. `check` and
`match` share `static_eval`, `positions` and `agreement`. python-chess reads books and writes PGN.
"""
