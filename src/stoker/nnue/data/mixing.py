"""Mix the samples of one or more sets of files into batches, an epoch at a time."""

import os
from collections.abc import Sequence
from itertools import accumulate, pairwise
from math import ceil, fsum, isfinite

from stoker.errors import ConfigError
from stoker.messages import warn
from stoker.nnue.data.batch import BatchArrays, BatchBuilder, PackedBatch
from stoker.nnue.data.catalog import Catalog
from stoker.nnue.data.decode import Decoder, Records, empty_samples
from stoker.nnue.data.files import Entry, FileIdentity, name_files
from stoker.nnue.data.permutation import draw_samples, order_seed
from stoker.nnue.data.settings import LoaderOptions
from stoker.nnue.data.shuffle_buffer import BufferPlan, DecodeThreads, ShuffledFiles, ShuffleState
from stoker.terminal import Progress

_GOLDEN_RATIO = 0x9E3779B9  # as a fraction of 2^32: its multiples spread evenly
_LEAST_SHARE = 1e-100  # so that dividing by a share can't overflow
_POORLY_MIXED = (
    "a compressed file is read from its start, and this one is larger than shuffle_buffer, so a "
    "batch holds only one stretch of it. Unless its positions are already shuffled, unpack it, "
    "split it into several files, or raise shuffle_buffer."
)


