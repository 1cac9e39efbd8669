"""Read a stream: an IterableDataset or a plain iterable. Each rank reads all, and keeps a share.

A resume seeks if the stream has a working `state_dict`, and otherwise replays the epoch so far.
Either is checked against a running checksum: a seek goes to a few batches before the cursor.
"""

import time
from collections.abc import Iterable, Iterator
from itertools import chain, count, cycle, islice
from typing import Any

from torch.utils.data import DataLoader, IterDataPipe

from stoker.data.assignment import AssignedBatch, LoaderState, ReadOptions, StepSplit
from stoker.data.changes import ObjectGraph, is_stage, undoing, warn_if_changed
from stoker.data.checksums import checksum, trial_checksum
from stoker.data.introspection import UserCode, length_of
from stoker.data.live import LOSS_NOTE, can_read_twice, holds_live_source, why_not_comparable
from stoker.data.replay import StreamBatches, assign_stream, replay, with_checksums
from stoker.data.rng import derive_seed
from stoker.data.sampler import unshard_nested_samplers, warn_if_sharded
from stoker.data.stream_pass import StreamPass, WorkerOutput, WorkerState
from stoker.data.workers import inner_loader, needs_inner_loader
from stoker.data.working_copy import Counters, WorkingCopy
from stoker.errors import CheckpointError
from stoker.messages import warn

_RANDOM_NAMES = ("random", "rng", "shuffle", "permutation", "randperm")
_ENTROPY_NAMES = ("manual_seed", "SystemRandom", "secrets", "time_ns", "perf_counter_ns", "getpid")
_CLOCK_NAMES = ("time", "now", "monotonic", "monotonic_ns", "perf_counter")
# This Hugging Face class leaves its buffer out of its state, yet passes the trial seek.
_HF_SHUFFLE_BUFFER = "BufferShuffledExamplesIterable"
# A stream of a few shards may open alike by chance, so one that opens quickly is opened often.
_MAX_OPENINGS, _OPENING_SECONDS = 16, 0.5


