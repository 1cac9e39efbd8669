"""Choosing a GPU on a shared machine, and the device and thread count of each rank."""

import os
import re
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from numbers import Integral
from pathlib import Path
from typing import Any, Literal

import torch
from filelock import BaseFileLock, FileLock, Timeout
from joblib import cpu_count
from pydantic import ByteSize, TypeAdapter, ValidationError

from stoker.data.rng import seed_everything
from stoker.errors import ConfigError, SetupError
from stoker.messages import warn
from stoker.run.distributed.group import Group
from stoker.run.distributed.launch import RankInfo
from stoker.run.nvml import Card, all_cards, find_card
from stoker.run.signals import under_torchrun
from stoker.terminal import format_bytes, say

_POLL_SECONDS = 2.0
_MIN_FREE_BYTES = 10**9  # with less, a card is full: a context and cuBLAS take half of it
_ARCHITECTURE = re.compile(r"(sm|compute)_(\d+)([af]?)")
_JETSON_CAPABILITIES = (53, 62, 72, 87)  # whose binary code suits no other card, and vice versa
_PCI_DEVICES = Path("/sys/bus/pci/devices")

# A run takes seconds to fill the memory of the card that it picked, so it also holds a lock,
# which the system releases however the process ends. By UUID.
_claims: dict[str, BaseFileLock] = {}


def free_gpus(
    *, memory: int | str = 0, idle: bool = False, prefer: int | Iterable[int] = ()
) -> list[int]:
    """The free GPUs, as N in this process's `cuda:N`, with the most free memory first.

    A GPU is free if this torch has code for it, no other run has picked it, and it has `memory`
    to spare: bytes, or text such as "10GB". Without `memory`, it must not be full. With `idle`,
    no other process may be computing on it either. Those in `prefer` come first, in that order.
    """
    wanted = _Requirements(_to_bytes(memory), idle, _to_indices(prefer))
    cards = _visible_cards()
    return [index for index in wanted.ranked(cards) if not _is_taken(cards[index])]


def pick_device(
    *,
    memory: int | str = 0,
    idle: bool = False,
    prefer: int | Iterable[int] = (),
    otherwise: Literal["cpu", "wait", "fail"] = "cpu",
    timeout: float | None = None,
) -> torch.device:
    """Take the first of `free_gpus`, and keep other runs off it until this process ends.

    If none is free, fall back to the CPU, wait or fail, as `otherwise` says. With a `timeout`,
    wait up to that many seconds first; after that, "wait" fails.
    """
    if otherwise not in ("cpu", "wait", "fail"):
        raise ConfigError(f"otherwise: expected 'cpu', 'wait' or 'fail', found {otherwise!r}.")
    if timeout is not None and not timeout >= 0:
        raise ConfigError(f"timeout: expected seconds, at least 0, found {timeout!r}.")
    wanted = _Requirements(_to_bytes(memory), idle, _to_indices(prefer))
    if torch.cuda.is_available():
        seconds = float("inf") if timeout is None and otherwise == "wait" else timeout or 0.0
        index = _wait_and_claim(wanted, seconds)
        if index is not None:
            return torch.device("cuda", index)
        problem = f"No GPU is free: {wanted.shortfalls(_visible_cards())}."
    elif _visible_cards():
        problem = "torch can't use this machine's GPU. `stoker doctor` tells why."
    elif otherwise == "cpu":
        return torch.device("cpu")
    else:
        problem = "No GPU is visible. `stoker doctor` tells why."
    if otherwise != "cpu":
        raise SetupError(problem)
    warn(f"{problem} Using the CPU.")
    return torch.device("cpu")


def may_use_gpu(choice: str) -> bool:
    """Whether a rank's `device` setting will give it a GPU, before it is known which."""
    return choice.startswith(("auto", "cuda")) and not all(map(_missing_code, _gpu_indices()))


def ranks_on_gpus(choice: str, group: Group) -> RankInfo:
    """The ranks that share out this one's visible GPUs. A scheduler may show each task its own."""
    if group.world_size == 1:
        return group.ranks
    indices = _gpu_indices() if choice.startswith(("auto", "cuda")) else ()
    uuids = [str(torch.cuda.get_device_properties(index).uuid) for index in indices]
    sharing, on_machine = group.sharing(uuids), group.sharing(None)
    is_told = "LOCAL_RANK" in os.environ and group.ranks.local_rank < len(uuids)
    return group.ranks if is_told and sharing == on_machine else sharing


def take_device(choice: str, ranks: RankInfo) -> torch.device:
    """Resolve a run's `device` setting, and make a GPU the current one."""
    if choice in ("auto", "cuda") and ranks.world_size == 1:
        device = pick_device(otherwise="cpu" if choice == "auto" else "fail")
    elif choice == "cuda" or (choice == "auto" and _has_usable_gpu()):
        device = torch.device("cuda", ranks.local_rank)
    else:
        device = torch.device("cpu" if choice == "auto" else choice)
    if device.type == "mps" and not (torch.backends.mps.is_available() and ranks.world_size == 1):
        raise SetupError("device: mps needs a Mac with a GPU, and a run of one process.")
    if device.type == "cuda":
        _check_gpus(choice, device, ranks)
        torch.cuda.set_device(device)
    return device


