"""Safetensors in a file or a buffer.

A tensor that is cast, sharded, misaligned or sent to another device is copied through a small
memory-mapped window, so the host never holds a second copy of the tensor or of the checkpoint.
"""

import math
import mmap
import threading
from abc import abstractmethod
from pathlib import Path

import torch

from stoker.errors import WeightsError
from stoker.weights.files.header import Header, TensorInfo, buffer_header, read_errors, read_header
from stoker.weights.files.weight_file import OpenFile, Request, WeightFile

WINDOW_BYTES = 8 << 20


class _Safetensors(WeightFile):
    def __init__(self, label: str, header: Header) -> None:
        super().__init__(label, header.tensors)
        self.metadata = header.metadata
        self.ties = {
            a: n for a, n in header.ties.items() if n in self.names and a not in self.names
        }
        self._header = header

    def info(self, name: str) -> TensorInfo:
        return self._header.tensors[name]

    def read(self, name: str, request: Request) -> torch.Tensor:
        info, offset = self.info(name), self._header.offsets[name]
        stored: torch.dtype = getattr(torch, info.dtype)
        whole = info.shape or (1,)
        dim, start, length = request.narrowing(info.shape, name) or (0, 0, whole[0])
        shape = (*whole[:dim], length, *whole[dim + 1 :]) if info.shape else ()
        result = torch.empty(shape, dtype=request.dtype_for(stored), device=request.device)
        if result.numel():
            step = math.prod(whole[dim + 1 :]) * stored.itemsize  # bytes from one index to the next
            rows = result.view(math.prod(whole[:dim]), -1)
            self._fill(rows, stored, offset + start * step, whole[dim] * step)
        return result

    def _fill(self, rows: torch.Tensor, stored: torch.dtype, offset: int, stride: int) -> None:
        """Fill a matrix whose rows are stored `stride` bytes apart, from `offset` on."""
        size = stored.itemsize
        max_rows, max_columns = max(WINDOW_BYTES // stride, 1), WINDOW_BYTES // size
        for row in range(0, rows.shape[0], max_rows):
            for column in range(0, rows.shape[1], max_columns):
                piece = rows[row : row + max_rows, column : column + max_columns]
                height, width = piece.shape[0], piece.shape[1] * size
                start = offset + row * stride + column * size
                window = self._window(start, (height - 1) * stride + width)
                raw = window.as_strided((height, width), (stride, 1))
                if piece.dtype == stored:
                    piece.view(torch.uint8).copy_(raw)
                else:
                    piece.copy_((raw.clone() if raw.data_ptr() % size else raw).view(stored))

    @abstractmethod
    def _window(self, start: int, length: int) -> torch.Tensor:
        """A range of the stored bytes, which is freed with the returned tensor."""


class SafetensorsBuffer(_Safetensors):
    def __init__(self, buffer: memoryview) -> None:
        if not buffer.c_contiguous:
            raise WeightsError("Expected a contiguous buffer, found a strided one. Copy it first.")
        self._bytes = buffer.cast("B")
        super().__init__("the buffer", buffer_header(self._bytes, "the buffer"))

    def _window(self, start: int, length: int) -> torch.Tensor:
        # torch has no read-only tensors, and warns of a view of a read-only buffer.
        return torch.frombuffer(bytearray(self._bytes[start : start + length]), dtype=torch.uint8)


class SafetensorsFile(_Safetensors):
    def __init__(self, path: Path) -> None:
        self._opened = OpenFile(path)
        with self._opened.use() as file:
            super().__init__(str(path), read_header(file, str(path)))
        self._mapping: mmap.mmap | None = None
        self._mapped_names: set[str] = set()
        self._lock = threading.Lock()

    def read(self, name: str, request: Request) -> torch.Tensor:
        self._opened.require_unchanged()
        with read_errors(self._opened.path):
            mapped = self._zero_copy(name, request)
            return super().read(name, request) if mapped is None else mapped

    def _zero_copy(self, name: str, request: Request) -> torch.Tensor | None:
        """Map a tensor that needs no conversion. Only once, so that no two callers share it."""
        info, offset = self.info(name), self._header.offsets[name]
        dtype: torch.dtype = getattr(torch, info.dtype)
        as_stored = request.device.type == "cpu" and request.dtype_for(dtype) == dtype
        is_whole = not (request.shard or request.part)
        if not (as_stored and is_whole) or offset % dtype.itemsize or not info.nbytes:
            return None
        with self._lock:
            if name in self._mapped_names or not self._opened.is_kept_open:
                return None
            self._mapped_names.add(name)
            self._mapping = self._mapping or self._map(0, 0)
        count = info.nbytes // dtype.itemsize
        flat = torch.frombuffer(self._mapping, dtype=dtype, count=count, offset=offset)
        return flat.view(info.shape).detach()

    def _window(self, start: int, length: int) -> torch.Tensor:
        lead = start % mmap.ALLOCATIONGRANULARITY
        mapping = self._map(start - lead, lead + length)
        return torch.frombuffer(mapping, dtype=torch.uint8, offset=lead)

    def _map(self, start: int, length: int) -> mmap.mmap:
        """Copy-on-write, so that training never reaches the file."""
        with self._opened.use() as file:
            return mmap.mmap(file.fileno(), length, access=mmap.ACCESS_COPY, offset=start)
