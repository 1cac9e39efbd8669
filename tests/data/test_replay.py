"""A replay or a seek is checked against the batches that were really given."""

import queue
import random
import time

import pytest
import torch
from torch.utils.data import DataLoader

import stoker
from stoker.errors import CheckpointError, StokerWarning
from tests.data.loaders import epoch, resumed

pytestmark = pytest.mark.filterwarnings("error::stoker.StokerWarning")


class Items:
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


class Seeks(Items):
    position = 0

    def __iter__(self):
        while self.position < len(self.items):
            self.position += 1
            yield self.items[self.position - 1]
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class SumsUp(Seeks):
    """Draws nothing, and leaves its total out of its state."""

    def __iter__(self):
        total = 0
        for item in super().__iter__():
            yield (total := total + item)


class Enumerates(DataLoader):
    def __iter__(self):
        for number, batch in enumerate(super().__iter__()):
            yield batch + number


@pytest.mark.parametrize("kind", [Items, Seeks, Enumerates])
def test_data_that_differs_after_its_first_batch_is_refused(kind):
    items = list(range(20))
    sharded = stoker.shard(kind(items))
    epoch(sharded, 11)
    items[9] = 99
    with pytest.raises(CheckpointError, match=r"first 11 batches of epoch 0 .* are not those"):
        epoch(resumed(kind(items), sharded))


def test_a_seek_that_gives_other_batches_is_replaced_by_a_replay():
    sharded = stoker.shard(SumsUp(range(20)))
    head = epoch(sharded, 11)
    with pytest.warns(StokerWarning, match="SumsUp gives other batches after load_state_dict"):
        assert head + epoch(resumed(SumsUp(range(20)), sharded)) == list(SumsUp(range(20)))


def test_a_live_stream_goes_on_from_its_state_with_a_warning():
    class Feed(Seeks):
        def __iter__(self):
            return (time.monotonic_ns() for _ in super().__iter__())

    sharded = stoker.shard(Feed(range(20)))
    epoch(sharded, 11)
    with pytest.warns(StokerWarning, match="resume can't be checked"):
        assert len(epoch(resumed(Feed(range(20)), sharded))) == 9


class TwoShards:
    """Opens alike every other time."""

    def __iter__(self):
        for shard in random.Random().sample(range(2), 2):
            yield from range(50 * shard, 50 * shard + 50)


def test_an_unseeded_stream_is_warned_of_at_once_and_never_replayed(monkeypatch):
    monkeypatch.setattr("stoker.data.iterable._OPENING_SECONDS", 60)
    monkeypatch.setattr("stoker.data.iterable._MAX_OPENINGS", 60)
    for _ in range(8):
        sharded = stoker.shard(TwoShards())
        with pytest.warns(StokerWarning, match="TwoShards gave other batches when it was opened"):
            epoch(sharded, 1)
            with pytest.raises(CheckpointError, match="can't be replayed"):
                epoch(resumed(TwoShards(), sharded))


def test_a_queue_is_warned_of_and_loses_nothing_to_a_trial():
    class Reads(Items):
        def __iter__(self):
            random.seed(0)
            return iter(self.items.get, None)

    source = queue.SimpleQueue()
    for item in (1, 2, 3, None):
        source.put(item)
    with pytest.warns(StokerWarning, match="Reads holds a queue"):
        assert list(stoker.shard(Reads(source))) == [1, 2, 3]


def test_another_seed_is_warned_of_though_the_batches_so_far_match():
    before, after = Items(range(9)), Items(range(9))
    before.seed, after.seed = 1, 2
    sharded = stoker.shard(before)
    epoch(sharded, 2)
    with pytest.warns(StokerWarning, match="had the seed 1 in the saved run and has 2 now"):
        epoch(resumed(after, sharded))


def test_a_seed_that_a_stage_advances_each_epoch_is_not_warned_of():
    class Stage:
        def __init__(self):
            self.seed = 0

    class Staged:
        def __init__(self):
            self.stage = Stage()

        def __iter__(self):
            self.stage.seed += 1
            return iter(random.Random(self.stage.seed).sample(range(9), 9))

    sharded = stoker.shard(Staged())
    epoch(sharded)
    head = epoch(sharded, 2)
    assert head + epoch(resumed(Staged(), sharded)) == random.Random(2).sample(range(9), 9)


class Untouchable(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        raise AssertionError(function)

    def __index__(self):
        raise AssertionError("__index__")


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: [x, x], lambda x: {"image": x}])
def test_a_tensor_subclass_is_checksummed_without_being_called(wrap):
    def batches(last):
        return [wrap(torch.tensor([value]).as_subclass(Untouchable)) for value in (0, last, 2)]

    sharded = stoker.shard(batches(1))
    assert len([*zip(range(2), sharded, strict=False)]) == 2
    assert len(list(resumed(batches(1), sharded))) == 1
    with pytest.raises(CheckpointError, match="are not those"):
        list(resumed(batches(5), sharded))
