"""Which loaders of a run draw alike. As in plain PyTorch, only those that were seeded alike do.

Every loader has the run's seed, and a salt that is mixed into it. The loader that a loop trains on
has an empty salt, so that its order doesn't depend on which other loaders a script makes.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol
from weakref import ref

from torch.utils.data import DataLoader

from stoker.data.rng import RngLabels

ORDER_VERSION = 2  # 1 had no salts or twins, and carried only a stream's numbers between epochs
PARTS = ("samplers", "data", "subclass")  # of a loader. Each has RNG paths of its own.

_OwnedRngs = dict[tuple[str, object], tuple[str, Any]]  # (part, first state): (path, RNG)


@dataclass(frozen=True)
class Seeding:
    """What decides a loader's draws besides its seed. The field names are stored."""

    order: int = ORDER_VERSION
    salt: str = ""
    borrowed: dict[str, dict[str, str]] = field(default_factory=dict)  # RngLabels', by part


def owned_rngs(loader: Iterable[Any], labels: dict[str, RngLabels]) -> _OwnedRngs:
    """The loader's RNGs, one of each set of twins. The labels note the states that they are in."""
    if isinstance(loader, DataLoader):
        samplers = [loader.sampler, loader.batch_sampler]
        found = {
            "samplers": labels["samplers"].find(*samplers, skip=[loader.dataset]),
            "data": labels["data"].find(loader.dataset, loader.collate_fn),
        }
    else:
        found = {"data": labels["data"].find(loader, None)}
    owned: _OwnedRngs = {}
    for part, rngs in found.items():
        for path, rng in rngs.items():
            owned.setdefault((part, labels[part].first_state(rng)), (path, rng))
    if isinstance(loader, DataLoader) and loader.num_workers and loader.generator is not None:
        # torch seeds its workers' global RNGs from this one. Their path is empty.
        state = labels["samplers"].first_state(loader.generator)
        owned["data", ("workers", state)] = "", loader.generator
    return owned


class SeededLoader(Protocol):
    epoch: int
    cursor: int
    _seeding: Seeding
    _owned_rngs: _OwnedRngs
    _data: dict[str, Any]

    def _reseed(self, seeding: Seeding) -> None: ...


@dataclass(eq=False)
class _Member:
    """Outlives its loader, so that no salt depends on when the garbage collector runs."""

    loader: "ref[SeededLoader]"
    rngs: _OwnedRngs
    own_salt: str
    step: int | None  # in which it was made
    is_salted: bool
    has_led: bool = False

    @property
    def salt(self) -> str:
        return self.own_salt if self.is_salted else ""


class RunSeeding:
    """Gives the loaders of one run their `Seeding`, from the order in which the script makes them.

    A resumed script makes them again in that order, except those made in steps that it skips.
    """

    def __init__(self) -> None:
        self._order = ORDER_VERSION
        self._members: list[_Member] = []
        self._others: list[ref[SeededLoader]] = []  # with a seed of the user's choice
        self._led_sizes: list[object] = []

    def add(self, loader: SeededLoader, *, step: int | None, group: str) -> None:
        """Loaders are counted in groups, since some are made on only one rank."""
        self._members = [each for each in self._members if each.step in (None, step)]
        prefix = f"{group}@{step or 0}#"
        number = sum(each.own_salt.startswith(prefix) for each in self._members)
        is_first = not (number or step or (group and self._members))
        member = _Member(ref(loader), loader._owned_rngs, f"{prefix}{number}/", step, not is_first)
        self._members.append(member)
        self._apply(member)

    def add_seeded(self, loader: SeededLoader) -> None:
        """A loader with a seed of its own gets no salt."""
        self._others = [*(other for other in self._others if other() is not None), ref(loader)]
        loader._reseed(Seeding(self._order))

    def lead(self, loader: object) -> None:
        """A loop is to train on `loader`, which takes the empty salt if that is free.

        It is not if an earlier loop's data had the same size, or another loader is using it.
        """
        member = next((each for each in self._members if each.loader() is loader), None)
        if member is None or member.has_led or (leader := member.loader()) is None:
            return
        member.has_led, size = True, leader._data.get("samples")
        is_repeat = size in self._led_sizes
        self._led_sizes.append(size)
        holders = [each for each in self._members if not (each.is_salted or each.has_led)]
        in_use = any(getattr(each.loader(), "cursor", 0) for each in holders)
        if is_repeat or in_use or leader.epoch or leader.cursor:
            return
        if holders or member.is_salted:
            member.is_salted = False
            for holder in holders:
                holder.is_salted = True
            for each in self._members:
                if each is member or not each.has_led:
                    self._apply(each)

    def keep_version_1(self) -> None:
        """The run was begun in order version 1, which then holds for the rest of its loaders."""
        if self._order != 1:
            self._order = 1
            for reference in [*(member.loader for member in self._members), *self._others]:
                if (loader := reference()) is not None and not loader.cursor:
                    loader._reseed(Seeding(order=1))

    def _apply(self, member: _Member) -> None:
        loader = member.loader()
        if loader is None or loader.cursor or loader._seeding.order == 1:
            return
        if self._order == 1:
            loader._reseed(Seeding(order=1))
            return
        borrowed: dict[str, dict[str, str]] = {}
        for key, (path, rng) in member.rngs.items():
            twins = (each for each in self._members if key in each.rngs)
            first = min(twins, key=lambda each: each.is_salted)
            first_path, first_rng = first.rngs[key]
            if first_rng is not rng:  # two loaders that share one RNG take turns at it
                borrowed.setdefault(key[0], {})[path] = first.salt + first_path
        loader._reseed(Seeding(salt=member.salt, borrowed=borrowed))
