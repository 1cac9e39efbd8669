"""Load and collate one batch under that batch's seed, in whichever process it is asked for."""

import dis
from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext
from io import IOBase
from types import CodeType
from typing import Any

from torch.utils.data import DataLoader, Dataset

from stoker.data.copying import tell_epoch
from stoker.data.dice import Dice
from stoker.data.digest import digest
from stoker.data.introspection import attributes, names_in, reachable, reachable_code
from stoker.data.rng import derive_seed, kept_random_state

Task = tuple[int, int, Any]  # epoch, seed, indices

# Code that names one of these may take a seed from the operating system or the clock.
_SEEDERS = frozenset({"default_rng", "RandomState", "Random", "seed", "urandom", "uuid4"})
_EFFECT = "so batches will differ with the number of ranks or workers, and after a resume"


class Fetcher(Dataset[tuple[Any, str]]):
    """Gives a batch and a warning, mostly empty, for the parent process to issue."""

    def __init__(self, loader: DataLoader[Any], seed: int) -> None:
        self.dataset: Any = loader.dataset
        self._seed, self._epoch = seed, -1
        self._in_worker = self._is_checked = False
        self.refresh(loader)

    def refresh(self, loader: DataLoader[Any]) -> None:
        """Take up what the user has changed since the last epoch."""
        self._collate, self._is_batched = loader.collate_fn, loader.batch_sampler is not None
        self._dice: Dice | None = None

    def start_worker(self, worker: int) -> int:
        self._dice, self._in_worker = None, True
        return worker

    def set_epoch(self, epoch: int) -> None:
        """Go through every epoch on the way, for a dataset that shuffles itself in place."""
        if epoch == self._epoch:
            return
        dice = Dice(self.dataset)
        with kept_random_state(), dice.borrowed():
            for passed in range(min(self._epoch + 1, epoch), epoch + 1):
                dice.seed(derive_seed(self._seed, passed, "dataset"))
                if not tell_epoch(self.dataset, passed):
                    break
        self._epoch, self._dice = epoch, None

    def __getitem__(self, task: Task) -> tuple[Any, str]:
        epoch, seed, indices = task
        self.set_epoch(epoch)
        if self._dice is not None:
            return self._fetch(self._dice, seed, indices), ""
        known = Dice(self.dataset, self._collate)
        numbers = {} if self._is_checked else self._numbers()
        batch = self._fetch(known, seed, indices)
        dice = self._dice = Dice(self.dataset, self._collate)
        if len(dice) > len(known):  # it made a generator on first use, and so without our seed
            batch = self._fetch(dice, seed, indices)
        if self._is_checked:
            return batch, ""
        self._is_checked = True
        return batch, self._problem(dice, task, batch, numbers)

    def _fetch(self, dice: Dice, seed: int, indices: Any) -> Any:
        with nullcontext() if self._in_worker else dice.borrowed():  # nothing else draws in one
            dice.seed(seed)
            if not self._is_batched:
                return self._collate(self.dataset[indices])
            if getattr(self.dataset, "__getitems__", None):
                return self._collate(self.dataset.__getitems__(indices))
            return self._collate([self.dataset[index] for index in indices])

    def _problem(self, dice: Dice, task: Task, batch: Any, before: dict[Any, int]) -> str:
        """Load the first batch a second time if its code gives reason to doubt that it repeats."""
        after = self._numbers()
        codes = [c for c in reachable_code(self.dataset, self._collate) if c.co_name != "__init__"]
        if _holds_stream(self.dataset) and any("next" in code.co_names for code in codes):
            name = type(self.dataset).__name__
            return f"{name} takes samples from an iterator, {_EFFECT}. Make it an IterableDataset."
        changed = [key for key, number in before.items() if after.get(key) != number]
        counts = [key for key in changed if any(_sets_and_uses(c, key[-1]) for c in codes)]
        if not counts and all(_SEEDERS.isdisjoint(names_in(code)) for code in codes):
            return ""
        first, second = digest(batch), digest(self._fetch(dice, *task[1:]))
        for key in counts:
            if self._numbers().get(key) != after.get(key):
                return (
                    f"{key[1]}.{key[2]} counts what has been loaded, {_EFFECT}, if they depend on "
                    "it. Draw at random instead, or go by the index or by set_epoch."
                )
        if first == second:
            return ""
        return (
            f"{type(self.dataset).__name__}, or its collate_fn, gave two different batches for one "
            f"seed, as it would if it made a generator without a seed, {_EFFECT}. Draw from the "
            "global generators, or from one kept in an attribute."
        )

    def _numbers(self) -> dict[tuple[int, str, str], int]:
        """Whole-number attributes, by their owner's id and class and their own name."""
        return {
            (id(thing), type(thing).__name__, name): value
            for _, thing in reachable(self.dataset, self._collate)
            for name, value in attributes(thing).items()
            if type(value) is int
        }


def _holds_stream(dataset: object) -> bool:
    """An open file is an iterator too, but a map-style dataset seeks in it."""
    held = attributes(dataset).values()
    return any(isinstance(part, Iterator) and not isinstance(part, IOBase) for part in held)


def _sets_and_uses(code: CodeType, attribute: str) -> bool:
    """A bare `self.calls += 1`, which reads it as often as it sets it, is only a statistic."""
    if attribute not in code.co_names:
        return False
    uses = Counter(step.opname for step in dis.get_instructions(code) if step.argval == attribute)
    return uses["LOAD_ATTR"] > uses["STORE_ATTR"] > 0
