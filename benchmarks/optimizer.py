"""AdamW8bit's time and memory, against torch's fused AdamW and bitsandbytes."""

import argparse
import os
import sys
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from itertools import accumulate
from types import ModuleType

import torch
from torch.optim import Optimizer

from benchmarks.timing import median_seconds
from stoker import AdamW8bit, native
from stoker.terminal import format_bytes, format_table

Shapes = list[tuple[int, int]]

FUSED, BITSANDBYTES = "torch fused", "bitsandbytes"
TIME_GOALS = {"stoker avx512": 1.1, "stoker avx2": 1.9}  # times fused
SPEEDUP_GOAL = 20  # over bitsandbytes
STATE_GOAL = 2.05  # bytes a parameter


def import_bitsandbytes() -> ModuleType:
    """Where it finds the `kernels` package, importing bitsandbytes asks the Hub for a kernel."""
    hidden = "kernels" not in sys.modules
    sys.modules.setdefault("kernels", None)
    try:
        return import_module("bitsandbytes")
    finally:
        if hidden:
            del sys.modules["kernels"]


def temporary_bytes(step: Callable[[], object]) -> int:
    """The most memory that torch holds during a call, beyond what it held before."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    return max(
        accumulate((each.nbytes() for each in events if each.name() == "[memory]"), initial=0)
    )


def state_bytes(optimizer: Optimizer) -> int:
    values = (value for state in optimizer.state.values() for value in state.values())
    return sum({each.data_ptr(): each.nbytes for each in values if torch.is_tensor(each)}.values())


def contestants(parameters: list[torch.Tensor], device: torch.device) -> dict[str, Optimizer]:
    optimizers = {FUSED: torch.optim.AdamW(parameters, fused=True)}
    for path in reversed(native.supported_isas()) if device.type == "cpu" else [device.type]:
        optimizers[f"stoker {path}"] = AdamW8bit(parameters)
    if find_spec("bitsandbytes"):
        optimizers[BITSANDBYTES] = import_bitsandbytes().optim.AdamW8bit(parameters)
    return optimizers


def stepper(name: str, optimizer: Optimizer, device: torch.device) -> Callable[[], None]:
    isa = name.removeprefix("stoker ")

    def step() -> None:
        if isa in native.supported_isas():
            os.environ["STOKER_ISA"] = isa
        optimizer.step()
        if device.type == "cuda":
            torch.cuda.synchronize(device)

    return step


def layouts(parameters: int) -> dict[str, Shapes]:
    """The same parameters as a few big tensors, and as many small ones."""
    both = [(parameters // 4096, 1024)] * 4, [(128, 128)] * (parameters // 128**2)
    return {f"{len(each):,} tensors of {each[0][0]} x {each[0][1]}": each for each in both}


def make_steps(
    shapes: Shapes, device: torch.device
) -> tuple[dict[str, Optimizer], dict[str, Callable[[], None]]]:
    parameters = [torch.nn.Parameter(torch.randn(shape, device=device)) for shape in shapes]
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    optimizers = contestants(parameters, device)
    return optimizers, {name: stepper(name, each, device) for name, each in optimizers.items()}


def compare(shapes: Shapes, rounds: int) -> str:
    count, cpu = sum(rows * columns for rows, columns in shapes), torch.device("cpu")
    optimizers, steps = make_steps(shapes, cpu)
    seconds = median_seconds(steps, rounds)
    rows = [("", "ns/param", "time/fused", "goal", "speed/bnb", "state B/param", "temporary")]
    for name, optimizer in optimizers.items():
        rows.append(
            (
                name,
                f"{seconds[name] / count * 1e9:.3g}",
                f"{seconds[name] / seconds[FUSED]:.2f}",
                TIME_GOALS.get(name, ""),
                f"{seconds[BITSANDBYTES] / seconds[name]:.1f}" if BITSANDBYTES in seconds else "",
                f"{state_bytes(optimizer) / count:.3f}",
                format_bytes(temporary_bytes(steps[name])),
            )
        )
    return format_table(rows, right=range(1, len(rows[0])))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--parameters", type=int, default=30_000_000)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces each start and stop
    print(f"Threads: {options.threads}. Goal: {SPEEDUP_GOAL}x as fast as bitsandbytes (bnb).")
    print(f"Goal: at most {STATE_GOAL} bytes of state a parameter, and no full-size temporary.")
    for title, shapes in layouts(options.parameters).items():
        print(f"\n{title}\n{compare(shapes, options.rounds)}", flush=True)


if __name__ == "__main__":
    main()
