"""Probes, which run in the environment under examination: `python probes.py FILE NAME ...`.

That environment may have no stoker and a Python as old as 3.8, so each probe does its own imports.
It yields facts as it learns them, and they are written to FILE at once, ahead of any crash.
"""

from __future__ import annotations

import base64
import csv
import hashlib
import json
import os
import platform
import site
import socket
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import asdict
from datetime import timedelta
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any


def python() -> Iterator[dict[str, object]]:
    yield {
        "version": list(sys.version_info[:3]),
        "system": platform.system(),
        "machine": platform.machine(),
        "bits": 64 if sys.maxsize > 2**32 else 32,
        "site": sysconfig.get_paths()["purelib"],
        "user_site": site.getusersitepackages() if site.ENABLE_USER_SITE else None,
    }
    names = ("bitsandbytes", "numpy", "packaging", "pip", "stoker", "torch")
    yield {"modules": [name for name in names if find_spec(name)]}


def driver() -> Iterator[dict[str, object]]:
    from stoker.run.nvml import all_cards, driver_cuda_version

    yield {"cuda": driver_cuda_version()}
    yield {"cards": [card and asdict(card) for card in all_cards()]}


def torch_build() -> Iterator[dict[str, object]]:
    import torch

    yield {"version": str(torch.__version__), "cuda": torch.version.cuda}
    yield {"hip": torch.version.hip}
    devices = _devices()
    yield {"gpus": len(devices) - 1}
    for device in devices:
        yield {"device": device}
        ones = torch.ones(8, 8, device=device)
        if (ones @ ones).sum().item() != 512:
            raise ArithmeticError("a matrix product came out wrong")


def native() -> Iterator[dict[str, object]]:
    from stoker.native import load, supported_isas

    yield {"isa": load().isa, "supported": supported_isas()}


def kernels(cpu_path: str = "C") -> Iterator[dict[str, object]]:
    """Run stoker's optimizer and sparse layer on each device, and compare with torch's own."""
    import torch

    from stoker.native import gpu
    from stoker.optim import AdamW8bit

    paths: list[tuple[str, str | None]] = []  # each kernel in use, and why it isn't Triton's, if so
    for device in _devices():
        yield {"device": device}
        start, gradient = torch.randn(2, 100_003, generator=torch.Generator().manual_seed(0))
        ours, theirs = (start.to(device, copy=True).requires_grad_() for _ in range(2))
        for optimizer in (AdamW8bit([ours], lr=0.01), torch.optim.AdamW([theirs], lr=0.01)):
            for scale in (1.0, 0.5, 1.0):
                ours.grad, theirs.grad = (gradient.to(device) * scale for _ in range(2))
                optimizer.step()
        error = ((ours - theirs).norm() / (theirs - start.to(device)).norm()).item()
        if not error < 0.05:  # well above what 8-bit rounding explains
            raise ArithmeticError(f"three steps are {error:.0%} off those of torch's AdamW")
        _try_sparse_layer(device)
        choices = [choice for choice in gpu.choices() if str(choice.device) == device]
        if device == "cpu":
            paths.append((f"SparseLinear and AdamW8bit on cpu: {cpu_path}", None))
        paths += [(str(choice), choice.problem) for choice in choices]
        yield {"paths": paths}


def _try_sparse_layer(device: str) -> None:
    import torch

    import stoker  # as a user would: the doctor itself knows no recipe

    layer = stoker.nnue.SparseLinear(64, 48).to(device)
    indices = torch.arange(60, device=device).view(12, 5)
    if not torch.allclose(layer(indices), layer.weight[indices].sum(dim=1), atol=1e-5):
        raise ArithmeticError("SparseLinear's sums are not those of its weights")


