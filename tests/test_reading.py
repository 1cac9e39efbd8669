import bz2
import gzip

import pytest

from stoker import StokerError, limits
from stoker.reading import read_lines, zstd

TEXT = "première\n\nlast"
SAVED = {
    "plain": TEXT.encode(),
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
    "bom": TEXT.encode("utf-8-sig"),
    "joined": "première\n\n\ufefflast\n".encode(),
    "utf-16": TEXT.encode("utf-16"),
    "windows": TEXT.encode("cp1252"),
    "joined encodings": "première\n\n".encode("cp1252") + "last".encode("utf-8-sig"),
    "gzip": gzip.compress(TEXT.encode()),
    "zstd": zstd.compress(TEXT.encode("utf-16")),
    "pbzip2": b"".join(bz2.compress(part.encode()) for part in (TEXT[:1], "", TEXT[1:])),
    "pzstd": b"\x50\x2a\x4d\x18\x04\0\0\0size" + zstd.compress(TEXT.encode()),
    # A frame with a window of 2 GiB, and one block of 15 bytes stored as they are.
    "zstd --long": b"\x28\xb5\x2f\xfd\x00\xa8\x79\0\0" + TEXT.encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_text_reads_the_same_however_it_was_saved(tmp_path, form):
    (tmp_path / "file").write_bytes(SAVED[form])
    assert list(read_lines(tmp_path / "file")) == [(1, "première"), (2, ""), (3, "last")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (SAVED["gzip"][:-9], "cut or damaged"),
        (SAVED["zstd"][:-3], "cut or damaged"),
        (b"text\n\0\1", "line 2: expected text"),
        (gzip.compress(b"x" * (limits.LINE_BYTES + 1)), "line 1: longer than the limit"),
    ],
    ids=["gzip", "zstd", "binary", "long"],
)
def test_what_is_not_text_is_refused_with_its_place(tmp_path, content, message):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(StokerError, match=f"file.*{message}"):
        list(read_lines(tmp_path / "file"))


@pytest.mark.parametrize("compress", [bz2.compress, gzip.compress, zstd.compress])
@pytest.mark.parametrize("damage", [lambda b: b"?" + b[1:], lambda b: b[:5], lambda b: b[:-9]])
def test_a_damaged_later_stream_is_not_taken_for_the_end(tmp_path, compress, damage):
    stream = compress(TEXT.encode())
    (tmp_path / "file").write_bytes(stream + damage(stream))
    with pytest.raises(StokerError, match="cut or damaged"):
        list(read_lines(tmp_path / "file"))


@pytest.mark.parametrize("name", ["missing", "."])
def test_what_is_not_a_file_is_refused(tmp_path, name):
    with pytest.raises(StokerError, match="Could not read"):
        list(read_lines(tmp_path / name))
