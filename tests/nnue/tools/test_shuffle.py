import tracemalloc
from collections import Counter

import numpy as np
import pytest

from stoker.nnue.tools.shuffle import FixedRecords, Lines, Shuffler
from tests.nnue.data.encoders import encoded
from tests.nnue.data.reading import numbered_records
from tests.nnue.tools.commands import records_of, run

FEN = "4k3/8/8/8/8/8/8/4K3 b - -"


def numbers_in(content):
    return (np.frombuffer(content, "<u8")[::4] << np.uint64(1) >> np.uint64(9)).astype(int)


@pytest.mark.parametrize("memory", [1, 100])
def test_each_record_comes_once_and_anywhere(shuffle, memory):
    count = 100_000
    numbers = numbers_in(shuffle(numbered_records(0, count), "--memory", memory))
    assert np.array_equal(np.sort(numbers), np.arange(count))
    places = np.arange(count)
    for first, second in [(places, numbers), (numbers[:-1], numbers[1:])]:
        cells = np.histogram2d(first, second, 20)[0]
        chi_square = ((cells - cells.mean()) ** 2 / cells.mean()).sum()
        assert 250 < chi_square < 490  # 361 degrees of freedom
    assert {path.name for path in shuffle.output.parent.iterdir()} == {"input", "output"}


def test_the_seed_decides_the_order(shuffle):
    orders = [shuffle(numbered_records(0, 50_000), "--memory=1", "--seed", s) for s in (1, 1, 2)]
    assert orders[0] == orders[1] != orders[2]


def test_every_order_is_as_likely_through_partitions(tmp_path, monkeypatch):
    monkeypatch.setattr("stoker.nnue.tools.shuffle._PARTITIONS", 2)
    monkeypatch.setattr("stoker.nnue.tools.shuffle._PIECE_BYTES", 1)  # to split partitions again
    shuffler = Shuffler(Lines(), memory=1, seed=0)
    orders = Counter(
        b"".join(shuffler.shuffle(iter([b"a\n", b"b\n", b"c\n"]), tmp_path / "partition"))
        for _ in range(300)
    )
    assert len(orders) == 6
    assert all(25 < count < 80 for count in orders.values())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("items", "name"), [(FixedRecords(), "bullet"), (Lines(), "text")])
def test_memory_is_bounded(tmp_path, monkeypatch, items, name):
    monkeypatch.setattr("stoker.nnue.tools.shuffle._PARTITIONS", 32)
    piece, memory = encoded(name), 4 << 20
    copies = 3 * memory // len(piece)
    tracemalloc.start()
    try:
        shuffled = Shuffler(items, memory, 0).shuffle(
            iter([piece] * copies), tmp_path / "partition"
        )
        assert sum(map(len, shuffled)) == copies * len(piece)
        assert tracemalloc.get_traced_memory()[1] < 1.1 * memory
    finally:
        tracemalloc.stop()


def test_records_keep_their_spare_bytes(shuffle):
    records = [record[:31] + b"\7" for record in records_of(encoded("marlin"))]
    shuffled = records_of(shuffle(b"".join(records)))
    assert shuffled != records
    assert sorted(shuffled) == sorted(records)


def test_lines_stay_as_they_are(shuffle):
    lines = [f'{FEN} id "{number}"; c9 "1-0";' for number in range(9000)]
    content = "\ufeff" + "\r\n".join([*lines[:9], "", "# a note", *lines[9:]])
    assert sorted(shuffle(content, "--memory=1").decode().split("\n")) == ["", *sorted(lines)]
    assert "9,000 positions" in shuffle.said


def test_lines_under_a_heading_keep_their_meaning(shuffle):
    assert shuffle(f"fen,result,score\n{FEN} 0 1,1,0\n") == f"{FEN} 0 1 | 0 | 1.0\n".encode()


def test_games_and_mixed_formats_become_bullet_unless_told(shuffle, tmp_path):
    assert sorted(records_of(shuffle(encoded("viri")))) == sorted(records_of(encoded("bullet")))
    assert sorted(shuffle.lines(encoded("viri"))) == sorted(encoded("text").decode().splitlines())
    for name in ("marlin", "text"):
        (tmp_path / name).write_bytes(encoded(name))
    run("shuffle", tmp_path / "marlin", tmp_path / "text", "-o", shuffle.output)
    assert sorted(records_of(shuffle.output.read_bytes())) == sorted(
        records_of(encoded("bullet")) * 2
    )


def test_a_rule_applies_in_the_same_format(shuffle):
    content = f"{FEN} 0 1 | 5 | 1.0\n{FEN} 0 1 | 500 | 1.0\n"
    assert shuffle.lines(content, "--rule=max_score=9") == content.splitlines()[:1]


def test_damage_leaves_neither_output_nor_partitions(shuffle):
    content = numbered_records(0, 60_000) + b"\xff" * 32
    assert "byte 1920000" in shuffle.error(content, "--to=bullet", "--memory=1")
    numbers = numbers_in(shuffle(content + b"cut", "--skip-bad"))
    assert np.array_equal(np.sort(numbers), np.arange(60_000))
    assert "2 damaged" in shuffle.said
