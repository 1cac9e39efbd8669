"""Random games, written in each format and read back."""

import gzip
from collections import Counter
from dataclasses import replace

import chess
import numpy as np
import pytest

from stoker.nnue import BatchLoader
from stoker.nnue.data.catalog import open_files
from stoker.nnue.data.settings import ReadingSettings
from stoker.reading import zstd
from tests.nnue.data import encoders
from tests.nnue.data.encoders import ENCODERS, encoded
from tests.nnue.data.games import binpack_keeps, features, random_games, turns_of, viri_keeps
from tests.nnue.data.reading import (
    codes_by_square,
    describe_turn,
    described,
    epoch,
    positions_in,
    written,
)

COLOURLESS = {"bullet", "forge"}
WITH_MOVES = {"viri": viri_keeps, "binpack": binpack_keeps, "plain": binpack_keeps}
CHESS960 = [name for name in ENCODERS if name != "binpack"]  # which has only standard castling


def check_round_trip(path, name, games):
    turns = turns_of(games)
    [file] = open_files([path], ReadingSettings())
    assert file.format.name == name
    positions = positions_in(path)
    assert described(positions) == [describe_turn(turn, name not in COLOURLESS) for turn in turns]
    if name in COLOURLESS:
        return
    boards = [turn.board for turn in turns]
    assert positions["ply"].tolist() == [board.ply() for board in boards]
    assert positions["clock"].tolist() == [board.halfmove_clock for board in boards]
    targets = [board.ep_square if board.has_legal_en_passant() else 64 for board in boards]
    assert positions["en_passant"].tolist() == targets
    rights = np.packbits(codes_by_square(positions) & 7 == 6, bitorder="little").view("<u8")
    assert rights.tolist() == [board.clean_castling_rights() for board in boards]
    if name in WITH_MOVES:
        assert positions["move"].tolist() == list(map(encoders.viri_move, turns))
        kept = positions[list(map(WITH_MOVES[name], turns))]
        assert positions_in(path, filter=True).tobytes() == kept.tobytes()


@pytest.mark.parametrize("chess960", [False, True])
def test_the_games_have_every_hard_case(chess960):
    seen = Counter()
    for turn in turns_of(random_games(chess960=chess960)):
        board, move = turn.board, turn.move
        seen["pinned"] += board.has_pseudo_legal_en_passant() and not board.has_legal_en_passant()
        seen["en passant"] += board.is_en_passant(move)
        seen["short"] += board.is_kingside_castling(move)
        seen["long"] += board.is_queenside_castling(move)
        seen[move.promotion] += 1
    assert len(+seen) == 9, seen


@pytest.mark.parametrize("name", ENCODERS)
def test_standard_games(name, isa, small_blocks, tmp_path):
    check_round_trip(written(tmp_path / "data", encoded(name)), name, random_games())


@pytest.mark.parametrize("name", CHESS960)
def test_chess960_games(name, tmp_path):
    games = random_games(chess960=True)
    check_round_trip(written(tmp_path / "data", ENCODERS[name](games)), name, games)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1, 21))
def test_more_games(seed, tmp_path):
    games = random_games(seed, chess960=seed % 2 == 0)
    for name in ENCODERS if seed % 2 else CHESS960:
        check_round_trip(written(tmp_path / name, ENCODERS[name](games)), name, games)


def test_a_batch_has_the_features_and_targets_of_its_positions(isa, tmp_path):
    turns = turns_of(random_games())
    path = written(tmp_path / "data", encoded("bullet"))
    _, batch = BatchLoader(path, len(turns), scale=250, wdl=0.3, shuffle=False).next_batch()
    for turn, stm, nstm in zip(turns, batch.stm.tolist(), batch.nstm.tolist(), strict=True):
        board, pieces = turn.board, turn.board.occupied.bit_count()
        assert sorted(stm[:pieces]) == features(board, board.turn)
        assert nstm[:pieces] == [(index + 384) % 768 ^ 56 for index in stm[:pieces]]
        assert stm[pieces:] == nstm[pieces:] == [-1] * (32 - pieces)
    scores, results = np.array([turn.for_stm for turn in turns]).T
    targets = 0.3 * results + 0.7 / (1 + np.exp(-scores / 250))
    np.testing.assert_allclose(batch.target, targets, atol=1e-6)


@pytest.mark.parametrize("name", ENCODERS)
def test_every_format_gives_the_same_batches(name, isa, tmp_path):
    paths = [written(tmp_path / format, encoded(format)) for format in (name, "bullet")]
    assert epoch(paths[0], filter=False, shuffle=False) == epoch(paths[1], shuffle=False)


@pytest.mark.parametrize("compress", [gzip.compress, zstd.compress], ids=["gzip", "zstd"])
@pytest.mark.parametrize("name", ENCODERS)
def test_compressed_files_read_like_plain_ones_even_when_joined(
    name, compress, small_blocks, tmp_path
):
    data = encoded(name)
    packed = written(tmp_path / "packed", compress(data[:1001]) + compress(data[1001:]))
    assert positions_in(packed).tobytes() == positions_in(written(tmp_path / "a", data)).tobytes()


