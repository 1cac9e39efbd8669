import copy
import gzip
import shutil
import subprocess

import chess
import numpy as np
import pytest
import torch

from stoker import StokerError
from stoker.nnue import FeatureSet, Network
from stoker.nnue.model.architecture import Architecture
from stoker.nnue.model.feature_sets import THREAT_TABLES
from stoker.nnue.model.features import features_of
from stoker.nnue.train.summary import batch_of
from tests.nnue import plain_features as plain
from tests.nnue.export.nets import random_fens

CROWDED = [
    "k7/8/2QQQ3/2qqqQ2/2QQQq2/2qqqQ2/2QQ4/7K w",  # more threats than the first guess at slots
    "k7/1PPP4/1ppp4/1PPP4/1ppp4/1PP5/1pp5/7K b",  # the most pawn pairs
    "kP4p1/1n3N2/8/8/8/8/1n3N2/KP4p1 w",  # pawns on the back ranks have neither kind
]


def active(architecture, name, fen):
    """White's features and Black's, sorted."""
    sides = architecture.feature_set_indices(np.array(features_of(fen)))[name]
    sides = sides if fen.split()[1] == "w" else sides[::-1]
    return [sorted(side[side >= 0].tolist()) for side in sides]


def perspectives(fen, mirror=True, side="abcd"):
    board = chess.Board(fen)
    return [plain.seen_by(board, c, plain.flip_of(board, c, mirror, side)) for c in chess.COLORS]


def test_threats_are_numbered_as_stockfish_numbers_them(real_data):
    lines = gzip.decompress((real_data / "chess/expected/threats_59808.txt.gz").read_bytes())
    architecture = Architecture(mirror=True, threats=59808)
    for line in lines.decode().splitlines():
        fen, *sides = line.split("|")
        assert active(architecture, "threats", fen) == [[*map(int, s.split())] for s in sides]


@pytest.mark.parametrize(
    ("threats", "mirror", "side"),
    [
        *((size, True, "abcd") for size in THREAT_TABLES),
        (("K", "", "PQ", "NRK", "Q", "PNBRQK"), True, "efgh"),
        (60144, False, "abcd"),
    ],
)
def test_threats_are_those_of_python_chess(threats, mirror, side):
    architecture = Architecture(mirror=mirror, mirror_side=side, threats=threats)
    table = THREAT_TABLES.get(threats, threats)
    assert architecture.feature_sets["threats"].size == len(plain.threat_numbers(table))
    assert threats == table or threats == len(plain.threat_numbers(table))
    for fen in [*random_fens()[::2], *CROWDED]:
        expected = [plain.threats(seen, table) for seen in perspectives(fen, mirror, side)]
        assert active(architecture, "threats", fen) == expected


def test_pawn_pairs_are_those_of_python_chess(isa):
    architecture = Architecture(mirror=True, pawn_pairs=True)
    for fen in [*random_fens(), CROWDED[1]]:
        assert active(architecture, "pawn_pairs", fen) == [
            *map(plain.pawn_pairs, perspectives(fen))
        ]
    most = architecture.feature_sets["pawn_pairs"].max_active
    assert len(active(architecture, "pawn_pairs", CROWDED[1])[0]) == most
    assert active(architecture, "pawn_pairs", CROWDED[2]) == [[], []]


def open_files(boards):
    has_pawn = np.isin(boards, (0, 6)).reshape(-1, 8, 8).any(axis=1)
    return np.where(has_pawn, -1, 70_000 + np.arange(8))


OPEN_FILES = FeatureSet(70_008, 8, open_files)
OPEN_FILES_IN_C = """
#include <stddef.h>
#include <stdint.h>
void open_files(const int8_t *boards, size_t count, int32_t *indices) {
    for (size_t i = 0; i < 8 * count; i++) {
        int pawns = 0;
        for (int rank = 0; rank < 8; rank++)
            pawns += boards[i / 8 * 64 + 8 * rank + i % 8] % 6 == 0;
        if (!pawns)
            indices[i] = 70000 + i % 8;
    }
}
"""


def test_a_users_function_gets_each_perspectives_board():
    architecture = Architecture(mirror=True, custom_features=(OPEN_FILES,))
    for fen in random_fens():
        expected = [
            [70_000 + file for file in range(8) if not seen.pawns & chess.BB_FILES[file]]
            for seen in perspectives(fen)
        ]
        assert active(architecture, "custom0", fen) == expected


def test_a_users_c_function_does_the_same(tmp_path):
    (tmp_path / "own.c").write_text(OPEN_FILES_IN_C)
    compiler = shutil.which("cc") or pytest.skip("needs a C compiler")
    subprocess.run(
        [compiler, "-shared", "-fPIC", "own.c", "-o", "own.so"], cwd=tmp_path, check=True
    )
    outputs = []
    for features in (OPEN_FILES, FeatureSet.from_c(70_008, 8, tmp_path / "own.so", "open_files")):
        torch.manual_seed(0)
        network = copy.deepcopy(Network(8, custom_features=[features]))
        outputs.append(network(batch_of(random_fens())))
    assert torch.equal(*outputs)
    with pytest.raises(StokerError, match="Could not load closed_files from"):
        FeatureSet.from_c(8, 8, tmp_path / "own.so", "closed_files")


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda boards: boards[:, :4] + 100, "from 0 to 99, or -1"),
        (lambda boards: boards[:, :4] - 10, "from 0 to 99, or -1"),
        (lambda boards: boards[:, :5], "at most 4 active"),
        (lambda boards: boards[:1, :4], r"shape \[6, slots\], found int8 of shape \[1, 4\]"),
        (lambda boards: boards[:, :4] / 2, "found float"),
        (lambda boards: None, "found object"),
    ],
)
def test_a_wrong_result_of_a_users_function_is_refused(function, message):
    network = Network(8, custom_features=[FeatureSet(100, 4, function)])
    with pytest.raises(StokerError, match=message):
        network.loss(batch_of(random_fens()[:3]))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"threats": 60000}, "79856, 66864"),
        ({"threats": ["PNR"] * 5}, "six types"),
        ({"threats": ["RP"] * 6}, "in the order PNBRQK"),
        ({"threats": [""] * 6}, "six types"),
        ({"mirror_side": "efgh"}, "mirror is false"),
        ({"custom_features": ["no_such_module:X"]}, "no module no_such_module"),
        ({"custom_features": ["math:pi"]}, "math:pi is a float"),
        ({"custom_features": ["own.py:X"]}, "package.module:name"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(StokerError, match=message):
        Network(8, **settings)
