"""A resume reads tensors into place, a chunk at a time."""

import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

from tests.run.scripts import assert_same_bits, opened, take_steps


@pytest.mark.parametrize("limit", [8, 40, 200])
def test_chunks_of_any_size_make_up_the_tensor(tmp_path, monkeypatch, limit):
    monkeypatch.setattr("stoker.run.checkpoint.tensor_bytes.CHUNK_BYTES", limit)
    values = torch.arange(210.0).view(2, 3, 5, 7)
    for own in (
        values.contiguous(memory_format=torch.channels_last),
        torch.zeros(7, 5, 3, 2).permute(3, 2, 1, 0),
    ):
        with opened(tmp_path) as run:
            run.track(own=own)
            run.save()
        assert torch.equal(own, values)


@pytest.mark.parametrize(
    "holder", [lambda model: model, lambda model: dict(model.named_parameters())]
)
def test_a_resume_allocates_the_optimizers_state_and_little_else(tmp_path, monkeypatch, holder):
    monkeypatch.setattr("stoker.run.checkpoint.tensor_bytes.CHUNK_BYTES", 4096)
    with opened(tmp_path) as run:
        trained = nn.Linear(4, 10_000)
        run.track(
            model=holder(trained), optimizer=(optimizer := torch.optim.Adam(trained.parameters()))
        )
        take_steps(run, trained, optimizer, steps=1)
    model = nn.Linear(4, 10_000)
    optimizer = torch.optim.Adam(model.parameters())
    with (
        profile(activities=[ProfilerActivity.CPU], profile_memory=True) as seen,
        opened(tmp_path) as run,
    ):
        run.track(optimizer=optimizer, model=holder(model))
        model.weight.data.zero_()  # as pretrained weights would, so that it is restored twice
        take_steps(run, model, optimizer, steps=1)
    assert_same_bits(model, trained)
    large = [
        each.self_cpu_memory_usage for each in seen.events() if each.self_cpu_memory_usage > 20_000
    ]
    assert sum(large) == 2 * (model.weight.nbytes + model.bias.nbytes)


class Resets(nn.Linear):
    def load_state_dict(self, state, **options):
        self.reset_parameters()
        return super().load_state_dict(state, **options)


class Transposes(nn.Linear):
    def _save_to_state_dict(self, destination, prefix, keep_vars):
        destination["weight"] = self.weight.detach().T

    def _load_from_state_dict(self, state, *_):
        self.weight.data.copy_(state["weight"].T)


class Caches(nn.Linear):
    def _load_from_state_dict(self, *arguments):
        super()._load_from_state_dict(*arguments)
        self.total = self.weight.sum()


@pytest.mark.filterwarnings("ignore:run.track was not given the optimizer")
@pytest.mark.parametrize("kind", [Resets, Transposes, Caches])
def test_a_module_that_loads_in_its_own_way_is_restored(tmp_path, kind):
    with opened(tmp_path) as run:
        run.track(model=(trained := kind(4, 4, bias=False)))
        take_steps(run, trained, torch.optim.SGD(trained.parameters()), steps=1)
    with opened(tmp_path) as run:
        run.track(model=(model := kind(4, 4, bias=False)))
        assert_same_bits(model, trained)
        model.load_state_dict(kind(4, 4, bias=False).state_dict())
        take_steps(run, model, steps=1)
    assert_same_bits(model, trained)
    assert kind is not Caches or model.total == trained.weight.sum()


def test_the_checkpoint_being_resumed_is_not_pruned_before_it_is_read(tmp_path):
    with opened(tmp_path) as run:
        run.track(early=torch.ones(2), late=torch.ones(3))
        run.save()
    with opened(tmp_path, keep=1) as run:
        run.track(early=torch.zeros(2))
        run.save()
        run.track(late=(late := torch.zeros(3)))
    assert late.tolist() == [1, 1, 1]
