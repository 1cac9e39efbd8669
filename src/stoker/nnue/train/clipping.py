"""The range of each weight in training: what the config asks for, and what its layout can store."""

import math

from stoker.nnue.export.exporter import engine_weights
from stoker.nnue.export.overflow import largest_safe_weights
from stoker.nnue.model.network import Network
from stoker.nnue.train.config import NnueConfig, NnueModel


def weight_limits(network: Network, config: NnueConfig) -> dict[str, tuple[float, float]]:
    """The argument of `Network.clip_weights`.

    bullet's layout adds no limits, so that a run can be exported with other constants later.
    """
    has_limits = config.export.layout != "bullet" and not config.model.custom_head
    saved, limits = config.layout.saved if has_limits else {}, {}
    for name, _ in network.named_parameters():
        clip = _clip_of(name, config.model) or math.inf
        low, high = saved[name].limits if name in saved else (-clip, clip)
        if min(high, clip) < math.inf:
            limits[name] = (max(low, -clip), min(high, clip))
    return limits


def _clip_of(name: str, model: NnueModel) -> float | None:
    if name.startswith("layers.") and model.layer_clips:
        return model.layer_clips[int(name.split(".")[1])]
    return None if name.startswith("psqt.") else model.clip


def find_unsafe_clip(config: NnueConfig) -> str | None:
    """A warning if the export may be refused. Raises ConfigError if the layout doesn't fit."""
    model = config.model
    if model.custom_head:
        return None
    layout = config.layout
    if layout.arithmetic == "float" or config.export.allow_overflow:
        return None
    is_bullet, unsafe = config.export.layout == "bullet", []
    safe_weights = largest_safe_weights(model.architecture, layout)
    for name, tensor in layout.saved.items():
        safe, stored = safe_weights.get(name, math.inf), tensor.limits[1]
        if is_bullet:  # whose limits training doesn't apply
            safe, stored = min(safe, stored), math.inf
        if (clip := _clip_of(name, model)) and min(clip, stored) > safe:
            unsafe.append((safe, name, clip))
    if not unsafe:
        return None
    safe, name, clip = min(unsafe)
    key = "layer_clips" if name.startswith("layers.") and model.layer_clips else "clip"
    return (
        f"Weights above {safe:.3g} may not fit the "
        f"{'constants under export' if is_bullet else 'arithmetic of export.layout'}, and "
        f"model.{key} allows {clip:g} in {name}. Lower one or the other, or the export may be "
        "refused."
    )


def find_clipped_weights(network: Network, config: NnueConfig) -> str | None:
    """A warning if the first step will clip the weights of `model.init`."""
    weights, clipped = engine_weights(network), []
    for name, (low, high) in weight_limits(network, config).items():
        if name in weights and (largest := weights[name].abs().max().item()) > -1.01 * low:
            clipped.append((largest, high))  # by more than rounding may have added
    if not clipped:
        return None
    largest, limit = max(clipped)
    return (
        f"{config.model.init} has weights up to {largest:.3g}, which training will clip to "
        f"{limit:g}. Raise model.clip to keep them, if the layout can store them."
    )
