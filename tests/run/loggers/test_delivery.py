import argparse
import json
import random
import signal
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

import stoker
from stoker.errors import CheckpointError, ConfigError, StokerWarning
from stoker.run.loggers import delivery
from tests.run import toy
from tests.run.processes import needs_fork, run_ranks, stoker_train
from tests.run.scripts import Script, assert_same_bits, opened, train, train_until_crash


class Memory(stoker.Logger):
    def __init__(self, fails=lambda what: False):
        self.opened, self.rows, self.closed, self.fails = [], [], [], fails

    def open(self, **run):
        self.act("open")
        self.opened.append(run)

    def log(self, row):
        self.act(row["step"])
        self.rows.append({key: row[key] for key in row if key != "seconds"})

    def flush(self):
        self.act("flush")

    def close(self, status):
        self.closed.append(status)
        self.act("close")

    def act(self, what):
        random.random(), torch.rand(1)
        if self.fails(what):
            raise ConnectionError("no route to the server")

    @property
    def steps(self):
        return [row["step"] for row in self.rows]


def test_a_resume_carries_on_the_same_run_with_no_step_twice(tmp_path):
    options = {"log_every": 1, "loggers": [logger := Memory()], "config": {"lr": 0.01}}
    train_until_crash(tmp_path, 6, **options)
    assert logger.steps == [1, 2, 3, 4, 5]
    train(tmp_path, **options)
    assert logger.rows == toy.rows(tmp_path)
    first, second = logger.opened
    assert (first["id"], first["step"], second["step"]) == (second["id"], 0, 3)
    assert (first["dir"], first["config"]["lr"], first["config"]["seed"]) == (tmp_path, 0.01, 0)
    assert logger.closed == ["failed", "finished"]


def test_what_a_later_start_adds_to_a_step_is_sent_alone(tmp_path):
    logger = Memory()
    for scores in [{"accuracy": 1}, {"accuracy": 1}, {"accuracy": 1, "recall": 2}]:
        with opened(tmp_path, loggers=[logger]) as run:
            Script(run).loop(steps=2)
            run.log(**scores)
    assert [set(row) - {"step", "samples"} for row in logger.rows] == [
        {"loss", "lr", "accuracy"},
        {"recall"},
    ]


def test_a_step_that_was_cut_short_is_sent_only_when_it_is_done(tmp_path):
    logger = Memory()
    for last, value in [(2, "cut"), (None, "whole")]:
        with opened(tmp_path, loggers=[logger]) as run:
            for step in run.steps(steps=2):
                run.log(value=value)
                if step.number == last:
                    break
    assert [(row["step"], row["value"]) for row in logger.rows] == [(1, "cut"), (2, "whole")]


def test_a_start_with_no_checkpoint_is_a_new_run(tmp_path):
    train_until_crash(tmp_path, 3, log_every=1, loggers=[old := Memory()])
    train(tmp_path, steps=3, log_every=1, loggers=[new := Memory()])
    assert new.steps == [1, 2, 3]
    assert old.opened[0]["id"] != new.opened[0]["id"]


@pytest.mark.parametrize("what", ["open", 1, 5, "flush", "close"])
def test_a_failing_logger_changes_nothing_and_catches_up(tmp_path, what):
    expected = train(tmp_path / "plain").model
    broken, sound = Memory(lambda now: now == what), Memory()
    options = {"log_every": 1, "loggers": [broken, sound]}
    with pytest.warns(StokerWarning, match="Memory failed: ConnectionError: no route"):
        assert_same_bits(train(tmp_path / "run", **options).model, expected)
    assert sound.steps == [*range(1, 9)]
    broken.fails = sound.fails
    train(tmp_path / "run", **options)
    assert broken.rows == sound.rows == toy.rows(tmp_path / "run")


