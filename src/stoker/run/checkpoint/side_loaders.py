"""The sharded loaders beside a loop's own, such as one for validation.

Each pass over one is another epoch, with another order and other augmentation. Started anew, it
would give a resumed run other scores, and so another best model, rate or early stop.
"""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

from stoker.data import ShardedLoader
from stoker.errors import CheckpointError


class SideLoaders:
    """Knows each by when the script makes it: "1.0" is the first after one loop has begun."""

    def __init__(self) -> None:
        self._loaders: WeakValueDictionary[str, ShardedLoader[Any]] = WeakValueDictionary()
        self._made: Counter[int] = Counter()

    def add(self, loader: ShardedLoader[Any], loops_begun: int) -> None:
        self._loaders[f"{loops_begun}.{self._made[loops_begun]}"] = loader
        self._made[loops_begun] += 1

    def state_dict(self, *, without: object) -> dict[str, Any]:
        loaders = self._loaders.items()
        return {key: loader.state_dict() for key, loader in loaders if loader is not without}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for key, loader in self._loaders.items():
            if key in state:
                with suppress(CheckpointError):  # a run may go on with other validation data
                    loader.load_state_dict(state[key])
