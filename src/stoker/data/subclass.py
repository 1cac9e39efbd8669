"""A DataLoader subclass with an `__iter__` of its own, which runs on a copy that we feed."""

import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain, count, islice, repeat
from typing import Any, Self

from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter

from stoker.data.assignment import ALONE, Position, Seat, Terms, Turn
from stoker.data.copying import Copy
from stoker.data.dice import Dice
from stoker.data.digest import digest
from stoker.data.introspection import attributes
from stoker.data.iterable import StreamSource, deal_stream
from stoker.data.map_style import IndexedSource
from stoker.data.overrides import overrides_internals
from stoker.data.rng import derive_seed
from stoker.errors import DataError, StokerWarning


class SubclassSource:
    """A subclass that `maps_each` batch alone is fed this rank's. Another is read as a stream."""

    def __init__(
        self, name: str, inner: IndexedSource | StreamSource, terms: Terms, *, maps_each: bool
    ) -> None:
        self._name, self._inner, self._terms, self._maps_each = name, inner, terms, maps_each
        self._counters: dict[str, float] = {}
        self._working: Copy | None = None

    @property
    def carried(self) -> dict[str, Any]:
        return self._inner.carried | {"loader": self._counters}

    @carried.setter
    def carried(self, carried: dict[str, Any]) -> None:
        self._counters, self._working = carried.get("loader", {}), None
        self._inner.carried = {name: carried[name] for name in self._inner.carried}

    def length(self, epoch: int) -> int | None:
        return self._inner.length(epoch)

    def turns(self, start: Position, seat: Seat) -> Iterator[Turn]:
        self._working = self._inner.open_epoch(start.epoch, seat)
        self._working.set_counters(self._counters)
        loader = self._working.root
        dice = Dice(loader)
        stem = derive_seed(self._terms.seed, start.epoch, self._terms.own_rank or 0, "subclass")
        if hasattr(loader, "set_epoch"):
            with dice.borrowed():
                dice.seed(derive_seed(stem, "epoch"))
                loader.set_epoch(start.epoch)
        if self._maps_each:
            return self._fed_own_share(loader, dice, stem, start, seat)
        if seat.world_size > 1 and isinstance(self._inner, IndexedSource):
            self._warn(
                "may drop, add or combine batches, so every rank loads the whole epoch and keeps "
                "its share. That is exact, but slower. To load only a share, move that work into "
                "collate_fn, or reduce __iter__ to one yield for each of super().__iter__()."
            )
        return deal_stream(self._name, self._fed_all(loader, dice, stem, start.epoch), start, seat)

    def leave_epoch(self) -> None:
        self._inner.leave_epoch()
        if self._working is not None:
            self._counters, self._working = self._working.counters(), None

    def _fed_own_share(
        self, loader: DataLoader[Any], dice: Dice, stem: int, start: Position, seat: Seat
    ) -> Iterator[Turn]:
        taken: list[Turn] = []
        first_digest: list[int] = []

        def batches() -> Iterator[Any]:
            for number, turn in enumerate(self._inner.turns(replace(start, lap=1), seat)):
                taken.append(turn)
                if number == 0:
                    first_digest.append(_own_digest(loader))
                dice.seed(derive_seed(stem, turn.place))
                yield turn.batch

        for batch in _fed(loader, batches, dice, [stem]):
            if len(taken) != 1:
                raise DataError(
                    f"{self._name}.__iter__ took {len(taken)} batches to give one, though its "
                    "source shows one for one. Restart if its file has changed since import."
                )
            if first_digest and first_digest.pop() != _own_digest(loader):
                self._warn(
                    "changes an attribute with each batch. If later batches depend on it, "
                    "they will differ with the number of ranks and after a resume."
                )
            yield Turn(batch, *taken.pop()[1:])

    def _fed_all(
        self, loader: DataLoader[Any], dice: Dice, stem: int, epoch: int
    ) -> Iterator[tuple[Any, dict[str, Any]]]:
        laps, thread, inner, warn = count(1), threading.get_ident(), self._inner, self._warn

        def watched(turns: Iterator[Turn]) -> Iterator[Any]:
            if threading.get_ident() != thread:
                warn(
                    "loads in a thread, which shares the global random state with the training "
                    "loop, so random draws may not repeat. Use a plain DataLoader with workers."
                )
            yield from (turn.batch for turn in turns)

        def batches() -> Iterator[Any]:
            return watched(inner.turns(Position(epoch, lap=next(laps)), ALONE))

        seeds = (derive_seed(stem, place) for place in count())
        for batch in _fed(loader, batches, dice, seeds):
            yield batch, {}

    def _warn(self, what: str) -> None:
        warnings.warn(f"{self._name}.__iter__ {what}", StokerWarning, stacklevel=2)


class _Feed:
    """What `super().__iter__()` returns in the working copy."""

    def __init__(self, batches: Iterator[Any], sampler: Any) -> None:
        self._batches, self._sampler = batches, sampler

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return next(self._batches)

    def __len__(self) -> int:
        return len(self._sampler)


def _fed(
    loader: DataLoader[Any],
    batches: Callable[[], Iterator[Any]],
    dice: Dice,
    seeds: Iterable[int],
) -> Iterator[Any]:
    """What the subclass makes of our `batches`, each under the next of `seeds` while they last."""
    if not overrides_internals(type(loader)):
        _connect(loader, batches)
    output = chain(loader)
    try:
        for seed in chain(seeds, repeat(None)):
            with dice.borrowed():
                if seed is not None:
                    dice.seed(seed)
                taken = list(islice(output, 1))
            if not taken:
                return
            yield taken.pop()
    finally:
        attributes(loader).pop("_get_iterator", None)  # a cycle, which would keep workers alive


def _connect(loader: DataLoader[Any], batches: Callable[[], Iterator[Any]]) -> None:
    """Have DataLoader.__iter__, and any iterator that the constructor kept from it, give ours."""
    own = attributes(loader)
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler

    def on_first_use() -> Iterator[Any]:
        yield from batches()

    for name, value in own.items():
        if isinstance(value, _BaseDataLoaderIter):
            own[name] = _Feed(on_first_use(), sampler)
    own["_get_iterator"] = lambda: _Feed(batches(), sampler)
    own["persistent_workers"] = False  # the inner loader has them


def _own_digest(loader: DataLoader[Any]) -> int:
    return digest(attributes(loader), skip=[loader.dataset, loader.sampler, loader.batch_sampler])
