"""What a step of `stoker train` asks of a GPU's host, counted without a card.

    python -m benchmarks.gpu.host

Triton compiles for an H100 and launches nothing. Launches are counted on the meta device: each
Triton kernel, each copy, and each torch operation that writes memory. A real sort is several, and a
matrix product may be two.

Times are taken with tensors on the CPU, as the meta device works in Python. So they include copying
the samples, and leave out Triton's launcher, the driver and pinned memory. A step takes longer than
the training thread's CPU time if it waits for the loader. Nets with further layers are not timed,
since the CPU would compute their matrix products.
"""

import argparse
import io
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, suppress
from itertools import pairwise
from typing import Any
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.gpu.stub_driver import StubDriver
from benchmarks.nnue.command import MODERN
from stoker.cli import main as stoker
from stoker.nnue.train.stages import Schedule
from stoker.terminal import format_table

MAX_LAUNCHES, MAX_MILLISECONDS = 12, 0.5  # for the plain net
KINGS = [0, 1, 2, 3, 4, 4, 5, 5, *[6] * 4, *[7] * 4, *[8] * 8, *[9] * 8]
NETS = {
    "(768 -> 256)x2 -> 1": [],
    "with king and output buckets": [
        "model.mirror=true",
        f"model.king_buckets={KINGS}",
        "model.output_buckets=8",
    ],
}
UNTIMED_NETS = {"and pairwise, with layers of 16 and 32": list(MODERN)}
_WARM_UP = 4  # steps, in which kernels compile and the run makes its checks
_ROUNDS, _ROUND = 9, 100  # steps, all before the first checkpoint
_ALLOCATIONS = ("empty", "new_empty", "_unsafe_view")


class Enough(BaseException):
    """Ends a run before it saves, since its tensors hold no results."""


class CountOperations(TorchDispatchMode):
    def __init__(self, launches: list[str]) -> None:
        super().__init__()
        self._launches = launches

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if operation is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            self._launches.append("wait")
            return 0
        result = operation(*args, **kwargs or {})
        on_device = any(getattr(each, "is_meta", False) for each in tree_leaves((args, result)))
        if on_device and not (operation.is_view or operation.__name__.startswith(_ALLOCATIONS)):
            self._launches.append(operation.__name__)
        return result


@contextmanager
def _without_a_card(device: str, *, fused: bool) -> Iterator[None]:
    """The self-checks can't pass where no kernel runs."""
    with ExitStack() as stack:
        for name, replacement in {
            "stoker.run.run.take_device": lambda *_: torch.device(device),
            "stoker.native.gpu.Kernel.runs_on": lambda *_: True,
            "stoker.nnue.train.recipe.takes_gpu_step": lambda *_: fused,
            "stoker.run.checkpoint.checkpointer.Checkpointer.try_save": lambda *_: None,
        }.items():
            stack.enter_context(patch(name, replacement))
        if device == "meta":  # where torch has no fused AdamW
            stack.enter_context(patch("torch.optim.adam._device_dtype_check_for_fused"))
        else:  # or the host would do the card's work of adding the factoriser
            stack.enter_context(patch("torch.add", lambda *_, out: out))
        yield


def _at_each_step(settings: list[str], steps: int, read: Callable[[], Any]) -> list[Any]:
    """What `read` gives at the start of each step after the first few."""
    readings, learning_rate = [], Schedule.learning_rate

    def reading(schedule: Schedule, step: int) -> float:
        readings.append(read())
        if step == _WARM_UP + steps:
            raise Enough
        return learning_rate(schedule, step)

    with tempfile.TemporaryDirectory() as folder, patch.object(Schedule, "learning_rate", reading):
        fixed = [f"run.dir={folder}/run", "model.hidden=256", "model.arithmetic=float32"]
        fixed += ["data.batch_size=16384", "data.validation=0", "train.steps=100000"]
        with suppress(Enough), redirect_stderr(io.StringIO()):
            stoker(["train", "nnue-demo", *fixed, *settings], standalone_mode=False)
    return readings[_WARM_UP:]


def launches_of_a_step(driver: StubDriver, settings: list[str], *, fused: bool) -> list[str]:
    launches = driver.launches
    with _without_a_card("meta", fused=fused), CountOperations(launches):
        first, last = _at_each_step(settings, 1, launches.__len__)
    return launches[first:last]


def milliseconds_of_a_step(settings: list[str]) -> list[float]:
    """The training thread's CPU time, the other threads', and the time that has passed.

    Each is the median of the rounds' means.
    """

    def read_clocks() -> tuple[float, float, float]:
        return time.thread_time(), time.process_time() - time.thread_time(), time.perf_counter()

    # The loader takes a thread of its own, as for a GPU, while torch's copies stay on this one.
    with _without_a_card("cpu", fused=True), patch("torch.get_num_threads", lambda: 2):
        clocks = _at_each_step([*settings, "run.threads=1"], _ROUNDS * _ROUND, read_clocks)
    return [
        statistics.median(end - start for start, end in pairwise(clock[::_ROUND])) * 1e3 / _ROUND
        for clock in zip(*clocks, strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu.host", description=__doc__)
    parser.add_argument("--list", action="store_true", help="name the fused step's launches")
    options = parser.parse_args()
    table = [["", "launches", "unfused", "ms, training thread", "ms, loader", "ms, elapsed"]]
    (plain, *_), is_met, driver = NETS, True, StubDriver("sm_90")
    for name, settings in (NETS | UNTIMED_NETS).items():
        fused, unfused = (launches_of_a_step(driver, settings, fused=f) for f in (True, False))
        times = milliseconds_of_a_step(settings) if name in NETS else []
        shown = [f"{each:.2f}" for each in times] or [""] * 3
        table.append([name, str(len(fused)), str(len(unfused)), *shown])
        is_met &= name != plain or (len(fused) <= MAX_LAUNCHES and times[0] <= MAX_MILLISECONDS)
        if options.list:
            print(f"{name}: {', '.join(fused)}", flush=True)
    table.append(["goal for the first", str(MAX_LAUNCHES), "", f"{MAX_MILLISECONDS:.2f}", "", ""])
    print(format_table(table))
    sys.exit(0 if is_met else 1)


if __name__ == "__main__":
    main()
