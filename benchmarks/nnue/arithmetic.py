"""The validation loss of the exported net, after training in int16 and in float32.

python -m benchmarks.nnue.arithmetic
"""

import tempfile
from pathlib import Path

import torch

from benchmarks.nnue.command import NETS, train
from stoker.config import load_config
from stoker.nnue.train.config import NnueConfig
from stoker.nnue.train.load import load_network
from stoker.nnue.train.validation import read_validation
from stoker.terminal import format_table

STEPS = {"H=256": 600, "modern": 150}
SEEDS = 0, 1, 2


@torch.no_grad()
def exported_loss(folder: Path) -> float:
    """Of the integers in the net's file, as floats."""
    config = load_config(folder / "config.yaml", schema=NnueConfig)
    return load_network(folder / "quantised.bin", config).loss(read_validation(config)).item()


def main() -> None:
    rows: list[tuple[object, ...]] = [("net", "arithmetic", *(f"seed {seed}" for seed in SEEDS))]
    for net, steps in STEPS.items():
        for arithmetic in "float32", "int16":
            with tempfile.TemporaryDirectory() as scratch:
                settings = [*NETS[net], f"model.arithmetic={arithmetic}"]
                runs = [train(Path(scratch), [*settings, f"seed={seed}"], steps) for seed in SEEDS]
                rows.append((net, arithmetic, *(f"{exported_loss(r.folder):.6f}" for r in runs)))
    print(format_table(rows))


if __name__ == "__main__":
    main()
