"""What `stoker verify` asks of a script's processes, and what they write back. No torch."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

PLAN_VARIABLE = "STOKER_VERIFY"

# A short text for each part of a value, by its path: {"model/0.bias": "float32[8] #5d1f03aa"}.
Fingerprints = dict[str, str]
OPAQUE = "an object of type "  # begins the fingerprint of a value whose contents are not read


@dataclass(frozen=True)
class Plan:
    """For one start of the script. Its steps are counted from that start."""

    scratch: str
    stop_after: int | None  # None leaves the number of steps to the recorder
    copy_after: int | None = None  # save, and copy the files, as a kill would leave them

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Self:
        return cls(**json.loads(text))


@dataclass
class StepRecord:
    """One step on one rank."""

    name: str  # "step 12", or "step 12 of run 2" if the script makes several runs
    number: int
    folder: str
    epoch: list[int]  # the step at which its loop began, and its epoch in that loop
    batches_per_step: int | None  # None if the loader splits each batch among the ranks
    max_processes: int | None  # that the run's kind of device allows here
    before: Fingerprints  # of the tracked objects
    after: Fingerprints = field(default_factory=dict)
    batches: dict[str, Fingerprints] = field(default_factory=dict)  # by index among all ranks'
    losses: list[list[float]] = field(default_factory=list)  # each with its count
    modes: Fingerprints = field(default_factory=dict)  # `training` and `requires_grad`
    weights_before: dict[str, list[float]] = field(default_factory=dict)  # a sample of each
    weights_after: dict[str, list[float]] = field(default_factory=dict)
    logged: Fingerprints = field(default_factory=dict)  # added later, from metrics.jsonl
    shared: list[str] = field(default_factory=list)  # the weights that all ranks must agree on
    untracked: list[str] = field(default_factory=list)  # what the run has warned of so far
    may_be_random: bool = False  # False if it is known that no loss had dropout or the like
    is_stop: bool = False  # whether the recorder stopped the run here

    def append_to(self, path: Path) -> None:
        with path.open("a") as file:
            file.write(f"{json.dumps(vars(self))}\n")


def read_records(path: Path) -> list[StepRecord]:
    """The whole lines of a file, which a process that died may have cut short or never made."""
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [StepRecord(**json.loads(line)) for line in lines]
