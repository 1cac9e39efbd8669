import logging
import queue
import random
import threading

import pytest
from torch.utils.data import DataLoader

import stoker
from benchmarks.sharding import parts
from stoker.data.overrides import Override, classify_override
from stoker.errors import CheckpointError, StokerWarning
from tests.data.loaders import assert_resumes_anywhere, epoch, on_ranks, resumed

pytestmark = [
    pytest.mark.filterwarnings("error::stoker.StokerWarning"),
    pytest.mark.filterwarnings("ignore:.*every rank loads the whole epoch"),
]


class Mapped(DataLoader):
    def __iter__(self):
        return map(abs, super().__iter__())


class Comprehended(parts.Keywords):
    def __iter__(self):
        """Has a docstring."""
        yield from (batch * 2 for batch in super().__iter__())


class Branching(DataLoader):
    def __iter__(self):
        for batch in DataLoader.__iter__(self):
            if random.random() < 0.5:
                yield batch
            else:
                yield -batch


class Numbered(DataLoader):
    def __iter__(self):
        for number, batch in enumerate(super().__iter__()):
            yield batch + number


class WithPrevious(DataLoader):
    def __iter__(self):
        previous = 0
        for batch in super().__iter__():
            yield batch + previous
            previous = batch


class CountsSteps(DataLoader):
    steps = 0

    def scale(self):
        self.steps += 1
        return self.steps

    def __iter__(self):
        for batch in super().__iter__():
            yield batch * self.scale()


class TwoPasses(DataLoader):
    def __iter__(self):
        for one, other in zip(super().__iter__(), super().__iter__(), strict=True):
            yield one - other


class Unrelated(DataLoader):
    """Never calls its parent."""

    def __iter__(self):
        for indices in self.batch_sampler:
            yield self.collate_fn([self.dataset[index] for index in indices])


class OwnIterator(DataLoader):
    def _get_iterator(self):
        return (batch * 2 for batch in super()._get_iterator())


class ItsOwnIterator(DataLoader):
    def __iter__(self):
        self.batches = super().__iter__()
        return self

    def __next__(self):
        return next(self.batches)


class Forever(DataLoader):
    def __iter__(self):
        while True:
            yield from super().__iter__()


class Threaded(DataLoader):
    def __iter__(self):
        batches, ready = super().__iter__(), queue.Queue()
        threading.Thread(target=lambda: ready.put(list(batches))).start()
        yield from ready.get()


class Remembers:
    previous = 0

    def __call__(self, batch):
        batch, self.previous = batch + self.previous, batch
        return batch


class HidesState(DataLoader):
    def __iter__(self):
        for batch in super().__iter__():
            yield self.mix(batch)


class Scaled(DataLoader):
    def set_epoch(self, epoch):
        self.scale = epoch + 1

    def __iter__(self):
        for batch in super().__iter__():
            yield batch * self.scale + self.shift


OVERRIDES = {
    Mapped: Override.ONE_TO_ONE,
    Comprehended: Override.ONE_TO_ONE,
    Branching: Override.ONE_TO_ONE,
    parts.MultiEpochs: Override.ENDLESS,
    Numbered: Override.OTHER,
    WithPrevious: Override.OTHER,
    CountsSteps: Override.OTHER,
    TwoPasses: Override.OTHER,
    Unrelated: Override.OTHER,
    OwnIterator: Override.OTHER,
    ItsOwnIterator: Override.OTHER,
    type("NoSource", (DataLoader,), {"__iter__": eval("lambda self: iter([1])")}): Override.OTHER,
}


@pytest.mark.parametrize("kind", OVERRIDES)
def test_a_subclass_gives_one_sequence_on_any_ranks_and_after_a_resume(kind):
    def make():
        return kind(parts.Rows(5), batch_size=2, shuffle=True)

    assert classify_override(kind) is OVERRIDES[kind]
    assert on_ranks(make, 2, epochs=3) == assert_resumes_anywhere(make, epochs=2)[:3]


@pytest.mark.parametrize("kind", [Mapped, Numbered, WithPrevious, CountsSteps, Unrelated])
def test_a_subclass_gives_the_batches_that_it_gives_unsharded(kind):
    alone = kind(range(7), batch_size=None if kind is not Unrelated else 1)
    expected = [[int(batch) for batch in alone] for _ in range(2)]
    epochs = on_ranks(lambda: kind(range(7)), 3, epochs=2)
    assert [[batch[0] for batch in batches] for batches in epochs] == expected


def test_each_pass_within_an_epoch_is_shuffled_anew():
    [batches] = on_ranks(lambda: Forever(range(20), batch_size=20, shuffle=True), 2, limit=2)
    assert len({tuple(batch) for batch in batches}) == 4


def test_a_subclass_gets_set_epoch_calls_and_new_attributes():
    loader = Scaled([1])
    sharded = stoker.shard(loader)
    for loader.shift, expected in ((0, 1), (10, 12)):
        assert epoch(sharded) == [[expected]]


def test_a_slow_or_inexact_subclass_is_warned_of():
    with pytest.warns(StokerWarning, match=r"Numbered.__iter__ may drop.*every rank loads"):
        on_ranks(lambda: Numbered(range(4)), 2)
    with pytest.warns(StokerWarning, match="Threaded.__iter__ loads in a thread"):
        assert on_ranks(lambda: Threaded(range(2)), 1) == [[[0], [1]]]
    loader = HidesState(range(1, 4))
    loader.mix = Remembers()
    with pytest.warns(StokerWarning, match="HidesState.__iter__ changes an attribute"):
        on_ranks(lambda: loader, 2)


class Doubles(DataLoader):
    def __iter__(self):
        for batch in super().__iter__():
            yield batch * 2 + random.random()


class DoublesAndLogs(DataLoader):
    def __iter__(self):
        logging.debug("a new epoch")
        for batch in super().__iter__():
            logging.getLogger("data").debug("a batch")
            yield batch * 2 + random.random()


class MultiEpochsAndLogs(DataLoader):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        object.__setattr__(self, "batch_sampler", parts.Repeat(self.batch_sampler))
        self.iterator = super().__iter__()

    __len__ = parts.MultiEpochs.__len__

    def __iter__(self):
        for _ in range(len(self)):
            logging.debug("a batch")
            yield next(self.iterator)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("before", "after"),
    [(Doubles, DoublesAndLogs), (DoublesAndLogs, Doubles), (parts.MultiEpochs, MultiEpochsAndLogs)],
)
def test_a_line_of_logging_may_be_added_or_removed_before_a_resume(before, after, version):
    sharded = stoker.shard(before(range(8), 2, shuffle=True))
    epoch(sharded, 2)
    state = sharded.state_dict() | {"version": version}
    if version == 1:
        del state["seeding"], state["override"]
    edited = stoker.shard(after(range(8), 2, shuffle=True))
    edited.load_state_dict(state)
    assert [epoch(edited), epoch(edited)] == [epoch(sharded), epoch(sharded)]


def test_another_edit_is_warned_of_or_refused():
    sharded, endless = stoker.shard(Doubles(range(4))), stoker.shard(parts.MultiEpochs(range(4)))
    epoch(sharded, 1), epoch(endless, 1)
    with pytest.warns(StokerWarning, match="Numbered.__iter__ has changed since this run began"):
        resumed(Numbered(range(4)), sharded)
    with pytest.raises(CheckpointError, match="has changed since the state was saved"):
        resumed(Numbered(range(4)), endless)
