"""Run a function on real processes that share a gloo group on this machine."""

import multiprocessing
import os
import pickle
import sys
import tempfile
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist


def on_ranks(world_size, function, *arguments, preload=()):
    """Each rank's result. The ranks are forked from one clean process, where that is possible."""
    method = "forkserver" if sys.platform == "linux" else "spawn"
    multiprocessing.set_forkserver_preload([__name__, *preload])
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(
            _rank, (world_size, Path(folder), function, arguments), world_size, start_method=method
        )
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(world_size)]


def _rank(rank, world_size, folder, function, arguments):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1")
    os.environ.update(WORLD_SIZE=str(world_size), LOCAL_WORLD_SIZE=str(world_size))
    if sys.platform == "linux":
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        multiprocessing.set_start_method("fork", force=True)  # for DataLoader workers
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", (folder / "store").as_uri(), timedelta(minutes=2), world_size, rank
    )
    (folder / str(rank)).write_bytes(pickle.dumps(function(rank, world_size, *arguments)))
    dist.barrier()
    dist.destroy_process_group()
