"""A uniform sample of the positions in a set of files, without reading all of large ones.

Each position gets a random key from 0 to 1, and the sample is those with the lowest keys. The
blocks are divided among `rounds` rounds, each spread evenly over all files, and the keys of round
`r` are from `r/rounds` to `(r + 1)/rounds`. So later rounds need not be read once the sample is
full. A streamed file has to be read whole anyway, and its keys take the whole range.
"""

from collections.abc import Iterable, Sequence
from math import ceil, fsum
from pathlib import Path

import numpy as np

from stoker.messages import warn
from stoker.nnue.data.blocks import Block, BlockReader, check_report, describe_fault
from stoker.nnue.data.catalog import Catalog
from stoker.nnue.data.decode import Decoder, Records, copy_samples, empty_samples
from stoker.nnue.data.files import DataFile, Entry
from stoker.nnue.data.mixing import group_entries
from stoker.nnue.data.permutation import order_seed, permutation
from stoker.nnue.data.shuffle_buffer import no_positions

ROUND_BYTES = 1 << 27  # 512 blocks, or 128 chunks of a binpack


def sample_positions(
    catalog: Catalog,
    entries: Sequence[Entry],
    weights: Sequence[float] | None,
    decoder: Decoder,
    size: int,
) -> Records:
    """Up to `size` samples in random order, which depend only on the data and on `decoder`.

    With `weights`, each entry has its share, and as in training one with too few is repeated.
    """
    groups, shares = group_entries(entries, weights)
    samplers = [_Sampler(decoder, max(ceil(share * size), 1)) for share in shares]
    samples = [each.sample(catalog, group) for each, group in zip(samplers, groups, strict=True)]
    found = [(sample, share) for sample, share in zip(samples, shares, strict=True) if len(sample)]
    if not found:
        raise no_positions(samplers[0].files, decoder, samplers[0].bad_records)
    total_share = fsum(share for _, share in found)
    total = min(size, max(len(sample) * total_share / share for sample, share in found))
    joined = np.concatenate(
        [np.resize(sample, round(total * (share / total_share))) for sample, share in found]
    )
    mixed = joined[permutation(len(joined), order_seed("validation"))][:size]
    aligned = empty_samples(len(mixed))
    copy_samples(mixed, aligned)
    return aligned


class _Sampler:
    def __init__(self, decoder: Decoder, size: int) -> None:
        self._decoder, self._size = decoder, size
        self._samples, self._keys = [np.empty(0, f"V{decoder.dtype.itemsize}")], [np.empty(0)]
        self._held = 0
        self._limit = 1.0  # no higher key can be in the sample
        self._seen: set[Path] = set()
        self._damaged: set[Path] = set()
        self.files: list[DataFile] = []
        self.bad_records = 0

    def sample(self, catalog: Catalog, entries: Iterable[Entry]) -> Records:
        self.files = catalog.open(catalog.find(entries), self._decoder.settings, self._add)
        seekable = [file for file in self.files if not file.is_streamed]
        with BlockReader() as reader:
            for file in self.files:
                if file.is_streamed and file.path not in self._seen:  # it was open already
                    for index in range(file.blocks):
                        self._add(reader.read(file, index), index)
            self._read_rounds(reader, seekable)
        self._keep_lowest()
        return self._samples[0]

    def _read_rounds(self, reader: BlockReader, files: Sequence[DataFile]) -> None:
        firsts = np.cumsum([0] + [file.blocks for file in files])
        rounds = min(ceil(sum(file.size for file in files) / ROUND_BYTES), int(firsts[-1]))
        # A round has one block of each run of `rounds`, so no pattern in the files can bias it.
        runs = np.arange(0, firsts[-1], max(rounds, 1))
        shifts = (_random("rounds").random_sample(len(runs)) * rounds).astype(np.int64)
        for number in range(rounds):
            self._keep_lowest()
            if self._limit <= number / rounds:
                return
            blocks = runs + (shifts + number) % rounds
            for block in blocks[blocks < firsts[-1]].tolist():
                owner = int(np.searchsorted(firsts, block, side="right")) - 1
                index = block - int(firsts[owner])
                self._add(reader.read(files[owner], index), index, number, rounds)

    def _add(self, block: Block, index: int, round_number: int = 0, rounds: int = 1) -> None:
        file = block.file
        self._seen.add(file.path)
        samples, report = self._decoder.decode(
            file.dialect, block.data, order_seed(file.checksum, index)
        )
        check_report(block, report, self._decoder.settings)
        self.bad_records += report.bad_records
        # Damage in the training data is reported when it is trained on.
        if report.fault and file.path not in self._damaged and not self._decoder.holdout:
            self._damaged.add(file.path)
            warn(f"{describe_fault(block, report)} It is left out of the validation set.")
        draws = _random("keys", file.checksum, index).random_sample(len(samples))
        keys = (round_number + draws) / rounds
        is_low = keys < self._limit
        self._keys.append(keys[is_low])
        self._samples.append(samples.view(self._samples[0].dtype)[is_low])
        self._held += len(self._keys[-1]) + 1  # so that empty arrays don't pile up either
        if self._held > 2 * self._size:
            self._keep_lowest()

    def _keep_lowest(self) -> None:
        keys = np.concatenate(self._keys)
        order = np.argsort(keys, kind="stable")[: self._size]
        self._keys, self._samples = [keys[order]], [np.concatenate(self._samples)[order]]
        self._held = len(order)
        if len(order) == self._size:
            self._limit = float(keys[order[-1]])


def _random(*labels: int | str) -> np.random.RandomState:
    """NumPy promises never to change this generator's numbers."""
    return np.random.RandomState(order_seed(*labels) >> 32)
