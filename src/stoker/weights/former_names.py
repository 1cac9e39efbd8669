"""transformers renames its layers between versions, and keeps a table of what they were called."""

import sys
from collections import Counter
from collections.abc import Iterable
from importlib import import_module

from torch import nn

from stoker.weights.names import natural_order


def present_names(module: nn.Module, stored: Iterable[str]) -> dict[str, str]:
    """{what a transformers model calls a tensor now: its stored name}. Empty for other modules.

    Tensors that transformers would split, join or permute are left out, as are several that it
    would give one name.
    """
    if (modeling := sys.modules.get("transformers.modeling_utils")) is None:
        return {}
    models = (part for part in module.modules() if isinstance(part, modeling.PreTrainedModel))
    if (model := next(models, None)) is None:
        return {}
    try:
        renamed = _renamed(model, sorted(stored, key=natural_order))  # some rules rely on order
    except (AttributeError, ImportError, TypeError, ValueError):  # the table is not a stable API
        return {}
    uses = Counter(renamed.values())
    return {now: name for name, now in renamed.items() if uses[now] == 1}


def _renamed(model: nn.Module, stored: list[str]) -> dict[str, str]:
    table = import_module("transformers.conversion_mapping")
    loading = import_module("transformers.core_model_loading")
    rules = table.get_model_conversion_mapping(model, add_legacy=False)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    results = {name: loading.rename_source_key(name, renamings, converters) for name in stored}
    return {name: now for name, (now, converter) in results.items() if converter is None}
