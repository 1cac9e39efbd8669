"""Check stoker's kernels, the process group, shared memory and disk space."""

import os
import shutil
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path

from stoker.doctor.findings import Finding
from stoker.doctor.interpreter import ProbeResult
from stoker.messages import REINSTALL_COMMAND, compiler_advice
from stoker.terminal import format_bytes

_REINSTALL = f"{REINSTALL_COMMAND} (in stoker's folder)"
_SHARED_MEMORY = Path("/dev/shm")
_MIN_SHARED_MEMORY = 500e6  # DataLoader workers pass batches through it; Docker gives 64 MB
_DISK_WARN_BELOW, _DISK_FAIL_BELOW = 2e9, 50e6  # free bytes


def check_library(native: ProbeResult, system: str) -> Finding:
    if native.error is None:
        builds = ", ".join(native.facts["supported"])
        return Finding("C library", "ok", f"{native.facts['isa']} build (can run {builds})")
    if "installed without its C library" in native.error:
        detail = (
            "not built, as the install found no usable gcc or clang\n"
            "Run, shard and the weights work, and the kernels use plain PyTorch, which is slower\n"
            "chess data can't be read, so `stoker nnue` and its recipe don't work"
        )
        fix = f"{compiler_advice(system)}\nthen, in stoker's folder: {REINSTALL_COMMAND}"
        return Finding("C library", "warn", detail, "library-missing", fix)
    if "STOKER_ISA" in native.error:
        return Finding("C library", "fail", native.error, "isa-unsupported", "unset STOKER_ISA")
    return Finding("C library", "fail", native.error, "library-broken", _REINSTALL)


def check_kernels(kernels: ProbeResult) -> Iterator[Finding]:
    for line, problem in kernels.facts.get("paths", []):
        if problem:
            fix = (
                "for more speed, install the Triton that this torch requires, a C compiler, "
                "and Python's headers (python3-dev)"
            )
            yield Finding("kernels", "warn", line, "triton-unused", fix)
        else:
            yield Finding("kernels", "ok", f"{line}; self-test passed")
    if kernels.error:
        device = kernels.facts.get("device", "cpu")
        detail = f"{device}: self-test failed: {kernels.error}"
        yield Finding("kernels", "fail", detail, "self-test", _REINSTALL)


def free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return int(listener.getsockname()[1])


def check_rendezvous(ranks: list[ProbeResult]) -> Finding:
    # A rank that timed out was only waiting for the one that failed.
    errors = sorted((rank.error for rank in ranks if rank.error), key=_is_timeout)
    if not errors:
        nccl = ", and NCCL is built in" if ranks[0].facts["nccl"] else ""
        return Finding("rendezvous", "ok", f"two processes connected on 127.0.0.1 over gloo{nccl}")
    if "GLOO_SOCKET_IFNAME" in os.environ:
        fix = "unset GLOO_SOCKET_IFNAME, or set it to one of this machine's interfaces"
    else:
        fix = "let Python through the firewall on 127.0.0.1; one process works without this"
    detail = f"two processes could not connect on 127.0.0.1: {errors[0]}"
    return Finding("rendezvous", "fail", detail, "rendezvous", fix)


def _is_timeout(error: str) -> bool:
    return any(words in error.lower() for words in ("no answer", "timed out", "timeout"))


def check_free_space() -> Iterator[Finding]:
    if _SHARED_MEMORY.is_dir():
        free = shutil.disk_usage(_SHARED_MEMORY).free
        detail = f"{format_bytes(free)} free in {_SHARED_MEMORY}"
        if free < _MIN_SHARED_MEMORY:
            detail += "\nDataLoader workers die of a bus error when it fills"
            fix = "start the container with --shm-size=8g, or use num_workers=0"
            yield Finding("shared memory", "warn", detail, "shared-memory-low", fix)
        else:
            yield Finding("shared memory", "ok", detail)
    # The working folder comes last, so it stands for both if they are on one disk.
    folders = {path.stat().st_dev: path for path in (Path(tempfile.gettempdir()), Path.cwd())}
    yield from map(_check_disk, folders.values())


def _check_disk(folder: Path) -> Finding:
    free = shutil.disk_usage(folder).free
    detail = f"{format_bytes(free)} free in {folder}"
    if free >= _DISK_WARN_BELOW:
        return Finding("disk", "ok", detail)
    fix = "free some space, or point run.dir and TMPDIR at another disk"
    return Finding("disk", "fail" if free < _DISK_FAIL_BELOW else "warn", detail, "disk-low", fix)
