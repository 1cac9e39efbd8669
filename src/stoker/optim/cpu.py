"""The step on a CPU: one pass of the C library over all tensors, shared among threads."""

from collections.abc import Sequence

import torch

from stoker import native
from stoker.optim.step import Update, pack

_LEAST_BLOCKS_PER_THREAD = 512  # fewer take less time than waking a thread does


def step(updates: Sequence[Update]) -> None:
    library = native.load()
    records, blocks = pack(updates)
    table = library.ffi.from_buffer("StokerAdamwUpdate[]", records)
    threads = max(1, min(torch.get_num_threads(), blocks // _LEAST_BLOCKS_PER_THREAD))

    def step_share(thread: int) -> None:
        begin, end = blocks * thread // threads, blocks * (thread + 1) // threads
        library.c.stoker_adamw_step(table, len(table), begin, end)

    native.run_in_threads(step_share, threads)