def _gpu_indices() -> range:
    return range(torch.cuda.device_count() if torch.cuda.is_available() else 0)


def _has_usable_gpu() -> bool:
    """The same for all ranks of a machine, which free memory would not be."""
    problems = [_missing_code(index) for index in _gpu_indices()]
    if problems and all(problems):
        warn(f"No GPU is usable: cuda:0 {problems[0]}. Using the CPU.")
    return not all(problems)


def _check_gpus(choice: str, device: torch.device, ranks: RankInfo) -> None:
    if ":" in choice and ranks.local_world_size > 1:
        raise SetupError(
            f"device: {choice} would put {ranks.local_world_size} processes on one GPU. Use auto, "
            "and choose the GPUs with CUDA_VISIBLE_DEVICES."
        )
    needed, found = max(device.index + 1, ranks.local_world_size), torch.cuda.device_count()
    if needed > found:
        raise SetupError(
            f"device: {choice} needs {needed} visible GPU{'s' * (needed > 1)} here, and torch sees "
            f"{found}. Use another device or fewer processes, or see `stoker doctor`."
        )
    if ":" not in choice and ranks.world_size > 1:
        wanted = _Requirements(memory=0, idle=False, prefer=())
        if problem := wanted.shortfall(device.index, _cuda_card(device.index)):
            raise SetupError(
                f"device: {choice} would put this process on {device}, which {problem}. Choose "
                "other GPUs with CUDA_VISIBLE_DEVICES, or use the device cpu."
            )


