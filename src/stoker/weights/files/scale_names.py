"""The names under which quantisers store a weight and its scales. Imports no torch."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

from stoker.weights.names import join


class Naming(NamedTuple):
    """The last parts of names. {} stands for the weight's, which is usually "weight"."""

    values: str
    scale: str
    zero_point: str = ""
    divisor: int = 1  # of the scale


INVERSE = Naming("{}", "{}_scale_inv")  # DeepSeek, transformers. Despite its name, it multiplies.
BITSANDBYTES = Naming("weight", "SCB", divisor=127)  # each row's largest magnitude
TORCHAO = Naming("_{}_qdata", "_{}_scale", "_{}_zero_point")
_NAMINGS = (
    Naming("{}", "{}_scale", "{}_zero_point"),  # compressed-tensors, FBGEMM, ModelOpt, ComfyUI
    INVERSE,
    Naming("weight", "scale_weight"),  # ComfyUI's first form
    Naming("weight", "scale"),  # DeepSeek's inference code
    BITSANDBYTES,
    TORCHAO,
    Naming("{}._data", "{}._scale"),  # quanto
)
# Formats that stoker doesn't unpack, by the name that replaces "weight" or lies beside it.
_PACKED_VALUES = {
    "qweight": "GPTQ or AWQ",
    "q_weight": "EXL2",
    "trellis": "EXL3",
    "W_q": "HQQ",
    "weight_packed": "compressed-tensors' packed integers or FP4",
    "weight._data._data": "quanto's 4 or 2 bits",
}
_BESIDE_PACKED = {
    "biases": "MLX",
    "weight_scales": "EETQ",
    "weight_scale_2": "NVFP4",
    "weight.absmax": "bitsandbytes' 4 bits",
}
WIDE_DTYPES = ("float16", "bfloat16", "float32", "float64")  # which hold true values
_SCALE_WORDS = re.compile("scale|absmax|zero|offset|_zp|g_idx|SCB")
_OF_ACTIVATIONS = re.compile(
    r"_?((input|output|act|activation|x|q|k|v|kv|prob)_(scale|zero_point)(_ub|_inv)?"
    r"|scale_(input|output))"
)
_RENAMED = re.compile(r"(?P<layer>.*\.|)(?:_(?P<torchao>\w+)_qdata|(?P<quanto>\w+)\._data)")


class Scale(NamedTuple):
    naming: Naming
    scale: str
    zero_point: str | None


class ScaleNames:
    """What a checkpoint's names say about quantisation. Only a dtype can confirm it.

    Layers can share a scale. `ties` gives the name under which it is stored.
    """

    def __init__(self, names: Collection[str], ties: Mapping[str, str]) -> None:
        self._names, self._ties = names, ties
        self.stand_ins: dict[str, str] = {}  # a weight that isn't stored: what may hold it
        self.packed: dict[str, str] = {}  # a stored tensor: its format
        self._by_owner: dict[str, list[str]] = defaultdict(list)
        for name in names:
            if name.endswith(("_qdata", "._data")) and (found := _RENAMED.fullmatch(name)):
                self._add_stand_in(found["layer"] + (found["torchao"] or found["quanto"]), name)
            if name.endswith((*_PACKED_VALUES, *_BESIDE_PACKED, "_blocks")):
                self._add_packed(name)
        for name in (*names, *ties):
            if _SCALE_WORDS.search(name):
                self._add_scale(name)

    def scales(self, name: str) -> list[Scale]:
        """The tensors that are named as the scale of `name` by one of the known namings."""
        renamed = _RENAMED.fullmatch(name)
        weight = renamed["layer"] + (renamed["torchao"] or renamed["quanto"]) if renamed else name
        layer, _, last = weight.rpartition(".")
        found = []
        for naming in _NAMINGS:
            values, scale, zero_point = (join(layer, part.format(last)) for part in naming[:3])
            scale, zero_point = self._stored(scale), self._stored(zero_point)
            if values == name and scale in self._names:
                has_zero_point = naming.zero_point and zero_point in self._names
                found.append(Scale(naming, scale, zero_point if has_zero_point else None))
        return found

    def near(self, name: str) -> list[str]:
        """Every name that looks like a scale or an offset of `name`, in any naming."""
        layer, _, last = name.rpartition(".")
        stem = last.removesuffix("_qdata")
        in_layer = self._by_owner.get(layer, [])
        is_weight = stem in ("weight", "_weight", "_data")
        own = [other for other in in_layer if is_weight or stem in other.removeprefix(layer)]
        # Beside a weight named `q`, `q_scale` is its own and not that of an activation.
        exact = [f"{name}_{part}" for part in ("scale", "scale_inv", "zero_point")]
        found = dict.fromkeys(map(self._stored, [*self._by_owner.get(name, []), *own, *exact]))
        return [other for other in found if other != name and other in self._names]

    def _stored(self, name: str) -> str:
        return self._ties.get(name, name)

    def _add_stand_in(self, weight: str, stored: str) -> None:
        if weight not in self._names:
            self.stand_ins[weight] = stored

    def _add_packed(self, name: str) -> None:
        if name.endswith("_blocks") and name.removesuffix("blocks") + "scales" in self._names:
            self.packed[name] = "MXFP4"
            self._add_stand_in(name.removesuffix("_blocks"), name)
        for ending, kind in _PACKED_VALUES.items():
            if f".{name}".endswith(f".{ending}"):
                self.packed[name] = kind
                self._add_stand_in(name.removesuffix(ending) + "weight", name)
        for ending, kind in _BESIDE_PACKED.items():
            if f".{name}".endswith(f".{ending}"):
                self.packed[name.removesuffix(ending) + "weight"] = kind

    def _add_scale(self, name: str) -> None:
        """Its owner is its layer, or its name without such parts as `scales` or `quantizer`."""
        parts = name.split(".")
        if _OF_ACTIVATIONS.fullmatch(parts[-1]):
            return
        plain = [part for part in parts if not (_SCALE_WORDS.search(part) or "quant" in part)]
        owners = {".".join(plain)}
        if _SCALE_WORDS.search(parts[-1]):
            owners.add(".".join(parts[:-1]))
        for owner in owners:
            self._by_owner[owner].append(name)
