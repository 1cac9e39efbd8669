"""The NVIDIA driver, its GPUs, and whether this torch can use them."""

import os
from collections.abc import Iterator
from pathlib import Path

from packaging.version import Version

from stoker.doctor.environment import Environment
from stoker.doctor.findings import Finding, shell_line
from stoker.doctor.interpreter import Facts, ProbeResult
from stoker.terminal import format_bytes

_MIN_TORCH = (2, 11)
# Each build of torch, the oldest CUDA that its driver may have, and the compute capabilities that
# it has code for. The first that suits is advised: cu128 ends with torch 2.11.
_TORCH_BUILDS = [
    ("cu130", (13, 0), (7, 5), (12, 9)),
    ("cu126", (12, 0), (5, 0), (9, 9)),
    ("cu128", (12, 0), (7, 5), (12, 9)),
]
_MIN_DRIVER_CUDA = 12
_TORCH_SITE = "https://pytorch.org/get-started/locally"
_NO_CODE_ERRORS = ("no kernel image", "ARCH_MISMATCH", "invalid device function")
_AMD_DRIVER = Path("/dev/kfd")
_MIN_FREE_FRACTION = 0.1  # of a GPU's memory


def check_gpus(driver: ProbeResult) -> Iterator[Finding]:
    if driver.error:
        fix = "run nvidia-smi; if that fails too, restart the machine or install the driver again"
        yield Finding("gpu", "fail", f"asking the driver {driver.error}", "driver-broken", fix)
    elif not driver.facts["cards"]:
        yield Finding("gpu", "ok", "no NVIDIA driver answers, so there is no CUDA device")
    else:
        yield from (_check_gpu(*numbered) for numbered in enumerate(driver.facts["cards"]))


def _check_gpu(index: int, card: Facts | None) -> Finding:
    check = f"gpu {index}"
    if card is None:
        fix = "run nvidia-smi; a GPU that fell off the bus needs a restart of the machine"
        return Finding(check, "warn", "the driver counts it, but can't reach it", "gpu-lost", fix)
    name, free, total = card["name"] or card["uuid"], card["free_bytes"], card["total_bytes"]
    if free is None:
        return Finding(check, "ok", f"{name}, which doesn't report its memory")
    detail = f"{name}, {format_bytes(free)} free of {format_bytes(total)}"
    if free < _MIN_FREE_FRACTION * total:
        return Finding(check, "warn", detail, "gpu-full", "see in nvidia-smi what is using it")
    return Finding(check, "ok", detail)


def check_torch(environment: Environment, torch: ProbeResult, driver: ProbeResult) -> Finding:
    reinstall = _reinstall_advice(environment, torch, driver)
    if "torch" not in environment.modules:
        return Finding("torch", "fail", "not installed", "torch-missing", reinstall)
    if "gpus" not in torch.facts:
        return Finding("torch", "fail", f"won't start: {torch.error}", "torch-broken", reinstall)
    version, cuda = torch.facts["version"], torch.facts["cuda"]
    detail = f"{version}, " + (f"built for CUDA {cuda}" if cuda else "built without CUDA")
    if hip := torch.facts.get("hip"):
        detail = f"{version}, built for ROCm {hip}"
    if torch.error:
        return _failed_matmul(detail, torch, reinstall)
    if "stoker" in environment.modules and Version(version).release < _MIN_TORCH:
        return Finding("torch", "fail", f"{detail}\nstoker needs 2.11", "torch-old", reinstall)
    if torch.facts["gpus"]:
        return Finding("torch", "ok", f"{detail}; computes on {torch.facts['gpus']} GPU(s)")
    if driver.facts.get("cards"):
        return _unused_gpu(detail, torch, driver, reinstall)
    return Finding("torch", "ok", f"{detail}; computes on the CPU")


def _failed_matmul(detail: str, torch: ProbeResult, reinstall: str) -> Finding:
    detail += f"\na matrix product on {torch.facts['device']}: {torch.error}"
    if "out of memory" in torch.output:
        return Finding("torch", "warn", detail, "gpu-full", "see in nvidia-smi what is using it")
    if any(words in torch.output for words in _NO_CODE_ERRORS):
        fix = f"install a build for this card's generation:\n{reinstall}"
        return Finding("torch", "fail", detail, "torch-lacks-card", fix)
    return Finding("torch", "fail", detail, "torch-broken", reinstall)


def _unused_gpu(detail: str, torch: ProbeResult, driver: ProbeResult, reinstall: str) -> Finding:
    """The machine has a GPU, and torch sees none."""
    cuda, newest = torch.facts["cuda"], driver.facts["cuda"]
    if cuda is None:
        detail += ", so the GPU is idle"
        return Finding("torch", "warn", detail, "torch-cpu-only", reinstall)
    # A driver runs any build of its own major version, even one with a newer minor.
    if newest and Version(cuda).major > newest[0]:
        detail += f"\nthe driver supports CUDA {newest[0]}.{newest[1]} at most"
        fix = reinstall if newest[0] < _MIN_DRIVER_CUDA else f"update the driver, or {reinstall}"
        return Finding("torch", "fail", detail, "driver-old", fix)
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        detail += f"\nCUDA_VISIBLE_DEVICES={listed!r} leaves it no GPU"
        return Finding("torch", "warn", detail, "gpus-hidden", "unset CUDA_VISIBLE_DEVICES")
    reasons = [line for line in torch.output.splitlines() if "CUDA initialization" in line]
    detail += f"\nCUDA won't start{reasons[0].partition('initialization')[2] if reasons else ''}"
    fix = "restart the machine; in a container, start it with --gpus all"
    return Finding("torch", "fail", detail, "cuda-broken", fix)


def _reinstall_advice(environment: Environment, torch: ProbeResult, driver: ProbeResult) -> str:
    """The command for a torch that suits both the driver and the cards, or why there is none."""

    def command(build: str | None = None) -> str:
        index = ["--index-url", f"https://download.pytorch.org/whl/{build}"] if build else []
        arguments = ["--upgrade", "--force-reinstall", "torch", *index]
        return shell_line(*environment.pip("install", *arguments))

    if not driver.facts.get("cuda"):
        if torch.facts.get("hip") or _AMD_DRIVER.exists():
            return (
                f"for an AMD GPU, install the ROCm build that {_TORCH_SITE} names\n"
                f"for the CPU alone: {command('cpu')}"
            )
        return command()
    newest = tuple(driver.facts["cuda"])
    cards = filter(None, driver.facts.get("cards", []))
    capabilities = [tuple(card["capability"]) for card in cards if card["capability"]]
    cards_served = {
        build: sum(lowest <= each <= highest for each in capabilities)
        for build, cuda, lowest, highest in _TORCH_BUILDS
        if cuda <= newest
    }
    if not cards_served:
        return (
            f"update the driver: no torch that stoker takes runs on CUDA {newest[0]}\n"
            f"for the CPU alone: {command('cpu')}"
        )
    best = max(cards_served, key=cards_served.__getitem__)
    if capabilities and not cards_served[best]:
        return (
            f"no build that stoker knows has code for this GPU: see {_TORCH_SITE}\n"
            f"for the CPU alone: {command('cpu')}"
        )
    return command(best)
