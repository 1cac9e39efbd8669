"""The catalog through which a run opens all its data, for training and for validation."""

from stoker.nnue.data.catalog import Catalog
from stoker.nnue.data.decode import Decoder
from stoker.nnue.data.files import Listing
from stoker.nnue.data.loader import LEGACY_VERSION
from stoker.nnue.data.mixing import group_entries
from stoker.nnue.train.config import NnueConfig
from stoker.run.run import Run


def make_catalog(run: Run, config: NnueConfig) -> Catalog:
    """Also logs the files that are passed over."""
    data, stages = config.data, config.stage_configs()
    legacy = _is_legacy(run)
    if run.rank == 0:
        groups = [g for s in stages for g in group_entries(s.data.train, s.data.weights)[0]]
        groups += [] if isinstance(data.validation, float) else [data.validation]
        listings = [Listing(group, legacy=legacy) for group in dict.fromkeys(map(tuple, groups))]
        for line in dict.fromkeys(line for each in listings for line in each.describe_skipped()):
            run.print(line)
    if legacy:
        run.print(
            "An earlier stoker began this run, so it keeps the files, the columns of tables and "
            "the validation set that it had."
        )
    counts = not legacy and any(stage.train.epochs for stage in stages)
    counter = Decoder(data, "ChessSample", data.holdout) if counts else None
    return Catalog(legacy=legacy, counter=counter, log=run.print)


def _is_legacy(run: Run) -> bool:
    """The loop restores the loader too late: the run's length already depends on the files."""
    match run._checkpointer.resumed_loader_state():
        case {"loader": {"version": version}} | {"version": version}:  # with stages, or without
            return bool(version <= LEGACY_VERSION)
    return False