class SampleStream:
    """Without weights, all files are one source, and an epoch is one pass over it.

    With weights, each entry is a source that fills its share of every batch. A source that runs
    out starts another pass, and the epoch ends once every source has finished a pass.
    """

    def __init__(self, entries: Sequence[Entry], options: LoaderOptions, catalog: Catalog) -> None:
        weights = None if options.part == "holdout" else options.weights
        groups, self._shares = group_entries(entries, weights)
        self._options, self._batch_size, self._catalog = options, options.batch_size, catalog
        self._threads = DecodeThreads(options.threads or _default_threads())
        decoder = Decoder(options, "ChessSample", options.holdout, options.part)
        self._sources = []
        self.identities: list[FileIdentity] = []
        for number, (group, share) in enumerate(zip(groups, self._shares, strict=True)):
            files = catalog.open(catalog.find(group), options)
            self.identities += [FileIdentity(f.size, f.checksum, f.fingerprint) for f in files]
            plan = BufferPlan(files, ceil(share * options.shuffle_buffer), options.shuffle)
            can_warn = options.part == "train" and not (options.rank or catalog.legacy)
            if can_warn and (unmixed := plan.poorly_mixed()):
                warn(f"{name_files(unmixed)}: {_POORLY_MIXED}")
            seed = order_seed(options.seed, number)
            self._sources.append(ShuffledFiles(plan, decoder, self._threads, seed))
        self._states = [ShuffleState()] * len(groups)
        self._finished = [False] * len(groups)  # whether each source has ended a pass this epoch
        self._drawn, self._mixed = empty_samples(2 * options.batch_size).reshape(2, -1)
        self._builder = BatchBuilder(options.scale, options.offset)

    def close(self) -> None:
        self._threads.close()
        for source in self._sources:
            source.close()

    @property
    def bad_records(self) -> int:
        return sum(sum(source.bad_records.values()) for source in self._sources)

    def start_epoch(self) -> None:
        self._states = [
            ShuffleState(state.pass_number + 1) if source.is_end_of_pass(state) else state
            for source, state in zip(self._sources, self._states, strict=True)
        ]
        self._finished = [False] * len(self._sources)

    def next_batch(self, batch_number: int, wdl: float) -> BatchArrays | None:
        """This rank's slice of the next batch, or None at the end of the epoch."""
        samples = self._draw_slice(batch_number)
        return None if samples is None else self._builder.build(samples, wdl)

    def next_packed(self, batch_number: int, wdl: float, *, pin: bool) -> PackedBatch | None:
        if (samples := self._draw_slice(batch_number)) is None:
            return None
        return PackedBatch.of(samples, self._builder.targets(samples, wdl), pin=pin)

    def _draw_slice(self, batch_number: int) -> Records | None:
        if all(self._finished):
            return None
        samples = self._next_samples(batch_number)
        return samples[self._options.slice_of(len(samples))]

    def _next_samples(self, batch_number: int) -> Records:
        """The batch, with at least this rank's slice filled, in memory that the next call reuses.

        An error leaves the state as is.
        """
        states, finished = list(self._states), list(self._finished)
        wanted, size = self._quotas(batch_number), 0
        needed = self._options.slice_of(self._batch_size) if len(states) == 1 else slice(0, None)

        def draw(number: int, state: ShuffleState) -> None:
            nonlocal size
            room = self._drawn[size : size + wanted[number]]
            states[number], count = self._sources[number].draw(state, room, needed)
            finished[number] |= self._sources[number].is_end_of_pass(states[number])
            wanted[number] -= count
            size += count

        for number, state in enumerate(self._states):
            draw(number, state)
        for number in range(len(states)):
            while wanted[number] and not all(finished):
                draw(number, ShuffleState(states[number].pass_number + 1))
        self._states, self._finished = states, finished
        if len(states) == 1 or not self._options.shuffle:
            return self._drawn[:size]
        # Shuffle the batch, so that each rank's slice has samples of every source.
        seed = order_seed(self._options.seed, "mix", batch_number)
        draw_samples(self._drawn[:size], seed, 0, self._mixed[:size])
        return self._mixed[:size]

    def _quotas(self, batch_number: int) -> list[int]:
        """The samples that each source gives to this batch. Dithering evens out the rounding."""
        dither = batch_number * _GOLDEN_RATIO % (1 << 32) / (1 << 32)
        ends = [
            min(int(end * self._batch_size + dither), self._batch_size)
            for end in accumulate(self._shares[:-1])
        ]
        return [stop - start for start, stop in pairwise([0, *ends, self._batch_size])]

    def count_batches(self) -> int:
        blocks = sum(source.plan.blocks for source in self._sources)
        with Progress("Counting positions", blocks, "blocks") as progress:
            counts = [
                source.count(self._catalog.counts, progress.advance) for source in self._sources
            ]
        return max(
            ceil(count / (share * self._batch_size))
            for count, share in zip(counts, self._shares, strict=True)
        )

    def get_state(self) -> list[list[int]]:
        """For each source: its pass, buffer and offset, and whether it has finished a pass."""
        pairs = zip(self._states, self._finished, strict=True)
        return [[*state, int(finished)] for state, finished in pairs]

    def set_state(self, saved: list[list[int]]) -> None:
        """Raises ValueError, and changes nothing, unless `get_state` could have returned this."""
        states, finished = [], []
        for source, (pass_number, buffer, offset, done) in zip(self._sources, saved, strict=True):
            if buffer > source.plan.buffers:
                raise ValueError(f"there is no shuffle buffer {buffer}")
            states.append(ShuffleState(pass_number, buffer, offset))
            finished.append(bool(done))
        self._states, self._finished = states, finished


def group_entries(
    entries: Sequence[Entry], weights: Sequence[float] | None
) -> tuple[list[Sequence[Entry]], list[float]]:
    """The entries of each source, and each source's share of a batch."""
    if weights is None:
        return [entries], [1.0]
    if len(weights) != len(entries) or not any(weights):
        raise ConfigError(
            f"weights: expected one for each of the {len(entries)} files, folders or globs, and "
            f"not all zero; found {list(weights)}."
        )
    if not isfinite(total := sum(weights)) or min(filter(None, weights)) / total < _LEAST_SHARE:
        raise ConfigError(
            f"weights: expected a finite sum, of which each is 0 or at least {_LEAST_SHARE:g}; "
            f"found {list(weights)}. Only their ratios matter."
        )
    used = [(entry, weight) for entry, weight in zip(entries, weights, strict=True) if weight]
    return [[entry] for entry, _ in used], [weight / fsum(weights) for _, weight in used]


def _default_threads() -> int:
    """One thread decodes a binpack about as fast as four threads train on it."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(ceil((cores or 1) / 4), 8)
