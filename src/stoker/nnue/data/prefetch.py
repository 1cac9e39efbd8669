"""Read a stream's batches one ahead of their use.

That changes neither the batches, nor the saved state, nor the batch at which an error is raised.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import nullcontext
from functools import partial
from typing import Generic, TypeVar

import torch

from stoker.native.transfer import Transfer
from stoker.nnue.data.batch import PackedBatch, SparseBatch, batch_from
from stoker.nnue.data.mixing import SampleStream
from stoker.nnue.data.plugin import LibraryStream

Batch = TypeVar("Batch")
Stream = SampleStream | LibraryStream
WdlSchedule = Callable[[int], float]
# A batch that has been read. Calling this gives it for use on a device.
Pending = Callable[[torch.device], Batch]

_THREAD = "stoker-batches"


class Prefetcher(Generic[Batch]):
    """`read(number, device)` gives the stream's next batch, or None at the end of an epoch.

    If `threaded`, it is called on a thread of its own. Otherwise the caller's thread reads ahead,
    so that the copy overlaps the device's work, and for the CPU nothing is read ahead.
    """

    def __init__(
        self,
        stream: Stream,
        read: Callable[[int, torch.device], Pending[Batch] | None],
        *,
        threaded: bool = False,
    ) -> None:
        self._stream, self._read = stream, read
        self._thread = ThreadPoolExecutor(1, _THREAD) if threaded else None
        self._ahead: Future[Pending[Batch] | None] | None = None
        self._state_before_ahead: list[list[int]] = []

    def take(self, number: int, device: torch.device) -> Batch | None:
        """The next batch, or None at the end of an epoch. `number` counts all batches."""
        self.wait()
        ahead, self._ahead = self._ahead, None
        if (pending := ahead.result() if ahead else self._read(number, device)) is None:
            return None
        if self._thread or device.type != "cpu":
            self._state_before_ahead = self._stream.get_state()
            self._ahead = self._start_reading(number + 1, device)
        return pending(device)

    def wait(self) -> None:
        """After this, and until the next `take`, no other thread uses the stream."""
        if self._ahead and not self._ahead.done():
            wait([self._ahead])

    def get_state(self) -> list[list[int]]:
        return self._state_before_ahead if self._ahead else self._stream.get_state()

    def drop_ahead(self) -> None:
        self._ahead = None

    def close(self) -> None:
        """Closes the stream too, and first, which ends any wait for its decoders."""
        self._stream.close()
        if self._thread:  # the garbage collector may call this on that thread
            self._thread.shutdown(wait=not threading.current_thread().name.startswith("stoker-"))

    def _start_reading(self, number: int, device: torch.device) -> Future[Pending[Batch] | None]:
        if self._thread:
            return self._thread.submit(self._read, number, device)
        done: Future[Pending[Batch] | None] = Future()
        try:
            done.set_result(self._read(number, device))
        except Exception as error:
            done.set_exception(error)
        return done


def read_expanded(
    stream: Stream, wdl_at: WdlSchedule, number: int, device: torch.device
) -> Pending[SparseBatch] | None:
    if (arrays := stream.next_batch(number, wdl_at(number))) is None:
        return None
    tensors = [torch.from_numpy(array) for array in arrays if array is not None]
    return partial(_arrive, tensors, Transfer(tensors, device))


def _arrive(tensors: list[torch.Tensor], sent: Transfer, device: torch.device) -> SparseBatch:
    return batch_from(*(sent if sent.device == device else Transfer(tensors, device)).result())


def read_packed(
    stream: SampleStream, wdl_at: WdlSchedule, number: int, device: torch.device
) -> Pending[PackedBatch] | None:
    """The batch stays on the host. For a GPU it is pinned, so that its copy needs no wait."""
    pin = device.type == "cuda"
    with torch.cuda.device(device) if pin else nullcontext():  # a new thread's is the first card
        batch = stream.next_packed(number, wdl_at(number), pin=pin)
    return None if batch is None else lambda _: batch
