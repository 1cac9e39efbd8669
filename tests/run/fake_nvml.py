"""NVML as its reference manual describes it, in the place of pynvml's functions."""

from dataclasses import dataclass, field
from types import SimpleNamespace

import pynvml

GB = 10**9


@dataclass
class FakeCard:
    uuid: str
    free: int
    pids: list[int] = field(default_factory=list)
    unsupported: tuple[str, ...] = ()
    lost: bool = False
    capability: tuple[int, int] = (8, 6)


class FakeNvml:
    def __init__(self, monkeypatch, cards):
        self.cards, self.users, self.has_driver = cards, 0, True
        for name in dir(self):
            if name.startswith("nvml"):
                monkeypatch.setattr(pynvml, name, getattr(self, name))

    def nvmlInit(self):
        self._require(self.has_driver, pynvml.NVML_ERROR_DRIVER_NOT_LOADED, started=False)
        self.users += 1

    def nvmlShutdown(self):
        self._require(True, None)
        self.users -= 1

    def nvmlSystemGetCudaDriverVersion(self):
        self._require(True, None)
        return 12040

    def nvmlDeviceGetCount(self):
        self._require(True, None)
        return len(self.cards)

    def nvmlDeviceGetHandleByIndex(self, index):
        self._require(0 <= index < len(self.cards), pynvml.NVML_ERROR_INVALID_ARGUMENT)
        return self._answering(self.cards[index], "handle")

    def nvmlDeviceGetHandleByUUID(self, uuid):
        found = [card for card in self.cards if card.uuid == uuid]
        self._require(found, pynvml.NVML_ERROR_NOT_FOUND)
        return self._answering(found[0], "handle")

    def nvmlDeviceGetUUID(self, card):
        return self._answering(card, "uuid").uuid

    def nvmlDeviceGetName(self, card):
        self._answering(card, "name")
        return "Fake GPU"

    def nvmlDeviceGetCudaComputeCapability(self, card):
        return self._answering(card, "capability").capability

    def nvmlDeviceGetMemoryInfo(self, card):
        free = self._answering(card, "memory").free
        return SimpleNamespace(total=80 * GB, free=free, used=80 * GB - free)

    def nvmlDeviceGetComputeRunningProcesses(self, card):
        pids = self._answering(card, "processes").pids
        return [SimpleNamespace(pid=pid, usedGpuMemory=None) for pid in pids]  # None on Windows

    def _answering(self, card, query):
        self._require(not card.lost, pynvml.NVML_ERROR_GPU_IS_LOST)
        self._require(query not in card.unsupported, pynvml.NVML_ERROR_NOT_SUPPORTED)
        return card

    def _require(self, condition, code, started=True):
        if started and not self.users:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_UNINITIALIZED)
        if not condition:
            raise pynvml.NVMLError(code)