@pytest.mark.parametrize(("seconds", "reopened_after"), [(0, 3), (1e9, 8)])
def test_a_logger_is_tried_again_later_or_at_the_end(
    tmp_path, monkeypatch, seconds, reopened_after
):
    monkeypatch.setattr(delivery, "_FIRST_RETRY_SECONDS", seconds)
    failures = {2: True}
    logger = Memory(lambda what: failures.pop(what, False))
    with pytest.warns(StokerWarning, match="no route"):
        train(tmp_path, log_every=1, loggers=[logger])
    assert logger.steps == [*range(1, 9)]
    assert [run["step"] for run in logger.opened] == [0, reopened_after]


def test_a_stop_signal_is_no_failure(tmp_path):
    with pytest.raises(SystemExit):
        train(tmp_path, lambda _: signal.raise_signal(signal.SIGTERM), loggers=[logger := Memory()])
    assert logger.closed == ["stopped"]


def test_the_record_of_version_1_is_read_and_a_damaged_or_newer_one_is_not(tmp_path):
    train(tmp_path, steps=4, log_every=1)
    record = tmp_path / ".loggers.json"
    record.write_text('{"version":1,"id":"00ff","sent":{"Memory":[2,["loss","lr"]]}}   ')
    train(tmp_path, steps=4, loggers=[logger := Memory()])
    assert (logger.opened[0]["id"], logger.steps) == ("00ff", [3, 4])
    record.write_text('{"version":1,"id":"00')
    with pytest.warns(StokerWarning, match="is damaged"):
        train(tmp_path, steps=4, loggers=[logger := Memory()])
    assert logger.steps == [1, 2, 3, 4]
    record.write_text('{"version":2}')
    with pytest.raises(CheckpointError, match="Upgrade"):
        train(tmp_path, loggers=[logger])


@dataclass
class Settings:
    data: Path = Path("a.txt")
    dtype: torch.dtype = torch.float32


def test_a_config_is_recorded_as_plain_data(tmp_path):
    opened(tmp_path, loggers=[logger := Memory()], config=Settings()).close()
    assert logger.opened[0]["config"].items() >= {"data": "a.txt", "dtype": "torch.float32"}.items()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loggers": Memory()}, "expected a list"),
        ({"loggers": [Memory]}, "expected a stoker.Logger"),
        ({"loggers": ["json:Nothing"]}, "expected a stoker.Logger"),
        ({"loggers": ["no_such_module:Logger"]}, "no module no_such_module"),
        ({"loggers": [Memory()], "config": argparse.Namespace()}, r"vars\(args\)"),
        ({"wandb": 1.5}, "wandb: "),
    ],
)
def test_bad_settings(tmp_path, options, message):
    with pytest.raises(ConfigError, match=message):
        opened(tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


class Lines(stoker.Logger):
    def open(self, *, dir, config, **_):
        self.path = dir / "lines"
        self.log({"step": config["model"]})

    def log(self, row):
        with self.path.open("a") as file:
            print(json.dumps(row["step"]), file=file)


@needs_fork
def test_a_config_names_a_logger_which_only_rank_0_calls_through_a_kill(tmp_path):
    arguments = toy.write_config(tmp_path), f"run.loggers=[{__name__}:Lines]", "train.steps=7"
    assert stoker_train(*arguments, env={"TOY_ACCIDENT": "0 6 SIGKILL"}).codes == [-9]
    stoker_train(*arguments, world_size=2).check()
    model = {"hidden": 16, "batch_norm": False}
    lines = map(json.loads, (tmp_path / "run/lines").read_text().splitlines())
    assert list(lines) == [model, 1, 2, 3, 4, 5, model, 6, 7]


def never_closes(folder):
    import atexit

    run = opened(folder, loggers=[Lines()], config={"model": 0})
    Script(run).loop(steps=1)
    atexit._run_exitfuncs()  # a forked process skips them


@needs_fork
def test_a_run_that_is_never_closed_sends_its_last_row_at_exit(tmp_path):
    run_ranks(never_closes, tmp_path).check()
    assert (tmp_path / "lines").read_text() == "0\n1\n"
