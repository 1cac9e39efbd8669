import gc
import mmap
import os
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save, save_file
from torch.utils._python_dispatch import TorchDispatchMode

from stoker.errors import WeightsError
from stoker.weights import VarBuilder, load_weights, save_weights
from stoker.weights.files.header import DTYPES
from tests.weights.files.handmade import bits, shifted

WINDOW_BYTES = "stoker.weights.files.safetensors.WINDOW_BYTES"
ALL_DTYPES = [getattr(torch, name) for name, _ in DTYPES.values()]
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("mapped")


@st.composite
def tensors_of(draw, dtype):
    packed = dtype == torch.float4_e2m1fn_x2  # the library has no scalar of it
    shape = draw(st.lists(st.integers(0, 4), min_size=packed, max_size=3))
    tensor = torch.empty(shape, dtype=dtype)
    if tensor.numel():
        raw = torch.tensor(list(draw(st.binary(min_size=tensor.nbytes, max_size=tensor.nbytes))))
        tensor.view(-1).view(torch.uint8).copy_(raw % 2 if dtype == torch.bool else raw)
    return tensor


@pytest.mark.parametrize("dtype", ALL_DTYPES, ids=str)
@settings(max_examples=10, deadline=None, database=None)
@given(data=st.data(), remainder=st.integers(0, 7))
def test_every_dtype_agrees_with_the_library_at_any_alignment(folder, dtype, data, remainder):
    names = st.text(max_size=5)
    tensors = data.draw(st.dictionaries(names, tensors_of(dtype), max_size=3))
    tensors["no values"] = torch.empty(0, 2, dtype=dtype)
    if dtype != torch.float4_e2m1fn_x2:
        tensors["a scalar"] = torch.ones(dtype.itemsize, dtype=torch.uint8).view(dtype)[0]
    content = shifted(save(tensors), remainder)
    path = folder / f"{os.urandom(8).hex()}.safetensors"
    path.write_bytes(content)
    expected = {name: bits(tensor) for name, tensor in load_file(path).items()}

    for vb in VarBuilder.open(path), VarBuilder.from_bytes(content):
        for _ in "mapped", "copied":
            read = {name: vb.get(name) for name in vb.names()}
            assert {name: bits(tensor) for name, tensor in read.items()} == expected
            assert all(tensor.data_ptr() % dtype.itemsize == 0 for tensor in read.values())
    written = load_file(save_weights(tensors, path))
    assert {name: bits(tensor) for name, tensor in written.items()} == expected


@settings(max_examples=120, deadline=None, database=None)
@given(
    shape=st.lists(st.integers(0, 7), min_size=1, max_size=3),
    dim=st.integers(0, 5),
    world_size=st.integers(1, 4),
    dtype=st.sampled_from([None, torch.bfloat16, torch.float64]),
    window=st.sampled_from([8, 24, 100, 1 << 20]),
    remainder=st.integers(0, 7),
)
def test_shards_and_casts_agree_with_tensor_split(
    folder, shape, dim, world_size, dtype, window, remainder
):
    whole = torch.randn(shape)
    dim = dim % (2 * len(shape)) - len(shape)
    content = shifted(save({"w": whole}), remainder)
    path = folder / f"{os.urandom(8).hex()}.safetensors"
    path.write_bytes(content)
    sources = VarBuilder.open(path), VarBuilder.from_bytes(content)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(WINDOW_BYTES, window)
        for vb in *sources, VarBuilder.from_tensors({"w": whole}):
            for rank, part in enumerate(whole.to(dtype).tensor_split(world_size, dim)):
                read = vb.to(dtype).get("w", shape, shard=(dim, rank, world_size))
                assert read.is_contiguous()
                assert bits(read) == bits(part)


def test_training_changes_neither_the_source_nor_another_reader(tmp_path):
    original = {"w": torch.arange(6.0)}
    save_file(original, tmp_path / "w.safetensors")
    torch.save(original, tmp_path / "w.pt")
    content = save(original)
    files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    builders = [*map(VarBuilder.open, files), VarBuilder.from_bytes(content)]

    for vb in *builders, VarBuilder.from_tensors(original):
        with ThreadPoolExecutor(4) as pool:
            trained, *others = pool.map(vb.get, ["w"] * 8)
        assert len({tensor.data_ptr() for tensor in (trained, *others)}) == 8
        for tensor in trained, *others:
            tensor.add_(1)
        assert vb.get("w").tolist() == [0, 1, 2, 3, 4, 5]
    assert {path: path.read_bytes() for path in files} == files
    assert content == save({"w": torch.arange(6.0)}) == save(original)


