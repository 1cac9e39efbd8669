"""Finding the first thing that differs between two trials, and its likely cause. No torch."""

import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Literal, NamedTuple, Self

from stoker.run.verify.outcome import Outcome
from stoker.run.verify.records import OPAQUE, Fingerprints, StepRecord

# Another number of processes rounds otherwise, and training amplifies that. So losses and weights
# are compared only at first, and with room for bfloat16.
ROUNDED_STEPS = 10
_LOSS_TOLERANCE = 0.01  # as a share of the largest loss
_UPDATE_TOLERANCE = 0.05  # of the median weight, as a share of how far it has moved

_TENSOR = re.compile(r"\w+\[[\d, ]*\] #")
_TRACK = "Pass it to run.track (a plain value goes in a tracked dict), or use step.number."

Kind = Literal["batch", "loss", "learning rate", "state", "logged", "file", "length"]

_UNREPEATABLE_CAUSES: dict[Kind, str] = {
    "batch": "The data depends on something besides the run's seed: the clock, a generator made "
    "without a seed, or the order of a set or of a folder's files.",
    "learning rate": "The schedule depends on the clock, or on a generator made without a seed.",
    "length": "The script's length depends on the clock, or on a generator made without a seed.",
}
_UNREPEATABLE = (
    "The step depends on something besides the run's seed: the clock, a generator made without a "
    "seed, the order of a set, or on a GPU an operation that isn't deterministic."
)
_RESUME_CAUSES: dict[Kind, str] = {
    "batch": "The dataset, a transform, the sampler or collate_fn has state that no checkpoint "
    "holds, such as a counter, or a setting that the loop changes. Compute it from the sample's "
    "index, or give its owner state_dict and load_state_dict and pass it to run.track.",
    "loss": "The batches and all tracked state were the same, so the loss uses something that is "
    f"not tracked: a counter, an EMA or other second model, or a random generator. {_TRACK}",
    "learning rate": "The scheduler, or a counter from which the learning rate is computed, is not "
    f"tracked. {_TRACK}",
    "state": "The batches and the loss were the same, so its update uses something that is not "
    f"tracked: an optimizer, a scheduler, a counter, an EMA or a random generator. {_TRACK}",
    "logged": "Training was the same, so the value comes from something that is not tracked: a "
    f"running sum, a best score, a counter or an EMA. {_TRACK}",
    "file": "Training was the same, so the file comes from something that is not tracked, such as "
    "an EMA or a copy of the best weights. Pass it to run.track.",
    "length": "What ends the loop is not tracked, such as a counter or a best score for early "
    f"stopping. {_TRACK}",
}


class Difference(NamedTuple):
    where: str  # "at step 4"
    what: str  # a sentence
    cause: str


@dataclass(frozen=True)
class Varying:
    """What differs between two unbroken trials and is no tensor, as a time would."""

    state: Collection[str] = field(default_factory=set)  # paths, with * for each list index
    logged: Collection[str] = field(default_factory=set)
    files: Collection[str] = field(default_factory=set)
    has_new_names: bool = False  # whether each run names some files of weights otherwise

    @classmethod
    def between(cls, first: Outcome, second: Outcome) -> Self:
        state, logged = set(), set[str]()
        for (a,), (b,) in zip(first.steps, second.steps, strict=False):
            for path in _differing(a.after, b.after):
                texts = a.after.get(path, ""), b.after.get(path, "")
                if not (any(map(_TENSOR.match, texts)) or _is_hyperparameter(path)):
                    state.add(_pattern(path))
            logged.update(_differing(a.logged, b.logged))
        # A name that has the time in it is in one trial only.
        names = (first.weight_files | first.exports).keys() ^ (second.weight_files | second.exports)
        files = {*names, *_differing(first.other_files, second.other_files)}
        files.update(_differing(first.exports, second.exports))
        return cls(state, logged, files, has_new_names=bool(names))


def compare_exactly(
    expected: Outcome, found: Outcome, varying: Varying, *, resumed: bool
) -> Difference | None:
    """The first difference in the steps that `found` has taken, on one number of processes."""

    def explained(kind: Kind, where: str, what: str) -> Difference:
        cause = _RESUME_CAUSES[kind] if resumed else _UNREPEATABLE_CAUSES.get(kind, _UNREPEATABLE)
        return Difference(where, what, cause)

    for ours, theirs in zip(expected.steps, found.steps, strict=False):
        for rank, (a, b) in enumerate(zip(ours, theirs, strict=True)):
            where = f"at {a.name}" + f" on rank {rank}" * (len(ours) > 1)
            if a.name != b.name:
                return _other_step(a, b, where)
            if first := next(_step_differences(a, b, varying), None):
                difference = explained(first[0], where, first[1])
                start = _differs_at_start(a, b, varying, resumed) if first[0] != "batch" else None
                return difference._replace(cause=start or difference.cause)
    is_complete = not found.error and (
        not found.was_stopped or len(found.steps) >= len(expected.steps)
    )
    if not is_complete:
        return None
    for (a, *_), (b, *_) in zip(expected.steps, found.steps, strict=False):
        for name in _differing(a.logged, b.logged):
            if name not in varying.logged and not _is_same_mean_loss(name, a, b):
                what = _both(f"The logged value {name}", a.logged.get(name), b.logged.get(name))
                return explained("logged", f"at {a.name}", what)
    if len(found.steps) != len(expected.steps):
        taken = f"{len(found.steps):,}{' or more' * found.was_stopped}"
        wanted = f"{len(expected.steps):,}{' or more' * expected.was_stopped}"
        return explained("length", "in length", f"It took {taken} steps, instead of {wanted}.")
    wanted_files, files = (each.weight_files | each.exports for each in (expected, found))
    for name in _differing(wanted_files, files):
        if name in varying.files or (name not in wanted_files and varying.has_new_names):
            continue
        problem = "differs" if name in files else "was not written"
        problem = problem if name in wanted_files else "is not written by the unbroken run"
        return explained("file", "in a file", f"The file {name} {problem}.")
    return None


