import chess
import pytest

from stoker.nnue.model.features import Chess768
from stoker.nnue.train.summary import batch_of
from tests.nnue import plain_features as plain
from tests.nnue.export.nets import FULL_TABLE, MIRRORED_TABLE, random_fens


@pytest.mark.parametrize("merged_kings", [False, True])
@pytest.mark.parametrize(
    ("mirror", "king_buckets", "side"),
    [
        (False, None, "abcd"),
        (False, FULL_TABLE, "abcd"),
        (True, MIRRORED_TABLE, "abcd"),
        (True, None, "efgh"),
        (True, tuple(range(32)), "efgh"),
    ],
)
def test_rows_are_those_of_python_chess(mirror, king_buckets, side, merged_kings):
    features, batch = Chess768(mirror, king_buckets, side, merged_kings), batch_of(random_fens())
    for indices, is_stm in ((batch.stm.int(), True), (batch.nstm.int(), False)):
        rows = features.rows(indices).tolist()
        assert features.rows(indices.numpy()).tolist() == rows
        for board, listed in zip(map(chess.Board, random_fens()), rows, strict=True):
            viewer = board.turn == is_stm
            seen = plain.seen_by(board, viewer, plain.flip_of(board, viewer, mirror, side))
            expected = plain.piece_squares(seen, mirror, king_buckets, merged_kings)
            assert sorted(listed) == [-1] * (32 - len(expected)) + expected
