"""The optimizer and the learning rate that a config's `optim` section asks for."""

import math

import torch
from torch.optim.optimizer import ParamsT

from stoker.config.schema import OptimSettings
from stoker.optim import AdamW8bit


def make_optimizer(parameters: ParamsT, settings: OptimSettings) -> torch.optim.Optimizer:
    """`parameters` may be groups, whose own options win over `settings`."""
    lr, betas, eps, decay = settings.lr, settings.betas, settings.eps, settings.weight_decay
    if settings.name == "adamw8bit":
        return AdamW8bit(parameters, lr, betas, eps, decay)
    return torch.optim.AdamW(parameters, lr, betas, eps, decay, fused=True)


def learning_rate(settings: OptimSettings, step: int, total_steps: int) -> float:
    """The learning rate of the step after `step` finished ones.

    The schedule has no state, so a resumed run can change its learning rate or its length.
    """
    warmup = round(settings.warmup * total_steps if settings.warmup < 1 else settings.warmup)
    if step < warmup:
        return settings.lr * (step + 1) / warmup
    done, length = step - warmup, max(total_steps - warmup, 1)
    progress = min(done / length, 1.0)
    match settings.schedule:
        case "constant":
            return settings.lr
        case "step":
            drops = done // (settings.step_size or math.ceil(length / 3))
            return max(settings.lr * settings.gamma**drops, settings.final_lr)
        case "linear":
            height = 1 - progress
        case "cosine":
            height = (1 + math.cos(math.pi * progress)) / 2
    return settings.final_lr + height * (settings.lr - settings.final_lr)
