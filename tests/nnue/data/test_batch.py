import copy
import math
import pickle
from dataclasses import replace

import chess
import pytest
import torch

from stoker import StokerError
from stoker.nnue import BatchLoader, SparseBatch

LINES = [
    "4k3/8/8/8/8/8/4P3/R3K3 w - - 0 1 | 500 | 1.0",
    "4k3/1n6/8/8/8/8/8/4K3 b - - 0 1 | -120 | 1.0",
    "4k3/8/8/8/8/8/8/3QK3 w - - 0 1 | 32002 | 0.5",
]


@pytest.fixture
def batch(tmp_path):
    (tmp_path / "data.txt").write_text("\n".join(LINES))
    with BatchLoader(tmp_path / "data.txt", 8, shuffle=False, filter=False) as loader:
        return next(iter(loader))


def test_a_batch_offers_its_boards_labels_and_buckets(batch):
    for line, found in zip(LINES, batch.board.tolist(), strict=True):
        board = chess.Board(line.split("|")[0])
        seen = board if board.turn else board.mirror()
        pieces = [seen.piece_at(square) for square in range(64)]
        assert found == ["PNBRQKpnbrqk".index(each.symbol()) if each else -1 for each in pieces]
    torch.testing.assert_close(batch.score, torch.tensor([500, 120, math.nan]), equal_nan=True)
    assert batch.to("cpu").result.tolist() == [1, 0, 0.5]
    assert batch.output_bucket(16).tolist() == [1, 0, 0]
    assert batch.output_bucket(5, [0, 0, 0, 4, *[2] * 29]).tolist() == [2, 4, 4]


def test_a_batch_made_from_another_does_not_keep_its_labels(batch):
    with pytest.raises(StokerError, match="only a target"):
        _ = replace(batch, stm=batch.stm.flip(0)).score


def test_a_batch_can_be_sliced_through_its_attributes(batch):
    first = SparseBatch(**{name: tensor[:2] for name, tensor in vars(batch).items()})
    assert first.stm.tolist() == batch.stm[:2].tolist()


def test_a_copy_of_a_batch_keeps_its_labels(batch):
    for copied in (copy.copy(batch), copy.deepcopy(batch), pickle.loads(pickle.dumps(batch))):
        assert copied.result.tolist() == [1, 0, 0.5]
        assert list(vars(copied)) == ["stm", "nstm", "target"]
