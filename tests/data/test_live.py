"""A stream that gives each sample only once loses none to a check, or is told that it has."""

import multiprocessing
import random
import sqlite3
import warnings
from collections import deque
from contextlib import closing
from datetime import date
from itertools import islice
from pathlib import Path
from uuid import UUID

import pytest
from torch.utils.data import DataLoader, IterableDataset

import stoker
from stoker.errors import CheckpointError, StokerWarning
from tests.data.loaders import epoch, resumed

pytestmark = pytest.mark.filterwarnings("error::stoker.StokerWarning")

LOST = "samples that this check read are lost"


def stream_of(read, *, seeds=False, has_state=False):
    """`read` is in a closure, so no copy or snapshot of the stream holds its source."""

    class Feed:
        def __iter__(self):
            return iter(read, None)

    class SeededFeed:
        def __iter__(self):
            random.seed(0)
            return iter(read, None)

    cls = SeededFeed if seeds else Feed
    if has_state:
        cls.state_dict, cls.load_state_dict = lambda _: {}, lambda *_: None
    return cls()


def from_deque(items):
    source = deque(items)
    return lambda: source.popleft() if source else None


def from_own_iterator(items):
    class Source:
        left = None

        def __iter__(self):
            return self

        def __next__(self):
            return self.left.pop(0) if self.left else None

    source = Source()
    source.left = list(items)
    return lambda: next(source)


def from_pipe(items):
    reader, writer = multiprocessing.Pipe()
    for item in items:
        writer.send(item)
    writer.send(None)
    return reader.recv


def from_connection(items):
    class Server:
        def connect(self):
            return unseen(items)

    server, items = Server(), list(items)
    return lambda: server.connect()()


def unseen(items):
    """Nothing shows that this source is live."""
    return lambda: items.pop(0) if items else None


SOURCES = [from_deque, from_own_iterator, from_pipe, from_connection]


@pytest.mark.parametrize("source", SOURCES)
def test_no_sample_is_lost_at_the_start(source):
    warnings.filterwarnings("ignore", ".*holds a queue")
    assert epoch(stoker.shard(stream_of(source(range(30)), seeds=True))) == list(range(30))


@pytest.mark.parametrize("source", SOURCES)
def test_no_sample_is_lost_in_a_resume(source):
    stream = stream_of(source(range(30)), has_state=True)
    sharded = stoker.shard(stream)
    assert epoch(sharded, 11) + epoch(resumed(stream, sharded)) == list(range(30))


def test_no_sample_is_lost_in_a_resume_from_version_1():
    stream = stream_of(unseen(list(range(30))), has_state=True)
    sharded = stoker.shard(stream)
    epoch(sharded, 11)
    state = sharded.state_dict() | {"version": 1}
    del state["seeding"], state["override"], state["mark"]["checksum"], state["mark"]["earlier"]
    sharded = stoker.shard(stream_of(unseen(list(range(11, 30))), seeds=True, has_state=True))
    sharded.load_state_dict(state)
    assert epoch(sharded) == list(range(11, 30))


KINDS = {
    "number": int,
    "path": lambda number: Path(f"/spool/{number}/data.bin"),
    "date": lambda number: date.fromordinal(number + 1),
    "id": lambda number: UUID(int=number),
    "buffer": lambda number: memoryview(b"%d" % number),
}


def samples(kind, count):
    return list(map(KINDS[kind], range(count)))


@pytest.mark.parametrize("kind", KINDS)
def test_a_loss_at_the_start_is_warned_of(kind):
    with pytest.warns(StokerWarning, match=LOST):
        list(stoker.shard(stream_of(unseen(samples(kind, 30)), seeds=True)))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("size", [12, 17, 60])
def test_what_the_check_of_a_resume_reads_is_given(kind, size):
    warnings.filterwarnings("ignore", ".*resume can't be checked")
    expected = samples(kind, size)
    sharded = stoker.shard(stream := stream_of(unseen(expected.copy()), has_state=True))
    given = list(islice(sharded, 11))
    assert given + list(resumed(stream, sharded)) == expected


