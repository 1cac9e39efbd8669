"""The trials of `stoker verify`: which are run, where they are stopped, and what each is held to.

Starting a process takes longer than most trials' steps. So an unbroken trial also keeps a copy of
its files at one checkpoint, as a kill would leave them, and the resumed trial starts from that.
"""

import copy
import math
import re
import signal
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from stoker.errors import StokerError
from stoker.run.verify.compare import (
    ROUNDED_STEPS,
    Difference,
    Varying,
    compare_exactly,
    compare_world_sizes,
    unread_types,
    why_steps_differ,
)
from stoker.run.verify.fork_server import ForkServers
from stoker.run.verify.outcome import Outcome
from stoker.run.verify.processes import STOPPED, run_processes
from stoker.run.verify.records import Plan, read_records
from stoker.run.verify.scratch import Scratch
from stoker.terminal import Progress, say

_FIRST_STOP = 3
_LAUNCHER_VARIABLE = re.compile(r"\b(RANK|LOCAL_RANK|WORLD_SIZE)\b")
_OUTPUT_LINES = 15  # shown of a script that fails


class Row(NamedTuple):
    """One trial, as the table shows it."""

    trial: str
    result: str
    difference: Difference | None = None


@dataclass
class Report:
    rows: list[Row] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)  # that the runs gave
    not_checked: list[str] = field(default_factory=list)

    @property
    def failures(self) -> list[Row]:
        return [row for row in self.rows if row.difference]


