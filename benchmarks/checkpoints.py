"""What checkpoints cost, for a model of 100M parameters with AdamW. Linux only.

    python -m benchmarks.checkpoints [--millions N] [--only save|resume|sharded|lora]

It exits with 1 if a goal is missed. Each measurement has a new process, and memory is its peak
resident size above what it had after a run with a tiny model. Files go to the temporary folder.
"""

import argparse
import multiprocessing
import os
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

import stoker
from stoker.terminal import format_bytes, format_table

WIDTH, LORA_RANK, ROUNDS = 2000, 16, 5  # a layer has 4M parameters


class Result(NamedTuple):
    what: str
    found: str
    against: str
    ratio: float
    goal: float | None  # the largest ratio allowed


def make_model(layers: int, width: int = WIDTH) -> nn.Module:
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))


def state_bytes(layers: int) -> int:
    """The weights and two moments, in float32."""
    return 3 * 4 * layers * (WIDTH + 1) * WIDTH


def steps(run: stoker.Run, model: nn.Module, count: int, width: int = WIDTH) -> Iterator[str]:
    """Trains, and yields as each step's body begins and ends."""
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-5)
    run.track(model=model, optimizer=optimizer)
    for step in run.steps(run.shard(range(100)), steps=count):
        yield "begin"
        for _ in step:
            run.backward(model(torch.randn(2, width)).square().mean())
        optimizer.step()
        optimizer.zero_grad()
        yield "end"


