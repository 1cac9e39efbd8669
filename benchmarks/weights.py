"""Load a sharded checkpoint into an empty model, against safetensors and transformers.

    python -m benchmarks.weights [--layers N]

The checkpoint is a Llama of 2 GB in four shards, in a temporary folder and in the page cache.
"""

import argparse
import gc
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM, logging

from stoker.terminal import format_bytes, format_table
from stoker.weights import empty_weights, load_weights, save_weights

Loader = Callable[[nn.Module, Path, torch.dtype], nn.Module]


def with_stoker(model: nn.Module, folder: Path, dtype: torch.dtype) -> nn.Module:
    load_weights(model, folder, dtype=dtype)
    return model


def with_safetensors(model: nn.Module, folder: Path, dtype: torch.dtype) -> nn.Module:
    state = {}
    for shard in sorted(folder.glob("*.safetensors")):
        state |= {name: tensor.to(dtype) for name, tensor in load_file(shard).items()}
    model.load_state_dict(state, assign=True)
    return model


def with_transformers(model: nn.Module, folder: Path, dtype: torch.dtype) -> nn.Module:
    logging.disable_progress_bar()
    return LlamaForCausalLM.from_pretrained(folder, dtype=dtype)


def empty_model(config: LlamaConfig) -> nn.Module:
    with empty_weights():
        return LlamaForCausalLM(config)


def write_checkpoint(folder: Path, config: LlamaConfig) -> None:
    shapes = {name: tensor.shape for name, tensor in empty_model(config).state_dict().items()}
    tensors = {name: torch.full(shape, 0.5) for name, shape in shapes.items()}
    sizes = [tensor.nbytes for tensor in tensors.values()]
    save_weights(tensors, folder, max_shard_bytes=sum(sizes) // 4 + max(sizes) // 2)
    config.save_pretrained(folder)


def read_every_byte(model: nn.Module) -> None:
    """Mapping a file costs nothing until its pages are touched."""
    for parameter in model.parameters():
        parameter.detach().sum()


def seconds(loader: Loader, folder: Path, dtype: torch.dtype) -> tuple[float, float]:
    """Until the loader returns, and until every weight has been read."""
    model = empty_model(LlamaConfig.from_pretrained(folder))
    gc.collect()
    started = time.perf_counter()
    model = loader(model, folder, dtype)
    returned = time.perf_counter()
    read_every_byte(model)
    return returned - started, time.perf_counter() - started


def time_ratios(folder: Path, dtype: torch.dtype, rounds: int) -> list[tuple[float, float]]:
    """Both medians of `seconds`, as (stoker, safetensors). The first round is a warm-up."""
    turns = [
        (*seconds(with_stoker, folder, dtype), *seconds(with_safetensors, folder, dtype))
        for _ in range(rounds + 1)
    ]
    medians = [statistics.median(column) for column in zip(*turns[1:], strict=True)]
    return list(zip(medians[:2], medians[2:], strict=True))


def resident_bytes(field: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().partition(field)[2].split()[0])


def peak_over_result(loader: Loader, folder: Path) -> float:
    """Peak resident memory above the baseline during a cast to bf16, over the result's size."""
    model = empty_model(LlamaConfig.from_pretrained(folder))
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    baseline = resident_bytes("VmRSS:")
    model = loader(model, folder, torch.bfloat16)
    read_every_byte(model)
    return (resident_bytes("VmHWM:") - baseline) / sum(p.nbytes for p in model.parameters())


def memory_rows(folder: Path) -> list[list[str]]:
    """Each loader gets a new process, in which no freed memory can be used again."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["transformers.models.llama.modeling_llama"])
    rows = [["peak memory of a cast to bf16", "over the result", "goal"]]
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for loader, goal in (
            (with_stoker, "<= 1.15x"),
            (with_safetensors, ""),
            (with_transformers, ""),
        ):
            peak = pool.submit(peak_over_result, loader, folder).result()
            rows.append([loader.__name__.removeprefix("with_"), f"{peak:.2f}x", goal])
    return rows


def time_rows(folder: Path) -> list[list[str]]:
    returned, read = time_ratios(folder, torch.float32, rounds=9)
    _, cast = time_ratios(folder, torch.bfloat16, rounds=3)
    rows = [["time", "stoker", "safetensors", "ratio", "goal"]]
    for title, (ours, theirs), goal in (
        ("load, and read every byte", read, "<= 1.1x"),
        ("load alone", returned, "<= 1.1x"),
        ("cast to bf16, and read every byte", cast, ""),
    ):
        rows.append(
            [title, f"{ours * 1e3:.1f} ms", f"{theirs * 1e3:.1f} ms", f"{ours / theirs:.2f}x", goal]
        )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--layers", type=int, default=26, help="of 67 MB each")
    config = LlamaConfig(
        hidden_size=1024,
        intermediate_size=4096,
        num_hidden_layers=parser.parse_args().layers,
        num_attention_heads=16,
    )
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        write_checkpoint(folder, config)
        sizes = [shard.stat().st_size for shard in folder.glob("*.safetensors")]
        print(f"{format_bytes(sum(sizes))} in {len(sizes)} shards\n")
        print(format_table(time_rows(folder), right=[1, 2, 3]), end="\n\n")
        if sys.platform == "linux":
            print(format_table(memory_rows(folder), right=[1]))


if __name__ == "__main__":
    main()
