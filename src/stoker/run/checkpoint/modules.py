"""The state of modules for which `state_dict` and `load_state_dict` don't make a round trip."""

import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from stoker.run.checkpoint.serialize import same_state
from stoker.run.distributed.strategy import Strategy
from stoker.weights.module_state import plain_name

_METRICS = "torchmetrics states"  # a key beside those of the module's state_dict


def module_state(module: nn.Module, strategy: Strategy) -> dict[str, Any]:
    state = strategy.get_state(module)
    if metrics := _metrics_in(module):  # their state_dict is empty by default
        state[_METRICS] = {
            name: metric.metric_state | {"_update_count": metric.update_count}
            for name, metric in metrics.items()
        }
    return state


def load_module(module: nn.Module, strategy: Strategy, saved: dict[str, Any]) -> None:
    metrics = saved.pop(_METRICS, {})
    if ignored := strategy.set_state(module, saved):
        _load_by_copying(module, strategy, {name: saved[name] for name in ignored})
    for name, metric in _metrics_in(module).items():
        if name in metrics:
            metric.reset()  # which also drops a cached result
            for attribute, value in metrics[name].items():
                setattr(metric, attribute, value)
            metric.to(metric.device)


def _load_by_copying(module: nn.Module, strategy: Strategy, saved: Mapping[str, Any]) -> None:
    """For what a layer saves but doesn't load, such as the scales of a bitsandbytes layer."""
    own = strategy.get_state(module)
    for name, value in saved.items():
        if torch.is_tensor(value) and own[name].shape == value.shape:
            own[name].copy_(value)
    own = strategy.get_state(module)
    for name, value in saved.items():
        if not same_state(value, own[name], any_device=True):
            raise ValueError(
                f"{name} has another value, and its layer can't load one. Was the layer quantised "
                "from other weights, or with other settings?"
            )


def _metrics_in(module: nn.Module) -> dict[str, Any]:
    if (torchmetrics := sys.modules.get("torchmetrics")) is None:
        return {}
    return {
        plain_name(module, name): part
        for name, part in module.named_modules()
        if isinstance(part, torchmetrics.Metric)
    }
