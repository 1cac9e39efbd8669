"""Check saved optimizer state, and convert it: from torch or bitsandbytes, and back to torch."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import StateDict

from stoker.dtensors import is_dtensor, local
from stoker.errors import CheckpointError, ConfigError
from stoker.optim import moments, shards
from stoker.optim.moments import FORMAT_VERSION, ROWS_VERSION, Moments, State, StateLayout
from stoker.optim.options import ParamGroup, check_options, describe
from stoker.optim.step import flat_chunk

_OWN_OPTIONS = ("state_bits", "state_version")
# Implementation switches of torch's AdamW, and settings of bitsandbytes' other optimizers.
_IGNORED_OPTIONS = (
    "foreach",
    "fused",
    "capturable",
    "differentiable",
    "decoupled_weight_decay",
    "alpha",
    "t_alpha",
    "t_beta3",
)
_ADVICE = "Build the optimizer as it was when the state was saved, or start with a fresh one."

MomentReader = Callable[[slice], tuple[Tensor, Tensor]]  # m and v of a chunk, in float32
CodeReader = Callable[[slice], tuple[Moments, Moments]]  # its codes, and each element's scales

_BITSANDBYTES_WRAPPER = "__bnb_optimizer_quant_state__"  # holds all but the step, from 0.49.2
_BITSANDBYTES_BLOCKS = (256, 2048)  # from 0.44.0, and before. The size is not stored.


def convert_state_dict(
    saved: StateDict, groups: Sequence[ParamGroup]
) -> tuple[list[ParamGroup], dict[Tensor, State]]:
    """The saved groups' settings, and a copy of each parameter's state on its device."""
    _check_structure(saved, groups)
    settings = [
        _settings(theirs, ours) for theirs, ours in zip(saved["param_groups"], groups, strict=True)
    ]
    states = {}
    for setting, group in zip(settings, groups, strict=True):
        loaded_group = group | {"state_bits": setting["state_bits"]}
        for key, parameter in zip(setting["params"], group["params"], strict=True):
            if state := saved["state"].get(key):
                states[parameter] = convert_state(state, loaded_group, parameter)
    return settings, states


def convert_state(state: object, group: ParamGroup, parameter: Tensor) -> State:
    """A copy of any known optimizer's state for the parameter, in the form its group asks for."""
    try:
        if not isinstance(state, Mapping):
            raise CheckpointError(f"expected a dict, but found {type(state).__name__}")
        layout = shards.layout_of(parameter, group["state_bits"])
        return {**_copy_moments(state, parameter, layout), "step": _step_of(state)}
    except CheckpointError as error:
        where = f"The optimizer state does not fit {describe(group, parameter)}"
        raise CheckpointError(f"{where}: {error}. {_ADVICE}") from None


def to_torch(saved: StateDict, groups: Sequence[ParamGroup]) -> StateDict:
    """A copy of a `state_dict` in the form that `torch.optim.AdamW` loads."""
    states = {}
    for saved_group, group in zip(saved["param_groups"], groups, strict=True):
        for key, parameter in zip(saved_group["params"], group["params"], strict=True):
            if state := saved["state"].get(key):
                state = convert_state(state, group | {"state_bits": 32}, parameter)
                states[key] = state | {"step": torch.tensor(float(state["step"]), device="cpu")}
    settings = [_without(group, _OWN_OPTIONS) for group in saved["param_groups"]]
    return {"state": states, "param_groups": settings}


def _check_structure(saved: StateDict, groups: Sequence[ParamGroup]) -> None:
    try:
        keys = [list(group["params"]) for group in saved["param_groups"]]
        unlisted = saved["state"].keys() - {key for group in keys for key in group}
    except (AttributeError, LookupError, TypeError):
        raise CheckpointError(
            "Expected an optimizer's state, with 'state' and 'param_groups', but found the keys "
            f"{list(saved)[:5]}. Pass what an optimizer's state_dict() returned."
        ) from None
    found, expected = [len(group) for group in keys], [len(group["params"]) for group in groups]
    if found != expected:
        raise CheckpointError(
            f"The optimizer's groups hold {expected} parameters, but the saved ones hold {found}. "
            f"{_ADVICE}"
        )
    if unlisted:
        raise CheckpointError(
            f"The optimizer state has an entry {min(map(repr, unlisted))} that none of its groups "
            "lists. Pass what state_dict() returned, with its keys unchanged."
        )


