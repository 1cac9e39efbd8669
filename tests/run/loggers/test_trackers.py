"""The real clients: W&B offline and MLflow on local files, both with their telemetry off."""

import json
import os
import signal
import socket
import struct

import pytest

from stoker.errors import StokerWarning
from stoker.run.loggers import mlflow as mlflow_logger
from tests.run import toy
from tests.run.processes import needs_fork, run_ranks, stoker_train
from tests.run.scripts import train, train_until_crash


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    variables = {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_X_DISABLE_STATS": "true",
        "WANDB_X_DISABLE_META": "true",
        **{f"WANDB_{kind}_DIR": str(tmp_path / kind) for kind in ("CACHE", "CONFIG", "DATA")},
        "MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri(),
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "DO_NOT_TRACK": "true",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(mlflow_logger, "_SECONDS_TO_FINISH", 500)


def wandb_records(path):
    """A LevelDB log, after a header of 7 bytes: chunks within blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, record = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := -at % 32768) < 7:
            at += left
        _, size, kind = struct.unpack_from("<IHB", data, at)
        record, at = record + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4) and at <= len(data):  # a whole record, or the last part of one
            yield Record.FromString(record)
            record = b""


def as_dict(items):
    return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


@needs_fork
def test_wandb_gets_one_run_with_its_config_and_each_step_once(tmp_path):
    pytest.importorskip("wandb")
    arguments = toy.write_config(tmp_path), "run.wandb=toys", "train.steps=8"
    assert stoker_train(*arguments, env={"TOY_ACCIDENT": "0 6 raise"}).codes == [1]
    assert "failed" not in stoker_train(*arguments).check().outputs[0]

    files = sorted(tmp_path.glob("run/wandb/offline-run-*/*.wandb"))
    records = [record for path in files for record in wandb_records(path)]
    first, second = (record.run for record in records if record.HasField("run"))
    assert (first.run_id, first.project, first.display_name) == (second.run_id, "toys", "run")
    assert as_dict(first.config.update)["model"] == {"hidden": 16, "batch_norm": False}
    history = [as_dict(record.history.item) for record in records if record.HasField("history")]
    rows = toy.rows(tmp_path / "run")
    assert [row["step"] for row in history] == [*range(1, 9)]
    assert [row["norm"] for row in history] == [row["norm"] for row in rows]
    assert [record.exit.exit_code for record in records if record.HasField("exit")] == [1, 0]


def log_until(folder, fatal_step):
    def log(script):
        script.run.log(text="x" * 12_000)  # so that the file has several blocks
        if script.run.step + 1 == fatal_step:
            os.kill(os.getpid(), signal.SIGKILL)

    train(folder, log, steps=12, wandb=True)


@pytest.mark.slow
@needs_fork
def test_the_rows_that_a_kill_takes_from_wandbs_file_are_sent_again(tmp_path):
    pytest.importorskip("wandb")
    assert run_ranks(log_until, tmp_path, 9).codes == [-signal.SIGKILL]
    run_ranks(log_until, tmp_path, None).check()
    files = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    histories = [record.history.item for path in files for record in wandb_records(path)]
    assert [as_dict(row)["step"] for row in histories if row] == [*range(1, 13)]


def log_odd_names(script):
    script.run.log(**{"acc@5": 0.5, "val/../loss": 2, "text": "left out"})


@needs_fork
def test_mlflow_gets_one_run_with_its_config_and_each_step_once(tmp_path):
    client = pytest.importorskip("mlflow").MlflowClient()
    options = {"log_every": 1, "mlflow": "toys"}
    train_until_crash(tmp_path / "a", 6, config={"optim": {"lr": 1}}, **options)
    train(tmp_path / "a", log_odd_names, config={"optim": {"lr": 2}}, **options)

    (run,) = client.search_runs([client.get_experiment_by_name("toys").experiment_id])
    assert (run.info.run_name, run.info.status) == ("a", "FINISHED")
    assert (run.data.params["optim.lr"], run.data.tags["changed.optim.lr"]) == ("1", "2")
    assert run.data.metrics.items() >= {"acc_5": 0.5, "val/_/loss": 2}.items()
    losses = [
        (each.step, each.value) for each in client.get_metric_history(run.info.run_id, "loss")
    ]
    assert losses == [(row["step"], row["loss"]) for row in toy.rows(tmp_path / "a")]


@pytest.mark.slow
def test_an_mlflow_server_that_never_answers_holds_nothing_up(tmp_path, monkeypatch):
    pytest.importorskip("mlflow")
    monkeypatch.setattr(mlflow_logger, "_SECONDS_TO_FINISH", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        with pytest.warns(StokerWarning, match="MlflowLogger failed.*not finished"):
            script = train(tmp_path, lambda s: s.run.log(text="x" * 100_000), mlflow=True)
    assert script.run.step == 8


@pytest.mark.slow
def test_mlflows_own_error_is_shown(tmp_path, monkeypatch):
    pytest.importorskip("mlflow")
    monkeypatch.delenv("MLFLOW_ALLOW_FILE_STORE")
    with pytest.warns(StokerWarning, match="set `MLFLOW_ALLOW_FILE_STORE=true`"):
        assert train(tmp_path, mlflow=True).run.step == 8
