import os
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

import stoker
from stoker import StokerError
from stoker.errors import ConfigError
from stoker.writing import atomic_path, refuse_overwriting, remove_partials, write_atomically


def test_the_target_changes_only_when_the_block_ends(tmp_path):
    target = tmp_path / "new" / "file"
    write_atomically(target, "old")
    with atomic_path(target) as partial:
        partial.write_text("new")
        assert target.read_text() == "old"
    assert target.read_text() == "new"
    assert list(target.parent.iterdir()) == [target]


def test_an_interrupted_folder_leaves_nothing(tmp_path):
    with pytest.raises(KeyboardInterrupt), atomic_path(tmp_path / "folder") as partial:
        partial.mkdir()
        (partial / "half").write_text("x")
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())


def test_a_failed_sync_keeps_the_old_file_and_names_it(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    target = tmp_path / "file"
    target.write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(StokerError, match=r"file: No space left"):
        write_atomically(target, "new")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("failure", [None, OSError(45, "Operation not supported")])
def test_macos_is_asked_to_flush_the_drive(tmp_path, monkeypatch, failure):
    fcntl = Mock(F_FULLFSYNC=51, **{"fcntl.side_effect": failure})
    monkeypatch.setitem(sys.modules, "fcntl", fcntl)
    monkeypatch.setattr(sys, "platform", "darwin")
    write_atomically(tmp_path / "file", "new")
    assert [call.args[1] for call in fcntl.fcntl.call_args_list] == [51, 51]  # file, then folder
    assert (tmp_path / "file").read_text() == "new"


def test_a_link_is_written_through(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "file")
    write_atomically(tmp_path / "link", b"new")
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "file").read_bytes() == b"new"


def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(StokerError, match="device or a pipe"):
        write_atomically(tmp_path / "pipe", "x")
    assert (tmp_path / "pipe").is_fifo()


def test_only_partial_files_are_cleared_away(tmp_path):
    for name in (".file.1234.partial", "notes.partial", ".hidden"):
        (tmp_path / name).touch()
    remove_partials(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"notes.partial", ".hidden"}


def test_an_input_is_recognised_under_another_name(tmp_path):
    (tmp_path / "input").touch()
    (tmp_path / "alias").hardlink_to(tmp_path / "input")
    refuse_overwriting(tmp_path / "other", [tmp_path / "input"])
    with pytest.raises(StokerError, match="also an input"):
        refuse_overwriting(tmp_path / "alias", [tmp_path / "input"])


@pytest.mark.parametrize("url", ["s3://bucket/run", "gs://bucket/run", "hdfs://name:9000/run"])
@pytest.mark.parametrize("kind", [str, Path])
def test_a_url_is_not_taken_for_a_local_folder(tmp_path, monkeypatch, url, kind):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConfigError, match="found a URL"):
        stoker.Run(kind(url), device="cpu")
    with pytest.raises(ConfigError, match="found a URL"):
        write_atomically(Path(url), "text")
    assert not any(tmp_path.iterdir())
