"""The lock that admits one live run to a folder, also on a file system without `flock`."""

import errno
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLease, Timeout

from stoker.errors import SetupError
from stoker.terminal import say

_LEASE_SECONDS = 90.0  # longer than the minute for which NFS may cache a file's attributes
_RENEWALS_PER_LEASE = 9
# Lustre without `-o flock`, NFS without lockd, and some FUSE mounts.
_NO_FLOCK = {errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP}


def acquire(lock_file: Path, lease_file: Path, timeout: float) -> BaseFileLock:
    """Take `flock`, which the system releases however the process ends, or else a lease.

    A lease is a file that a thread keeps touching. After a kill it stays behind, and a job on
    another machine takes it over once it has seen it untouched for long enough.
    """
    try:
        lock = FileLock(lock_file, thread_local=False, fallback_to_soft=False)
        lock.acquire(timeout=timeout)
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
        return _acquire_lease(lease_file, timeout)
    return lock


def require_held(lock: BaseFileLock, folder: Path) -> None:
    """A process that was suspended for longer than its lease may have lost it."""
    if isinstance(lock, SoftFileLease) and lock.compromise:
        raise SetupError(
            f"This run has lost its lease on {folder} ({lock.compromise.reason}), so another may "
            "be writing there. This step was not saved. If no other run is live, start again."
        )


def _acquire_lease(path: Path, timeout: float) -> SoftFileLease:
    renewal = _LEASE_SECONDS / _RENEWALS_PER_LEASE
    lease = SoftFileLease(
        path, lease_duration=_LEASE_SECONDS, heartbeat_interval=renewal, thread_local=False
    )
    try:
        lease.acquire(timeout=timeout)
    except Timeout:
        seconds = _LEASE_SECONDS + renewal
        say(f"Waiting up to {seconds:.0f} s to see whether a live run is renewing {path}.")
        lease.acquire(timeout=seconds, poll_interval=renewal / 10)
    return lease
