"""Public files, against what each format's own reference code printed for them."""

import gzip
from functools import cache

import chess
import numpy as np
import pytest

from stoker.nnue import BatchLoader
from stoker.nnue.data.catalog import open_files
from stoker.nnue.data.settings import ReadingSettings
from tests.nnue.data.games import features
from tests.nnue.data.reading import describe, described, positions_in

GAMES = [f"cwtch_{number}.vf" for number in (1, 2, 3, 4)]
FORMATS = {
    "bullet_batch.bf": "bullet",
    "cwtch_splat.marlin": "marlin",
    "small.binpack": "binpack",
    **dict.fromkeys([*GAMES, "chess960_random.vf"], "viri"),
}


@pytest.fixture
def folder(real_data):
    return real_data / "chess"


def lines(folder, name):
    return (
        gzip.decompress((folder / "expected" / f"{name}.txt.gz").read_bytes()).decode().splitlines()
    )


def expected(folder, name, count=None):
    unscored = ("32002", "-32002") if name == "small.binpack" else ()
    rows = (line.split(" | ") for line in lines(folder, name)[:count])
    return [
        describe(fen, None if score in unscored else int(score), float(result))
        for fen, score, result in rows
    ]


@cache
def binpack_moves(folder):
    """The move, the ply, and whether it is a capture, is in check and is kept."""
    words = " ".join(lines(folder, "small.binpack.moves")).split()
    return words[::5], *(np.array(words[column::5], int) for column in range(1, 5))


@pytest.mark.parametrize("name", FORMATS)
def test_a_file_decodes_to_its_expected_text(folder, name):
    [file] = open_files([folder / name], ReadingSettings())
    assert file.format.name == FORMATS[name]
    found, wanted = described(positions_in(folder / name)), expected(folder, name)
    assert next((pair for pair in zip(found, wanted, strict=True) if pair[0] != pair[1]), 0) == 0


def test_plain_text_reads_as_the_binpack_it_came_from(folder):
    plain, packed = folder / "small_first5000.plain", folder / "small.binpack"
    assert described(positions_in(plain)) == expected(folder, "small.binpack", 5000)
    kept = positions_in(plain, filter=True)
    assert len(kept) == binpack_moves(folder)[4][:5000].sum()
    fields = ["occupied", "ply", "score", "move"]
    assert np.array_equal(kept[fields], positions_in(packed, filter=True)[: len(kept)][fields])


def test_the_binpack_filters_keep_the_marked_positions(folder, isa):
    path = folder / "small.binpack"
    _, plies, is_capture, in_check, kept = binpack_moves(folder)
    everything = positions_in(path)
    assert np.array_equal(everything["ply"], plies)
    assert kept.sum() == 237_683
    for rules, marked in [(True, kept), ({"usual": False, "skip_checks": True}, 1 - in_check)]:
        assert positions_in(path, filter=rules).tobytes() == everything[marked == 1].tobytes()
    is_en_passant = everything["move"] >> 14 == 1  # which the reference doesn't call a capture
    quiet = positions_in(path, filter={"usual": False, "skip_captures": True})
    assert quiet.tobytes() == everything[(is_capture == 0) & ~is_en_passant].tobytes()


@pytest.mark.parametrize("name", GAMES)
def test_the_viriformat_filter_keeps_the_marked_positions(folder, name, isa):
    moves, plies, kept, _ = np.loadtxt(lines(folder, f"{name}.moves"), np.int64).T
    everything = positions_in(folder / name)
    assert np.array_equal(everything["move"], moves)
    assert np.array_equal(everything["ply"], plies)
    assert positions_in(folder / name, filter=True).tobytes() == everything[kept == 1].tobytes()


@pytest.mark.parametrize("name", FORMATS)
def test_the_loader_gives_the_expected_features_and_targets(folder, name):
    rows = lines(folder, name)
    with BatchLoader(folder / name, len(rows), 300, 0.25, shuffle=False, filter=False) as loader:
        [batch] = loader
    assert batch.size == len(rows)
    for index in range(0, len(rows), len(rows) // 300):
        fen, score, result = rows[index].split(" | ")
        board = chess.Board(" ".join(fen.split()[:2]))
        for row, side in ((batch.stm[index], board.turn), (batch.nstm[index], not board.turn)):
            assert sorted(row[row >= 0].tolist()) == features(board, side)
        by_score = (
            float(result) if abs(int(score)) == 32002 else 1 / (1 + np.exp(-int(score) / 300))
        )
        for_white = 0.25 * float(result) + 0.75 * by_score
        target = for_white if board.turn else 1 - for_white
        assert batch.target[index].item() == pytest.approx(target, abs=1e-6)
