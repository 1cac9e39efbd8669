"""Names and tensors as a file holds them, for weights and for a run's checkpoints alike."""

import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

WRAPPER_PARTS = ("module", "_orig_mod")  # that DistributedDataParallel and torch.compile add


def plain_state(module: nn.Module) -> dict[str, Any]:
    return {plain_name(module, key): value for key, value in module.state_dict().items()}


def plain_name(module: nn.Module, key: str) -> str:
    """A `state_dict` key without what DDP and torch.compile add to it, at any depth."""
    compiler = sys.modules.get("torch._dynamo.eval_frame")  # slow to import, if nothing did yet
    compiled = (compiler.OptimizedModule,) if compiler else ()
    kept = []
    owner: object = module
    for part in key.split("."):
        is_wrapper = isinstance(owner, (DistributedDataParallel, DataParallel, *compiled))
        if not (is_wrapper and part in WRAPPER_PARTS):
            kept.append(part)
        owner = getattr(owner, part, None)
    return ".".join(kept)


def separate(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Contiguous CPU tensors that share no memory, as safetensors wants, with few copies."""
    separated, storages = {}, set()
    for name, tensor in tensors.items():
        dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
        storage = dense.untyped_storage().data_ptr()
        separated[name] = dense.clone() if storage in storages else dense
        storages.add(storage)
    return separated
