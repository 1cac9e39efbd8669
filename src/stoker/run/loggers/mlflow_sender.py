"""The process that talks to MLflow. It reads lines of JSON: the run, its rows, and its status."""

import json
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Iterator
from queue import SimpleQueue
from typing import Any

from stoker.run.signals import STOP_SIGNALS

_ID_TAG = "stoker.id"  # MLflow chooses a run's id itself, so ours is a tag
_STATUSES = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
_NAME_LENGTH, _VALUE_LENGTH, _BATCH_METRICS = 240, 6000, 1000  # within MLflow's limits


def main() -> None:
    for number in STOP_SIGNALS:  # a scheduler signals a whole job, and the last rows come after
        signal.signal(number, signal.SIG_IGN)
    messages: SimpleQueue[Any] = SimpleQueue()
    threading.Thread(target=_read, args=[messages], daemon=True).start()
    try:
        _send(messages)
    except Exception as error:
        print("\n" + " ".join(str(error).split()), file=sys.stderr, flush=True)
        os._exit(1)  # the reader holds standard input, which Python would wait for


def _read(messages: SimpleQueue[Any]) -> None:
    """Keep the pipe empty, so that training never waits for it."""
    for line in sys.stdin.buffer:
        messages.put(message := json.loads(line))
        if isinstance(message, str):
            return
    os._exit(1)  # the run was killed. Its next start sends the rest, and must be alone in that.


def _send(messages: SimpleQueue[Any]) -> None:
    from mlflow import MlflowClient
    from mlflow.entities import Metric

    client = MlflowClient()
    run = _open_run(client, **messages.get())
    held = {metric.key: metric.step for metric in run.data.to_proto().metrics}  # the latest of each
    batch: list[Metric] = []
    while True:
        if isinstance(message := messages.get(), dict):
            step, now = message.pop("step"), round(1000 * time.time())
            for name, value in message.items():
                if isinstance(value, int | float) and step > held.get(key := _valid(name), -1):
                    held[key] = step
                    batch.append(Metric(key, float(value), now, step))
        if batch and (messages.empty() or len(batch) >= _BATCH_METRICS):
            client.log_batch(run.info.run_id, metrics=batch, synchronous=True)
            batch = []
        if isinstance(message, str):
            client.set_terminated(run.info.run_id, _STATUSES[message])
            return


def _open_run(client: Any, experiment: str | None, id: str, name: str, config: Any) -> Any:
    from mlflow.entities import Param, RunTag

    experiment = experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "stoker"
    found = client.get_experiment_by_name(experiment)
    experiment_id = found.experiment_id if found else client.create_experiment(experiment)
    runs = client.search_runs([experiment_id], f"tags.`{_ID_TAG}` = '{id}'")
    run = runs[0] if runs else client.create_run(experiment_id, tags={_ID_TAG: id}, run_name=name)
    client.update_run(run.info.run_id, status="RUNNING")
    settings, params = dict(_flatten(config)), run.data.params
    new = [Param(key, value) for key, value in settings.items() if key not in params]
    changed = [  # a parameter can't be changed, but a tag can
        RunTag(f"changed.{key}", value)
        for key, value in settings.items()
        if params.get(key, value) != value or f"changed.{key}" in run.data.tags
    ]
    client.log_batch(run.info.run_id, params=new, tags=changed, synchronous=True)
    return run


def _flatten(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield _valid(prefix + key), str(value)[:_VALUE_LENGTH]


def _valid(name: str) -> str:
    """MLflow refuses a whole batch for one name such as acc@5, or one that is no plain path."""
    parts = re.sub(r"[^\w./ -]", "_", name)[:_NAME_LENGTH].split("/")
    return "/".join(re.sub(r"^\.+|^$", "_", part) for part in parts)


if __name__ == "__main__":
    main()
