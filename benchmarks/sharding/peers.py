"""Fabric and Accelerate, given every help that a careful user could give them.

They get the same seed on every rank, `set_epoch` calls by hand, and a resume that replays the run
from its start, which is slow but the most exact that they allow.
"""

import itertools

from accelerate import Accelerator, DataLoaderConfiguration
from lightning_fabric import Fabric

from benchmarks.sharding.checks import STOP, rows, seed_globals

ENDLESS = 500  # batches, which is many times any of the loaders' epochs
ACCELERATE_SETTINGS = [
    {},
    {"dispatch_batches": False, "use_seedable_sampler": True},
    {"dispatch_batches": False, "use_seedable_sampler": True, "even_batches": False},
]


class Peer:
    def __init__(self, prepare, kind, size, rank, world_size):
        seed_globals(0)
        self.original, self.world_size = kind.make(size, rank, world_size), world_size
        self.loader = prepare(self.original)

    def epoch(self, number):
        parts = [getattr(self.original, name, None) for name in ("sampler", "batch_sampler")]
        dataset = getattr(self.original, "dataset", None)
        for part in (*parts, dataset, getattr(dataset, "dataset", None)):
            if hasattr(part, "set_epoch"):
                part.set_epoch(number)
        return self._batches()

    def _batches(self):
        for count, batch in enumerate(self.loader):
            if count == ENDLESS:  # as when a loader that repeats its sampler is rebuilt
                raise RuntimeError("the epoch does not end")
            yield rows(batch)

    def state(self):
        return STOP

    def resumed(self, state):
        list(self.epoch(0))
        return list(itertools.islice(self.epoch(1), state // self.world_size, None))


def with_fabric(world_size, work):
    """Fabric records constructors' arguments only inside the function that it launches."""
    fabric = Fabric(accelerator="cpu", devices=world_size, strategy="ddp")
    return fabric.launch(lambda fabric: work(lambda *case: Peer(fabric.setup_dataloaders, *case)))


def with_accelerate(settings, work):
    def prepare(loader):
        configuration = DataLoaderConfiguration(**settings)
        return Accelerator(cpu=True, dataloader_config=configuration).prepare(loader)

    return work(lambda *case: Peer(prepare, *case))
