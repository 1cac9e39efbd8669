"""Comparing runs from what their folders hold, even while they train."""

import json
import math
import re
from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Self

from stoker.config import load_config
from stoker.errors import DataError
from stoker.messages import warn
from stoker.reading import read_lines
from stoker.run.folder import PROGRESS_KEYS, RunFolder
from stoker.run.recipe.recipe import flatten
from stoker.terminal import format_count, format_table, printable

_NOTHING = "-"
# The recipes that keep their best model, and the metrics of which one chooses it by being highest.
_CHOOSING_METRICS = {"esm": ("val_mcc", "val_spearman", "val_auprc")}
_MEANING = re.compile(
    r"recipe|loss\..+|data\.(train|validation.*|weights|filter\..+|score_view|result_view)"
)
_STAGE_MEANING = ("data", "weights", "wdl", "final_wdl")


@dataclass
class Series:
    """One metric's values, and the step, samples and seconds of each."""

    values: "array[float]" = field(default_factory=lambda: array("d"))
    at: dict[str, "array[float]"] = field(
        default_factory=lambda: {p: array("d") for p in PROGRESS_KEYS}
    )

    def by_step(self) -> dict[float, float]:
        return dict(zip(self.at["step"], self.values, strict=True))


@dataclass
class History:
    folder: Path
    settings: dict[str, object]  # by dotted key; empty for a run that had no config
    metrics: dict[str, Series] = field(default_factory=lambda: defaultdict(Series))
    end: dict[str, float] = field(default_factory=dict)  # the last step, samples and seconds

    @classmethod
    def read(cls, path: Path) -> Self:
        """`path` is a run's folder, or its metrics.jsonl."""
        log = path if path.is_file() else RunFolder(path).metrics
        if not log.is_file():
            inside = next(path.glob(f"*/{log.name}"), None)
            hint = f" Did you mean {inside.parent}?" if inside else ""
            raise DataError(f"{path}: expected a run's folder, with metrics.jsonl in it.{hint}")
        config = RunFolder(log.parent).config
        history = cls(log.parent, dict(flatten(load_config(config))) if config.is_file() else {})
        damaged = []
        number = 0
        for number, line in read_lines(log):
            if line.strip() and not history._add(line):
                damaged.append(number)
        if damaged and not history.end:
            raise DataError(f"{log}, line {damaged[0]}: expected a JSON object with a step.")
        if damaged and damaged != [number]:  # a live or killed run may have half a last line
            problem = f"{log}: left out {len(damaged)} damaged line(s), from line {damaged[0]}."
            warn(problem)
        return history

    @property
    def choosing_metric(self) -> str | None:
        """The metric that chose the saved model. With none, that is the last step's."""
        names = _CHOOSING_METRICS.get(str(self.settings.get("recipe")), ())
        return next((name for name in names if name in self.metrics), None)

    @property
    def saved_step(self) -> float | None:
        """The step of a chosen model. The first release didn't log it, but chose as below."""
        if self.choosing_metric is None:
            return None
        if "saved_step" in self.metrics:
            return self.metrics["saved_step"].values[-1]
        scores = self.metrics[self.choosing_metric].by_step()
        losses = self.metrics.get("val_loss", Series()).by_step()
        return max(scores, key=lambda step: (scores[step], -losses.get(step, math.inf)))

    def of_saved_model(self, name: str) -> float | None:
        by_step, saved = self.metrics.get(name, Series()).by_step(), self.saved_step
        if saved is None:
            steps = list(by_step)
        elif name.startswith("test_"):  # logged at the end, of the best model until then
            steps = [step for step in by_step if step >= saved]
        else:
            steps = [step for step in by_step if step <= saved]
        return by_step[steps[-1]] if steps else None

    def _add(self, line: str) -> bool:
        try:
            row = json.loads(line, parse_int=float)
        except (ValueError, RecursionError):
            return False
        items = row.items() if isinstance(row, dict) else ()
        numbers = {key: n for key, n in items if isinstance(n, float) and math.isfinite(n)}
        if "step" not in numbers:
            return False
        self.end |= {key: numbers.pop(key) for key in PROGRESS_KEYS if key in numbers}
        for name, value in numbers.items():
            series = self.metrics[name]
            series.values.append(value)
            for key, progress in series.at.items():
                progress.append(self.end.get(key, math.nan))
        return True


