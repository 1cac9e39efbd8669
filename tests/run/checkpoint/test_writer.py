"""Tensors that have not changed are stored once, and no change is missed."""

import ctypes
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file

import stoker
from stoker.errors import CheckpointError
from tests.run.scripts import opened

SIZE = 300_000  # a little over the least that is shared


def tensors(trained=10):
    generator = torch.Generator().manual_seed(0)
    base = torch.rand(SIZE, generator=generator)
    return {"base": base, "trained": torch.zeros(trained)}


def added_bytes(checkpoints):
    seen, added = set(), []
    for checkpoint in checkpoints:
        sizes = {path.stat().st_ino: path.stat().st_size for path in checkpoint.iterdir()}
        added.append(sum(sizes[inode] for inode in sizes.keys() - seen))
        seen |= sizes.keys()
    return added


def train(folder, held, steps, change=lambda number: None, **settings):
    with opened(folder, **{"keep": 9} | settings) as run:
        run.track(**held)
        for step in run.steps(run.shard(range(9)), steps=steps):
            list(step)
            held["trained"] += 1
            change(step.number)
    return sorted((folder / "checkpoints").iterdir())


def assert_holds(checkpoint, expected):
    builder = stoker.VarBuilder.open(checkpoint)
    assert set(builder.names()) == expected.keys()
    for name, tensor in expected.items():
        assert builder.get(name).numpy().tobytes() == tensor.numpy().tobytes()


def test_a_frozen_tensor_is_stored_once_also_over_a_resume(tmp_path):
    train(tmp_path, tensors(), 2)
    checkpoints = train(tmp_path, held := tensors(), 4)
    first, *later = added_bytes(checkpoints)
    assert max(later) < first / 100
    assert_holds(checkpoints[-1], held)
    assert held["trained"][0] == 4


def test_a_smaller_part_that_stays_gets_a_file_of_its_own(tmp_path):
    checkpoints = train(tmp_path, held := tensors(2 * SIZE), 4)
    assert [round(each / (4 * SIZE)) for each in added_bytes(checkpoints)] == [3, 3, 2, 2]
    (shared,) = checkpoints[-1].glob("unchanged-*")
    assert list(load_file(shared)) == ["base"]
    assert_holds(checkpoints[-1], held)


def through_data(base):
    base.data[SIZE // 3] += 1


def from_c(base):
    ctypes.c_uint8.from_address(base.data_ptr() + base.nbytes - 4).value ^= 1


def by_a_swap(base):
    base.numpy()[[5, 6]] = base.numpy()[[6, 5]]


def of_shape(base):
    base.data = base.data.view(2, -1)


@pytest.mark.parametrize("change", [through_data, from_c, by_a_swap, of_shape])
def test_a_change_that_torch_does_not_count_is_saved(tmp_path, change):
    held = tensors()
    checkpoints = train(tmp_path, held, 4, lambda number: number == 3 and change(held["base"]))
    assert held["base"]._version == 0
    assert [round(each / (4 * SIZE)) for each in added_bytes(checkpoints)] == [1, 0, 1, 0]
    assert_holds(checkpoints[-1], held)
    assert_holds(checkpoints[1], tensors() | {"trained": torch.full([10], 2.0)})


def test_a_tensor_that_changes_back_is_not_confused_with_its_older_copy(tmp_path):
    held = tensors() | {"sign": torch.ones(2)}
    checkpoints = train(tmp_path, held, 3, lambda _: held["sign"].neg_())
    signs = [stoker.VarBuilder.open(each).get("sign")[0] for each in checkpoints]
    assert signs == [-1, 1, -1]


def test_a_deleted_tensor_is_gone_from_later_checkpoints(tmp_path):
    held = tensors() | {"extra": {"once": torch.ones(2)}}
    checkpoints = train(tmp_path, held, 3, lambda number: number == 2 and held["extra"].clear())
    del held["extra"]
    assert_holds(checkpoints[-1], held)


def test_a_checkpoint_needs_no_other(tmp_path):
    (last,) = train(tmp_path / "first", tensors(), 3, keep=1)
    shutil.copytree(last, tmp_path / "copy/checkpoints" / last.name)
    shutil.rmtree(tmp_path / "first")
    train(tmp_path / "copy", held := tensors() | {"base": torch.zeros(SIZE)}, 3)
    assert torch.equal(held["base"], tensors()["base"])


def test_without_hard_links_all_is_written(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)
    checkpoints = train(tmp_path, held := tensors(), 2)
    assert min(added_bytes(checkpoints)) > 4 * SIZE
    assert_holds(checkpoints[-1], held)


def flip_a_bit(path):
    with path.open("r+b") as file:
        file.seek(SIZE)
        byte = file.read(1)[0]
        file.seek(SIZE)
        file.write(bytes([byte ^ 1]))


def test_a_damaged_file_is_neither_linked_to_nor_loaded(tmp_path):
    with opened(tmp_path) as run:
        run.track(**(held := tensors()))
        flip_a_bit(run.save() / "tensors.safetensors")
        held["trained"] += 1
        assert_holds(run.save(), held)
        held["trained"] += 1
        flip_a_bit(next(run.save().glob("unchanged-*")))
    with pytest.raises(CheckpointError, match=r"unchanged-\w+\.safetensors doesn't match"):
        opened(tmp_path)


def test_tensors_whose_header_would_pass_the_limit_go_to_several_files(tmp_path, monkeypatch):
    def many():
        return tensors() | {f"sample{index}": torch.full([2], index) for index in range(90)}

    monkeypatch.setattr("stoker.limits.HEADER_BYTES", 6000)
    train(tmp_path, many(), 2)
    checkpoints = train(tmp_path, held := many(), 3)
    assert held["trained"][0] == 3
    assert len(list(checkpoints[0].glob("*.safetensors"))) > 1
    assert_holds(checkpoints[-1], held)