def thread_count(choice: int | str, group: Group) -> int:
    """`auto` shares out the cores that this process's affinity and its cgroup's quota allow."""
    affinity = os.sched_getaffinity(0) if sys.platform == "linux" else None
    processes = group.sharing(affinity).local_world_size
    if isinstance(choice, int):
        return choice
    asked = os.environ.get("OMP_NUM_THREADS")
    # Where the user didn't, torchrun sets 1 for several processes, so that value is ignored.
    is_torchruns = asked == "1" and under_torchrun() and group.ranks.local_world_size > 1
    if asked and not is_torchruns:
        return torch.get_num_threads()
    if processes == 1 and not is_torchruns:  # torch's own count ignores a quota
        return min(torch.get_num_threads(), int(cpu_count()))
    return max(1, int(cpu_count(only_physical_cores=True)) // processes)


@contextmanager
def deterministic_algorithms(seed: int) -> Iterator[None]:
    """`seed_everything(seed, deterministic=True)`, with torch's switches set back afterwards."""
    was_on, benchmark = torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark
    warned_only = torch.is_deterministic_algorithms_warn_only_enabled()
    seed_everything(seed, deterministic=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=warned_only)
        torch.backends.cudnn.benchmark = benchmark


@dataclass(frozen=True)
class _Requirements:
    memory: int
    idle: bool
    prefer: Sequence[int]

    def ranked(self, cards: dict[int, Card]) -> list[int]:
        def rank(index: int) -> tuple[int, int]:
            place = self.prefer.index(index) if index in self.prefer else len(self.prefer)
            return place, -(cards[index].free_bytes or 0)

        return sorted((each for each in cards if not self.shortfall(each, cards[each])), key=rank)

    def shortfalls(self, cards: dict[int, Card]) -> str:
        return "; ".join(
            f"cuda:{index} {self.shortfall(index, card) or 'was picked by another run'}"
            for index, card in cards.items()
        )

    def shortfall(self, index: int, card: Card) -> str | None:
        if torch.cuda.is_available() and (problem := _missing_code(index)):
            return problem
        if self.memory and card.free_bytes is None:
            return "doesn't report its memory"
        if (free := card.free_bytes or 0) < self.memory:
            return f"has {format_bytes(free)} free, not {format_bytes(self.memory)}"
        is_full = card.free_bytes is not None and free < _MIN_FREE_BYTES
        if is_full and not self.memory and not _is_in_use_here(index):
            return f"is full, with {format_bytes(free)} free"
        if self.idle and card.other_processes is None:
            return "doesn't report its processes"
        if self.idle and card.other_processes:
            return "is used by another process"
        return None


def _to_bytes(memory: int | str) -> int:
    try:
        return TypeAdapter(ByteSize).validate_python(memory)
    except ValidationError:
        raise ConfigError(
            f"memory: expected bytes, or text such as '10GB', found {memory!r}."
        ) from None


def _to_indices(prefer: int | Iterable[int]) -> Sequence[int]:
    indices = tuple(prefer) if isinstance(prefer, Iterable) else (prefer,)
    if not all(isinstance(index, Integral) and int(index) >= 0 for index in indices):
        raise ConfigError(f"prefer: expected GPU numbers, such as [2, 0], found {prefer!r}.")
    return indices


def _wait_and_claim(wanted: _Requirements, seconds: float) -> int | None:
    deadline = time.monotonic() + seconds
    announced = False
    while True:
        cards = _visible_cards()
        for index in wanted.ranked(cards):
            if _claim(cards[index]):
                return index
        left = deadline - time.monotonic()
        if left <= 0:
            return None
        if not announced:
            say(f"Waiting for a GPU: {wanted.shortfalls(cards)}.")
            announced = True
        time.sleep(min(left, _POLL_SECONDS))


def _visible_cards() -> dict[int, Card]:
    if not torch.cuda.is_available():
        return _cards_in_driver_order()
    return {index: _cuda_card(index) for index in range(torch.cuda.device_count())}


def _cuda_card(index: int) -> Card:
    """CUDA has applied CUDA_VISIBLE_DEVICES and its own order, so only the UUID finds the card."""
    properties, is_in_use = torch.cuda.get_device_properties(index), _is_in_use_here(index)
    uuids = [f"{kind}-{properties.uuid}" for kind in ("GPU", "MIG")]
    found = (find_card(uuid, is_in_use_here=is_in_use) for uuid in uuids)
    card = next(filter(None, found), Card(uuids[0]))
    if card.free_bytes is None and torch.version.hip:
        card = replace(card, free_bytes=_amd_free_bytes(properties))
    if card.free_bytes is None:
        try:  # a last resort, as it leaves a context on the card
            return replace(card, free_bytes=torch.cuda.mem_get_info(index)[0])
        except RuntimeError:  # there is no room for a context, or another process has the card
            return replace(card, free_bytes=0)
    return card


def _amd_free_bytes(properties: Any) -> int | None:
    """From the files of Linux's amdgpu driver."""
    bus = f"{properties.pci_domain_id:04x}:{properties.pci_bus_id:02x}"
    used = _PCI_DEVICES / f"{bus}:{properties.pci_device_id:02x}.0" / "mem_info_vram_used"
    try:
        return max(0, int(properties.total_memory) - int(used.read_text()))
    except OSError:
        return None


def _is_in_use_here(index: int) -> bool:
    return torch.cuda.memory_reserved(index) > 0


def _missing_code(index: int) -> str | None:
    """Why this build of torch can't run on the card, although it lists it as available."""
    built = torch.cuda.get_arch_list()
    if not built:
        return None
    if torch.version.hip:
        name = torch.cuda.get_device_properties(index).gcnArchName.partition(":")[0]
        targets = [each.partition(":")[0] for each in built]
        is_generic = not all(re.fullmatch(r"gfx[0-9a-f]+", each) for each in targets)
        runs = is_generic or name in targets
    else:
        major, minor = torch.cuda.get_device_capability(index)
        name = f"sm_{major}{minor}"
        runs = any(_runs_on(each, 10 * major + minor) for each in built)
    return None if runs else f"is {name}, for which this torch has no code (see `stoker doctor`)"


def _runs_on(architecture: str, capability: int) -> bool:
    """Binary code runs on the later cards of its generation, and PTX on all later cards."""
    if not (match := _ARCHITECTURE.fullmatch(architecture)):
        return True  # a form that we don't know is no reason to refuse a card
    kind, built, suffix = match[1], int(match[2]), match[3]
    if kind == "compute" and not suffix:
        return built <= capability
    if suffix == "a" or {built, capability} & {*_JETSON_CAPABILITIES}:
        return built == capability
    return built <= capability and built // 10 == capability // 10


def _cards_in_driver_order() -> dict[int, Card]:
    """CUDA_VISIBLE_DEVICES as CUDA reads it: numbers or starts of UUIDs, until a bad one."""
    cards = all_cards()
    listed = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(len(cards)))))
    chosen: list[Card | None] = []
    for entry in map(str.strip, listed.split(",")):
        matches = [
            card
            for index, card in enumerate(cards)
            if entry == str(index) or (entry and card and card.uuid.startswith(entry))
        ]
        if len(matches) != 1:
            break
        chosen += matches
    return {index: card for index, card in enumerate(chosen) if card}


def _claim(card: Card, *, keep: bool = True) -> bool:
    if card.uuid in _claims:
        return True
    folder = Path(tempfile.gettempdir(), "stoker-gpus")
    try:
        with suppress(FileExistsError):
            folder.mkdir()
            folder.chmod(0o777)  # shared with other users' runs
        lock = FileLock(folder / f"{card.uuid}.lock", mode=0o666, thread_local=False)
        lock.acquire(timeout=0.1)  # outlasts `free_gpus` in another process, which also locks
    except Timeout:
        return False
    except OSError:
        return True  # with nowhere to keep locks, free memory alone decides
    if keep:
        _claims[card.uuid] = lock
    else:
        lock.release()
    return True


def _is_taken(card: Card) -> bool:
    return not _claim(card, keep=False)