def _settings(saved: ParamGroup, ours: ParamGroup) -> ParamGroup:
    version = saved.get("state_version", FORMAT_VERSION)
    if version not in (FORMAT_VERSION, ROWS_VERSION):
        raise CheckpointError(
            f"The optimizer state has format version {version!r}, but this stoker reads only "
            f"versions {FORMAT_VERSION} and {ROWS_VERSION}. Upgrade stoker."
        )
    settings: dict[str, Any] = ours | _without(saved, _IGNORED_OPTIONS)
    settings["state_version"] = FORMAT_VERSION
    try:
        check_options(settings)
    except ConfigError as error:
        raise CheckpointError(f"The saved optimizer's settings can't be used: {error}") from None
    return settings | {"betas": tuple(settings["betas"])}


def _copy_moments(
    state: Mapping[str, Any], parameter: Tensor, layout: StateLayout
) -> dict[str, Tensor]:
    """Codes are copied as they are: decoding and encoding again need not give the same bits."""
    copy, device = shards.zeros(layout, parameter), parameter.device
    own, start = list(map(local, copy.values())), shards.start_of(parameter)
    read_codes = _sharded_codes(state, parameter)
    read = _decoding(read_codes) if read_codes else _reader_for(state, parameter)
    same_codes = moments.is_8bit(own) and layout.keys() <= state.keys() and not read_codes
    for chunk in moments.chunks(own[0].numel(), start):
        m, v = read(chunk)
        if not (m.is_meta or (m.isfinite() & v.isfinite() & (v >= 0)).all()):
            raise CheckpointError(
                "expected finite moments, but found NaN, inf or a negative square"
            )
        part = moments.chunk_of(own, chunk, start)
        if read_codes and moments.is_8bit(own):
            codes, scales = ([each.to(device) for each in pair] for pair in read_codes(chunk))
            moments.write_codes(part, codes, scales)
        elif not same_codes:
            moments.write(part, m.to(device), v.to(device))
    if same_codes:
        for key, tensor in copy.items():
            tensor.copy_(state[key].detach())
    return copy


