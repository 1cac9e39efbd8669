"""The private or unstable APIs that stoker.weights uses. Each test fails if its API changes."""

import io
import os
import pickle
import sys
import zipfile

import pytest
import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from stoker.errors import WeightsError
from stoker.weights import VarBuilder, names


@pytest.fixture
def vit():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 2}
    return transformers.ViTModel(transformers.ViTConfig(**sizes, num_hidden_layers=1))


def test_tensor_make_subclass():
    class Marked(nn.Parameter):
        pass

    data = torch.ones(2)
    made = torch.Tensor._make_subclass(Marked, data, True)
    assert (type(made), made.requires_grad, made.is_leaf) == (Marked, True, True)
    assert made.data_ptr() == data.data_ptr()


def test_module_parameters_and_buffers():
    layer, weight, mean = nn.BatchNorm1d(2), nn.Parameter(torch.ones(2)), torch.ones(2)
    assert (layer._parameters | layer._buffers).keys() == layer.state_dict().keys()
    layer._parameters["weight"], layer._buffers["running_mean"] = weight, mean
    assert layer.weight is weight
    assert layer.running_mean is mean


def test_multihead_attention_reset_parameters():
    attention = nn.MultiheadAttention(4, 2)
    nn.init.zeros_(attention.in_proj_weight)
    nn.MultiheadAttention._reset_parameters(attention)
    assert attention.in_proj_weight.any()


def test_optimized_module_and_orig_mod():
    compiled = torch.compile(nn.Linear(1, 1, bias=False), backend="eager")
    assert isinstance(compiled, sys.modules["torch._dynamo.eval_frame"].OptimizedModule)
    assert list(compiled.state_dict()) == ["_orig_mod.weight"]


def test_weak_id_key_dictionary():
    table, kept, dropped = WeakIdKeyDictionary(), torch.ones(2), torch.ones(2)
    assert [table.setdefault(key, n) for n, key in enumerate([kept, dropped, kept])] == [0, 1, 0]
    del dropped
    assert len(table) == 1


def torch_save(content, **options):
    torch.save(content, buffer := io.BytesIO(), **options)
    return buffer.getvalue()


def test_layout_of_torch_save_files(tmp_path):
    """The function makes torch.load refuse the file, so that stoker reads it itself."""
    tensors = {"v2": torch.rand(2, 3).T, "v3": torch.ones(2, dtype=torch.uint16)}
    (tmp_path / "w.pt").write_bytes(
        torch_save({"f": os.getcwd, "layer": nn.Linear(1, 1), **tensors})
    )
    vb = VarBuilder.open(tmp_path)
    assert set(vb.names()) == {*tensors, "layer.weight", "layer.bias"}
    assert all(vb.get(name).tolist() == tensor.tolist() for name, tensor in tensors.items())


def test_text_of_torch_load_error_for_torchscript(tmp_path):
    """torch knows such a file by its constants.pkl. Version 2.16 can't write one."""
    torch.save({}, tmp_path / "w.pt")
    with zipfile.ZipFile(tmp_path / "w.pt", "a") as archive:
        archive.writestr("w/constants.pkl", pickle.dumps(()))
    with pytest.raises(WeightsError, match="is a TorchScript program"):
        VarBuilder.open(tmp_path)


def test_text_of_torch_load_error_for_the_format_before_zip(tmp_path):
    """Newer versions of torch refuse the format, and stoker then reads it itself."""
    torch.save({"w": torch.ones(1)}, tmp_path / "w.pt", _use_new_zipfile_serialization=False)
    assert VarBuilder.open(tmp_path).names() == ["w"]


def test_transformers_conversion_mapping_and_core_model_loading(vit):
    """load_weights ignores a failure of this function, so it is called directly."""
    old = "encoder.layer.0.attention.attention.query.weight"
    [new] = names._transformers_renames(vit, [old]).values()
    assert new != old
    assert new in vit.state_dict()


def test_transformers_init_weights(vit):
    token = vit.embeddings.cls_token = nn.Parameter(torch.full((1, 1, 4), torch.nan))
    vit._init_weights(vit.embeddings)
    assert token.isfinite().all()
