"""Missing, empty, cut and corrupt files, and arguments that make no sense."""

import bz2
import gzip
import lzma
import os
import random
import re
import warnings

import pytest

from stoker.errors import ConfigError, DataError, StokerWarning
from stoker.nnue import BatchLoader
from stoker.reading import zstd
from tests.nnue.data import encoders
from tests.nnue.data.encoders import ENCODERS, encoded
from tests.nnue.data.games import random_games
from tests.nnue.data.reading import epoch, fingerprints, numbered_records, written


def refused(path, message, **options):
    with pytest.raises(DataError, match=re.escape(str(path)) + message):
        epoch(path, **options)


def patched(data, offset, patch):
    return data[:offset] + patch + data[offset + len(patch) :]


def epoch_skipping_bad(path, **options):
    with BatchLoader(path, 500, skip_bad=True, shuffle=False, filter=False, **options) as loader:
        with pytest.warns(StokerWarning, match="It is skipped") as caught:
            first = fingerprints(loader)
            assert fingerprints(loader) == first
        assert len(caught) == 1
        return first, loader.bad_records


def test_a_path_that_names_no_data(tmp_path):
    refused(tmp_path / "absent", ": no such file or folder")
    refused(tmp_path / "*.bf", ": nothing matches this")
    refused(tmp_path, ": expected data files in this folder, found none")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_refused_rather_than_waited_for(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    refused(tmp_path / "pipe", " is a pipe or a device")


NOT_DATA = {
    "an empty file": b"",
    "only blank lines": b"\n \n",
    "text without a FEN: 'version https": b"version https://git-lfs.github.com/spec/v1\n",
    "xz data": lzma.compress(b"x"),
    "a board without exactly one king": bytes(6400),
    "more than 32 pieces": b"\xff" * 8 + random.Random(0).randbytes(6392),
}


@pytest.mark.parametrize("found", NOT_DATA)
def test_a_file_of_another_kind_is_refused_at_once_among_good_ones(found, tmp_path):
    written(tmp_path / "good", encoded("bullet"))
    path = written(tmp_path / "other", NOT_DATA[found])
    with pytest.raises(DataError, match=f"{re.escape(str(path))}.*found {found}"):
        BatchLoader(tmp_path, 8, skip_bad=True)


@pytest.mark.parametrize("missing", [5, 8])
@pytest.mark.parametrize("name", ENCODERS)
def test_a_cut_file(name, missing, tmp_path):
    whole = epoch(written(tmp_path / "whole", encoded(name)), shuffle=False, filter=False)
    path = written(tmp_path / "cut", encoded(name)[: -missing - 10 * (name == "text")])
    refused(path, r", .*byte \d+.*: expected .*, found .*skip_bad")
    kept, bad_records = epoch_skipping_bad(path)
    lost = len(random_games()[-1]) if name in ("viri", "binpack") else 1
    assert (kept, bad_records) == (whole[:-lost], 1)


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_a_long_chunk_that_is_cut_between_games_is_one_fault(compress, small_blocks, tmp_path):
    games = random_games()
    start = encoders.binpack(games[:30], games_per_chunk=30)
    cut = encoders.binpack(games, games_per_chunk=len(games))[: len(start)]
    path = written(tmp_path / "cut", compress(cut))
    refused(path, ", byte 0: expected binpack, found a chunk that is cut short")
    expected = epoch(written(tmp_path / "start", start), shuffle=False, filter=False)
    assert epoch_skipping_bad(path) == (expected, 1)


@pytest.mark.parametrize(
    "compress", [gzip.compress, zstd.compress, bz2.compress], ids=["gzip", "zstd", "bzip2"]
)
def test_a_cut_compressed_file(compress, tmp_path):
    path = written(tmp_path / "data", compress(encoded("viri"))[:-20])
    refused(path, ": the compressed data is cut or damaged")


@pytest.mark.parametrize(
    ("name", "offset", "patch", "found"),
    [
        ("bullet", 0, b"\xff" * 8, "more than 32 pieces"),
        ("bullet", 8, b"\x77", "an unknown piece code"),
        ("bullet", 8, b"\x55", "a board without exactly one king a side"),
        ("bullet", 26, b"\x03", "a result other than 0, 1 or 2"),
        ("bullet", 27, b"\xc8", "king squares that disagree with the board"),
        ("forge", 8, b"\xcc", "an unknown piece code"),
        ("marlin", 0, b"\xff" * 8, "more than 32 pieces"),
        ("marlin", 8, b"\xff", "an unknown piece code"),
        ("marlin", 24, b"\x1c", "an en passant square on the wrong rank"),
        ("marlin", 30, b"\x03", "a result other than 0, 1 or 2"),
    ],
)
@pytest.mark.parametrize("record", [0, 1500])
def test_a_bad_record(name, offset, patch, found, record, small_blocks, isa, tmp_path):
    whole = epoch(written(tmp_path / "whole", encoded(name)), shuffle=False)
    path = written(tmp_path / "bad", patched(encoded(name), 32 * record + offset, patch))
    refused(path, f", byte {32 * record}: expected .*, found {found}")
    assert epoch_skipping_bad(path) == (whole[:record] + whole[record + 1 :], 1)


@pytest.mark.parametrize("threads", [1, 3])
def test_a_bad_move_costs_its_game(threads, small_blocks, tmp_path):
    games = random_games()
    offset = len(ENCODERS["viri"](games[:20])) + 32 + 4
    path = written(tmp_path / "bad", patched(encoded("viri"), offset, b"\x1b\x09"))
    refused(path, f", byte {offset}: expected viriformat, found a move that", threads=threads)
    rest = written(tmp_path / "rest", ENCODERS["viri"](games[:20] + games[21:]))
    assert epoch_skipping_bad(path, threads=threads) == (
        epoch(rest, shuffle=False, filter=False),
        1,
    )


@pytest.mark.parametrize(
    ("offset", "patch", "place", "found"),
    [
        (0, b"JUNK", 0, "b'JUNK' where a chunk should start"),
        (4, b"\xff" * 4, 0, "a chunk of 4294967295 bytes, over the limit"),
        (8, b"\xff" * 8, 8, "more than 32 pieces"),
        (8 + 28, b"\xc0", 8, "an unknown result"),
        (8 + 24, b"\x1b\x90", 8, "a move that can't be played"),
    ],
)
def test_a_bad_chunk_costs_only_itself(offset, patch, place, found, tmp_path):
    games = random_games()
    start = len(encoders.binpack(games[:10]))
    path = written(tmp_path / "bad", patched(encoded("binpack"), start + offset, patch))
    refused(path, f", byte {start + place}: expected binpack, found {found}")
    kept = games if offset == 4 else games[:10] + games[20:]  # only its length is bad
    rest = written(tmp_path / "rest", encoders.binpack(kept))
    assert epoch_skipping_bad(path) == (epoch(rest, shuffle=False, filter=False), 1)


@pytest.mark.parametrize("name", ENCODERS)
def test_random_damage_gives_a_data_error_or_batches(name, small_blocks, tmp_path):
    rng, outcomes = random.Random(name), set()
    for attempt in range(30):
        data = encoded(name)[:20000] if attempt % 5 == 0 else encoded(name)
        offset = rng.randrange(len(data) if attempt % 3 else 40)
        damage = rng.choice([rng.randbytes, bytes])(rng.choice([1, 4, 50, 5000]))
        path = written(tmp_path / "data", patched(data, offset, damage))
        try:
            with warnings.catch_warnings(action="ignore"):
                outcomes.add(bool(epoch(path, skip_bad=attempt % 2 == 0)))
        except DataError as error:
            assert str(path) in str(error)
            outcomes.add("refused")
    assert outcomes == {True, "refused"}


@pytest.mark.parametrize("shuffle_buffer", [100, 100_000])
def test_a_filter_that_leaves_nothing(shuffle_buffer, small_blocks, tmp_path):
    path = written(tmp_path / "data", encoded("viri"))
    options = {"filter": {"min_ply": 900}, "shuffle_buffer": shuffle_buffer}
    refused(path, r", bytes 0 to \d+: .* none is left after the filter \(min_ply=900", **options)
    with pytest.raises(DataError, match="none is left"):
        BatchLoader(path, 8, **options).count_batches()


def test_a_file_that_is_cut_or_removed_while_it_is_read(tmp_path):
    path = written(tmp_path / "data", numbered_records(0, 1000))
    loaders = [BatchLoader(path, 8) for _ in range(2)]
    os.truncate(path, 320)
    with pytest.raises(DataError, match=r"byte 320: .* has since been cut"):
        loaders[0].next_batch()
    path.unlink()
    with pytest.raises(DataError, match="Could not read"):
        loaders[1].next_batch()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"files": []}, "No data was named"),
        ({"batch_size": 0}, "batch_size is 0"),
        ({"batch_size": 1 << 40}, "batch_size is"),
        ({"scale": 0}, "scale is 0"),
        ({"scale": float("nan")}, "scale is nan"),
        ({"wdl": 1.5}, "wdl is 1.5"),
        ({"wdl": lambda step: -1}, "wdl is -1"),
        ({"rank": 2, "world_size": 2}, "must be below world_size"),
        ({"part": "holdout"}, "holdout must be above 0"),
        ({"weights": [1, 2]}, "expected one for each of the 1 files"),
        ({"weights": [0]}, "not all zero"),
        ({"files": ["a", "b"], "weights": [1e308, 1e308]}, "a finite sum"),
        ({"files": ["a", "b"], "weights": [1, 1e-310]}, "0 or at least"),
        ({"filter": {"min_plies": 3}}, "filter.min_plies .* The rules are usual, min_ply"),
        ({"filter": {"min_ply": 9, "max_ply": 3}}, "must be at most max_ply"),
        ({"score_view": "black"}, "score_view is 'black'"),
    ],
)
def test_a_bad_argument_is_named(arguments, message, tmp_path):
    default = {"files": written(tmp_path / "data", numbered_records(0, 10)), "batch_size": 8}
    with pytest.raises(ConfigError, match=message):
        BatchLoader(**default | arguments).next_batch()


@pytest.mark.parametrize(
    ("start", "beside", "kind"),
    [
        (bytes.fromhex("20 2f f3 7a"), None, "a Stockfish net"),
        (b"CBNF", None, "a net with a CBNF header"),
        (b"l0w\n" + (1000).to_bytes(8, "little"), None, "bullet's float checkpoint"),
        ((80).to_bytes(8, "little") + b'{"input.bias"', None, "safetensors weights"),
        (b"", '{"version": 1, "architecture": {}}', "an exported net"),
    ],
)
def test_a_net_is_named_as_one(tmp_path, start, beside, kind):
    weights = bytes.fromhex("03 00 fe ff 11 00 f0 ff") * 500
    (tmp_path / "net").write_bytes(start + weights)
    if beside:
        (tmp_path / "net.json").write_text(beside)
    refused(tmp_path / "net", f": expected training data, found {kind}.*model.init")