@pytest.mark.parametrize("kind", KINDS)
def test_a_replay_of_live_data_is_refused_or_warned_of(kind):
    sharded = stoker.shard(stream := stream_of(unseen(samples(kind, 30))))
    list(islice(sharded, 11))
    with pytest.raises((CheckpointError, StokerWarning), match="is live"):
        list(resumed(stream, sharded))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_live_stream_that_counts_its_samples_loses_none_in_a_resume(workers, tmp_path):
    class Spool(IterableDataset):
        given = 0

        def __iter__(self):
            for path in sorted(tmp_path.iterdir()):
                path.unlink()
                self.given += 1
                yield path

        def state_dict(self):
            return {"given": self.given}

        def load_state_dict(self, state):
            self.given = state["given"]

    def arrive(numbers):
        for path in (paths := [tmp_path / f"{number:02}" for number in numbers]):
            path.touch()
        return paths

    loader = DataLoader(Spool(), batch_size=None, num_workers=workers)
    expected = arrive(range(11))
    given = list(islice(sharded := stoker.shard(loader), 11))
    state = sharded.state_dict()
    assert list(sharded) == []
    expected += arrive(range(11, 40))
    (sharded := stoker.shard(loader)).load_state_dict(state)
    with pytest.warns(StokerWarning, match="read ahead is lost" if workers else "to be live"):
        given += sharded
    assert given == (sorted(set(given)) if workers else expected)


def test_paths_may_move_with_their_project():
    before, after = ([Path(root, f"data/{n}") for n in range(9)] for root in ("/old", "/new"))
    list(islice(sharded := stoker.shard(before), 4))
    assert list(resumed(after, sharded)) == after[4:]


def test_only_the_first_resume_is_checked():
    stream = stream_of(unseen(list(range(60))), has_state=True)
    sharded = stoker.shard(stream)
    epoch(sharded, 11)
    sharded = resumed(stream, sharded)
    with pytest.warns(StokerWarning, match="taken to be live, so the 11 batches"):
        assert epoch(sharded, 20) == list(range(11, 31))
    assert epoch(resumed(stream, sharded)) == list(range(31, 60))


@pytest.mark.parametrize(
    "begin",
    [
        lambda stream: random.shuffle(stream.hosts),
        lambda stream: setattr(stream, "client", object()),
    ],
)
@pytest.mark.parametrize("kind", KINDS)
def test_a_loss_at_the_end_of_an_epoch_is_warned_of(begin, kind):
    read = unseen(samples(kind, 60))

    class Feed:
        def __init__(self):
            self.hosts = list(range(20))

        def __iter__(self):
            begin(self)
            return (read() for _ in range(5))

    with pytest.warns(StokerWarning, match=LOST):
        list(stoker.shard(Feed()))


def test_a_generator_in_an_attribute_prevents_every_check():
    stream = stream_of(unseen(list(range(30))), seeds=True, has_state=True)
    stream.samples = iter(stream)
    type(stream).__iter__ = lambda self: random.seed(0) or self.samples
    sharded = stoker.shard(stream)
    assert epoch(sharded, 11) + epoch(resumed(stream, sharded)) == list(range(30))


def test_a_stream_that_queries_a_database_is_still_tried():
    class Rows:
        def __iter__(self):
            with closing(sqlite3.connect(":memory:")) as database:
                return iter(database.execute("select ?", [random.Random().random()]).fetchall())

    with pytest.warns(StokerWarning, match="Rows gave other batches when it was opened"):
        epoch(stoker.shard(Rows()))


def test_a_stream_that_is_not_opened_again_shuffles_like_one_that_is():
    class Shuffles:
        def __init__(self, held):
            self.items, self.held = list(range(20)), held

        def __iter__(self):
            random.shuffle(self.items)
            return iter(self.items)

    one, other = (stoker.shard(Shuffles(held)) for held in (None, iter(())))
    assert [epoch(one), epoch(one)] == [epoch(other), epoch(other)]


def test_a_stream_that_is_not_opened_again_carries_a_shuffle_at_its_end():
    class Reshuffles:
        def __init__(self):
            self.items, self.held = list(range(20)), iter(())

        def __iter__(self):
            yield from self.items
            random.shuffle(self.items)

    sharded = stoker.shard(Reshuffles())
    assert len({str(epoch(sharded)) for _ in range(4)}) == 4
