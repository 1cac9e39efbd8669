"""The device and the CPU threads that each process of a run works with."""

import os

import torch
from joblib import cpu_count

from stoker.errors import SetupError
from stoker.run.devices import pick_device
from stoker.run.distributed.launch import Seat, under_torchrun


def take_device(choice: str, seat: Seat) -> torch.device:
    """Resolve a run's `device` setting, and make a GPU the current one."""
    if choice in ("auto", "cuda") and seat.world_size == 1:
        device = pick_device(otherwise="cpu" if choice == "auto" else "fail")
    elif choice == "cuda" or (choice == "auto" and torch.cuda.is_available()):
        device = torch.device("cuda", seat.local_rank)
    else:
        device = torch.device("cpu" if choice == "auto" else choice)
    if device.type == "mps" and not (torch.backends.mps.is_available() and seat.world_size == 1):
        raise SetupError("device: mps needs a Mac with a GPU, and a run of one process.")
    if device.type == "cuda":
        _check_gpus(choice, device, seat)
        torch.cuda.set_device(device)
    return device


def _check_gpus(choice: str, device: torch.device, seat: Seat) -> None:
    if ":" in choice and seat.local_world_size > 1:
        raise SetupError(
            f"device: {choice} would put {seat.local_world_size} processes on one GPU. Use auto, "
            "and choose the GPUs with CUDA_VISIBLE_DEVICES."
        )
    needed, found = max(device.index + 1, seat.local_world_size), torch.cuda.device_count()
    if needed > found:
        raise SetupError(
            f"device: {choice} needs {needed} visible GPU{'s' * (needed > 1)} here, and torch sees "
            f"{found}. Use another device or fewer processes, or see `stoker doctor`."
        )


def thread_count(choice: int | str, seat: Seat) -> int:
    """`auto` keeps torch's own count, unless a machine's processes must share its cores."""
    if isinstance(choice, int):
        return choice
    asked = os.environ.get("OMP_NUM_THREADS")
    if seat.local_world_size == 1 or (asked and not (asked == "1" and under_torchrun())):
        return torch.get_num_threads()
    # torchrun sets OMP_NUM_THREADS=1 where the user didn't, so that value says nothing.
    return max(1, int(cpu_count(only_physical_cores=True)) // seat.local_world_size)
