"""Warnings about labels from the wrong perspective, and about scores in pawns."""

import pytest

from stoker.errors import StokerWarning
from stoker.nnue import BatchLoader
from tests.nnue.data.encoders import encoded
from tests.nnue.data.games import random_games, turns_of
from tests.nnue.data.reading import positions_in, written


def lines_with(label):
    turns = turns_of(random_games())
    return "".join("{} | {} | {}\n".format(turn.board.fen(), *label(turn)) for turn in turns)


@pytest.mark.parametrize(
    ("name", "label"),
    [
        ("score", lambda turn: (turn.for_stm[0], turn.result)),
        ("result", lambda turn: (turn.score, turn.for_stm[1])),
    ],
)
def test_the_other_perspective_gets_a_warning_and_has_a_setting(name, label, tmp_path):
    paths = [written(tmp_path / file, f"# {file}\n{lines_with(label)}") for file in "abc"]
    with pytest.warns(StokerWarning, match=f"a and 2 more: .* set {name}_view .* to stm") as caught:
        BatchLoader(paths, 8)
    assert len(caught) == 1
    default = positions_in(written(tmp_path / "default", encoded("text")))
    assert positions_in(paths[0], **{f"{name}_view": "stm"}).tobytes() == default.tobytes()


@pytest.mark.parametrize(
    ("name", "wrong", "right"),
    [
        ("marlin", "stm", "white"),
        ("viri", "stm", "white"),
        ("binpack", "white", "stm"),
        ("plain", "white", "stm"),
    ],
)
def test_a_setting_that_the_data_contradicts_gets_a_warning(name, wrong, right, tmp_path):
    with pytest.warns(StokerWarning, match=f"set score_view .* to {right}"):
        BatchLoader(written(tmp_path / "data", encoded(name)), 8, score_view=wrong)


def test_scores_in_pawns_get_a_warning(tmp_path):
    path = written(tmp_path / "data", lines_with(lambda turn: (turn.score / 100, turn.result)))
    with pytest.warns(StokerWarning, match="seem to be in pawns"):
        BatchLoader(path, 8)
