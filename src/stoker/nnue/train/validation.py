"""Fixed samples of positions, and a network's loss on them."""

import math
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from stoker.nnue.data.batch import SparseBatch, batch_from, tensors_of
from stoker.nnue.data.files import find_files
from stoker.nnue.data.loader import BatchLoader
from stoker.nnue.data.shuffle_buffer import NoPositions
from stoker.nnue.model.network import Network
from stoker.nnue.train.config import NnueConfig, NnueLoss
from stoker.run.run import Run

_CHUNK = 16384  # positions, which bounds the activations of a network that isn't fused
_VALIDATIONS_IN_A_RUN, MAX_DEFAULT_INTERVAL = 20, 1000
MIN_TRAINED_PER_VALIDATED = 20  # positions, so that validation takes under 2% of the time


def read_validation(config: NnueConfig) -> SparseBatch | None:
    """The same positions whatever the seed, with the targets of the run's end.

    So losses can be compared along a run whose `wdl` changes, and between runs.
    """
    data = config.data
    if not data.validation:
        return None
    options: dict[str, Any] = data.loader_options() | {"weights": None}
    if data.holdout:
        options |= {"holdout": data.holdout, "part": "holdout"}
    if not data.library:
        options["shuffle_buffer"] = data.validation_positions
    files = data.train if isinstance(data.validation, float) else data.validation
    size = data.batch_size if data.library else data.validation_positions
    options |= config.loss.target_options()
    with BatchLoader(
        files, size, wdl=config.stage_configs()[-1].loss.last_wdl, **options
    ) as loader:
        try:
            positions = join(islice(loader, math.ceil(data.validation_positions / size)))
        except NoPositions:
            if data.holdout:  # too few games to hold any out, but a trial run may go on
                return None
            raise
    return _slice(positions, slice(data.validation_positions))


def find_leaked_file(config: NnueConfig) -> Path | None:
    """A validation file that is trained on too, as when it lies in the training data's folder."""
    if isinstance(config.data.validation, float):
        return None
    trained = {
        file.resolve() for stage in config.stage_configs() for file in find_files(stage.data.train)
    }
    files = find_files(config.data.validation)
    return next((file for file in files if file.resolve() in trained), None)


def steps_between_validations(config: NnueConfig, total_steps: int, positions: int) -> int:
    """By default a multiple of `log_every`, so that a training loss is logged with each."""
    default = min(total_steps / _VALIDATIONS_IN_A_RUN, MAX_DEFAULT_INTERVAL)
    affordable = MIN_TRAINED_PER_VALIDATED * positions / config.data.batch_size
    rows = math.ceil(max(default, affordable) / config.run.log_every)
    return config.train.validate_every or rows * config.run.log_every


@torch.no_grad()
def mean_loss(run: Run, network: Network, positions: SparseBatch, loss: NnueLoss) -> float:
    """The mean loss without the L1 penalty. Each rank adds its share. All must call it."""
    total = torch.zeros((), device=run.device)
    share = _slice(positions, slice(run.rank, None, run.world_size))
    for start in range(0, share.size, _CHUNK):
        chunk = _slice(share, slice(start, start + _CHUNK))
        total += network.loss(chunk.to(run.device), loss.power, win_rate=loss.win_rate) * chunk.size
    return float(sum(run.gather(total.item())) / positions.size)


def join(batches: Iterable[SparseBatch]) -> SparseBatch:
    return batch_from(*map(torch.cat, zip(*map(tensors_of, batches), strict=True)))


def _slice(positions: SparseBatch, rows: slice) -> SparseBatch:
    return batch_from(*(tensor[rows] for tensor in tensors_of(positions)))