def compare(runs: Sequence[History]) -> str:
    """A row for each run, then the settings in which they differ."""
    logged = dict.fromkeys(name for run in runs for name in run.metrics if name != "lr")
    columns: dict[str, Callable[[History], str]] = {
        "steps": lambda run: f"{run.end.get('step', 0):,.0f}",
        "samples": partial(_progress, key="samples", show=format_count),
        "time": partial(_progress, key="seconds", show=_clock),
        "samples/s": _throughput,
    }
    if any(run.choosing_metric for run in runs):
        logged.pop("saved_step", None)
        columns["saved step"] = _saved_step
    for name in sorted(logged, key=_loss_first):
        columns[name] = partial(_metric, name=name)
        if name == "val_loss" and not all(run.choosing_metric for run in runs):
            columns["best val_loss"] = _best
    rows = [[str(run.folder), *(cell(run) for cell in columns.values())] for run in runs]
    table = format_table([["run", *columns], *rows], right=range(1, len(columns) + 1))
    configured = [run for run in runs if run.settings]
    return "\n\n".join(filter(None, [table, _caveat(configured), _differences(configured)]))


def incomparable(runs: Sequence[History], loss: str) -> list[str]:
    """The settings that give `loss` or `val_loss` another meaning in some of these runs."""
    meanings = [_meaning(run, loss) for run in runs if run.settings and loss in run.metrics]
    keys = dict.fromkeys(key for meaning in meanings for key in meaning)
    # A config of an earlier release lacks the newer settings, all of which are off by default.
    differing = [key for key in keys if len({repr(m.get(key) or None) for m in meanings}) > 1]
    return ["recipe"] if "recipe" in differing else differing


def _meaning(run: History, loss: str) -> dict[str, object]:
    """The settings that decide what a loss measures, and on which data."""
    meaning = {key: value for key, value in run.settings.items() if _MEANING.fullmatch(key)}
    stages = run.settings.get("train.stages")
    if isinstance(stages, list):
        changes = [{key: stage.get(key) for key in _STAGE_MEANING} for stage in stages]
        meaning["train.stages"] = [
            change for change in changes if any(v is not None for v in change.values())
        ]
    if loss == "loss":
        return {key: value for key, value in meaning.items() if "validation" not in key}
    meaning.pop("loss.l1", None)
    if (final_wdl := meaning.pop("loss.final_wdl", None)) is not None:
        meaning["loss.wdl"] = final_wdl  # which validation uses from the start
    if isinstance(meaning.get("data.validation"), list | str):
        return {k: v for k, v in meaning.items() if k not in ("data.train", "data.weights")}
    return meaning


def _caveat(runs: Sequence[History]) -> str:
    causes = {loss: incomparable(runs, loss) for loss in ("loss", "val_loss")}
    if not (losses := [loss for loss, keys in causes.items() if keys]):
        return ""
    keys = printable(", ".join(dict.fromkeys(key for loss in losses for key in causes[loss])))
    is_chess = all(run.settings.get("recipe") == "nnue" for run in runs)
    return (
        f"These runs don't compare by {' or '.join(losses)}, since they differ in {keys}."
        + "\nA lower loss need not be a stronger net. Play them with: stoker nnue match" * is_chess
    )


def _loss_first(name: str) -> tuple[bool, bool]:
    return name != "loss", name != "val_loss"


def _progress(run: History, key: str, show: Callable[[float], str]) -> str:
    return show(run.end[key]) if key in run.end else _NOTHING


def _clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"


def _throughput(run: History) -> str:
    samples, seconds = run.end.get("samples"), run.end.get("seconds")
    return format_count(samples / seconds) if samples and seconds else _NOTHING


def _saved_step(run: History) -> str:
    return _NOTHING if run.saved_step is None else f"{run.saved_step:,.0f}"


def _metric(run: History, name: str) -> str:
    value = run.of_saved_model(name)
    return _NOTHING if value is None else f"{value:.5g}"


def _best(run: History) -> str:
    if "val_loss" not in run.metrics or run.choosing_metric:
        return _NOTHING
    series = run.metrics["val_loss"]
    value, step = min(zip(series.values, series.at["step"], strict=True))
    return f"{value:.5g} at {step:,.0f}"


def _differences(runs: Sequence[History]) -> str:
    keys = dict.fromkeys(key for run in runs for key in run.settings if key != "run.dir")
    values = {key: [_setting(run, key) for run in runs] for key in keys}
    rows = [[key, *map(_cell, each)] for key, each in values.items() if len(set(each)) > 1]
    return format_table([["setting", *(run.folder for run in runs)], *rows]) if rows else ""


def _setting(run: History, key: str) -> str:
    value = run.settings.get(key, _NOTHING)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _cell(text: str) -> str:
    """Paths mostly differ at their ends."""
    return text if len(text) <= 40 else f"...{text[-37:]}"
