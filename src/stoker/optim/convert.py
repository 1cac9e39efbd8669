"""Saved state: check it, convert it to the form a parameter needs, and give it back to torch."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import StateDict

from stoker.errors import CheckpointError, ConfigError
from stoker.optim import moments
from stoker.optim.moments import FORMAT_VERSION, Layout, State
from stoker.optim.options import Group, check_options, describe
from stoker.optim.sources import open_source

_OWN_OPTIONS = ("state_bits", "state_version")
# These say how another implementation ran, or are settings of bitsandbytes' other optimizers.
_IGNORED_OPTIONS = (
    "foreach",
    "fused",
    "capturable",
    "differentiable",
    "decoupled_weight_decay",
    "alpha",
    "t_alpha",
    "t_beta3",
)
_ADVICE = "Build the optimizer as it was when the state was saved, or start with a fresh one."


def convert_state_dict(
    saved: StateDict, groups: Sequence[Group]
) -> tuple[list[Group], dict[Tensor, State]]:
    """The saved groups' settings, and a copy of each parameter's state on its device."""
    _check_outline(saved, groups)
    settings = [
        _settings(theirs, ours) for theirs, ours in zip(saved["param_groups"], groups, strict=True)
    ]
    states = {}
    for setting, group in zip(settings, groups, strict=True):
        loaded_group = group | {"state_bits": setting["state_bits"]}
        for key, parameter in zip(setting["params"], group["params"], strict=True):
            if state := saved["state"].get(key):
                states[parameter] = convert_state(state, loaded_group, parameter)
    return settings, states


def convert_state(state: object, group: Group, parameter: Tensor) -> State:
    """A copy of any known optimizer's state for the parameter, in the form its group asks for."""
    try:
        if not isinstance(state, Mapping):
            raise CheckpointError(f"expected a dict, but found {type(state).__name__}")
        layout = moments.layout_of(parameter, group["state_bits"])
        return {**_copy_moments(state, parameter, layout), "step": _step_of(state)}
    except CheckpointError as error:
        where = f"The optimizer state does not fit {describe(group, parameter)}"
        raise CheckpointError(f"{where}: {error}. {_ADVICE}") from None


def to_torch(saved: StateDict, groups: Sequence[Group]) -> StateDict:
    states = {}
    for key, group, parameter in _parameters(saved, groups):
        if saved["state"].get(key):
            state = convert_state(saved["state"][key], group | {"state_bits": 32}, parameter)
            states[key] = state | {"step": torch.tensor(float(state["step"]), device="cpu")}
    settings = [_without(group, _OWN_OPTIONS) for group in saved["param_groups"]]
    return {"state": states, "param_groups": settings}


def _parameters(saved: StateDict, groups: Sequence[Group]) -> Iterator[tuple[int, Group, Tensor]]:
    for saved_group, group in zip(saved["param_groups"], groups, strict=True):
        for key, parameter in zip(saved_group["params"], group["params"], strict=True):
            yield key, group, parameter


def _check_outline(saved: StateDict, groups: Sequence[Group]) -> None:
    try:
        keys = [list(group["params"]) for group in saved["param_groups"]]
        strays = saved["state"].keys() - {key for group in keys for key in group}
    except (AttributeError, LookupError, TypeError):
        raise CheckpointError(
            "Expected an optimizer's state, with 'state' and 'param_groups', but found the keys "
            f"{list(saved)[:5]}. Pass what an optimizer's state_dict() returned."
        ) from None
    found, expected = [len(group) for group in keys], [len(group["params"]) for group in groups]
    if found != expected:
        raise CheckpointError(
            f"The optimizer's groups hold {expected} parameters, but the saved ones hold {found}. "
            f"{_ADVICE}"
        )
    if strays:
        raise CheckpointError(
            f"The optimizer state has an entry {min(map(repr, strays))} that none of its groups "
            "lists. Pass what state_dict() returned, with its keys unchanged."
        )


def _settings(saved: Group, ours: Group) -> Group:
    version = saved.get("state_version", FORMAT_VERSION)
    if version != FORMAT_VERSION:
        raise CheckpointError(
            f"The optimizer state has format version {version!r}, but this stoker reads only "
            f"version {FORMAT_VERSION}. Upgrade stoker."
        )
    settings = ours | _without(saved, _IGNORED_OPTIONS)
    try:
        check_options(settings)
    except ConfigError as error:
        raise CheckpointError(f"The saved optimizer's settings can't be used: {error}") from None
    return settings | {"betas": tuple(settings["betas"])}


def _copy_moments(state: Mapping[str, Any], parameter: Tensor, layout: Layout) -> dict[str, Tensor]:
    source = open_source(state, parameter)
    copy = moments.zeros(layout, parameter.device)
    # Codes are copied as they are: decoding and encoding again need not give the same bits.
    same_form = layout.keys() <= state.keys()
    for chunk in moments.chunks(parameter.numel()):
        m, v = source(chunk)
        if not (m.is_meta or (m.isfinite() & v.isfinite() & (v >= 0)).all()):
            raise CheckpointError(
                "expected finite moments, but found NaN, inf or a negative square"
            )
        if not same_form:
            part = moments.part_of(list(copy.values()), chunk)
            moments.write(part, m.to(parameter.device), v.to(parameter.device))
    if same_form:
        for key, tensor in copy.items():
            tensor.copy_(state[key].detach())
    return copy


def _step_of(state: Mapping[str, Any]) -> int:
    step = state.get("step")
    if isinstance(step, Tensor) and step.numel() == 1:
        step = step.item()
    if not (isinstance(step, int | float) and 0 <= step < 2**63 and step == int(step)):
        raise CheckpointError(f"expected step to be a whole number, but found {step!r}")
    return int(step)


def _without(group: Group, keys: Sequence[str]) -> Group:
    return {key: value for key, value in group.items() if key not in keys}
