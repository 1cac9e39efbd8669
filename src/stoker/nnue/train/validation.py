"""Fixed samples of positions, and a network's loss on them."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from stoker.nnue.data.batch import BatchBuilder, SparseBatch, batch_from, tensors_of
from stoker.nnue.data.catalog import Catalog
from stoker.nnue.data.decode import Decoder
from stoker.nnue.data.loader import CatalogLoader
from stoker.nnue.data.mixing import group_entries
from stoker.nnue.data.sampling import sample_positions
from stoker.nnue.data.shuffle_buffer import NoPositions
from stoker.nnue.model.network import Network
from stoker.nnue.train.config import NnueConfig, NnueData, NnueLoss
from stoker.run.run import Run

_CHUNK = 16384  # positions, which bounds the activations of a network that isn't fused
_VALIDATIONS_IN_A_RUN, MAX_DEFAULT_INTERVAL = 20, 1000
MIN_TRAINED_PER_VALIDATED = 20  # positions, so that validation takes under 2% of the time


def read_validation(config: NnueConfig, catalog: Catalog | None = None) -> SparseBatch | None:
    """The same positions whatever the seed, with the targets of the run's end.

    So losses can be compared along a run whose `wdl` changes, and between runs.
    """
    data, catalog = config.data, catalog or Catalog()
    if not data.validation:
        return None
    files = data.train if isinstance(data.validation, float) else data.validation
    wdl, target = config.stage_configs()[-1].loss.last_wdl, config.loss.target_options()
    try:
        if catalog.legacy or data.library:
            return _read_with_loader(data, catalog, files, wdl=wdl, **target)
        decoder = Decoder(data, "ChessSample", data.holdout, "holdout" if data.holdout else "train")
        weights = data.weights if data.holdout else None
        samples = sample_positions(catalog, files, weights, decoder, data.validation_positions)
    except NoPositions:
        if data.holdout:  # too few games to hold any out, but a trial run may go on
            return None
        raise
    arrays = BatchBuilder(target["scale"], target.get("offset", 0.0)).build(samples, wdl)
    return batch_from(*(torch.from_numpy(array) for array in arrays if array is not None))


def _read_with_loader(
    data: NnueData, catalog: Catalog, files: Sequence[Path], **options: Any
) -> SparseBatch:
    """A sample of all that a library gives or, for a legacy run, a loader's first positions."""
    size = data.validation_positions
    options |= data.loader_options() | {"weights": None}
    if data.holdout:
        options |= {"holdout": data.holdout, "part": "holdout"}
    if not data.library:
        options["shuffle_buffer"] = size
    batch_size = data.batch_size if data.library else size
    with CatalogLoader(catalog, files, batch_size, **options) as loader:
        if catalog.legacy:
            return _slice(join(islice(loader, math.ceil(size / batch_size))), slice(size))
        return _sample_batches(iter(loader), size, math.ceil(size / batch_size))


def _sample_batches(batches: Iterator[SparseBatch], size: int, at_once: int) -> SparseBatch:
    """The `size` positions with the lowest of random keys, in the order in which they came."""
    random, keys = np.random.RandomState(0), np.empty(0)
    kept: list[SparseBatch] = []
    while more := list(islice(batches, at_once)):
        keys = np.append(keys, random.random_sample(sum(map(len, more))))
        lowest = np.sort(np.argsort(keys, kind="stable")[:size])
        keys, kept = keys[lowest], [_slice(join(kept + more), torch.from_numpy(lowest))]
    return kept[0]


def find_leaked_file(config: NnueConfig, catalog: Catalog) -> Path | None:
    """A validation file that is trained on too, or that starts as a training file does."""
    if isinstance(config.data.validation, float):
        return None
    groups = [
        group
        for stage in config.stage_configs()
        for group in group_entries(stage.data.train, stage.data.weights)[0]
    ]
    trained = {catalog.overlap_key(file) for group in groups for file in catalog.find(group)}
    files = catalog.find(config.data.validation)
    return next((file for file in files if catalog.overlap_key(file) in trained), None)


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


def _slice(positions: SparseBatch, rows: slice | torch.Tensor) -> SparseBatch:
    return batch_from(*(tensor[rows] for tensor in tensors_of(positions)))