class Verification:
    """`arguments` are Python's. `name` is what messages call the script."""

    def __init__(self, name: str, arguments: Sequence[str], scratch: Scratch) -> None:
        self._name, self._arguments, self._scratch = name, arguments, scratch
        self._working, self._report = Path.cwd(), Report()
        self._timeout = math.inf  # for one start, once the first has shown how long it takes
        self._servers = ForkServers(scratch.path)
        self._needs_launcher = False  # whether one process gets torchrun's variables too

    def run(self, steps: int | None, processes: int) -> Report:
        try:
            self._run_trials(steps, processes)
        finally:
            self._servers.close()
        return self._report

    def _run_trials(self, steps: int | None, processes: int) -> None:
        unbroken = self._first_trial(steps)
        if unbroken.steps[0][0].max_processes is not None:  # a fork may not get the same GPU
            self._servers.close()
        stops = stopping_places(unbroken)
        again, varying, difference = self._second_trial(unbroken, stops[0])
        if (difference or again.error) and self._servers.has_forked:
            self._servers.close()  # the script may set something up before it imports torch
            again, varying, difference = self._second_trial(unbroken, stops[0])
        self._add_row("unbroken again", again, difference, "the same, bit for bit")
        if self._report.failures:
            self._report.not_checked.append("Resuming, as two unbroken runs must agree first.")
            return
        self._note_unseen(unbroken, varying)
        self._resumed_trial("", unbroken, again, stops, varying)
        if processes > (most := unbroken.steps[0][0].max_processes or processes):
            self._report.not_checked.append(f"{processes} processes: the devices allow {most}.")
        elif processes > 1:
            self._several_processes(processes, unbroken, varying)
        if not self._report.failures and (lost := unbroken.steps[-1][0].untracked):
            difference = Difference(
                "incomplete",
                f"run.track was not given {' or '.join(lost)}, which a resume would start anew. "
                "These steps were too few to show its effect.",
                "",
            )
            self._report.rows.append(Row("tracked state", "INCOMPLETE", difference))

    def _first_trial(self, steps: int | None) -> Outcome:
        began = time.monotonic()
        outcome = self._unbroken("unbroken", 1, steps)
        if outcome.error and not outcome.steps and _LAUNCHER_VARIABLE.search(outcome.error):
            self._servers.close()  # so that this trial is an ordinary process again
            self._servers, self._needs_launcher = ForkServers(self._scratch.path), True
            outcome = self._unbroken("unbroken, as under torchrun", 1, steps)
        self._timeout = 300 + 10 * (time.monotonic() - began)
        if outcome.error:
            raise StokerError(f"{self._name} failed, before it was ever stopped. {outcome.error}")
        if not self._scratch.has_opened_a_run():
            raise StokerError(
                f"{self._name} ended without making a stoker.Run, so it has no checkpoints to "
                "resume from. Give the script and the arguments that train."
            )
        if (count := len(outcome.steps)) < 2:
            raise StokerError(
                f"{self._name}: expected 2 or more steps of run.steps, to stop between them, and "
                f"found {count}. Make the run longer."
            )
        if not any(ranks[0].losses for ranks in outcome.steps):
            if not any(ranks[0].after for ranks in outcome.steps):
                raise StokerError(
                    f"{self._name} gives nothing to run.track and no loss to run.backward, so its "
                    "checkpoints hold no model, and there is nothing to compare. Pass the model "
                    "and the optimizer to run.track."
                )
            self._report.not_checked.append("Losses, as none was given to run.backward.")
        ending = "" if outcome.was_stopped else ", to its end"
        self._report.rows.append(Row("unbroken", f"{count:,} steps{ending}"))
        self._report.warnings += outcome.warnings
        return outcome

    def _second_trial(
        self, first: Outcome, stop: int
    ) -> tuple[Outcome, Varying, Difference | None]:
        again = self._unbroken("unbroken again", 1, _limit(first), copy_after=stop)
        varying = Varying.between(first, again)
        return again, varying, compare_exactly(first, again, varying, resumed=False)

    def _several_processes(self, count: int, one: Outcome, varying: Varying) -> None:
        title = f"{count} processes"
        # Their steps may have more batches, so that the script ends after fewer.
        steps_have_more = any(ranks[0].batches_per_step == 1 for ranks in one.steps)
        stop = max(1, _late_stop(one) // (count if steps_have_more else 1))
        several = self._unbroken(title, count, _limit(one), copy_after=stop)
        if reason := why_steps_differ(one, several):
            result = "the same batches" if one.steps[0][0].batches_per_step else "the ranks agree"
            self._report.not_checked.append(f"Losses on {title} against those on one: {reason}.")
        else:
            result = f"the same, up to rounding in the first {ROUNDED_STEPS} steps"
        self._add_row(title, several, compare_world_sizes(one, several), result)
        if len(several.steps) > stop and not several.error:
            self._resumed_trial(f"{title}, ", several, several, [stop], varying)
        else:
            self._report.not_checked.append(f"Resuming on {title}, which ended too early.")

    def _unbroken(
        self, title: str, processes: int, steps: int | None, copy_after: int | None = None
    ) -> Outcome:
        say(f"Running {self._name}: {title}")
        self._scratch.reset(self._working)
        outcome = Outcome()
        self._start(outcome, processes, steps, copy_after)
        outcome.read_files(self._scratch, self._working)
        return outcome

    def _resumed_trial(
        self, prefix: str, expected: Outcome, copied: Outcome, stops: list[int], varying: Varying
    ) -> None:
        """Start from the copy that `copied` kept at the first stop, and stop at each later one."""
        places = ", ".join(f"{stop:,}" for stop in stops)
        title = f"{prefix}resumed after step{'s' * (len(stops) > 1)} {places}"
        say(f"Running {self._name}: {title}")
        self._scratch.restore_copy()
        found, difference = Outcome(copy.deepcopy(copied.steps[: stops[0]])), None
        for begin, end in pairwise([*stops, _limit(expected)]):
            self._start(found, len(expected.steps[0]), end - begin)
            found.read_files(self._scratch, self._working)
            if len(found.steps) == begin:  # it took no step, so it was not stopped either
                found.steps[-1][0].is_stop = False
            difference = compare_exactly(expected, found, varying, resumed=True)
            if difference or found.error:
                break
        if difference:
            where = f"{difference.where}, after a resume from {expected.steps[begin - 1][0].name}"
            difference = difference._replace(where=where)
        self._add_row(title, found, difference, "the same, bit for bit")
        if not (difference or found.error or prefix):
            files = expected.other_files.items()
            changed = [name for name, text in files if found.other_files.get(name) != text]
            if names := ", ".join(name for name in changed if name not in varying.files):
                self._report.warnings.append(f"These files differ after a resume: {names}.")

    def _start(
        self, outcome: Outcome, processes: int, steps: int | None, copy_after: int | None = None
    ) -> None:
        """Start the script once, and add what it does to `outcome`."""
        scratch = self._scratch
        scratch.records(0).write_text("")
        with scratch.records(0).open("rb") as lines, Progress("Verifying", steps, "steps") as bar:
            statuses = run_processes(
                self._arguments,
                Plan(str(scratch.path), steps, copy_after),
                folder=scratch.inside(self._working),
                count=processes,
                timeout=self._timeout,
                while_waiting=lambda: bar.advance(lines.read().count(b"\n")),
                servers=self._servers,
                needs_launcher=self._needs_launcher,
            )
        by_rank = [read_records(scratch.records(rank)) for rank in range(processes)]
        outcome.steps += map(list, zip(*by_rank, strict=False))
        allowed = (0, STOPPED) if by_rank[0] and by_rank[0][-1].is_stop else (0,)
        if failed := [rank for rank, status in enumerate(statuses) if status not in allowed]:
            # A rank that lost another says so. The one to show is the one that failed by itself.
            outputs = {rank: self._output(rank) for rank in failed}
            rank = min(failed, key=lambda r: (not statuses[r], "Stopping, because" in outputs[r]))
            subject = f"Rank {rank}" if processes > 1 else "It"
            outcome.error = f"{subject} {self._ending(statuses[rank])}{outputs[rank]}"

    def _ending(self, status: int | None) -> str:
        if status is None:
            return f"was still running after {self._timeout:.0f} s."
        if status < 0:
            return f"was killed by signal {-status} ({signal.strsignal(-status)})."
        return f"exited with status {status}."

    def _output(self, rank: int) -> str:
        text = self._scratch.output(rank).read_text(errors="replace")
        lines = text.replace(str(self._scratch.tree), "").strip().splitlines()[-_OUTPUT_LINES:]
        return "\n    ".join([" Its output ends:", *lines]) if lines else ""

    def _add_row(
        self, title: str, outcome: Outcome, difference: Difference | None, result: str
    ) -> None:
        if difference:
            result = f"DIFFERS {difference.where.partition(', after')[0]}"
        elif outcome.error:
            where = f"after {outcome.steps[-1][0].name}" if outcome.steps else "before any step"
            result, difference = f"FAILS {where}", Difference(where, outcome.error, "")
        self._report.rows.append(Row(title, result, difference))
        self._report.warnings += [w for w in outcome.warnings if w not in self._report.warnings]

    def _note_unseen(self, unbroken: Outcome, varying: Varying) -> None:
        notes = self._report.not_checked
        if unbroken.was_stopped:
            notes.append(
                f"What happens after {unbroken.steps[-1][0].name}, and what is used only then, "
                "such as an EMA that is saved at the end. Raise --steps, or shorten the run."
            )
            if len({tuple(ranks[0].epoch) for ranks in unbroken.steps}) == 1:
                notes.append("An epoch's end, which these steps did not reach.")
        else:
            notes.append("State that reaches no loss, tracked object, run.log or file of weights.")
        if names := sorted({*varying.state, *varying.logged, *varying.files}):
            notes.append(f"What differs in every run, as a time does: {', '.join(names)}.")
        if types := unread_types(unbroken):
            notes.append(f"The contents of {', '.join(types)}, except through the loss.")


def stopping_places(unbroken: Outcome) -> list[int]:
    """After how many steps to stop: early, at the end of the first epoch or loop, and late."""
    epochs = [ranks[0].epoch for ranks in unbroken.steps]
    ends = [count for count, pair in enumerate(pairwise(epochs), 1) if pair[0] != pair[1]]
    late = _late_stop(unbroken)
    early = min(_FIRST_STOP, late)
    middle = next((end for end in ends if end != early), (early + late) // 2)
    return sorted({early, middle, late})


def _late_stop(unbroken: Outcome) -> int:
    """Within an epoch if possible, and at a prime, which is no multiple of a script's periods."""
    epochs = [ranks[0].epoch for ranks in unbroken.steps]
    latest = max(1, len(epochs) * 3 // 4)
    for count in range(latest, latest // 2, -1):
        if epochs[count - 1] == epochs[count] and all(count % n for n in range(2, count)):
            return count
    return latest


def _limit(unbroken: Outcome) -> int:
    """Where to stop a later trial. One step more shows that it doesn't end as this one did."""
    return len(unbroken.steps) + (not unbroken.was_stopped)
