"""The private torch APIs that stoker.run uses. Each test fails when its API changes."""

import inspect
import socket
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.optim.lr_scheduler import ChainedScheduler, LinearLR, SequentialLR, StepLR
from torch.utils.checkpoint import checkpoint

from tests.run.distributed.sharded import needs_fsdp
from tests.run.processes import needs_fork, run_ranks


def sgd():
    return torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.5)


def test_wrapped_by_lr_sched_marks_only_a_scheduled_optimizer():
    assert not hasattr(sgd().step, "_wrapped_by_lr_sched")
    assert hasattr(StepLR(sgd(), 1).optimizer.step, "_wrapped_by_lr_sched")


def test_last_lr_is_where_a_schedulers_state_repeats_the_learning_rate():
    state = StepLR(sgd(), 1).state_dict()
    assert {key for key, value in state.items() if value == [0.5]} == {"base_lrs", "_last_lr"}


def test_indices_and_values_of_a_sparse_tensor_are_not_coalesced():
    tensor = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], [2], check_invariants=True)
    assert (tensor._indices().tolist(), tensor._values().tolist()) == ([[1, 1]], [2.0, 3.0])


def test_torch_dispatch_tells_a_dtensor_from_a_parameter():
    from torch.distributed.tensor import DTensor

    assert torch.nn.Parameter.__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    assert DTensor.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def test_torchruns_launcher_classes_take_the_arguments_that_nproc_passes():
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError, ProcessFailure
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    passed = {"min_nodes", "max_nodes", "nproc_per_node", "max_restarts", "run_id"}
    passed |= {"rdzv_backend", "rdzv_endpoint", "local_addr"}
    assert passed <= inspect.signature(LaunchConfig).parameters.keys()
    assert list(inspect.signature(elastic_launch).parameters)[:2] == ["config", "entrypoint"]
    assert SignalException("", 15).sigval == 15
    failure = ChildFailedError("", {0: ProcessFailure(0, 1, -9, "")}).failures[0]
    assert (failure.exitcode, failure.signal_name()) == (-9, "SIGKILL")
    assert failure.timestamp > 0


def lose_a_peer():
    dist.init_process_group("gloo")
    group = dist.new_group(backend="gloo")
    dist.barrier(group)
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError, match="gloo"):
            dist.all_reduce(torch.zeros(1), group=group)


def wait_for_a_peer():
    dist.init_process_group("gloo")
    group = dist.new_group(backend="gloo")
    if dist.get_rank() == 0:
        options = dist.AllreduceOptions()
        options.timeout = timedelta(seconds=0.1)
        with pytest.raises(RuntimeError, match=r"(?i)gloo.*timed out"):
            group.allreduce([torch.zeros(1)], options).wait()
    dist.barrier()


@needs_fork
@pytest.mark.parametrize("script", [lose_a_peer, wait_for_a_peer])
def test_gloos_errors_name_gloo_and_a_timeout(script):
    run_ranks(script, world_size=2).check()


def test_with_an_agent_store_rank_zero_is_only_a_client(monkeypatch):
    listener = socket.create_server(("127.0.0.1", 0))
    address, port = listener.getsockname()
    store = dist.TCPStore(address, port, is_master=True, master_listen_fd=listener.detach())
    store.set("key", "value")
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
    monkeypatch.setenv("MASTER_ADDR", address)
    monkeypatch.setenv("MASTER_PORT", str(port))
    found, _, _ = next(dist.rendezvous("env://", 0, 1))
    assert found.check(["key"])


def test_schedulers_is_where_a_composite_scheduler_keeps_its_parts():
    optimizer = sgd()
    parts = [StepLR(optimizer, 1), StepLR(optimizer, 2)]
    for whole in (SequentialLR(optimizer, parts, [1]), ChainedScheduler(parts)):
        assert list(whole._schedulers) == parts
        assert whole.state_dict()["_schedulers"] == [part.state_dict() for part in parts]
    assert SequentialLR(optimizer, parts, [3]).state_dict()["_milestones"] == [3]


def test_initial_step_repeats_what_a_schedulers_constructor_did():
    optimizer = sgd()
    scheduler = LinearLR(optimizer, start_factor=0.25)
    state = scheduler.state_dict()
    optimizer.param_groups[0]["lr"], scheduler.last_epoch = 0.5, -1
    scheduler._initial_step()
    assert (optimizer.param_groups[0]["lr"], scheduler.state_dict()) == (0.125, state)


def test_get_lr_is_silent_when_a_scheduler_is_marked_as_stepping(recwarn):
    scheduler = LinearLR(sgd())
    scheduler._get_lr_called_within_step = True
    scheduler.get_lr()
    assert not recwarn


def test_variable_is_the_leaf_of_a_node_in_the_graph():
    leaf = torch.ones(1, requires_grad=True)
    assert leaf.sum().grad_fn.next_functions[0][0].variable is leaf


def test_update_count_of_a_metric_is_kept_in_a_private_attribute():
    metric = pytest.importorskip("torchmetrics").SumMetric()
    metric._update_count = 3
    assert metric.update_count == 3


def look_inside_wrappers():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    dist.init_process_group("gloo")
    layer = torch.nn.Linear(2, 2)
    model = torch.nn.parallel.DistributedDataParallel(layer, find_unused_parameters=True)
    assert not model.parameters_to_ignore
    sharded = ZeroRedundancyOptimizer(layer.parameters(), torch.optim.Adam)
    model(torch.ones(2)).sum().backward()
    sharded.step()
    assert [id(p) for p in sharded.optim.state] == [id([layer.weight, layer.bias][dist.get_rank()])]
    with pytest.raises(RuntimeError, match="mark a variable ready only once"):
        layer.forward = lambda x: checkpoint(layer.weight.mul, x + layer.bias, use_reentrant=True)
        model(torch.ones(2)).sum().backward()


@needs_fork
def test_ddps_ignored_names_and_error_and_the_inner_optimizer_of_a_sharded_one():
    run_ranks(look_inside_wrappers, world_size=2).check()


def test_a_module_keeps_its_parameters_and_children_in_dicts():
    model = torch.nn.Sequential(layer := torch.nn.Linear(1, 1, bias=False))
    assert list(model._modules.values()) == [layer]
    assert layer._parameters == {"weight": layer.weight, "bias": None}


def test_every_pipeline_stage_has_one_base_class_and_a_group_size():
    from torch.distributed.pipelining import stage

    assert issubclass(stage.PipelineStage, stage._PipelineStageBase)
    assert "self.group_size" in inspect.getsource(stage._PipelineStageBase.__init__)


@needs_fsdp
def test_fsdp_keeps_each_gathered_copy_and_its_methods_show_who_made_them():
    from torch.distributed import fsdp
    from torch.distributed.fsdp._fully_shard import _fsdp_param, _fsdp_param_group

    assert "_get_fsdp_state()" in (reshard := inspect.getsource(fsdp.FSDPModule.reshard))
    assert "._fsdp_param_groups" in reshard
    assert "self.fsdp_params =" in inspect.getsource(_fsdp_param_group.FSDPParamGroup)
    assert {"_unsharded_param", "sharded_param"} <= _fsdp_param.FSDPParam.__annotations__.keys()
    assert "wrapped_method.__get__" in inspect.getsource(fsdp.register_fsdp_forward_method)