def compare_world_sizes(one: Outcome, several: Outcome) -> Difference | None:
    """Batches bit for bit, and the first losses and weights up to rounding."""
    for first, *others in several.steps:
        for other in others:
            differing = _differing(first.weights_after, other.weights_after)
            if names := [name for name in differing if name in first.shared]:
                return Difference(
                    f"at {first.name}",
                    f"The ranks have different values of {_listed(names)}.",
                    "Gradients are not averaged, or the ranks update differently. Pass the model "
                    "to run.wrap and call what that returns; update it only from values that are "
                    "the same on all ranks.",
                )
    has_whole_batches = all(ranks[0].batches_per_step for ranks in one.steps)
    if has_whole_batches and (difference := _compare_batches(one, several)):
        return difference
    if why_steps_differ(one, several):
        return None
    # Later, rounding may move an early stop.
    if not several.error and len(several.steps) < min(len(one.steps), ROUNDED_STEPS):
        return Difference(
            "in length",
            f"It took {len(several.steps)} steps, instead of {len(one.steps):,}.",
            "The script's length depends on run.rank or run.world_size, or on len() of a sharded "
            "loader. If that is meant, pass --nproc 1.",
        )
    pairs = list(zip(one.steps[:ROUNDED_STEPS], several.steps, strict=False))
    scale = max((abs(_mean_loss(ours)) for ours, _ in pairs), default=0.0)
    cause = (
        "The step depends on how its batches are shared among the ranks: on run.rank or "
        "run.world_size, on len() of a sharded loader, or on state that each batch changes, such "
        "as a counter or a generator of your own. If that is meant, pass --nproc 1."
    )
    for ours, theirs in pairs:
        where, losses = f"at {ours[0].name}", (_mean_loss(ours), _mean_loss(theirs))
        if abs(losses[0] - losses[1]) > _LOSS_TOLERANCE * scale:
            return Difference(where, _both("The mean loss", *(f"{x:.6g}" for x in losses)), cause)
        if (share := _update_difference(one.steps[0][0], ours[0], theirs[0])) > _UPDATE_TOLERANCE:
            what = f"The weights differ, typically by {share:.0%} of how far they have moved."
            return Difference(where, what, cause)
    return None


def why_steps_differ(one: Outcome, several: Outcome) -> str | None:
    """Why losses and weights are not expected to agree on the two numbers of processes."""
    for (a,), theirs in zip(one.steps[:ROUNDED_STEPS], several.steps, strict=False):
        if a.batches_per_step != theirs[0].batches_per_step:
            return (
                "a step has one batch for each process. Give run.steps a batches_per_step to "
                "train alike on any number"
            )
        if a.batches_per_step is None and a.may_be_random:
            return "each rank has a part of each batch, and draws its own random numbers for it"
    return None


def unread_types(outcome: Outcome) -> list[str]:
    """The types in batches and states whose contents were not compared."""
    records = (ranks[0] for ranks in outcome.steps)
    parts = (part for each in records for part in (each.after, *each.batches.values()))
    texts = {text for part in parts for text in part.values() if text.startswith(OPAQUE)}
    return sorted(text.removeprefix(OPAQUE) for text in texts)


def _step_differences(a: StepRecord, b: StepRecord, varying: Varying) -> Iterator[tuple[Kind, str]]:
    """In the order in which a step makes them."""
    for index in _differing(a.batches, b.batches):
        paths = _differing(a.batches.get(index, {}), b.batches.get(index, {}))
        yield "batch", f"Batch {int(index) + 1} of the step differs, in {_listed(paths)}."
    if a.losses != b.losses:
        pairs = zip(a.losses, b.losses, strict=False)
        for (ours, our_count), (theirs, their_count) in pairs:
            if ours != theirs:
                yield "loss", _both("The loss", f"{ours:.9g}", f"{theirs:.9g}")
            elif our_count != their_count:
                yield "loss", _both("The loss's count", f"{our_count:g}", f"{their_count:g}")
        yield "loss", _both("The number of losses", str(len(a.losses)), str(len(b.losses)))
    paths = _differing_state(a.after, b.after, varying)
    for path in filter(_is_hyperparameter, paths):
        yield "learning rate", _both(path, a.after.get(path), b.after.get(path))
    for path in paths:
        if not _TENSOR.match(a.after.get(path) or b.after[path]):
            yield "state", _both(path, a.after.get(path), b.after.get(path))
    if paths := paths or _differing(a.weights_after, b.weights_after):
        yield "state", f"The step ends with other values in {_listed(paths)}."


