"""Small runs of the recipe, through the command line but in this process."""

import json
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from unittest.mock import patch

from click.testing import CliRunner, Result
from safetensors.torch import load_file

import stoker.nnue
from stoker.cli import main

DEMO_GAMES = Path(stoker.nnue.__file__).parent / "configs" / "demo.vf"
FLOAT32 = "model.arithmetic=float32"  # for a comparison with plain PyTorch
SMALL = """
recipe: nnue
run: {device: cpu, threads: 1, log_every: 1}
data: {batch_size: 512, validation: 0.1}
model: {hidden: 16}
optim: {lr: 1e-2}
"""


def stoker_command(*arguments, input=None):
    return CliRunner().invoke(main, list(map(str, arguments)), input, catch_exceptions=False)


@contextmanager
def short_summary():
    """Fewer positions for what is printed at the end, which takes most of a tiny run's time."""
    with (
        patch("stoker.nnue.train.recipe._SUMMARY_POSITIONS", 4096),
        patch("stoker.nnue.export.exporter._POSITIONS_TO_COMPARE", 100),
    ):
        yield


def split_games(content):
    """The games of a viriformat file."""
    games, start = [], 0
    while start < len(content):
        end = start + 32
        while any(content[end : end + 4]):
            end += 4
        games.append(content[start : end + 4])
        start = end + 4
    return games


@cache
def demo_games():
    return split_games(DEMO_GAMES.read_bytes())


@dataclass
class Trained:
    dir: Path
    result: Result

    @property
    def weights(self):
        return load_file(self.dir / "model.safetensors")

    def logged(self, name):
        """A metric's value at each step that has one."""
        rows = map(json.loads, (self.dir / "metrics.jsonl").read_text().splitlines())
        return {row["step"]: row[name] for row in rows if name in row}

    def last(self, name):
        return [*self.logged(name).values()][-1]


class Trainer:
    def __init__(self, games, folder):
        self._games, self._folder = games, folder
        (folder / "small.yaml").write_text(SMALL)

    def __call__(self, *overrides, name="run", length="train.steps=10", config=None, fails=False):
        folder = self._folder / name
        start = [config] if config else [self._folder / "small.yaml", f"data.train={self._games}"]
        arguments = [*start, f"run.dir={folder}", *length.split(), *overrides]
        with nullcontext() if config else short_summary():
            result = stoker_command("train", *arguments)
        assert result.exit_code == fails, result.output
        return Trained(folder, result)

    def error(self, *overrides, **options):
        """The one message of a run that fails."""
        _, message = self(*overrides, **options, fails=True).result.stderr.split("Error: ")
        return message
