"""Which parameters are trained, and in which groups: state that no `state_dict` holds."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from stoker.run.distributed.strategy import Strategy

Named = Mapping[str, torch.Tensor]  # one parameter may have several names


class RequiresGrad:
    """The parameters that were frozen or unfrozen after their first loop began.

    Only these changes are saved, so a script that now freezes other layers has its way.
    """

    def __init__(self) -> None:
        self._initial: dict[torch.Tensor, bool] = {}

    def begin_loop(self, parameters: Iterable[torch.Tensor]) -> None:
        self._initial = {p: self._initial.get(p, p.requires_grad) for p in parameters}

    def changes(self, parameters: Named) -> dict[str, bool]:
        return {
            name: parameter.requires_grad
            for name, parameter in parameters.items()
            if parameter.requires_grad != self._initial.get(parameter, parameter.requires_grad)
        }

    def restore(self, parameters: Named, changes: Mapping[str, bool]) -> None:
        changed = {parameters[name]: changes[name] for name in changes.keys() & parameters.keys()}
        for parameter, requires_grad in (self._initial | changed).items():
            if parameter.is_leaf:
                parameter.requires_grad_(requires_grad)


def frozen_with_gradient(parameters: Named) -> list[str]:
    """After `zero_grad(set_to_none=False)`, an optimizer goes on stepping a frozen parameter."""
    return [n for n, p in parameters.items() if not p.requires_grad and p.grad is not None]


def give_zero_gradients(parameters: Named, names: Iterable[str]) -> None:
    for parameter in (parameters[name] for name in names if name in parameters):
        parameter.grad = torch.zeros_like(parameter)


class ParamGroups:
    """The members of an optimizer's groups, where they have changed since it was tracked."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._initial = self._members()

    def changed_names(self, parameters: Named) -> list[list[str | None]] | None:
        """None stands for a parameter that no tracked or wrapped object has."""
        if (members := self._members()) == self._initial:
            return None
        names = {id(parameter): name for name, parameter in reversed(list(parameters.items()))}
        return [[names.get(each) for each in group] for group in members]

    def restore(self, names: list[list[str]], parameters: Named, saved: Mapping[str, Any]) -> None:
        """Make the groups that the optimizer's state `saved` expects."""
        groups = self._optimizer.param_groups
        if unknown := [name for group in names for name in group if name not in parameters]:
            if [len(group["params"]) for group in groups] == [len(group) for group in names]:
                return  # the script has made them itself
            raise ValueError(
                f"its groups changed during the run, and {len(unknown)} of their parameters are in "
                "nothing that is tracked or wrapped. Add those groups before run.steps."
            )
        del groups[len(names) :]
        for index, group in enumerate(names):
            members = [parameters[name] for name in group]
            if index < len(groups):
                groups[index]["params"] = members
            elif labels := saved["param_groups"][index].get("param_names"):
                self._optimizer.add_param_group({"params": list(zip(labels, members, strict=True))})
            else:
                self._optimizer.add_param_group({"params": members})

    def aligned(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """The `settings` of the groups as they were tracked, for the groups as they are now."""
        groups: list[dict[str, Any]] = []
        for index, members in enumerate(self._members()):
            if members in self._initial and self._initial[index : index + 1] != [members]:
                index = self._initial.index(members)
            elif index >= len(self._initial) or not _are_related(members, self._initial[index]):
                index = len(settings["param_groups"])  # the run added it
            groups += settings["param_groups"][index : index + 1] or [{}]
        return {"param_groups": groups}

    def removed(self) -> dict[torch.Tensor, Any]:
        """The state of parameters that have left the groups, and may come back."""
        members = {each for group in self._members() for each in group}
        states = self._optimizer.state.items()
        return {p: state for p, state in states if torch.is_tensor(p) and id(p) not in members}

    def state_dict(self, strategy: Strategy) -> dict[str, Any]:
        try:
            return strategy.get_state(self._optimizer)
        except KeyError:  # torch's `state_dict` fails on the state of a removed parameter
            removed = self.removed()
        for parameter in removed:
            del self._optimizer.state[parameter]
        try:
            return strategy.get_state(self._optimizer)
        finally:
            self._optimizer.state.update(removed)

    def _members(self) -> list[list[int]]:
        return [list(map(id, group["params"])) for group in self._optimizer.param_groups]


def _are_related(members: list[int], initial: list[int]) -> bool:
    return not initial or not set(members).isdisjoint(initial)