def memory(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def reset_peak() -> int:
    """Returns the resident size now."""
    Path("/proc/self/clear_refs").write_text("5")
    return memory("VmRSS")


def time_saves(folder: Path, layers: int) -> dict[str, float]:
    """The medians of how long the loop waits between two steps, and of `torch.save`, in turns."""
    times: dict[str, list[float]] = {"blocked": [], "durable": [], "torch": []}
    with stoker.Run(folder, device="cpu", checkpoint_every=1, keep=1) as run:
        model = make_model(layers)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
        run.track(model=model, optimizer=optimizer)
        ended = None
        for step in run.steps(run.shard(range(100)), steps=ROUNDS + 1):
            if ended:
                times["blocked"].append(time.perf_counter() - ended)
                while not (folder / "checkpoints" / f"step-{run.step:08}").exists():
                    time.sleep(0.01)
                times["durable"].append(time.perf_counter() - ended)
                while len(list((folder / "checkpoints").iterdir())) > 1:  # pruning
                    time.sleep(0.01)
                started = time.perf_counter()
                torch.save([model.state_dict(), optimizer.state_dict()], folder / "peer.pt")
                times["torch"].append(time.perf_counter() - started)
                (folder / "peer.pt").unlink()
            for _ in step:
                run.backward(model(torch.randn(2, WIDTH)).square().mean())
            optimizer.step()
            optimizer.zero_grad()
            ended = time.perf_counter()
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def train_once(folder: Path, layers: int) -> None:
    with stoker.Run(folder, device="cpu") as run:
        list(steps(run, make_model(layers), 1))


def peak_of_resume(folder: Path, layers: int) -> int:
    """From before the model is made until the first step begins."""
    with stoker.Run(folder / "warm-up", device="cpu") as run:
        list(steps(run, make_model(1, 8), 1, 8))
    before = reset_peak()
    with stoker.Run(folder, device="cpu") as run:
        next(training := steps(run, make_model(layers), 2))
        assert run.step == 1
        peak = memory("VmHWM") - before
        training.close()  # type: ignore[attr-defined]
    return peak


def sharded_model(layers: int, width: int) -> nn.Module:
    from torch.distributed.fsdp import fully_shard

    with torch.device("meta"):
        model = make_model(layers, width)
    for module in (*model.children(), model):
        fully_shard(module)
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.detach().to_local().normal_(std=width**-0.5)  # type: ignore[attr-defined]
    return model


def peak_of_rank(folder: Path, layers: int, rank: int, count: int) -> int:
    """Over all of a start: making the model, resuming, training and saving in the background."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = (folder / f"store-{count}").as_uri()
    torch.distributed.init_process_group("gloo", store, rank=rank, world_size=2)
    with stoker.Run(folder / f"warm-up-{count}", device="cpu", threads=1) as run:
        list(steps(run, run.wrap(sharded_model(1, 8)), 1, 8))
    before = reset_peak()
    with stoker.Run(folder / "run", device="cpu", threads=1, checkpoint_every=1, keep=1) as run:
        list(steps(run, run.wrap(sharded_model(layers, WIDTH)), count))
    torch.distributed.destroy_process_group()
    return memory("VmHWM") - before


def train_lora(folder: Path, layers: int) -> None:
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=LORA_RANK, target_modules=[str(index) for index in range(layers)])
    with stoker.Run(folder, device="cpu", checkpoint_every=1) as run:
        list(steps(run, get_peft_model(make_model(layers), config), 2))  # type: ignore[arg-type]


def in_new_processes(function: Callable[..., Any], *arguments: tuple[Any, ...]) -> list[Any]:
    with ProcessPoolExecutor(len(arguments), multiprocessing.get_context("spawn")) as pool:
        return [each.result() for each in [pool.submit(function, *own) for own in arguments]]


def save(folder: Path, layers: int) -> Iterator[Result]:
    (seconds,) = in_new_processes(time_saves, (folder, layers))
    peer = f"torch.save, unsynced: {seconds['torch']:.2f} s"
    for what, key, goal in (
        ("the loop waits", "blocked", 0.25),
        ("durable after", "durable", None),
    ):
        yield Result(what, f"{seconds[key]:.2f} s", peer, seconds[key] / seconds["torch"], goal)


def resume(folder: Path, layers: int) -> Iterator[Result]:
    in_new_processes(train_once, (folder, layers))
    (peak,) = in_new_processes(peak_of_resume, (folder, layers))
    yield in_bytes("peak of a resume", peak, "the state", state_bytes(layers), 1.15)


def sharded(folder: Path, layers: int) -> Iterator[Result]:
    for what, count in (("new run", 2), ("resumed", 4)):
        peaks = in_new_processes(peak_of_rank, *((folder, layers, rank, count) for rank in (0, 1)))
        yield in_bytes(f"peak of 2 ranks, {what}", max(peaks), "the state", state_bytes(layers), 1)


def lora(folder: Path, layers: int) -> Iterator[Result]:
    in_new_processes(train_lora, (folder, layers))
    first, second = (
        {path.stat().st_ino: path.stat().st_size for path in checkpoint.iterdir()}
        for checkpoint in sorted((folder / "checkpoints").iterdir())
    )
    added = sum(size for inode, size in second.items() if inode not in first)
    yield in_bytes("LoRA's second checkpoint adds", added, "the first", sum(first.values()), 0.15)


def in_bytes(what: str, found: int, label: str, reference: int, goal: float) -> Result:
    against = f"{label}: {format_bytes(reference)}"
    return Result(what, format_bytes(found), against, found / reference, goal)


def main() -> None:
    parts = {part.__name__: part for part in (save, resume, sharded, lora)}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--millions", type=int, default=100, help="of parameters")
    parser.add_argument("--only", choices=parts, action="append")
    options, results = parser.parse_args(), list[Result]()
    for name in options.only or parts:
        with tempfile.TemporaryDirectory() as folder:
            results += parts[name](Path(folder), max(1, options.millions * 10**6 // WIDTH**2))
    missed = [each for each in results if each.goal and each.ratio > each.goal]
    rows = [
        [*each[:3], f"{each.ratio:.3f}", f"{each.goal or ''}{' MISSED' * (each in missed)}"]
        for each in results
    ]
    print(format_table([["", "stoker", "against", "ratio", "goal"], *rows]))
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
