"""The saved state of a sharded loader: its versions, and whether it fits the loader given it."""

from collections.abc import Mapping
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from stoker.data.introspection import length_of
from stoker.data.overrides import Override, classify_override
from stoker.data.seeding import ORDER_VERSION, Seeding
from stoker.errors import CheckpointError
from stoker.messages import check_version, shorten

STATE_VERSION = 2
# "mark" is a LoaderState's `resume_info`, "carried" a reader's `carryover`.
_FIELDS = {"seed": int, "epoch": int, "cursor": int, "mark": object, "carried": dict, "data": dict}
_FIELDS_SINCE_2 = {"seeding": dict, "override": str}


def saved_override(state: Mapping[str, Any], cls: type) -> Override:
    """Version 1 did not record it, but each reader left a state of its own form."""
    if "override" in state:
        return Override[state["override"]]
    mark, carryover = state["mark"], state["carried"]
    if state["data"]["presharded"]:
        mark, carryover = mark and next(iter(mark.values()))[1], carryover["0"]
    quiet = classify_override(cls, without_logging=True)
    if "loader" not in carryover:
        return quiet if quiet is Override.ENDLESS else Override.NONE
    if mark is None:
        return classify_override(cls)
    is_inner_readers = not isinstance(mark, dict) or "workers" in mark
    return Override.ONE_TO_ONE if is_inner_readers else Override.OTHER


def describe_data(loader: object, presharded_world_size: int | None) -> dict[str, Any]:
    """The facts that must be equal in the loader that saves a state and the one that loads it."""
    facts: dict[str, Any] = {"kind": "iterable", "presharded": presharded_world_size}
    if isinstance(loader, DataLoader):
        facts["kind"] = "stream" if isinstance(loader.dataset, IterableDataset) else "indexed"
        facts |= {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
        size = {"samples": length_of(loader.dataset)}
    else:
        size = {"batches": len(loader) if isinstance(loader, list | tuple | range) else None}
    return facts if presharded_world_size else facts | size  # a shard's size differs by rank


def check_state(state: object, data: dict[str, Any], name: str) -> None:
    if not isinstance(state, Mapping) or type(state.get("version")) is not int:
        raise CheckpointError(
            f"Expected the state_dict() of a sharded {name}, but found {shorten(repr(state))}."
        )
    check_version(f"The saved state of {name}", state["version"], STATE_VERSION, CheckpointError)
    for key, kind in (_FIELDS | _FIELDS_SINCE_2 if state["version"] > 1 else _FIELDS).items():
        has_type = key in state and isinstance(state[key], kind)
        if not has_type or (key in ("epoch", "cursor") and state[key] < 0):
            raise _damaged(state, key, name)
    if state["version"] > 1:
        seeding = state["seeding"]
        types = {name: type(value) for name, value in vars(Seeding()).items()}
        has_types = {name: type(value) for name, value in seeding.items()} == types
        if not (has_types and 1 <= seeding["order"] <= ORDER_VERSION):
            raise _damaged(state, "seeding", name)
        if state["override"] not in Override.__members__:
            raise _damaged(state, "override", name)
    _check_same_data(state["data"], data, state["cursor"], name)
    carryover = state["carried"].get("0") if data["presharded"] else state["carried"]
    key, kind = ("longest", int) if data["kind"] == "indexed" else ("counters", list)
    if not isinstance(carryover, dict) or not isinstance(carryover.get(key), kind):
        raise _damaged(state, "carried", name)


def _damaged(state: Mapping[str, Any], key: str, name: str) -> CheckpointError:
    found = shorten(repr(state[key])) if key in state else "missing"
    return CheckpointError(
        f"The saved state of {name} is damaged: its {key} is {found}. Load an earlier one."
    )


def _check_same_data(saved: dict[str, Any], now: dict[str, Any], cursor: int, name: str) -> None:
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
            f"The saved state is for other data than this {name}: {'; '.join(differences)}. "
            "Resume with the same data, or start again."
        )
