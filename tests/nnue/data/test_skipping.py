"""Skipping by the number of pieces, and by disagreement between score and result."""

import pytest
import torch

from stoker import StokerError
from stoker.nnue import BatchLoader
from tests.nnue.train.runs import DEMO_GAMES, stoker_command


@pytest.fixture(scope="module", params=["viriformat", "bulletformat"])
def data(request, tmp_path_factory):
    if request.param == "viriformat":
        return DEMO_GAMES
    path = tmp_path_factory.mktemp("skipping") / "demo.bf"
    stoker_command("nnue", "convert", DEMO_GAMES, "-o", path, "--to", "bullet")
    return path


def epochs(path, count=1, **rules):
    with BatchLoader(path, 1 << 20, shuffle=False, filter={"usual": False, **rules}) as loader:
        return [loader.next_batch()[1] for _ in range(count)]


def test_scores_that_disagree_with_the_result_are_skipped(data):
    (every,), (kept,) = epochs(data), epochs(data, max_disagreement=150)
    score, result = every.score, every.result
    wrong = ((result < 1) & (score > 150)) | ((result > 0) & (score < -150))
    assert all(wrong[result == outcome].any() for outcome in (0, 0.5, 1))
    assert torch.equal(kept.stm, every.stm[~wrong])


def test_each_number_of_pieces_has_its_own_chance_drawn_afresh_each_epoch(data):
    chances = [0.0] * 28 + [1.0, 0.0, 0.25, 0.75, 0.0]
    batches = epochs(data) + epochs(data, 2, skip_by_pieces=chances)
    every, first, second = (
        torch.bincount((each.stm >= 0).sum(1), minlength=33) for each in batches
    )
    assert every[28:].min() > 10_000
    assert first.tolist() == pytest.approx((every * (1 - torch.tensor(chances))).tolist(), rel=0.04)
    assert first[28] == 0
    assert not torch.equal(first, second)


def test_the_table_needs_an_entry_for_each_count():
    with pytest.raises(StokerError, match=r"skip_by_pieces.*33"):
        epochs(DEMO_GAMES, skip_by_pieces=[0.5] * 32)
