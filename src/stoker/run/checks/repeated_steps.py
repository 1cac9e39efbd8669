"""Comparing the losses of the steps that a resume repeats with those that were logged before."""

import hashlib
import math

import torch

from stoker.config.schema import RunSettings
from stoker.run.checkpoint.hyperparameters import without_rates
from stoker.run.checkpoint.tracked import TrackedObjects
from stoker.run.distributed.group import Group
from stoker.run.logs import MetricsLog, TextLog

_PREFIX = "Fingerprint of the settings and the machine: "


class RepeatedSteps:
    """Only rank 0 has logged rows, so on the others it does nothing."""

    def __init__(
        self, metrics: MetricsLog, log: TextLog, first_step: int, device: torch.device
    ) -> None:
        self._metrics, self._log, self._device = metrics, log, device
        self._is_resume = first_step > 0
        self._fingerprint: str | None = None

    def begin_loop(
        self, settings: RunSettings, group: Group, tracked: TrackedObjects, length: object
    ) -> None:
        """Record what may change a loss, and compare only if the rows were logged under the same.

        It is kept in log.txt, as the start that logged the rows may have saved no checkpoint.
        """
        machine = [group.world_size, self._device.type, torch.get_num_threads(), torch.__version__]
        machine.append(torch.backends.cpu.get_cpu_capability())
        objects = {name: without_rates(each.hyperparameters) for name, each in tracked.items()}
        conditions = repr([machine, settings.bf16, settings.log_every, length, objects])
        fingerprint = _PREFIX + hashlib.sha256(conditions.encode()).hexdigest()[:12]
        is_first = self._fingerprint is None and bool(self._metrics.dropped)
        if is_first and not (self._is_resume and self._log.last_record(_PREFIX) == fingerprint):
            self._metrics.dropped.clear()
        if fingerprint != self._fingerprint:
            self._log.record(fingerprint)
        self._fingerprint = fingerprint

    def compare(self, step: int) -> None:
        if (before := self._metrics.dropped.pop(step, None)) is None:
            return
        now = self._metrics.row(step)
        old, new = before["loss"], now.get("loss")
        if not (isinstance(old, float) and isinstance(new, float)):
            return
        # A save in between changes the order in which a mean's losses are added.
        on_cpu = self._device.type == "cpu"
        if math.isclose(old, new, rel_tol=1e-12 if on_cpu else 1e-5):
            return
        self._metrics.dropped.clear()  # all that follow will differ too
        rates = f" The learning rate was {before['lr']}, and is {now.get('lr')}."
        self._log.warn(
            f"This resume is not exact: the loss logged at step {step:,} was {old!r}, and is now "
            f"{new!r}.{rates * (before['lr'] != now.get('lr'))} Unless you have changed the script "
            "or the data, the steps depend on something that run.track was not given, such as a "
            "counter, an average or a random generator"
            + ("." if on_cpu else ", or on GPU operations that are not deterministic.")
        )
