"""Runs on file systems that lack flock, or can't sync a folder."""

import errno
import os
import signal
import socket
import stat
import sys
from unittest.mock import Mock, patch

import pytest

from stoker.errors import SetupError
from stoker.run import folder, lock
from stoker.writing import write_atomically
from tests.run import toy
from tests.run.processes import needs_fork, run_ranks
from tests.run.scripts import Script, opened, train

pytestmark = needs_fork


def without_flock(code=errno.ENOSYS):
    return patch("fcntl.flock", side_effect=OSError(code, os.strerror(code)))


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_run_resumes_without_flock(tmp_path, code):
    with without_flock(code):
        train(tmp_path, steps=2)
        assert train(tmp_path, steps=4).run.step == 4
    assert not (tmp_path / ".lease").exists()


def test_a_lease_keeps_a_second_run_out(tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "_LOCK_SECONDS", 0)
    monkeypatch.setattr(lock, "_LEASE_SECONDS", 3.0)
    with without_flock(), opened(tmp_path), pytest.raises(SetupError, match="in use by a live"):
        opened(tmp_path)


def start_on_a_node(path, name, after):
    folder._LOCK_SECONDS, lock._LEASE_SECONDS = 0, 0.5
    with without_flock(), patch.object(socket, "gethostname", return_value=name):
        train(path, after, steps=5)


def die_in_step_5(script):
    if script.run.step == 4:
        os.kill(os.getpid(), signal.SIGKILL)


def test_a_job_on_another_node_takes_over_the_lease_of_a_killed_one(tmp_path):
    assert run_ranks(start_on_a_node, tmp_path, "a", die_in_step_5).codes == [-signal.SIGKILL]
    (output,) = run_ranks(start_on_a_node, tmp_path, "b", sys.getsizeof).check().outputs
    assert "Waiting up to" in output
    assert toy.checkpoints(tmp_path)[-1] == "step-00000005"


def test_a_run_that_has_lost_its_lease_saves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(lock.SoftFileLease, "compromise", Mock(reason="owner-changed"))
    with (
        without_flock(),
        pytest.raises(SetupError, match="lost its lease"),
        opened(tmp_path) as run,
    ):
        Script(run).loop(steps=1)
    assert not list(tmp_path.glob("checkpoints/step-*"))


def failing_fsync(code, is_kind):
    def fsync(descriptor):
        if is_kind(os.fstat(descriptor).st_mode):
            raise OSError(code, os.strerror(code))

    return patch("os.fsync", fsync)


def test_a_run_resumes_where_folders_cannot_be_synced(tmp_path):
    with failing_fsync(errno.EINVAL, stat.S_ISDIR):
        train(tmp_path, steps=2)
        assert len(train(tmp_path, steps=3).seen) == 5  # only the epoch's last step


@pytest.mark.parametrize(
    ("code", "kind"), [(errno.EIO, stat.S_ISDIR), (errno.EINVAL, stat.S_ISREG)]
)
def test_any_other_failure_to_sync_is_an_error(tmp_path, code, kind):
    with failing_fsync(code, kind), pytest.raises(SetupError, match="Could not write"):
        write_atomically(tmp_path / "file", "text")
