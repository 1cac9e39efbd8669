"""Working with users' UCI engines: `generate`, `match` and `check`. No torch.

python-chess reads books and writes PGN.
`generate` and `match` share `engine`, `game`, `openings`, `workers`
and `game_file`. `check` and `match` share `static_eval` and `positions`.
"""
