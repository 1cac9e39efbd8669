"""A batch of chess positions, as the inputs that are on in each."""

from dataclasses import dataclass

import torch
from torch import Tensor

from stoker.errors import DataError
from stoker.native.transfer import Transfer
from stoker.nnue.model.architecture import INPUTS


@dataclass(frozen=True, eq=False)
class SparseBatch:
    """Positions from the view of the side to move (`stm`) and of the other side (`nstm`).

    A piece is the input `384*theirs + 64*type + square`, with the board turned so that the viewer
    plays up it. A row lists one position's inputs, in the same order in both views, and is then
    padded with -1.
    """

    stm: Tensor  # int16 [size, 32]
    nstm: Tensor  # int16 [size, 32]
    target: Tensor  # float32 [size]: the expected result for the side to move, from 0 to 1

    def __post_init__(self) -> None:
        shape = self.stm.shape
        if len(shape) != 2 or self.nstm.shape != shape or self.target.shape != shape[:1]:
            raise DataError(
                "A SparseBatch needs stm and nstm of shape [size, slots] and a target of [size], "
                f"not {list(shape)}, {list(self.nstm.shape)} and {list(self.target.shape)}."
            )

    @property
    def size(self) -> int:
        return len(self.target)

    def __len__(self) -> int:
        return self.size

    @property
    def stm_sparse(self) -> Tensor:
        """The side to move's inputs as a [size, 768] COO matrix of ones."""
        return _as_matrix(self.stm)

    @property
    def nstm_sparse(self) -> Tensor:
        """The other side's inputs as a [size, 768] COO matrix of ones."""
        return _as_matrix(self.nstm)

    def to(self, device: torch.device | str) -> "SparseBatch":
        """The batch on a device. The host does not wait for a copy to a GPU."""
        return SparseBatch(*Transfer((self.stm, self.nstm, self.target), device).arrive())


def _as_matrix(inputs: Tensor) -> Tensor:
    rows, slots = torch.nonzero(inputs >= 0, as_tuple=True)
    coordinates = torch.stack([rows, inputs[rows, slots].long()])
    ones = torch.ones(len(rows), dtype=torch.float32, device=inputs.device)
    return torch.sparse_coo_tensor(
        coordinates, ones, (len(inputs), INPUTS), check_invariants=False
    ).coalesce()
