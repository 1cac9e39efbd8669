from collections import Counter

import numpy as np
import pytest

from tests.nnue.data.encoders import ENCODERS, encoded
from tests.nnue.data.games import binpack_keeps, random_games, turns_of, viri_keeps
from tests.nnue.data.reading import numbered_records, written
from tests.nnue.tools.commands import info, run

KEEPS = {"viri": viri_keeps, "binpack": binpack_keeps, "plain": binpack_keeps}


def as_keys(counts):
    return {str(key): count for key, count in Counter(counts).items()}


@pytest.mark.parametrize("name", ENCODERS)
def test_the_counts_are_those_of_python_chess(tmp_path, name):
    turns = turns_of(random_games())
    [facts] = info(written(tmp_path / "data", encoded(name)))
    assert (facts["format"], facts["positions"], facts["corrupt"]) == (name, len(turns), 0)
    assert facts["kept_by_filter"] == len(list(filter(KEEPS.get(name), turns)))

    scores = [turn.for_stm[0] for turn in turns if abs(turn.score) <= 10000]
    assert facts["scores"] == as_keys(score // 100 * 100 for score in scores)
    assert facts["mate_scores"] == len(turns) - len(scores)
    assert facts["pieces"] == as_keys(len(turn.board.piece_map()) for turn in turns)

    if name in ("bullet", "forge"):
        results = [("stm_lost", "drawn", "stm_won")[int(2 * turn.for_stm[1])] for turn in turns]
    else:
        results = [("black_won", "drawn", "white_won")[int(2 * turn.result)] for turn in turns]
    assert facts["results"] == {**Counter(results), "unknown": 0}

    boards = {(t.board if t.board.turn else t.board.mirror()).board_fen() for t in turns}
    assert (facts["duplicates"], facts["duplicates_exact"]) == (len(turns) - len(boards), True)


def test_duplicates_are_estimated_in_bounded_memory(tmp_path, monkeypatch):
    monkeypatch.setattr("stoker.nnue.tools.stats._MAX_HASHES", 8192)
    once = numbered_records(0, 100_000)
    repeats = once[: 32 * 30_000] + once[:32] * 20_000
    distinct, repeated = info(
        written(tmp_path / "a", once), written(tmp_path / "b", once + repeats)
    )
    assert distinct["duplicates"] == 0
    assert not repeated["duplicates_exact"]
    assert repeated["duplicates"] == pytest.approx(50_000, abs=4000)
    [line] = [line for line in run("info", tmp_path).stdout.splitlines() if "Duplicates" in line]
    assert int(line.split()[1].replace(",", "")) == pytest.approx(150_000, abs=4000)


def test_the_summary_marks_an_estimate_just_beyond_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("stoker.nnue.tools.stats._MAX_HASHES", 8192)
    path = written(tmp_path / "a", numbered_records(0, 10_000) + numbered_records(0, 100))
    assert "repeats of a board, estimated" in run("info", path).stdout


@pytest.mark.parametrize("scale", [150, 600, None])
def test_the_scale_is_the_one_that_made_the_results(tmp_path, scale):
    rng = np.random.default_rng(0)
    records = np.frombuffer(numbered_records(0, 100_000), "<i2").reshape(-1, 16).copy()
    records[:, 12] = rng.normal(0, 400, len(records))
    wins = rng.random(len(records)) < 1 / (1 + np.exp(-records[:, 12] / (scale or np.inf)))
    records[:, 13] = 2 * wins
    [facts] = info(written(tmp_path / "data", records.tobytes()))
    assert facts["scale"] == (scale and pytest.approx(scale, rel=0.04))


def test_damage_is_counted_and_located(tmp_path):
    content = numbered_records(0, 100)
    path = written(tmp_path / "data", content + b"\xff" * 64 + content + b"cut")
    [facts] = info(path)
    assert (facts["positions"], facts["corrupt"]) == (200, 3)
    assert "byte 3200" in facts["first_fault"]
    assert facts["first_fault"] in run("info", path).stdout


def test_the_display_sums_several_files_and_shows_names_as_they_are(tmp_path):
    count = len(turns_of(random_games()))
    written(tmp_path / "[red]a", encoded("viri"))
    written(tmp_path / "b", encoded("marlin"))
    shown = run("info", tmp_path).stdout
    words = " ".join(shown.split())
    assert [line.split()[0] for line in shown.splitlines() if line.endswith("[red]a")] == ["viri"]
    assert f"Positions {2 * count:,}" in words
    assert all(title in words for title in ("White won", "Score for", "Pieces on"))
    assert max(map(len, shown[shown.index("All 2 files") :].splitlines())) <= 80


@pytest.mark.parametrize(
    ("line", "shown"),
    [
        ('4k3/8/8/8/8/8/8/4K3 w - - c9 "1-0";', "Without a score 1"),
        ("8/8/8/8/8/8/8/8 w", "Corrupt 1"),
    ],
)
def test_the_display_handles_data_with_little_in_it(tmp_path, line, shown):
    assert shown in " ".join(run("info", written(tmp_path / "data", line)).stdout.split())


def test_a_real_binpack(real_data):
    [facts] = info(real_data / "chess" / "small.binpack")
    counts = [facts[name] for name in ("positions", "kept_by_filter", "without_score")]
    assert counts == [434_921, 237_683, 10_200]
