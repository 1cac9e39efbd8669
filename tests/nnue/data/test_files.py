"""Which files are read, and archives of them."""

import bz2
import gzip
import io
import os
import tarfile

import pytest

from stoker.errors import DataError, StokerWarning
from stoker.nnue import BatchLoader
from stoker.reading import zstd
from tests.nnue.data.encoders import ENCODERS
from tests.nnue.data.games import random_games
from tests.nnue.data.reading import epoch, numbered_records, numbers_in, written
from tests.nnue.tools.commands import cutechess_game, info, run

FEN = "4k3/8/8/8/8/8/4P3/4K3 w - - 0 1"


def test_only_notes_are_passed_over_and_they_are_listed(tmp_path):
    data = ["laptop.vf", "desktop.vf", "Thumbs.bf", "readme.bin", "license.bf", "desktop.txt"]
    notes = ["README", "readme.txt", "README.org", "desktop.ini", "Thumbs.db", "run.log", ".hidden"]
    for number, name in enumerate(data):
        written(tmp_path / name, numbered_records(number, 1))
    for name in notes:
        written(tmp_path / name, "Some words.")
    assert sorted(numbers_in(BatchLoader(tmp_path, 4))) == list(range(len(data)))
    [listed] = run("info", tmp_path).stderr.splitlines()
    assert listed.endswith(": " + ", ".join(str(tmp_path / name) for name in sorted(notes)))


def test_a_file_is_read_once_by_whatever_paths_it_is_reached(tmp_path):
    (folder := tmp_path / "g").mkdir()
    file = written(folder / "a.bf", numbered_records(0, 5))
    written(folder / "copy.bf", numbered_records(0, 1))
    (folder / "soft.bf").symlink_to(file)
    os.link(file, folder / "hard.bf")
    (tmp_path / "alias").symlink_to(folder)
    entries = [folder, file, file, folder / ".." / "g" / "a.bf", tmp_path / "alias" / "*.bf"]
    assert numbers_in(BatchLoader(entries, 4, shuffle=False)) == [0, 1, 2, 3, 4, 0]
    assert f"read once: {file}, {folder / 'hard.bf'}" in run("info", folder, file).stderr


@pytest.mark.parametrize("more", [0, 100])
def test_a_copy_beside_its_original_gets_a_warning(more, tmp_path):
    written(tmp_path / "a.bf", numbered_records(0, 3000))
    written(tmp_path / "b.bf", numbered_records(1, 3000))
    written(tmp_path / "c.zst", zstd.compress(numbered_records(0, 3000 + more)))
    with pytest.warns(StokerWarning, match=r"c\.zst starts with the same data as \S*a\.bf\. All"):
        BatchLoader(tmp_path, 4)


def tar_of(members):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return content.getvalue()


WRITERS = ENCODERS | {
    "pgn": lambda games: "".join(map(cutechess_game, games)).strip().encode(),
    "csv": lambda games: b"fen|score|result\n" + ENCODERS["text"](games).strip(),
}


@pytest.mark.parametrize("name", ["pgn", "csv", "viri", "binpack", "bullet"])
@pytest.mark.parametrize(
    ("inner", "outer"), [(bz2.compress, bytes), (bytes, gzip.compress), (bytes, bz2.compress)]
)
def test_a_tar_reads_as_its_files_in_turn(name, inner, outer, small_blocks, tmp_path):
    games, write = random_games()[7:19], WRITERS[name]
    members = {f"./7/{at}": inner(write(games[at : at + 4])) for at in (0, 4, 8)}
    members |= {"README.md": b"Notes" * 30_000, "7/._0": b"\0\5\26\7", "empty": inner(b"")}
    path = written(tmp_path / "tar", outer(tar_of(members)))
    expected = epoch(written(tmp_path / "plain", write(games)), shuffle=False)
    assert epoch(path, shuffle=False) == expected


def test_what_is_passed_over_in_a_tar_is_listed(tmp_path):
    (folder := tmp_path / "g").mkdir()
    written(folder / "a.bf", numbered_records(0, 5))
    written(folder / "run.log", "Some words.")
    (folder / "z.bf").symlink_to("../elsewhere.bf")
    with tarfile.open(path := tmp_path / "g.tar", "w") as archive:
        archive.add(folder, "g")
    [listed] = run("info", path).stderr.splitlines()
    assert listed.endswith(f": {path / 'g/run.log'}, {path / 'g/z.bf'}")


def test_a_fault_in_a_tar_is_located_in_its_file(tmp_path):
    good = f"fen,score\n{FEN},1\n{FEN},2\n"
    members = {"a.csv": good.encode(), "b.csv": f"{good}{FEN},high\n".encode()}
    with pytest.raises(DataError, match=rf"tar/b.csv, line 4 \(byte {len(good)} "):
        epoch(written(tmp_path / "tar", tar_of(members)))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda tar: tar[:2048], "no end mark"),  # just where the second file starts
        (lambda tar: tar[:2100], "no end mark"),
        (lambda tar: tar[:2048] + b"?" + tar[2049:], "no end mark"),
        (lambda tar: tar[:3000], "the tar archive is cut"),
        (lambda _: tar_of({"a": numbered_records(0, 9), "b": f"{FEN},1".encode()}), "b differs"),
        (lambda _: tar_of({"a": bz2.compress(numbered_records(0, 9))[:-9]}), "cut or damaged"),
        (lambda tar: tar[:2048] + tar, "found a twice"),
    ],
)
def test_a_damaged_or_mixed_tar_is_refused(damage, message, tmp_path):
    whole = tar_of({"a": numbered_records(0, 48), "b": numbered_records(48, 48)})
    with pytest.raises(DataError, match=message):
        BatchLoader(written(tmp_path / "tar", damage(whole)), 8, skip_bad=True)


def test_a_compressed_file_that_cannot_be_mixed_gets_a_warning(tmp_path):
    path = written(tmp_path / "data", zstd.compress(numbered_records(0, 40_000)))
    with pytest.warns(StokerWarning, match="a batch holds only one stretch of it"):
        BatchLoader(path, 8, shuffle_buffer=20_000)
    BatchLoader(path, 8, shuffle_buffer=20_000, shuffle=False)
    assert max(numbers_in([BatchLoader(path, 99).next_batch()[1]])) > 30_000


@pytest.mark.parametrize("line", [FEN, f'{FEN[:-4]} bm e4; id "7";', f"{FEN} ;D1 6 ;D2 29"])
def test_a_book_of_openings_is_not_corrupt(line, tmp_path):
    [facts] = info(written(tmp_path / "book.epd", f"{line}\n" * 100 + "4k3/8 w\n"))
    assert (facts["positions"], facts["without_score"], facts["corrupt"]) == (100, 100, 1)
