"""From a stream's arrays to batches on a device. For a GPU, the next one is always on its way."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from stoker.native.transfer import Transfer
from stoker.nnue.data.batch import SparseBatch
from stoker.nnue.data.library_stream import LibraryStream
from stoker.nnue.data.mixing import SampleStream


@dataclass
class _Read:
    """What reading a batch gave: tensors and their transfer, an error, or the epoch's end."""

    tensors: list[Tensor]
    transfer: Transfer | None = None
    error: Exception | None = None


class Feeder:
    """Reading ahead can't be seen from outside: not in the place, nor in when an error comes."""

    def __init__(
        self, stream: SampleStream | LibraryStream, wdl_at: Callable[[int], float]
    ) -> None:
        self._stream, self._wdl_at = stream, wdl_at
        self._ahead: _Read | None = None
        self._place_before_ahead: list[list[int]] = []

    def take(self, number: int, device: torch.device) -> SparseBatch | None:
        """The stream's next batch, which has this number, or None at the end of an epoch."""
        read, self._ahead = self._ahead or self._read(number, device), None
        if read.error:
            raise read.error
        if read.transfer is None:
            return None
        transfer = (
            read.transfer if read.transfer.device == device else Transfer(read.tensors, device)
        )
        if device.type != "cpu":
            self._place_before_ahead = self._stream.place()
            self._ahead = self._read(number + 1, device)
        return SparseBatch(*transfer.arrive())

    def place(self) -> list[list[int]]:
        return self._place_before_ahead if self._ahead else self._stream.place()

    def go_to(self, place: list[list[int]]) -> None:
        self._stream.go_to(place)
        self._ahead = None

    def _read(self, number: int, device: torch.device) -> _Read:
        try:
            arrays = self._stream.next_batch(number, self._wdl_at(number))
        except Exception as error:
            return _Read([], error=error)
        if arrays is None:
            return _Read([])
        tensors = [torch.from_numpy(array) for array in arrays]
        return _Read(tensors, Transfer(tensors, device))
