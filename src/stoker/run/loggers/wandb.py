"""Weights & Biases. Its client passes rows to a process of its own, so `log` doesn't wait."""

import os
from pathlib import Path
from typing import Any

from stoker.run.loggers.logger import Logger, Row, Status
from stoker.run.loggers.wandb_files import last_step_after_kill

_SECONDS_TO_FINISH = 60.0  # by default the client waits for the network for ever
_EXIT_CODES = {"finished": 0, "failed": 1, "stopped": 255}


class WandbLogger(Logger):
    def __init__(self, project: str | None, *, is_disabled: bool = False) -> None:
        """A disabled one records nothing, but lets a script's own calls to `wandb.log` work."""
        self._project, self._is_disabled = project, is_disabled

    def open(self, *, id: str, dir: Path, step: int, config: dict[str, Any]) -> int | None:
        import wandb

        # An argument would override the user's variable.
        own: dict[str, Any] = {"name": dir.name, "dir": dir, "console": "off"}
        own |= {"finish_timeout": _SECONDS_TO_FINISH}
        own = {key: own[key] for key in own if f"WANDB_{key.upper()}" not in os.environ}
        self._run = wandb.init(
            project=self._project,
            id=os.environ.get("WANDB_RUN_ID") or id,
            name=own.pop("name", None),
            dir=own.pop("dir", None),
            config=config,
            allow_val_change=True,
            resume="allow",
            reinit="create_new" if wandb.run else None,  # the script's own run is left alone
            mode="disabled" if self._is_disabled else None,
            settings=wandb.Settings(**own),
        )
        # W&B's own step counts calls, including the script's, and starts anew when offline.
        self._run.define_metric("step", hidden=True)
        self._run.define_metric("*", step_metric="step")
        return last_step_after_kill(self._earlier_files()) if self._run.offline else None

    def log(self, row: Row) -> None:
        self._run.log({name: value for name, value in row.items() if value is not None})

    def close(self, status: Status) -> None:
        self._run.finish(exit_code=_EXIT_CODES[status])

    def _earlier_files(self) -> list[Path]:
        """Each start has a folder, and in it a file named for the run. The newest comes first."""
        own = Path(self._run.settings.sync_file)
        files = (path for path in own.parent.parent.glob(f"*run-*/{own.name}") if path != own)
        return sorted(files, key=lambda path: path.stat().st_mtime_ns, reverse=True)
