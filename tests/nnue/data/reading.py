"""What the readers and the loader give, in forms that are easy to compare."""

import chess
import numpy as np

from stoker.nnue import BatchLoader
from stoker.nnue.data.blocks import read_positions
from stoker.nnue.data.catalog import open_files
from stoker.nnue.data.settings import ReadingSettings

NO_SCORE, NO_RESULT, RESULT_WIN = -32768, 65535, 60000

_LETTERS = np.frombuffer(b"PNBRQKR?pnbrqkr?", np.uint8)
_SPELLED_OUT = str.maketrans({"/": "", **{str(run): "." * run for run in range(1, 9)}})
_MULTIPLIERS = np.random.default_rng(0).integers(1 << 62, size=32) * 2 + 1


def written(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def positions_in(path, **settings):
    """Unfiltered, unless `filter` is given."""
    settings = ReadingSettings(**{"filter": False, **settings})
    [file] = open_files([path], settings)
    return np.concatenate([block.positions for block in read_positions(file, settings)])


def codes_by_square(positions):
    """[positions, 64], with -1 for an empty square."""
    occupied = np.unpackbits(positions["occupied"].copy().view(np.uint8), bitorder="little")
    occupied = occupied.reshape(-1, 64).view(bool)
    codes = np.stack([positions["pieces"] & 15, positions["pieces"] >> 4], axis=2).reshape(-1, 32)
    squares = np.full(occupied.shape, -1, np.int8)
    squares[occupied] = codes[np.arange(32) < occupied.sum(axis=1, keepdims=True)]
    return squares


def described(positions):
    """For each: its 64 squares in a FEN's order, the side to move, and White's score and result."""
    codes = codes_by_square(positions).reshape(-1, 8, 8)[:, ::-1].reshape(-1, 64)
    letters = np.where(codes < 0, np.uint8(ord(".")), _LETTERS[codes]).tobytes().decode()
    fields = (positions[name].tolist() for name in ("black_to_move", "score", "result"))
    return [
        (
            letters[64 * index : 64 * index + 64],
            "wb"[black],
            None if score == NO_SCORE else score,
            None if result == NO_RESULT else result / RESULT_WIN,
        )
        for index, (black, score, result) in enumerate(zip(*fields, strict=True))
    ]


def describe(fen, score, result):
    board, side = fen.split()[:2]
    return board.translate(_SPELLED_OUT), side, score, result


def describe_turn(turn, has_colours=True):
    if has_colours or turn.board.turn == chess.WHITE:
        return describe(turn.board.fen(), turn.score, turn.result)
    return describe(turn.board.mirror().fen(), *turn.for_stm)


def fingerprints(batches):
    """A number for each position in turn, which covers its features and its target."""
    return [
        number
        for batch in batches
        for number in (
            (batch.stm.numpy() * _MULTIPLIERS + batch.nstm.numpy() * _MULTIPLIERS[::-1]).sum(axis=1)
            + batch.target.numpy().view(np.int32)
        ).tolist()
    ]


def epoch(files, batch_size=500, **options):
    with BatchLoader(files, batch_size, **options) as loader:
        return fingerprints(loader)


def numbered_records(first, count):
    """bulletformat in which each record has its own board: `numbers_of` reads the number back."""
    numbers = np.arange(first, first + count, dtype=np.uint64)
    records = np.zeros((count, 4), "<u8")
    records[:, 0] = 1 | 1 << 63 | numbers << np.uint64(8)  # kings on a1 and h8, and white pawns
    last = np.bitwise_count(numbers).astype(np.uint64) + np.uint64(1)
    for word in (0, 1):
        records[:, 1 + word] = np.where(last // 16 == word, np.uint64(13) << last % 16 * 4, 0)
    records[:, 1] |= 5
    records[:, 3] = 1 << 16 | 7 << 32  # a draw, and the other king's square
    return records.tobytes()


def numbers_of(batch):
    features = batch.stm.numpy().astype(np.int64)
    is_pawn = (features >= 8) & (features < 64)
    return (is_pawn << np.where(is_pawn, features - 8, 0)).sum(axis=1).tolist()


def numbers_in(batches):
    return [number for batch in batches for number in numbers_of(batch)]
