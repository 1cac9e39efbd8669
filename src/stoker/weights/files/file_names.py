"""Which files of a folder or a Hub repository make up its checkpoint, judged by name alone."""

import re
from collections.abc import Collection
from typing import NamedTuple

from stoker.errors import WeightsError

INDEX_SUFFIX = ".index.json"
OTHER_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".npz")
PIPELINE_INDEX = "model_index.json"  # marks a diffusers pipeline, with a folder for each component
# The files to look for first, in transformers' order of preference.
DEFAULT_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_SHARDS = ".*[.]safetensors"  # the one pattern for which several files make one checkpoint
_PREFERENCE = (
    *map(re.escape, DEFAULT_NAMES[:2]),
    ".*[.]safetensors[.]index[.]json",
    "diffusion_pytorch_model[.]safetensors",
    _SHARDS,
    *map(re.escape, DEFAULT_NAMES[2:]),
    ".*[.]index[.]json",
    "(diffusion_pytorch|adapter)_model[.]bin",
    f".*({'|'.join(map(re.escape, OTHER_SUFFIXES))})",
)
_NUMBER = "-[0-9]{5}-of-[0-9]{5}"
_SUFFIX = "[.](?:safetensors|bin|pt|pth|ckpt)"
# Where diffusers and transformers put a variant, now and formerly.
_VARIANT_FORMS = (
    rf"(.+{_SUFFIX}[.]index)[.]([\w-]+)([.]json)",
    rf"(.+{_SUFFIX})[.]([\w-]+)([.]index[.]json)",
    rf"(.+)[.]([\w-]+?)((?:{_NUMBER})?{_SUFFIX})",
)
# Other dotted names, such as model.encoder.safetensors, can be parts of one checkpoint.
_USUAL_VARIANT = r"(b?fp?|b?float|int|nf)[0-9]+\w*|(non?[_-]?)?ema\w*|half"


class _File(NamedTuple):
    name: str
    plain: str  # without the variant
    variant: str | None

    @property
    def stem(self) -> str:
        return re.sub(rf"({_NUMBER})?{_SUFFIX}([.]index[.]json)?$", "", self.plain)


def _parse(name: str, asked: str | None) -> _File:
    for form in _VARIANT_FORMS:
        if found := re.fullmatch(form, name):
            start, variant, end = found.groups()
            is_usual = re.fullmatch(_USUAL_VARIANT, variant, re.IGNORECASE)
            if variant == asked or is_usual or "pytorch_model" in start:
                return _File(name, start + end, variant)
    return _File(name, name, None)


def _weight_files(names: Collection[str], asked: str | None = None) -> list[_File]:
    files = [_parse(name, asked) for name in sorted(names) if not name.startswith(".")]
    return [f for f in files if re.fullmatch("|".join(_PREFERENCE), f.plain, re.IGNORECASE)]


def holds_weights(names: Collection[str]) -> bool:
    return bool(_weight_files(names))


def variants_in(names: Collection[str], asked: str | None = None) -> set[str | None]:
    """None stands for the files that have no variant."""
    return {file.variant for file in _weight_files(names, asked)}


def choose(names: Collection[str], where: str, variant: str | None) -> list[str]:
    """An index, or the weight files themselves. Safetensors are preferred."""
    files = _weight_files(names, variant)
    if not files:
        raise WeightsError(
            f"{where} holds no weights: expected .safetensors, {', '.join(OTHER_SUFFIXES)} or an "
            "index."
        )
    present = ", ".join(sorted({file.variant for file in files if file.variant}))
    if variant:
        files = [file for file in files if file.variant == variant]
        if not files:
            advice = f"Choose from {present}, or" if present else "It has none, so"
            raise WeightsError(f"{where} has no variant {variant!r}. {advice} leave it out.")
    plain = {file.stem for file in files if not file.variant}
    if "pytorch_model" in plain:
        plain.add("model")  # transformers' name for the same weights as safetensors
    files = [file for file in files if not (file.variant and file.stem in plain)]
    for pattern in _PREFERENCE:
        if found := [file for file in files if re.fullmatch(pattern, file.plain, re.IGNORECASE)]:
            break
    if len({(file.stem, file.variant) for file in found}) > len({file.stem for file in found}):
        raise WeightsError(f"{where} holds the variants {present}. Name one as the variant.")
    chosen = [file.name for file in found]
    if len(chosen) > 1 and (pattern != _SHARDS or PIPELINE_INDEX in names):
        raise WeightsError(f"{where} holds {', '.join(chosen[:5])}. Name the one to open.")
    if numbered := re.search(r"-[0-9]{5}-of-([0-9]{5})\b", chosen[0]):
        shards = (f"-{number:05}-of-{numbered[1]}" for number in range(1, int(numbered[1]) + 1))
        expected = {chosen[0].replace(numbered[0], shard) for shard in shards}
        require_shards(where, sorted(expected.difference(chosen)))
    return chosen


def is_index(name: str) -> bool:
    return name.lower().endswith(".json")


def require_shards(where: object, missing: list[str]) -> None:
    if missing:
        more = f" and {len(missing) - 5:,} more" if len(missing) > 5 else ""
        raise WeightsError(
            f"{where}: missing shard {', '.join(missing[:5])}{more}. Download every shard "
            "into the same folder."
        )


def subfolders_with_weights(paths: Collection[str]) -> dict[str, list[str]]:
    """The files of each subfolder that holds weights, given paths such as unet/config.json."""
    folders: dict[str, list[str]] = {}
    for folder, _, name in (path.partition("/") for path in sorted(paths)):
        if name and "/" not in name and not folder.startswith("."):
            folders.setdefault(folder, []).append(name)
    return {folder: names for folder, names in folders.items() if holds_weights(names)}