@pytest.mark.parametrize("name", ENCODERS)
def test_a_file_of_one_position_is_recognised(name, tmp_path):
    for turn in turns_of(random_games())[::150]:
        found = described(positions_in(written(tmp_path / "data", ENCODERS[name]([[turn]]))))
        assert found == [describe_turn(turn, name not in COLOURLESS)]


@pytest.mark.parametrize(
    ("rules", "keeps"),
    [
        ({"min_ply": 30}, lambda turn: turn.board.ply() >= 30),
        ({"max_ply": 30}, lambda turn: turn.board.ply() <= 30),
        ({"max_score": 100}, lambda turn: abs(turn.score) <= 100),
        ({"min_pieces": 20}, lambda turn: turn.board.occupied.bit_count() >= 20),
        ({"max_pieces": 20}, lambda turn: turn.board.occupied.bit_count() <= 20),
        ({"skip_checks": True}, lambda turn: not turn.board.is_check()),
        ({"skip_captures": True}, lambda turn: not turn.board.is_capture(turn.move)),
        ({"skip_promotions": True}, lambda turn: not turn.move.promotion),
        ({"skip_castling": True}, lambda turn: not turn.board.is_castling(turn.move)),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_each_rule_applies_where_the_format_has_what_it_tests(rules, keeps, tmp_path):
    [rule], kept = rules, np.array(list(map(keeps, turns_of(random_games()))))
    needs_move = rule in ("skip_captures", "skip_promotions", "skip_castling")
    for name in ENCODERS:
        path = written(tmp_path / name, encoded(name))
        applies = name in WITH_MOVES if needs_move else not ("ply" in rule and name in COLOURLESS)
        every = epoch(path, shuffle=False, filter=False)
        wanted = np.array(every)[kept].tolist() if applies else every
        assert epoch(path, shuffle=False, filter={"usual": False, **rules}) == wanted, name


def test_a_rule_overrides_only_its_part_of_the_default_filter(tmp_path):
    path = written(tmp_path / "data", encoded("binpack"))
    positions = positions_in(path, filter={"min_ply": 0})
    assert positions["ply"].min() == 0
    assert positions[positions["ply"] >= 16].tobytes() == positions_in(path, filter=True).tobytes()


@pytest.mark.parametrize("name", ["binpack", "plain"])
def test_stockfish_marks_no_score_for_the_side_to_move(name, tmp_path):
    game = [turn for turn in random_games()[-1] if binpack_keeps(turn)][:6]
    unscored = [[replace(turn, score=32002 if turn.board.turn else -32002)] for turn in game]
    path = written(tmp_path / "data", ENCODERS[name](unscored))
    assert not len(positions_in(path, filter=True))
    [batch] = BatchLoader(path, 8, wdl=0, shuffle=False, filter={"skip_unscored": False})
    assert batch.target.tolist() == [turn.for_stm[1] for turn in game]


@pytest.mark.parametrize(("name", "spare"), [("bullet", slice(29, 32)), ("marlin", slice(31, 32))])
def test_spare_bytes_and_unused_codes_are_ignored(name, spare, isa, tmp_path):
    records = np.frombuffer(encoded(name), np.uint8).reshape(-1, 32).copy()
    records[:, spare] = 0xAB
    pieces = np.bitwise_count(records[:, :8]).sum(axis=1, keepdims=True)
    records[:, 8:24][2 * np.arange(16) >= pieces] = 0xFF
    clean = epoch(written(tmp_path / "clean", encoded(name)))
    assert epoch(written(tmp_path / "dirty", records.tobytes())) == clean


def test_what_other_viriformat_writers_do(tmp_path):
    """Full-move 0, a target that no pawn can take on, the lowest score, and a game of no moves."""
    board = chess.Board()
    board.push_san("e4")
    turn = replace(random_games()[0][0], board=board, move=chess.Move.from_uci("e7e5"))
    start = bytearray(encoders.marlin_record(turn))
    start[24], start[26:28] = 128 + chess.E3, bytes(2)
    move = encoders.viri_move(turn) | 3 << 12  # a promotion piece means nothing in other moves
    game = start + move.to_bytes(2, "little") + b"\x00\x80" + bytes(4)
    [position] = positions_in(written(tmp_path / "data", bytes(start + bytes(4) + game)))
    assert (position["ply"], position["score"], position["en_passant"]) == (1, -32767, chess.E3)


def test_what_other_binpack_writers_do(tmp_path):
    """An empty chunk, a position without a move, and padding that is too short for a chain."""
    game = random_games()[-1]
    stem = bytearray(encoders.binpack_stem(game[0], 0))
    stem[24:26] = bytes(2)
    payloads = [b"", bytes(stem), encoders.binpack_chain(game) + bytes(33)]
    positions = positions_in(written(tmp_path / "data", b"".join(map(encoders.chunk, payloads))))
    assert described(positions) == list(map(describe_turn, [game[0], *game]))
