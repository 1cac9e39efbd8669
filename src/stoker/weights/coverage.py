"""Say so when a source gives little, and a fallback hides that by filling in the rest."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from stoker.errors import WeightsError
from stoker.messages import warn
from stoker.weights.files.weight_file import WeightFile
from stoker.weights.names import suggest

HEAD_TENSORS = 2  # a weight and a bias
MANY_TENSORS = 8  # a smaller source may well hold only a head, which a constructor asks for last


@dataclass
class Share:
    """What one source gave to `load_weights`."""

    source: WeightFile
    given: dict[str, int] = field(default_factory=dict)  # the module's name: its number of values
    unused: list[str] = field(default_factory=list)


def check_shares(shares: list[Share], initialised: Mapping[str, int]) -> None:
    """Each source falls back on those after it, and the last on initialising."""
    loaded_any = any(share.given for share in shares)
    for place, share in enumerate(shares):
        source, given, unused = share.source, share.given, share.unused
        filled = {n: size for later in shares[place + 1 :] for n, size in later.given.items()}
        filled.update(initialised)
        if source.names and not (loaded_any or filled):
            warn(f"{source.label} gave none of its {len(source.names):,} tensors.")
        # By number or, where only norms and biases matched, by size. A new head is neither.
        replaced = min(len(filled), len(unused))
        is_small = replaced > HEAD_TENSORS and sum(given.values()) < sum(filled.values())
        if len(given) < replaced or is_small:
            example = next(iter(filled))
            message = (
                f"{source.label} gave {len(given) or 'none'} of its {len(given) + len(unused):,} "
                f"tensors, and has no match for {len(filled):,} of the module's, such as {example}."
                f"{suggest(example, unused)} Pass rename={{the module's name: the stored name}}, "
                "or ignore=[...] for stored tensors that should not be loaded."
            )
            if not loaded_any:
                raise WeightsError(f"{message} The module was left as it was.")
            warn(message)


def note_fallback(source: WeightFile, name: str) -> None:
    """For `VarBuilder.get`. A constructor's end can't be seen, so this warns on the way, once."""
    if source.initialised is None:
        return
    source.initialised.add(name)
    held, given, filled = len(source.names), len(source.requested), len(source.initialised)
    is_idle = held >= MANY_TENSORS and 2 * filled >= held and 2 * given < min(filled, held - given)
    if is_idle or (not given and filled == 1 and _differs_by_prefix(name, source)):
        source.initialised = None
        unused = [other for other in source.names if other not in source.requested]
        warn(
            f"{source.label} has given {given or 'none'} of its {held:,} tensors so far, and has "
            f"no match for {filled:,} of the model's, such as {name}.{suggest(name, unused)} "
            "Check the builder's prefix and renames."
        )


def _differs_by_prefix(name: str, source: WeightFile) -> bool:
    return any(other.endswith(f".{name}") or name.endswith(f".{other}") for other in source.names)
