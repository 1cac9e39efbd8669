"""Random orders that depend on a seed alone: not on the machine, nor on any library's version.

Saved runs resume in the order that these functions give, so their results must never change.
"""

import hashlib

import numpy as np
from numpy.typing import NDArray

from stoker import native
from stoker.nnue.data.decode import Records


def order_seed(*parts: int | str) -> int:
    """A 64-bit hash of the parts. `stoker.data.rng.derive_seed` gives other numbers."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")


def permutation(size: int, seed: int) -> NDArray[np.uint32]:
    library = native.load()
    indices = np.empty(size, np.uint32)
    library.c.stoker_permutation(
        size, seed, 0, size, library.ffi.from_buffer("uint32_t[]", indices)
    )
    return indices


def draw_samples(samples: Records, seed: int, first: int, drawn: Records) -> None:
    """Fill `drawn` with `samples[permutation(len(samples), seed)[first:]]`."""
    library = native.load()
    source = library.ffi.from_buffer("ChessSample[]", samples)
    target = library.ffi.from_buffer("ChessSample[]", drawn)
    library.c.stoker_draw_samples(source, len(samples), seed, first, len(drawn), target)