def _sharded_codes(state: Mapping[str, Any], parameter: Tensor) -> CodeReader | None:
    """For the 8-bit state of a parameter that is sharded now, or was when the state was saved."""
    keys, code_keys = set(state) - {"step"}, moments.KEYS_8BIT[:2]
    by_row = keys == {*code_keys, *shards.ROW_SCALES.values()}
    is_sharded = is_dtensor(parameter) or is_dtensor(state.get("m_codes"))
    if not (by_row or (is_sharded and keys == set(moments.KEYS_8BIT))):
        return None
    layout = moments.layout_8bit(parameter.shape)
    codes = [_elements(state, key, parameter, layout[key][0]) for key in code_keys]
    shape, first_block = layout["m_scales"][1], 0
    if by_row:
        shape = shards.row_scales_shape(parameter)
    elif getattr(state["m_scales"], "shape", None) == (len(own := shards.blocks_of(parameter)),):
        shape, first_block = (len(own),), own.start  # as in `optimizer.state`
    scale_keys = shards.ROW_SCALES.values() if by_row else shards.ROW_SCALES.keys()
    tables = [_tensor(state, key, shape, torch.float32) for key in scale_keys]

    def read(chunk: slice) -> tuple[Moments, Moments]:
        indices = shards.indices_of(parameter, chunk, tables[0].device)
        scales = [
            shards.scales_at(indices, table, parameter)
            if by_row
            else table[indices // moments.BLOCK - first_block]
            for table in tables
        ]
        return [flat_chunk(each, chunk).to(indices.device) for each in codes], scales

    return read


def _decoding(read_codes: CodeReader) -> MomentReader:
    return lambda chunk: moments.read_codes(*read_codes(chunk))


def _step_of(state: Mapping[str, Any]) -> int:
    step = state.get("step")
    if isinstance(step, Tensor) and step.numel() == 1:
        step = step.item()
    if not (isinstance(step, int | float) and 0 <= step < 2**63 and step == int(step)):
        raise CheckpointError(f"expected step to be a whole number, but found {step!r}")
    return int(step)


def _without(group: ParamGroup, keys: Sequence[str]) -> ParamGroup:
    return {key: value for key, value in group.items() if key not in keys}


def _reader_for(state: Mapping[str, Any], parameter: Tensor) -> MomentReader:
    """Recognise which optimizer wrote the state, and check its tensors."""
    if isinstance(state.get(_BITSANDBYTES_WRAPPER), Mapping):
        state = state[_BITSANDBYTES_WRAPPER]
    keys = set(state) - {"step"}
    if keys == set(moments.KEYS_8BIT):
        layout = moments.layout_8bit(parameter.shape)
        stored = [
            _tensor(state, key, shape, dtype).contiguous() for key, (dtype, shape) in layout.items()
        ]
        return lambda chunk: moments.read(moments.chunk_of(stored, chunk))
    if keys == set(moments.KEYS_FLOAT32):
        return _floats(*(_elements(state, key, parameter) for key in moments.KEYS_FLOAT32))
    if keys >= {"state1", "state2"}:
        return _bitsandbytes(state, parameter)
    raise CheckpointError(
        "expected the moments of AdamW8bit, torch.optim.AdamW or bitsandbytes' AdamW, but found "
        f"{', '.join(sorted(map(str, keys))) or 'none'}"
    )


def _floats(m: Tensor, v: Tensor) -> MomentReader:
    return lambda chunk: (flat_chunk(m, chunk).float(), flat_chunk(v, chunk).float())


def _bitsandbytes(state: Mapping[str, Any], parameter: Tensor) -> MomentReader:
    if "max1" in state:
        raise CheckpointError(
            "expected blockwise state, but found bitsandbytes' per-tensor form (block_wise=False)"
        )
    if "qmap1" not in state:
        return _floats(*(_elements(state, key, parameter) for key in ("state1", "state2")))
    m, v = (_bitsandbytes_moment(state, number, parameter) for number in (1, 2))
    return lambda chunk: (m(chunk), v(chunk))


def _bitsandbytes_moment(
    state: Mapping[str, Any], number: int, parameter: Tensor
) -> Callable[[slice], Tensor]:
    """Element i is qmap[codes[i]] * absmax[i // block]."""
    codes = _elements(state, f"state{number}", parameter, torch.uint8)
    qmap = _tensor(state, f"qmap{number}", (256,)).to(codes.device, torch.float32)
    blocks = {(-(-parameter.numel() // block),): block for block in _BITSANDBYTES_BLOCKS}
    found = tuple(getattr(state.get(f"absmax{number}"), "shape", ()))
    shape = found if found in blocks else next(iter(blocks))
    absmax = _tensor(state, f"absmax{number}", shape).to(codes.device, torch.float32)

    def read(chunk: slice) -> Tensor:
        index = shards.indices_of(parameter, chunk, codes.device)
        return qmap[flat_chunk(codes, chunk).int()] * absmax[index // blocks[shape]]

    return read


def _elements(
    state: Mapping[str, Any], key: str, parameter: Tensor, dtype: torch.dtype | None = None
) -> Tensor:
    """This rank's part of a tensor with the parameter's shape."""
    return shards.shard_of(_tensor(state, key, parameter.shape, dtype), parameter)


def _tensor(
    state: Mapping[str, Any], key: str, shape: tuple[int, ...], dtype: torch.dtype | None = None
) -> Tensor:
    """`state[key]`, checked. Without `dtype`, any floating type will do."""
    value = state.get(key)
    if isinstance(value, Tensor):
        if value.shape == shape and (value.dtype == dtype if dtype else value.is_floating_point()):
            return value.detach()
        found = f"{value.dtype} of shape {list(value.shape)}"
    else:
        found = "nothing" if value is None else type(value).__name__
    raise CheckpointError(
        f"expected {key} to be {dtype or 'floats'} of shape {list(shape)}, but found {found}"
    )