def test_a_buffer_is_not_copied():
    content = bytearray(save({"big": torch.zeros(1 << 20), "small": torch.zeros(1).byte()}))
    tracemalloc.start()
    vb = VarBuilder.from_bytes(content)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    content[-1] = 7
    assert peak < len(content) / 10
    assert vb.get("small").item() == 7


def test_any_kind_of_buffer_is_read():
    content = save({"w": torch.ones(2)})
    mapping = mmap.mmap(-1, len(content))
    mapping.write(content)
    for buffer in mapping, memoryview(content).cast("I"):
        assert VarBuilder.from_bytes(buffer).get("w").tolist() == [1, 1]


class Copies(TorchDispatchMode):
    """The bytes of each host tensor that an operator makes, or copies to another device."""

    def __init__(self):
        super().__init__()
        self.on_host, self.sent = [0], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if operator is torch.ops.aten.copy_.default and result.is_meta:
            self.sent.append(args[1].nbytes)
        elif isinstance(result, torch.Tensor) and result.is_cpu:
            self.on_host.append(result.nbytes)
        return result


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@pytest.mark.parametrize("remainder", [0, 3])
def test_weights_stream_to_a_device_in_small_pieces(tmp_path, monkeypatch, dtype, remainder):
    monkeypatch.setattr(WINDOW_BYTES, 4096)
    layer = torch.nn.Linear(100, 100)
    path = tmp_path / "w.safetensors"
    path.write_bytes(shifted(save(layer.state_dict()), remainder))
    with Copies() as copies:
        load_weights(layer, path, device="meta", dtype=dtype)
    assert layer.weight.is_meta
    assert layer.weight.dtype == (dtype or torch.float32)
    assert sum(copies.sent) == 4 * (100 * 100 + 100)
    assert max(copies.on_host) <= 4096


def test_a_shard_reads_only_its_part(tmp_path):
    save_file({"w": torch.zeros(10, 7)}, tmp_path / "w.safetensors")
    vb = VarBuilder.open(tmp_path, device="meta")
    with Copies() as copies:
        vb.get("w", shard=(0, 2, 3))
        vb.get("w", shard=(1, 0, 3))
    assert copies.sent == [4 * 3 * 7, 4 * 10 * 3]


@linux_only
def test_only_a_tensor_wanted_as_stored_keeps_the_file_mapped(tmp_path):
    path = tmp_path / "w.safetensors"
    save_file({str(n): torch.ones(4) for n in range(300)}, path)

    def mappings():
        return Path("/proc/self/maps").read_text().count(str(path))

    def descriptors():
        return sum(link.resolve() == path for link in Path("/proc/self/fd").iterdir())

    vb = VarBuilder.open(path)
    cast = vb.get("0", dtype=torch.bfloat16)
    assert (mappings(), cast.sum()) == (0, 4)
    tensors = [vb.get(name) for name in vb.names()]
    assert (mappings(), descriptors()) == (1, 2)
    del vb
    assert sum(tensors).tolist() == [300] * 4
    del tensors
    gc.collect()
    assert (mappings(), descriptors()) == (0, 0)


@pytest.mark.parametrize(("name", "write"), [("w.safetensors", save_file), ("w.pt", torch.save)])
def test_a_file_rewritten_in_place_is_an_error_and_not_a_crash(tmp_path, name, write):
    path = tmp_path / name
    write({"w": torch.ones(5000)}, path)
    vb = VarBuilder.open(path)
    os.truncate(path, 100)
    with pytest.raises(WeightsError, match="rewritten while it was open"):
        vb.get("w")


def test_metadata_is_what_the_library_reads(tmp_path):
    path = tmp_path / "w.safetensors"
    save_file({"w": torch.ones(1)}, path, {"note": "é\n"})
    assert VarBuilder.open(path).metadata == safe_open(path, "pt").metadata()