def rendezvous(rank: str, port: str, seconds: str) -> Iterator[dict[str, object]]:
    import torch

    dist: Any = import_module("torch.distributed")

    for _, name in socket.if_nameindex():
        if name in ("lo", "lo0"):  # or gloo would listen on the address of the host's name
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
    timeout, known = timedelta(seconds=float(seconds)), dist.TCPStore.__init__.__doc__ or ""
    options: dict[str, Any] = {}  # only those that this torch accepts
    if sys.platform == "win32" and "use_libuv" in known:
        options["use_libuv"] = False  # which torch's Windows builds lack
    elif sys.platform != "win32" and rank == "0" and "master_listen_fd" in known:
        # By default, the store listens on every interface.
        options["master_listen_fd"] = socket.create_server(("127.0.0.1", int(port))).detach()
    store = dist.TCPStore("127.0.0.1", int(port), 2, rank == "0", timeout, **options)
    dist.init_process_group("gloo", store=store, timeout=timeout, world_size=2, rank=int(rank))
    total = torch.tensor(int(rank) + 1)
    dist.all_reduce(total)
    if total.item() != 3:
        raise ArithmeticError(f"1 + 2 came out as {total.item()}")
    yield {"nccl": dist.is_nccl_available()}
    dist.destroy_process_group()


def bnb_files() -> Iterator[dict[str, object]]:
    """Inspect the files of bitsandbytes without importing it."""
    spec = find_spec("bitsandbytes")
    folder = Path(spec.origin).parent if spec and spec.origin else None
    libraries = sorted(folder.glob("libbitsandbytes*")) if folder else []
    yield {"folder": folder and str(folder), "libraries": [path.name for path in libraries]}
    # A checkout's own egg-info has no RECORD, and would hide the installed one.
    found = metadata.distributions(name="bitsandbytes")
    installed = next((each for each in found if each.read_text("RECORD")), None)
    if installed is None:
        return
    root = Path(str(installed.locate_file("")))
    rows = csv.reader((installed.read_text("RECORD") or "").splitlines())
    recorded = {row[0]: row[1] for row in rows if len(row) > 1 and row[1]}
    own = [name for name in recorded if name.startswith("bitsandbytes/") and ".pyc" not in name]
    added = {f"bitsandbytes/{path.name}" for path in libraries} - set(own)
    changed = [name for name in own if not _is_as_recorded(root / name, recorded[name])]
    yield {
        "version": installed.version,
        "site": str(root),
        "is_editable": not own,
        "changed": sorted([*changed, *added]) if own else [],
    }


def bnb_step() -> Iterator[dict[str, object]]:
    """Take an optimizer step, because newer releases defer import errors until first use."""
    import torch

    device = _devices()[:2][-1]  # the first GPU, or else the CPU
    yield {"torch": str(torch.__version__), "cuda": torch.version.cuda, "device": device}
    sys.modules["kernels"] = None  # type: ignore[assignment]  # or the import fetches a kernel
    optim = import_module("bitsandbytes.optim")
    yield {"imported": True}
    weights = torch.zeros(8192, device=device, requires_grad=True)  # large enough for 8-bit state
    weights.grad = torch.ones_like(weights)
    optim.AdamW8bit([weights], lr=0.1).step()
    if not ((weights + 0.1).abs() < 0.02).all().item():
        raise ArithmeticError(f"a step to -0.1 went to {weights.mean().item():.3g}")


def _devices() -> list[str]:
    import torch

    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return ["cpu", *(f"cuda:{index}" for index in range(gpus))]


def _is_as_recorded(path: Path, record: str) -> bool:
    algorithm, _, expected = record.partition("=")
    digest = hashlib.new(algorithm)
    try:
        with path.open("rb") as file:
            for block in iter(lambda: file.read(1 << 20), b""):
                digest.update(block)
    except OSError:
        return False
    in_base64 = base64.urlsafe_b64encode(digest.digest()).decode().rstrip("=")
    return expected in (in_base64, digest.hexdigest())


def _main(answers: str, name: str, *arguments: str) -> None:
    here = Path(__file__).resolve().parent
    sys.path[:] = [folder for folder in sys.path if Path(folder).resolve() != here]
    with Path(answers).open("w", buffering=1, encoding="utf-8") as file:
        try:
            for facts in globals()[name](*arguments):
                print(json.dumps(facts), file=file)
            summary = None
        except Exception as error:
            print(f"{type(error).__name__}: {error}", file=sys.stderr)
            summary = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
        print(json.dumps({"error": summary}), file=file)


if __name__ == "__main__":
    _main(*sys.argv[1:])
