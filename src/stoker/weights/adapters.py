"""The names of a module that holds PEFT adapters, as PEFT's files and a base model's spell them.

The module has q.base_layer.weight and q.lora_A.default.weight. The base model's file has q.weight,
and the adapter's has q.lora_A.weight, without the adapter's name.
"""

import re
from collections.abc import Collection, Iterator, Mapping

from torch import nn

from stoker.weights.names import join

ADAPTER_CONFIG = "adapter_config.json"
LORA_NAME = re.compile(r"(^|[._])lora[._]")

_COPIES = "modules_to_save"  # holds each adapter's trained copy of a whole layer
_WRAPPED = ("base_layer", "original_module")
_SAVED_ENDINGS = {
    "lora_magnitude_vector.weight": "lora_magnitude_vector",
    "prompt_encoder.embedding.weight": "prompt_embeddings",
}
_SCALING = ("lora_alpha", "use_rslora", "alpha_pattern")  # settings that no shape gives away


class Adapters:
    def __init__(self, module: nn.Module, names: Collection[str]) -> None:
        self._configs = {
            name: config
            for layer in module.modules()
            if isinstance(configs := getattr(layer, "peft_config", None), Mapping)
            for name, config in configs.items()
        }
        self._entries = set(self._adapter_entries(module))
        self.adapter_of = {name: found for name in names if (found := self._split(name)[1])}

    def saved_name(self, name: str) -> str:
        before, adapter, after = self._split(name)
        if not adapter:
            return name
        saved = join(before.removesuffix(_COPIES).removesuffix("."), after)
        for ending, saved_ending in _SAVED_ENDINGS.items():
            if saved.endswith(ending):
                return saved.removesuffix(ending) + saved_ending
        return saved

    def base_name(self, name: str) -> str:
        name = self.saved_name(name) if self.is_copy(name) else name
        return ".".join(part for part in name.split(".") if part not in _WRAPPED)

    def is_copy(self, name: str) -> bool:
        return self._split(name)[0].endswith(_COPIES)

    def scaling_differences(self, adapter: str, saved: Mapping[str, object]) -> list[str]:
        own = vars(self._configs[adapter]) if adapter in self._configs else {}
        return [
            f"{key} is {saved[key]!r} in {ADAPTER_CONFIG}, but {own[key]!r} in the module"
            for key in _SCALING
            if key in own and key in saved and (own[key] or None) != (saved[key] or None)
        ]

    def _adapter_entries(self, module: nn.Module) -> Iterator[str]:
        """PEFT keeps an adapter's tensors in dictionaries, under the adapter's name."""
        for path, layer in module.named_modules(remove_duplicate=False):
            last = path.rpartition(".")[2]
            if last.startswith("lora_") or last == _COPIES or self._configs:
                keys = list(layer) if isinstance(layer, nn.ModuleDict | nn.ParameterDict) else []
                if not self._configs or self._configs.keys() >= set(keys):
                    yield from (join(path, key) for key in keys)

    def _split(self, name: str) -> tuple[str, str, str]:
        """What comes before the adapter's name, that name, and what follows. Or empty strings."""
        parts = name.split(".") if self._entries else []
        for place, part in enumerate(parts):
            if ".".join(parts[: place + 1]) in self._entries:
                return ".".join(parts[:place]), part, ".".join(parts[place + 1 :])
        return "", "", ""
