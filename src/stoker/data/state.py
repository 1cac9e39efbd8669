"""The stored form of a position, and the checks that it belongs to this data."""

from collections.abc import Mapping
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from stoker.data.assignment import length_of
from stoker.errors import CheckpointError

VERSION = 1

_FIELDS = {"seed": int, "epoch": int, "cursor": int, "mark": object, "carried": dict, "data": dict}


def describe(loader: object, presharded_among: int | None) -> dict[str, Any]:
    """What must not differ between the loader that saves a state and the one that loads it."""
    facts: dict[str, Any] = {"kind": "iterable", "presharded": presharded_among}
    if isinstance(loader, DataLoader):
        facts["kind"] = "stream" if isinstance(loader.dataset, IterableDataset) else "indexed"
        facts |= {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
        size = {"samples": length_of(loader.dataset)}
    else:
        size = {"batches": len(loader) if isinstance(loader, list | tuple | range) else None}
    return facts if presharded_among else facts | size  # a part's size differs with the rank


def check_state(state: object, data: Mapping[str, Any], name: str) -> None:
    if not isinstance(state, Mapping) or type(state.get("version")) is not int:
        raise CheckpointError(
            f"Expected the state_dict() of a sharded {name}, but found {state!r:.80}."
        )
    if state["version"] > VERSION:
        raise CheckpointError(
            f"The position in {name} was saved in format {state['version']}, and this stoker reads "
            f"formats up to {VERSION}. Upgrade stoker."
        )
    for field, kind in _FIELDS.items():
        is_whole = field in state and isinstance(state[field], kind)
        if not is_whole or (field in ("epoch", "cursor") and state[field] < 0):
            raise _damage(state, field, name)
    _check_data(state["data"], data, state["cursor"], name)
    carried = state["carried"].get("0") if data["presharded"] else state["carried"]
    key, kind = ("longest", int) if data["kind"] == "indexed" else ("counters", list)
    if not isinstance(carried, dict) or not isinstance(carried.get(key), kind):
        raise _damage(state, "carried", name)


def _damage(state: Mapping[str, Any], field: str, name: str) -> CheckpointError:
    found = f"{state[field]!r:.80}" if field in state else "missing"
    return CheckpointError(
        f"The saved position in {name} is damaged: its {field} is {found}. Load an earlier one."
    )


def _check_data(saved: Mapping[str, Any], now: Mapping[str, Any], cursor: int, name: str) -> None:
    before, after = saved.get("presharded"), now["presharded"]
    if before and after and before != after and cursor:
        raise CheckpointError(
            f"{name} is presharded and was stopped mid-epoch on {before} ranks, so it can't go on "
            f"with {after}: only it knows which rank had which samples. End the epoch on {before}."
        )
    saved, now = {**saved, "presharded": bool(before)}, {**now, "presharded": bool(after)}
    differences = [
        f"{fact} was {saved.get(fact)} and is now {value}"
        for fact, value in now.items()
        if saved.get(fact) != value
    ]
    if differences:
        raise CheckpointError(
            f"The saved position is in other data than this {name}: {'; '.join(differences)}. "
            "Resume with the same data, or start again."
        )
