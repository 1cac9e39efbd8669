"""Safetensors made by hand, so that they can be made wrong."""

import json

import torch


def raw_file(header, data=b"", *, data_start_mod_8=0):
    text = (header if isinstance(header, str) else json.dumps(header)).encode()
    text += b" " * ((data_start_mod_8 - len(text)) % 8)
    return len(text).to_bytes(8, "little") + text + data


def entry(shape, start, stop, dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, stop]}


def shifted(content, remainder):
    """The same file, with its tensors starting `remainder` bytes past a multiple of eight."""
    end = 8 + int.from_bytes(content[:8], "little")
    return raw_file(content[8:end].decode(), content[end:], data_start_mod_8=remainder)


def bits(tensor):
    """Equal for tensors that are the same in every way, NaNs included."""
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.detach().reshape(-1))
    return tensor.dtype, tuple(tensor.shape), flat.view(torch.uint8).tolist() if len(flat) else []
