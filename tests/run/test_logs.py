import json
import math
import re
import struct

import numpy as np
import pytest
import torch

import stoker
from stoker.errors import ConfigError
from tests.run import toy
from tests.run.scripts import (
    Crash,
    crash_in,
    opened,
    take_steps,
    train,
    train_until_crash,
    two_layers,
)


def log_norm(script):
    script.run.log(norm=script.model.head.weight.norm())


def test_a_step_has_one_row_whoever_logs_to_it(tmp_path):
    with stoker.Run(tmp_path, device="cpu") as run:
        run.log(baseline=np.float32(2))
        for step in run.steps(run.shard(["a", "b"]), epochs=1):
            run.log(word="a longer text than the next")
            run.log(word=next(iter(step)), bad=math.nan)
        run.log(val_loss=torch.tensor([0.5]))
    assert toy.rows(tmp_path) == [
        {"step": 0, "samples": 0, "baseline": 2},
        {"step": 1, "samples": 0, "word": "a", "bad": None},
        {"step": 2, "samples": 0, "word": "b", "bad": None, "val_loss": 0.5},
    ]
    assert run.metrics["baseline"] == 2


def test_the_users_loss_wins_over_the_runs(tmp_path):
    train(tmp_path, lambda script: script.run.log(loss=-1), steps=2, log_every=1)
    assert [(row["loss"], row["lr"]) for row in toy.rows(tmp_path)] == [(-1, 0.01)] * 2


def test_rows_after_a_resume_are_those_of_an_unbroken_run(tmp_path):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    train(whole, log_norm, log_every=4)
    with pytest.raises(Crash):
        train(broken, lambda script: (log_norm(script), crash_in(6)(script)), log_every=4)
    with (broken / "metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "sam')
    train(broken, log_norm, log_every=4)

    assert toy.rows(broken) == toy.rows(whole)
    seconds = [json.loads(row)["seconds"] for row in (broken / "metrics.jsonl").open()]
    assert seconds == sorted(seconds)


@pytest.mark.parametrize(
    ("metrics", "message"), [({"step": 1}, "by itself"), ({"x": torch.ones(2)}, "one number")]
)
def test_what_is_no_metric_is_refused(tmp_path, metrics, message):
    with stoker.Run(tmp_path, device="cpu") as run, pytest.raises(ConfigError, match=message):
        run.log(**metrics)


def test_messages_and_errors_reach_the_console_and_the_log_as_text(tmp_path, capsys):
    train_until_crash(tmp_path, 1)
    with stoker.Run(tmp_path, device="cpu") as run:
        run.print("[red]", 1.5, "\x1b[2J")
    log = (tmp_path / "log.txt").read_text()
    assert capsys.readouterr() == ("", "[red] 1.5 \\x1b[2J\n")
    assert log.endswith(" [red] 1.5 \\x1b[2J\n")
    assert "raise Crash" in log


def test_progress_counts_from_where_the_run_resumed(tmp_path, capsys, monkeypatch):
    train_until_crash(tmp_path, 7)
    monkeypatch.setattr("stoker.terminal._SECONDS_BETWEEN_LINES", 0)
    train(tmp_path, log_every=1)
    shown = re.findall(r"Training  (\d+)%  loss \S+  \S+ samples/s", capsys.readouterr().err)
    assert shown == ["88", "100"]


def test_tensorboard_shows_each_step_once_after_a_resume(tmp_path):
    events = pytest.importorskip("tensorboardX.proto.event_pb2")
    train(tmp_path, steps=2, log_every=1)
    train_until_crash(tmp_path, 6, log_every=1, tensorboard=True)
    train(tmp_path, log_every=1, tensorboard=True)

    shown = []
    for path in sorted((tmp_path / "tensorboard").iterdir()):
        records = path.read_bytes()
        while records:  # TFRecord: length, its checksum, the event, its checksum
            (size,) = struct.unpack_from("<Q", records)
            event, records = events.Event.FromString(records[12:][:size]), records[16 + size :]
            if event.session_log.status == events.SessionLog.START:  # as TensorBoard purges
                shown = [point for point in shown if point[0] < event.step]
            shown += [(event.step, v.simple_value) for v in event.summary.value if v.tag == "loss"]
    assert shown == [(row["step"], pytest.approx(row["loss"])) for row in toy.rows(tmp_path)]


def test_a_row_begun_before_the_backward_pass_has_the_steps_own_samples(tmp_path):
    with opened(tmp_path) as run:
        model = run.wrap(two_layers())
        run.track(model=model, optimizer=(optimizer := torch.optim.SGD(model.parameters())))
        take_steps(run, model, optimizer, steps=3, before=lambda number: run.log(early=number))
        assert run.metrics["samples"] == 6
    assert [row["samples"] for row in toy.rows(tmp_path)] == [2, 4, 6]
