"""What a closed run leaves to the next one in the same process."""

import gc
import weakref

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset

import stoker
from tests.run.processes import needs_fork, run_ranks


class CollectsGarbage(Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        gc.collect()
        return index


def leave_a_model_as_garbage(folder):
    with stoker.Run(folder) as run:
        cycle = [run.wrap(torch.nn.Linear(1, 1))]
        cycle.append(cycle)
        return weakref.ref(dist.group.WORLD)


def fork_after_a_run(folder):
    gc.disable()
    first_group = leave_a_model_as_garbage(folder / "first")
    with stoker.Run(folder / "second") as run:
        assert len(list(run.shard(DataLoader(CollectsGarbage(), num_workers=1)))) == 1
        gc.collect()
    assert first_group() is None


@needs_fork
def test_a_worker_does_not_free_an_earlier_runs_process_group_and_a_later_run_does(tmp_path):
    run_ranks(fork_after_a_run, tmp_path, world_size=2).check()
