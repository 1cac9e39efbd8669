from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from stoker.run.verify.fingerprint import fingerprints


@dataclass(slots=True)
class Batch:
    x: object


class Loud(torch.Tensor):
    @classmethod
    def __torch_function__(cls, *args, **kwargs):
        raise AssertionError("a subclass's code was run")


KINDS = {
    "tensor": lambda n: torch.tensor([[1.0, n], [2, 3]]).T,
    "scalar tensor": lambda n: torch.tensor(n, dtype=torch.bfloat16),
    "shape": lambda n: torch.zeros(0, n),
    "complex": lambda n: torch.tensor([n * 1j]).conj(),
    "sparse values": lambda n: (torch.eye(2) * n).to_sparse(),
    "sparse indices": lambda n: torch.eye(3)[n].to_sparse(),
    "subclass": lambda n: torch.tensor([n]).as_subclass(Loud),
    "array": lambda n: np.array([[1, n], [2, 3]]).T,
    "array of objects": lambda n: np.array(["a", n], dtype=object),
    "long list": lambda n: [0] * 999 + [n],
    "set": lambda n: {"a", n},
    "nested": lambda n: {"a": [namedtuple("Pair", "x y")(torch.ones(1), Batch(n))]},
}


@pytest.mark.parametrize("kind", KINDS)
def test_equal_values_agree_and_others_do_not(kind):
    first, again, other = (fingerprints(KINDS[kind](n), "batch") for n in (1, 1, 2))
    assert first == again != other


def test_the_last_bit_counts_and_strides_do_not():
    matrix = torch.rand(3, 3)
    assert fingerprints(matrix, "x") == fingerprints(matrix.T.contiguous().T, "x")
    assert fingerprints(matrix, "x") != fingerprints(matrix.nextafter(matrix + 1), "x")


def test_an_unknown_object_is_named_and_not_read():
    assert fingerprints([object()], "batch") == {"batch/0": "an object of type object"}
