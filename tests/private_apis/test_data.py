"""The private parts of torch and datasets that stoker.data relies on."""

import sys

import pytest
from torch.utils.data import DataLoader, get_worker_info
from torch.utils.data.dataloader import _BaseDataLoaderIter

import stoker
from stoker.errors import StokerWarning

forks = pytest.mark.skipif(sys.platform != "linux", reason="forks workers")


def test_dataloader_get_iterator():
    loader = DataLoader([1])
    loader._get_iterator = lambda: iter("ours")
    assert "".join(loader) == "ours"


@forks
def test_dataloader_iterator():
    loader = DataLoader([1], num_workers=1, persistent_workers=True)
    first = iter(loader)
    assert vars(loader)["_iterator"] is first
    loader._iterator = None
    assert iter(loader) is not first


def test_base_dataloader_iter():
    assert isinstance(iter(DataLoader([1])), _BaseDataLoaderIter)


def test_dataloader_index_sampler():
    class Backwards(DataLoader):
        _index_sampler = ([1], [0])

    assert [batch.item() for batch in Backwards([5, 6])] == [6, 5]


def test_dataloader_auto_collation():
    class Unbatched(DataLoader):
        _auto_collation = False

    assert list(Unbatched([5, 6], batch_size=2)) == [5, 6]


@forks
def test_writing_to_worker_info():
    shown = {"dataset": "theirs", "id": 5, "seed": 7}

    def write(_worker):
        for name, value in shown.items():
            assert hasattr(get_worker_info(), name)
            object.__setattr__(get_worker_info(), name, value)

    def read(_samples):
        return {name: getattr(get_worker_info(), name) for name in shown}

    assert list(DataLoader([1], num_workers=1, worker_init_fn=write, collate_fn=read)) == [shown]


def test_datasets_buffer_shuffled_examples_iterable():
    import datasets

    assert hasattr(datasets.iterable_dataset, "BufferShuffledExamplesIterable")


def test_datasets_distributed():
    import datasets.distributed

    stream = datasets.IterableDataset.from_generator(lambda: iter([{"x": 1}, {"x": 2}]))
    split = datasets.distributed.split_dataset_by_node(stream, rank=1, world_size=2)
    assert vars(vars(split)["_distributed"]).items() >= {"rank": 1, "world_size": 2}.items()
    with pytest.warns(StokerWarning, match="rank and a world size.*presharded=True"):
        list(stoker.shard(split))