def _differs_at_start(a: StepRecord, b: StepRecord, varying: Varying, resumed: bool) -> str | None:
    """A cause that was there before the step began."""
    paths = _differing_state(a.before, b.before, varying)
    weights = _differing(a.weights_before, b.weights_before)
    if not resumed:
        if paths := paths or weights:
            return (
                f"Before the step, {_listed(paths)} differed already. Make models and generators "
                "after stoker.Run(...), which sets the seeds, and give your own generators a seed."
            )
        return None
    if paths:
        return (
            f"The resume did not bring back {_listed(paths)}. load_state_dict must restore all "
            "that state_dict gives, and the script must not change it afterwards."
        )
    if weights:
        return (
            "A model that is wrapped or optimized is not tracked, so its weights started anew. "
            "Pass it to run.track."
        )
    if modes := _differing(a.modes, b.modes):
        return (
            f"The resume changed {modes[0]}. Set that at the top of every step, from step.number, "
            "and not only in the step where it changes."
        )
    return None


def _other_step(a: StepRecord, b: StepRecord, where: str) -> Difference:
    if a.folder != b.folder:
        cause = (
            f"The run's folder has another name at each start ({_last_part(a.folder)}, then "
            f"{_last_part(b.folder)}), so its checkpoints are not found. Give it a fixed name."
        )
    else:
        cause = "The script removes its checkpoints, or makes other runs or loops at each start."
    return Difference(where, f"It took {b.name} instead.", cause)


def _compare_batches(one: Outcome, several: Outcome) -> Difference | None:
    """Within an epoch, the batches come in one order however many make a step."""
    for (_, epoch, ours), (name, their_epoch, theirs) in zip(
        _batches(one), _batches(several), strict=False
    ):
        if epoch != their_epoch and why_steps_differ(one, several):
            break  # a loop of so many steps has ended at another batch
        if paths := _differing(ours, theirs):
            return Difference(
                f"at {name}",
                f"A batch is not the one that one process gets, in {_listed(paths)}.",
                "The data depends on run.rank or run.world_size, or on state that each process "
                "changes by itself. Give every rank the same loader, and let run.shard divide it. "
                "If that is meant, pass --nproc 1.",
            )
    return None


def _batches(outcome: Outcome) -> Iterator[tuple[str, list[int], Fingerprints]]:
    for ranks in outcome.steps:
        merged = {int(index): batch for each in ranks for index, batch in each.batches.items()}
        yield from ((ranks[0].name, ranks[0].epoch, merged[index]) for index in sorted(merged))


def _mean_loss(ranks: Sequence[StepRecord]) -> float:
    losses = [pair for record in ranks for pair in record.losses]
    return sum(loss * count for loss, count in losses) / (sum(count for _, count in losses) or 1)


def _update_difference(start: StepRecord, a: StepRecord, b: StepRecord) -> float:
    """The median, since Adam turns the rounding of a gradient that should be 0 into a full step."""
    shares = [
        abs(theirs - ours) / abs(ours - first)
        for name, firsts in start.weights_before.items()
        for first, ours, theirs in zip(
            firsts, a.weights_after.get(name, ()), b.weights_after.get(name, ()), strict=False
        )
        if math.isfinite(first) and abs(ours - first) > 1e-5 * abs(first)  # more than rounding
    ]
    return median(shares or [0.0])


def _is_same_mean_loss(name: str, a: StepRecord, b: StepRecord) -> bool:
    """A checkpoint changes the order in which the logged mean's losses are added."""
    try:
        return name == "loss" and math.isclose(
            float(a.logged[name]), float(b.logged[name]), rel_tol=1e-5
        )
    except (KeyError, ValueError):
        return False


def _differing(a: Mapping[str, object], b: Mapping[str, object]) -> list[str]:
    # By their text, in which NaN equals NaN.
    return [key for key in {**a, **b} if repr(a.get(key)) != repr(b.get(key))]


def _differing_state(a: Fingerprints, b: Fingerprints, varying: Varying) -> list[str]:
    return [path for path in _differing(a, b) if _pattern(path) not in varying.state]


def _pattern(path: str) -> str:
    return re.sub(r"/\d+(?=/|$)", "/*", path)


def _is_hyperparameter(path: str) -> bool:
    return "/param_groups/" in path


def _both(subject: str, expected: str | None, found: str | None) -> str:
    return f"{subject} is {found or 'missing'}, instead of {expected or 'missing'}."


def _listed(paths: Sequence[str]) -> str:
    return paths[0] + f" and {len(paths) - 1:,} more" * (len(paths) > 1)


def _last_part(path: str) -> str:
    return re.split(r"[/\\]", path)[-1]