class IterableReader:
    """An EpochReader whose `resume_info` is a dict with these stored keys:

    workers     how many workers read the stream (1 if there are none)
    opening     the checksum of the epoch's first batch
    checksum    a running one of all its batches so far. States of version 1 lack it.
    bookmarks   each worker's WorkerState, if the stream can seek
    due         with `bookmarks`, the worker whose batch comes next
    earlier     with `bookmarks`, the cursor and `resume_info` of a few batches ago
    seeds       the stream's attributes that are named as seeds, if it has any
    unread      present if the checksums can't see into its batches
    unrepeatable    present if the stream is known to give other batches when it is replayed
    """

    def __init__(self, loader: Iterable[Any], options: ReadOptions) -> None:
        self.carryover: dict[str, Any] = {"counters": []}  # for each worker
        self._loader, self._options = loader, options
        self._stream = loader.dataset if isinstance(loader, DataLoader) else loader
        self._name = type(self._stream).__name__
        self._collate = loader.collate_fn if isinstance(loader, DataLoader) else None
        self._is_list = type(self._stream) in (list, tuple, range)  # so it has no state
        self._can_seek: bool | None = None
        self._repeats: bool | None = None
        self._can_reopen: bool | None = None
        self._last_graph: ObjectGraph | None = None
        self._seeds: dict[str, int] = {}
        self._pass: StreamPass | None = None
        self._final_counters: dict[int, Counters] = {}

    def length(self, epoch: int) -> int | None:
        working = WorkingCopy(self._loader)
        if self._options.presharded_rank is None:
            unshard_nested_samplers(working)
        return length_of(working.root)

    def begin_epoch(self, epoch: int, split: StepSplit) -> WorkingCopy:
        """Returns a copy of the loader, for a subclass to run."""
        return WorkingCopy(self._loader, share=self._stream)

    def read(self, start: LoaderState, split: StepSplit) -> Iterator[AssignedBatch]:
        if self._options.presharded_rank is None:
            warn_if_sharded(self._stream, split)
        if self._repeats is None:
            self._check(start)
        self._compare_seeds(start)
        if start.epoch:
            self._warn_of_endless_iterators()
        if "bookmarks" in (start.resume_info or {}) and _has_state_dict(self._stream):
            batches = self._seek(start)
        else:
            saves_state = bool(self._can_seek) and not start.cursor
            batches = replay(self._name, self._from_start(start, saves_state), start)
        share = assign_stream(self._name, batches, start, split)
        return share if self._is_list else warn_if_changed(share, self._stream, self._collate)

    def end_epoch(self) -> None:
        ended, self._pass = self._pass, None
        if ended is None:
            return
        if not self._num_workers():
            if (final := ended.final_counters()) is not None:
                self.carryover, self._last_graph = {"counters": [final]}, ended.graph
        elif getattr(self._loader, "persistent_workers", False):  # others start afresh each epoch
            counters = [self._final_counters.get(*old) for old in enumerate(ended.counters)]
            self.carryover = {"counters": counters}

    def _num_workers(self) -> int:
        return self._loader.num_workers if isinstance(self._loader, DataLoader) else 0

    def _keeps_state(self) -> bool:
        """Whether the process that reads the stream outlives an epoch."""
        return not self._num_workers() or getattr(self._loader, "persistent_workers", False)

    def _check(self, start: LoaderState) -> None:
        """Find out whether a resume can replay and seek, before any work depends on it."""
        self._can_reopen = can_read_twice(self._stream)
        self._can_seek = has_state = _has_state_dict(self._stream)
        if has_state and "bookmarks" in (saved := start.resume_info or {}):
            self._repeats = "unrepeatable" not in saved  # the saved run made the trials
            return
        if not has_state and holds_live_source(self._stream):
            self._repeats = True  # the same data may be sent again, which a replay will tell
            warn(
                f"{self._name} holds a queue or a socket. If its data is live, it can't be resumed "
                "within an epoch: give it state_dict and load_state_dict methods."
            )
            return
        # Only a suspect stream is opened for a trial, which would use up a live source's batches.
        is_suspect = UserCode(self._stream, self._collate, skip_init=True).may_seed(*_ENTROPY_NAMES)
        self._repeats = not (self._can_reopen and is_suspect) or self._opens_alike(start)
        if not self._repeats:
            effect = (
                "a resume will give other batches"
                if has_state
                else "it can't be resumed within an epoch"
            )
            warn(
                f"{self._name} gave other batches when it was opened again with the same seed, as "
                f"it would if it made an RNG without a seed or read the clock, so {effect}. Seed "
                f"each of its shuffles, or draw from the global RNGs. {LOSS_NOTE}"
            )
        elif has_state:
            self._can_seek = self._check_seeking(start.epoch)

    def _compare_seeds(self, start: LoaderState) -> None:
        """A seed drawn in a constructor may repeat the batches so far by chance, and no more."""
        if self._is_list:
            return
        cells = ObjectGraph(self._stream, enters=is_stage).cells.values()
        # A seed that the stream itself advances is carried, and not yet restored at this point.
        earlier = self._last_graph.cells.values() if self._last_graph else ()
        advanced = {cell.name(name) for cell in earlier for name in cell.touched}
        self._seeds = {
            cell.name(name): value
            for cell in cells
            if cell.is_object
            for name, value in cell.before.items()
            if name.lstrip("_") == "seed" and type(value) is int and cell.name(name) not in advanced
        }
        for path, saved in (start.resume_info or {}).get("seeds", {}).items():
            if self._seeds.get(path, saved) != saved:
                warn(
                    f"{self._name} had the seed {saved} in the saved run and has "
                    f"{self._seeds[path]} now, so its order may differ. Pass it a seed."
                )
                return

    def _warn_of_endless_iterators(self) -> None:
        """One that lives on from epoch to epoch starts over in a resumed run."""
        if self._is_list or _has_state_dict(self._stream) or not self._keeps_state():
            return
        for cell in ObjectGraph(self._stream, enters=is_stage).cells.values():
            for name, value in cell.members().items():
                if type(value) in (count, cycle):
                    warn(
                        f"{self._name}{cell.name(str(name))} is an itertools.{type(value).__name__}"
                        ", whose place no checkpoint holds, so a resume after the first epoch may "
                        "give other batches. Count with an int, or go by set_epoch."
                    )
                    return

    def _opens_alike(self, start: LoaderState, read: list[Any] | None = None) -> bool:
        """Whether each opening gives the same first batches. They are added to `read`."""
        begin = LoaderState(start.epoch, subclass_pass=start.subclass_pass)
        deadline, read = time.monotonic() + _OPENING_SECONDS, [] if read is None else read
        first = [found for found, _ in self._trial(begin, self._window() * 2, read=read)]
        for _ in range(0 if why_not_comparable(self._name, read) else _MAX_OPENINGS - 1):
            if [found for found, _ in self._trial(begin, self._window() * 2, read=read)] != first:
                return False
            if time.monotonic() > deadline:
                break
        return True

    def _trial(
        self,
        start: LoaderState,
        limit: int,
        *,
        saves_state: bool = False,
        read: list[Any] | None = None,
    ) -> list[Any]:
        """Each batch's checksum and `resume_info`, from a read that leaves no trace."""
        with undoing(self._stream, self._collate):
            batches = islice(self._batches(start, saves_state=saves_state, is_trial=True), limit)
            found = [(batch, trial_checksum(batch), info) for batch, info in batches]
        own = [batch for batch, _, _ in found]
        if read is not None:
            read += own
        if warning := why_not_comparable(self._name, own):
            warn(warning)
        return [(value, info) for _, value, info in found]

    def _window(self) -> int:
        """A number of batches to which every worker contributes."""
        return self._num_workers() + 2

    def _check_seeking(self, epoch: int) -> bool:
        """Whether `load_state_dict` can be trusted. Warns if not.

        A stream that shuffles may leave its order or a buffer out of its state, so it gets a trial
        seek. Others don't, because the trial would use up the batches of a queue or a live source.
        """
        working = WorkingCopy(self._stream)
        if all(type(part).__name__ != _HF_SHUFFLE_BUFFER for part, _ in working.pairs):
            is_random = UserCode(self._stream).mentions(*_RANDOM_NAMES)
            if not is_random or working.holds_iterator() or self._passes_trial_seek(epoch):
                return True
            self._warn_replays(f" {LOSS_NOTE}")
        else:
            self._warn_replays()
        return False

    def _warn_replays(self, note: str = "") -> None:
        warn(
            f"{self._name} gives other batches after load_state_dict than without a stop, so a "
            "resume will replay the epoch instead. That is exact, but slower. To seek, its "
            f"state_dict must hold its order, its buffers and its RNG states.{note}"
        )

    def _passes_trial_seek(self, epoch: int) -> bool:
        """Read a few batches, seek back to the middle one, and compare the second half."""
        unbroken = self._trial(LoaderState(epoch), 2 * self._window(), saves_state=True)
        stop = len(unbroken) // 2
        if not stop:
            return True
        middle = LoaderState(epoch, stop, unbroken[stop - 1][1])
        resumed = self._trial(middle, len(unbroken) - stop, saves_state=True)
        return [found for found, _ in resumed] == [expected for expected, _ in unbroken[stop:]]

    def _from_start(self, start: LoaderState, saves_state: bool) -> StreamBatches:
        self._check_workers(start)
        begin = LoaderState(start.epoch, subclass_pass=start.subclass_pass)
        batches = with_checksums(self._batches(begin, saves_state=saves_state))
        return self._with_earlier(batches, begin) if saves_state else batches

    def _from_bookmark(self, start: LoaderState) -> StreamBatches:
        saved, batches = start.resume_info, self._batches(start, saves_state=True)
        if "checksum" not in saved:
            return ((batch, info | {"opening": saved["opening"]}) for batch, info in batches)
        return self._with_earlier(
            with_checksums(batches, saved["opening"], saved["checksum"]), start
        )

    def _with_earlier(self, batches: StreamBatches, start: LoaderState) -> StreamBatches:
        """Add to each `resume_info` the place, one to two windows back, that a resume seeks to."""
        saved = {key: value for key, value in (start.resume_info or {}).items() if key != "earlier"}
        earlier = latest = [start.cursor, saved or None]
        for cursor, (batch, info) in enumerate(batches, start.cursor + 1):
            if cursor % self._window() == 0:
                earlier, latest = latest, [cursor, info]
            yield batch, info | {"earlier": earlier}

    def _seek(self, start: LoaderState) -> StreamBatches:
        """The batches from the cursor on, after a seek that has been checked, or else a replay."""
        saved = start.resume_info
        self._check_workers(start)
        if "earlier" not in saved or "unread" in saved or not (self._can_reopen and self._repeats):
            return self._from_bookmark(start)
        cursor, info = saved["earlier"]
        earlier = LoaderState(start.epoch, cursor, info, start.subclass_pass)
        untouched = ObjectGraph(self._stream, self._collate)
        batches = self._from_bookmark(earlier) if info else self._from_start(earlier, True)
        skipped = list(islice(batches, start.cursor - cursor))
        if skipped and skipped[-1][1]["checksum"] == saved["checksum"]:
            return batches
        del batches  # ends its workers
        untouched.undo()
        opened: list[Any] = []
        if not (self._opens_alike(start, opened) and opened):  # live, or live and now used up
            # A stream that seeks by its state, and reads the clock, looks the same as a live one.
            reached = skipped[-1][1] if skipped else None
            states = [_states_checksum(each) for each in (info, reached, saved)]
            may_repeat = states[0] != states[1] == states[2] and self._reads_clock()
            read = [] if may_repeat else [batch for batch, _ in skipped] + opened
            return self._go_on_unchecked(start, read)
        batches = replay(self._name, self._from_start(start, saves_state=False), start)
        if self._can_seek:
            self._can_seek = False
            self._warn_replays()
        return batches

    def _reads_clock(self) -> bool:
        return UserCode(self._stream, self._collate, skip_init=True).mentions(*_CLOCK_NAMES)

    def _go_on_unchecked(self, start: LoaderState, read: list[Any]) -> StreamBatches:
        """Give the batches that a check has taken from a live source, and then the rest."""
        self._repeats = False  # so it is not checked again
        given = (
            f"It is taken to be live, so the {len(read)} batches that this check read come first. "
            "If it isn't live, they repeat samples."
        ) + " What its workers had read ahead is lost." * bool(self._num_workers())
        warn(
            f"{self._name} did not repeat the batches before the stop, so this resume can't be "
            f"checked. It goes on from its state_dict. {given if read else LOSS_NOTE}"
        )
        info = start.resume_info | {"unrepeatable": True}
        return chain(((batch, info) for batch in read), self._from_bookmark(start))

    def _check_workers(self, start: LoaderState) -> None:
        workers = max(self._num_workers(), 1)
        if (saved := (start.resume_info or {}).get("workers", workers)) != workers:
            raise CheckpointError(
                f"{self._name} was stopped mid-epoch with num_workers={saved}, and now "
                f"has {workers}. A stream's order depends on that number: set it back."
            )

    def _batches(
        self, start: LoaderState, *, saves_state: bool, is_trial: bool = False
    ) -> StreamBatches:
        stream_pass = self._make_pass(start, saves_state)
        if is_trial:
            stream_pass.may_reopen = False
        else:
            self._pass, self._final_counters = stream_pass, {}
        outputs: Iterable[WorkerOutput] = stream_pass
        if needs_inner_loader(self._loader):
            outputs = inner_loader(self._loader, stream_pass, stream_pass.global_seed)
        states = [state and vars(state) for state in stream_pass.worker_states]
        return self._add_resume_info(outputs, states)

    def _make_pass(self, start: LoaderState, saves_state: bool) -> StreamPass:
        loader, workers, info = self._loader, max(self._num_workers(), 1), start.resume_info or {}
        can_carry = not (self._options.as_version_1 or self._is_list)
        counters = self.carryover["counters"] or [{}]
        states = info.get("bookmarks") if saves_state else None
        stream_pass = StreamPass(
            self._stream,
            self._options,
            start.epoch,
            seed=derive_seed(self._options.seed, start.epoch, start.subclass_pass or 1, "stream"),
            counters=[counters[worker % len(counters)] for worker in range(workers)],
            worker_states=[WorkerState(**s) if s else None for s in states or [None] * workers],
            first_worker=info["due"] if states else 0,
            saves_state=saves_state,
            carries_changes=can_carry and self._keeps_state(),
            may_reopen=bool(self._can_reopen and self._repeats),
            earlier=self._last_graph,
        )
        if isinstance(loader, DataLoader):
            stream_pass.batch_size, stream_pass.drop_last = loader.batch_size, loader.drop_last
            stream_pass.collate_fn = loader.collate_fn
        return stream_pass

    def _add_resume_info(self, outputs: Iterable[WorkerOutput], states: list[Any]) -> StreamBatches:
        workers = len(states)
        info: dict[str, Any] = {"workers": workers}
        if self._seeds:
            info["seeds"] = self._seeds
        if self._repeats is False:
            info["unrepeatable"] = True
        first_two: list[int] = []  # checksums of batches from two workers
        for worker, batch, state, final_counters, warning in outputs:
            if warning:
                warn(warning)
            if final_counters is not None:
                self._final_counters[worker] = final_counters
                continue
            if workers > 1 and len(first_two) < 2:
                first_two.append(checksum(batch))
                if len(first_two) == 2:
                    self._warn_if_workers_repeat(start_alike=first_two[0] == first_two[1])
            if state is not None:
                states[worker], next_worker = vars(state), (worker + 1) % workers
                info = info | {"bookmarks": states.copy(), "due": next_worker}
            yield batch, info

    def _warn_if_workers_repeat(self, start_alike: bool) -> None:
        code = UserCode(self._stream, getattr(self._loader, "worker_init_fn", None))
        if not isinstance(self._stream, IterDataPipe) and not code.mentions("get_worker_info"):
            evidence = "it doesn't seem to call get_worker_info()"
        elif start_alike:
            evidence = "two workers opened with the same batch"
        else:
            return
        warn(
            f"{self._name} would repeat its samples in each of {self._num_workers()} workers: "
            f"{evidence}. Split it by get_worker_info(), or set num_workers to 0 or 1."
        )


def _states_checksum(info: dict[str, Any] | None) -> int | None:
    """Of the stream's own state in each worker."""
    if not info:
        return None
    return trial_checksum([each and each["state"] for each in info["bookmarks"]])


def _has_state_dict(stream: object) -> bool:
    return all(callable(getattr(stream, name, None)) for name in ("state_dict", "load_state_dict"))
