"""Of loops built at random, each resumes exactly or is told that it won't."""

import re

import pytest
import torch

from tests.run.processes import needs_fork, run_ranks
from tests.run.random_loops import Case, start

SHORT, LONG = 6, 300
# What stoker must say, for a part that can't be resumed to count as told.
REASONS = {
    "optimizer": "optimizer|SGD|Adam|RMSprop|Adagrad|ShardedMomentum",
    "second": "optimizer|Adam",
    "scheduler": "scheduler",
    "counting": "Counting",
    "unseeded stream": "UnseededStream",
    "sharded momentum": "rank",
}


def starts(case, folder, labels):
    for label in labels:
        start(case, folder, label)


def run_on(world_size, case, folder, *labels):
    if world_size == 1:
        starts(case, folder, labels)
    else:
        run_ranks(starts, case, folder, labels, world_size=world_size).check()


def results(folder, label):
    """Each rank's final weights, and all that was told."""
    by_rank = [torch.load(path) for path in folder.glob(f"{label}-*.pt")]
    return [weights for weights, _ in by_rank], [text for _, told in by_rank for text in told]


@needs_fork
@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= SHORT)) for seed in range(LONG)]
)
def test_a_loop_is_exact_or_is_told(seed, tmp_path, record_property):
    case = Case.draw(seed)
    if is_resized := case.resumed_on != case.world_size:
        run_on(1, case, tmp_path, "unbroken")
        run_on(case.world_size, case, tmp_path, "stopped")
        run_on(case.resumed_on, case, tmp_path, "resumed")
    else:
        run_on(case.world_size, case, tmp_path, "unbroken", "stopped", "resumed")

    unbroken, _ = results(tmp_path, "unbroken")
    stopped, told_before = results(tmp_path, "stopped")
    resumed, told_after = results(tmp_path, "resumed")
    assert stopped == [None] * case.world_size
    assert len(resumed) == case.resumed_on
    told = "\n".join(told_before + told_after)
    tolerance = {torch.float32: 1e-4, torch.float64: 1e-8}[case.dtype] if is_resized else 0
    first, *others = unbroken + resumed
    is_exact = all(
        first is not None and other is not None and (first - other).abs().max() <= tolerance
        for other in others
    )
    record_property("result", "exact" if is_exact else "told")
    if not is_exact:
        assert case.may_be_inexact, f"{case}\n{told}"
        parts = {case.forgotten, case.loader, case.optimizer} & REASONS.keys()
        assert any(re.search(REASONS[part], told) for part in parts), f"{case}\n{told}"
