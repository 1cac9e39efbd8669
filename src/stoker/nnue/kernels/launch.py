"""Launches of Triton kernels whose arguments are the same at every step."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from stoker.native.gpu import LAUNCH_OPTIONS

Plan = list[Callable[[], object]]  # launches and torch's operations, in order


class Launch:
    """A kernel with fixed arguments, which it takes from `values` by their names.

    After the first call, it skips Triton's search for the binary that suits those arguments.
    """

    def __init__(
        self, kernel: Any, values: Mapping[str, Any], programs: int, tiles: int = 1, warps: int = 1
    ) -> None:
        self.kernel, self._grid, self._warps = kernel, (programs, tiles, 1), warps
        self.arguments = [values[name] for name in kernel.arg_names]
        self._compiled: Callable[..., None] | None = None

    def __call__(self) -> None:
        if self._compiled:
            self._compiled(*self.arguments)
        elif all(self._grid):
            run = self.kernel[self._grid]
            compiled = run(*self.arguments, num_warps=self._warps, **LAUNCH_OPTIONS)
            if compiled is not None:  # the interpreter gives none
                self._compiled = compiled[self._grid]


def row_groups(rows: int) -> int:
    """The programs of a kernel that calls `own_rows`."""
    from stoker.nnue.kernels.triton_kernels import ROWS

    return math.ceil(rows / int(ROWS.value))


def column_tiles(columns: int) -> int:
    """The tiles of a kernel that calls `own_columns`."""
    from stoker.nnue.kernels.triton_kernels import COLUMNS

    return math.ceil(columns / int(COLUMNS.value))


def sum_rows(indices: Tensor, table: Tensor, bias: Tensor, sums: Tensor) -> Launch:
    """SparseLinear's kernel with no activation."""
    from stoker.nnue.kernels.triton_kernels import forward

    (size, slots), (features, width) = indices.shape, table.shape
    values = {"indices": indices, "weight": table, "bias": bias, "output": sums}
    sizes = {"size": size, "slots": slots, "features": features, "width": width}
    activation = {"floor": -math.inf, "ceiling": math.inf, "squared": 0}
    return Launch(forward, values | sizes | activation, row_groups(size), column_tiles(width))
