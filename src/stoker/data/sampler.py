"""The indices of each batch of an epoch, as the user's sampler would give them to one process."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader, Sampler

from stoker.data.assignment import Terms, length_of
from stoker.data.copying import Copy, tell_epoch
from stoker.data.dice import Dice
from stoker.data.digest import digest
from stoker.data.introspection import is_library
from stoker.data.rng import (
    derive_seed,
    get_random_state,
    kept_random_state,
    set_random_state,
)
from stoker.data.unsharding import unshard
from stoker.errors import StokerWarning

CHUNK = 64  # batches drawn at a time: a sampler may never end, and swapping random state is slow


class Plan:
    """Runs a working copy of a loader's samplers, under random state of their own.

    The copy lives from epoch to epoch, since a sampler may count them or shuffle in place. It is
    made anew, and taken through the earlier epochs, on a jump or when the user changes a sampler.
    """

    def __init__(self, loader: DataLoader[Any], terms: Terms, *, ends_at_length: bool) -> None:
        self.longest = 0  # batches in the longest epoch so far: replaying one stops after that many
        self._loader, self._terms, self._ends_at_length = loader, terms, ends_at_length
        self._epoch, self._is_used, self._is_spent = -1, False, False
        self._original_digest: int | None = None
        self._length: int | None = None

    @property
    def name(self) -> str:
        """Of the sampler that a message should blame."""
        custom = [old for old, _ in self._samplers.twins if not is_library(type(old))]
        return type(custom[0] if custom else self._loader.sampler).__name__

    def prepare(self, epoch: int) -> None:
        """Bring the samplers to the start of an epoch."""
        original_digest = self._digest(self._originals())
        is_current = original_digest == self._original_digest
        if is_current and epoch == self._epoch and not self._is_used:
            return
        if not (is_current and epoch == self._epoch + 1 and self._is_spent):
            self._restart(epoch)
        self._original_digest = original_digest
        self._enter(epoch)

    def loader(self) -> Copy:
        """A working copy of the loader that holds the prepared samplers."""
        dataset = self._loader.dataset
        return Copy(self._loader, [(dataset, dataset), *self._samplers.twins])

    def length(self) -> int | None:
        if not self._length:
            dataset = self._loader.dataset
            with self._own_randomness(advance=False):  # __len__ may run the sampler, to count
                spare = Copy(self.loader().root, [(dataset, dataset)])
                self._length = length_of(spare.root)
        return self._length

    def use(self) -> None:
        """Note that the samplers no longer stand at the epoch's start."""
        self._is_used, self._is_spent = True, False

    def draw(self) -> Iterator[Any]:
        """One pass over the sampler."""
        self.use()
        limit = self.length() if self._ends_at_length else None
        sampler, batch_sampler = self._samplers.root.samplers
        with self._own_randomness():
            batches = islice(sampler if batch_sampler is None else batch_sampler, limit)
        while True:
            with self._own_randomness():
                chunk = [_kept(indices) for indices in islice(batches, CHUNK)]
            yield from chunk
            if len(chunk) < CHUNK:
                self._is_spent = True
                return

    def is_repeatable(self) -> bool:
        """Whether two fresh copies open an epoch alike. Call `prepare` afterwards."""
        self.prepare(0)
        if self._is_stock() or self._holds_iterator():
            return True
        first = digest(list(islice(self.draw(), CHUNK)))
        self.prepare(0)
        return first == digest(list(islice(self.draw(), CHUNK)))

    def warn_if_changed(self) -> None:
        if self._original_digest is None or self._is_stock():
            return
        if self._digest(self._originals()) != self._original_digest:
            warnings.warn(
                f"{self.name} was changed during an epoch. An epoch's order is fixed when it "
                "starts, so the change takes effect in the next. Make it on every rank, and again "
                "after a resume.",
                StokerWarning,
                stacklevel=2,
            )

    def _restart(self, epoch: int) -> None:
        dataset = self._loader.dataset
        self._samplers = Copy(_Samplers(self._originals()), [(dataset, dataset)])
        if self._terms.own_rank is None:
            unshard((twin for _, twin in self._samplers.twins), dataset)
        if self._is_stock():
            return
        has_memory = True
        for earlier in range(epoch):
            self._enter(earlier)
            if has_memory:
                before = self._digest(self._samplers.root.samplers)
                for _ in islice(self.draw(), max(self.longest, self.length() or 0) + 1):
                    pass
                after = self._digest(self._samplers.root.samplers)
                has_memory = before != after or self._holds_iterator()

    def _enter(self, epoch: int) -> None:
        self._epoch, self._is_used, self._is_spent = epoch, False, False
        self._length = None
        samplers, skip = self._samplers.root.samplers, [self._loader.dataset]
        self._dice = Dice(*samplers, skip=skip)
        with kept_random_state(), self._dice.borrowed():
            self._dice.seed(derive_seed(self._terms.seed, epoch, "plan"))
            tell_epoch(samplers, epoch, skip)
            self._random_state = get_random_state(), self._dice.get_state()

    @contextmanager
    def _own_randomness(self, *, advance: bool = True) -> Iterator[None]:
        with kept_random_state(), self._dice.borrowed():
            set_random_state(self._random_state[0])
            self._dice.set_state(self._random_state[1])
            yield
            if advance:
                self._random_state = get_random_state(), self._dice.get_state()

    def _originals(self) -> list[Any]:
        return [self._loader.sampler, self._loader.batch_sampler]

    def _digest(self, samplers: list[Any]) -> int:
        return digest(samplers, skip=[self._loader.dataset])

    def _is_stock(self) -> bool:
        """torch's own samplers remember nothing, and draw only from what `Dice` seeds."""
        twins = self._samplers.twins
        return all(is_library(type(old)) for old, _ in twins) and not self._holds_iterator()

    def _holds_iterator(self) -> bool:
        are_iterators = (isinstance(part, Iterator) for part in self._samplers.root.samplers)
        return any(are_iterators) or self._samplers.holds_iterator()


class _Samplers(Sampler[Any]):
    """Lets one `Copy` take a sampler and a batch sampler, which may hold each other."""

    def __init__(self, samplers: list[Any]) -> None:
        self.samplers = samplers


def _kept(indices: Any) -> Any:
    """Batch samplers may refill the list that they last gave, or give lazy ones."""
    if type(indices) is list:
        return indices.copy()
    return list(indices) if isinstance(indices, Iterator) else copy.deepcopy(indices)
