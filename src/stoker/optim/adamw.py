"""AdamW8bit, and the choice of a kernel for each parameter."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import overload

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT, StateDict

from stoker import native
from stoker.dtensors import is_dtensor, local
from stoker.errors import ConfigError
from stoker.optim import convert, gpu, moments, shards
from stoker.optim.moments import Moments, State
from stoker.optim.options import ParamGroup, check_options, check_tensors
from stoker.optim.step import Coefficients, Update, cpu_step, reference_step, split_update


class AdamW8bit(Optimizer):
    """`torch.optim.AdamW` with about two bytes of state for each element, not eight.

    Tensors of fewer than 4,096 elements keep float32 state, as do groups with `state_bits=32`.
    `foreach` and `fused` are accepted and change nothing, since the step is always fused.
    `amsgrad`, `capturable` and `differentiable` are refused. Parameters may be DTensors.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        state_bits: int = 8,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "foreach": foreach,
            "capturable": capturable,
            "differentiable": differentiable,
            "fused": fused,
            "state_bits": state_bits,
            # In the groups, because tools that rebuild a state_dict drop any other top-level key.
            "state_version": moments.FORMAT_VERSION,
        }
        check_options(defaults)
        super().__init__(params, defaults)

    def add_param_group(self, param_group: ParamGroup) -> None:
        if isinstance(param_group, dict):  # torch refuses anything else
            check_options(self.defaults | param_group)
        super().add_param_group(param_group)

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], float]) -> float: ...

    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Update each parameter that has a gradient. If it raises, no parameter changes."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        # The kernels work on addresses, which torch.compile cannot trace.
        torch.compiler.disable(self._step)()
        return loss

    @torch.no_grad()
    def _step(self) -> None:
        if torch.cuda.is_available() and torch.cuda.is_current_stream_capturing():
            raise ConfigError(
                "AdamW8bit.step() can't be captured in a CUDA graph: each replay would repeat this "
                "step's learning rate, bias correction and dither. Call it outside the graph."
            )
        pending = [each for group in self.param_groups for each in self._updates(group)]
        _dispatch([part for update in pending for part in _local_parts(update)])
        for update in pending:
            self.state[update.weights]["step"] += 1
        # Autograd did not see the kernels write, and must still notice a graph that is now stale.
        torch.autograd.graph.increment_version([update.weights for update in pending])

    def _updates(self, group: ParamGroup) -> Iterator[Update]:
        coefficients_at = cache(partial(Coefficients.of, group))
        # A parameter that is listed twice must not be given to two threads.
        for parameter in {id(each): each for each in group["params"]}.values():
            if (gradient := parameter.grad) is not None:
                check_tensors(group, parameter, gradient)
                state = self.state[parameter]
                stored = _moments_for(group, parameter, state)
                yield Update(parameter, gradient, stored, coefficients_at(state["step"] + 1))

    def state_dict(self) -> StateDict:
        """For a DTensor, the state is DTensors whose shapes don't depend on the number of ranks."""

        def convert_scales(_: Optimizer, saved: StateDict) -> None:
            for saved_group, group in zip(saved["param_groups"], self.param_groups, strict=True):
                for key, parameter in zip(saved_group["params"], group["params"], strict=True):
                    if key in saved["state"]:
                        saved["state"][key] = shards.with_row_scales(saved["state"][key], parameter)
                        if shards.ROW_SCALES["m_scales"] in saved["state"][key]:
                            saved_group["state_version"] = moments.ROWS_VERSION

        with self.register_state_dict_post_hook(convert_scales, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Load the state of this class, of `torch.optim.AdamW` or of bitsandbytes' AdamW.

        A state that does not fit raises CheckpointError and changes nothing.
        """
        states: dict[Tensor, State] = {}

        # torch would cast codes and scales to the parameter's dtype, so the states bypass it: they
        # are taken out after the user's own pre-hooks, and put in before their post-hooks.
        def take_out(_: Optimizer, saved: StateDict) -> StateDict:
            groups, converted = convert.convert_state_dict(saved, self.param_groups)
            states.update(converted)
            return {"state": {}, "param_groups": groups}

        with (
            self.register_load_state_dict_pre_hook(take_out),
            self.register_load_state_dict_post_hook(
                lambda _: self.state.update(states), prepend=True
            ),
        ):
            super().load_state_dict(state_dict)

    def float32_state_dict(self) -> StateDict:
        """A copy of the state that `torch.optim.AdamW.load_state_dict` takes."""
        return convert.to_torch(self.state_dict(), self.param_groups)


def _moments_for(group: ParamGroup, parameter: Tensor, state: State) -> Moments:
    """The state's tensors, as the kernels need them. Users can edit state; C can't check it."""
    layout = shards.layout_of(parameter, group["state_bits"])
    if not state:
        state.update(step=0, **shards.zeros(layout, parameter))
    elif not shards.fits(state, layout, parameter):
        converted = convert.convert_state(state, group, parameter)
        state.clear()
        state.update(converted)
    return [state[key] for key in layout]


def _local_parts(update: Update) -> Iterator[Update]:
    """The update of this rank's shard. The rest of a block that it begins in is a separate part."""
    parameter, gradient = update.weights, update.gradient
    if not is_dtensor(parameter):
        yield update
        return
    if is_dtensor(gradient) and gradient.placements != parameter.placements:
        gradient = gradient.redistribute(placements=parameter.placements)
    weights, gradient, start = local(parameter), local(gradient), shards.start_of(parameter)
    stored = list(map(local, update.moments))
    if moments.is_8bit(stored) and start % moments.BLOCK:
        weights, gradient = weights.view(-1), gradient.reshape(-1)
        for part in moments.chunks(len(weights), start, longest=len(weights)):
            own = moments.chunk_of(stored, part, start)
            yield Update(
                weights[part], gradient[part], own, update.coefficients, start + part.start
            )
    elif weights.numel():
        yield Update(weights, gradient, stored, update.coefficients, start)


def _dispatch(updates: Sequence[Update]) -> None:
    """Give each update to the fastest path that can take it: C, Triton or the reference."""
    by_device: defaultdict[torch.device, list[Update]] = defaultdict(list)
    for update in updates:
        weights, gradient = update.weights, update.gradient
        if not (_has_memory(weights) and _has_memory(gradient)):
            reference_step([update])
        elif weights.is_contiguous() and gradient.is_contiguous():
            by_device[weights.device].append(update)
        else:
            for chunk in split_update(update):
                _path_for(weights.device)([chunk])
    for device, contiguous in by_device.items():
        _path_for(device)(contiguous)


def _path_for(device: torch.device) -> Callable[[Sequence[Update]], None]:
    if device.type == "cpu":
        return cpu_step if native.is_available() else reference_step
    return gpu.step if gpu.KERNEL.runs_on(device) else reference_step


def _has_memory(tensor: Tensor) -> bool:
    """Fake and meta tensors have no address, nor have the zeros that some backward passes give."""
    return type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__ and tensor.data_ptr() != 0
