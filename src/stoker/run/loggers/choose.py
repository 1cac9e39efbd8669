"""From a run's settings to its loggers, and the config that they record."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic_core import to_jsonable_python

from stoker.config.schema import RunSettings
from stoker.config.user_code import MissingModule, import_users_module
from stoker.errors import ConfigError
from stoker.lazy import require_extra
from stoker.run.loggers.logger import Logger
from stoker.run.loggers.mlflow import MlflowLogger
from stoker.run.loggers.tensorboard import TensorBoardLogger
from stoker.run.loggers.wandb import WandbLogger


def choose_loggers(
    settings: RunSettings, own: Sequence[Logger | str], *, is_trial: bool
) -> list[Logger]:
    """A trial of `stoker verify` writes nothing outside its own folder."""
    loggers: list[Logger] = []
    if settings.tensorboard:
        require_extra("tensorboard", "Logging to TensorBoard")
        loggers.append(TensorBoardLogger())
    if settings.wandb:
        require_extra("wandb", "Logging to W&B")
        loggers.append(WandbLogger(_name(settings.wandb), is_disabled=is_trial))
    if is_trial:
        return loggers
    if settings.mlflow:
        require_extra("mlflow", "Logging to MLflow")
        loggers.append(MlflowLogger(_name(settings.mlflow)))
    if isinstance(own, str) or not isinstance(own, Sequence):
        raise ConfigError(f"loggers: expected a list, found {type(own).__name__}.")
    return [*loggers, *map(_users_logger, own)]


def recorded_config(config: object, seed: int, settings: RunSettings) -> dict[str, Any]:
    """The user's settings as JSON data, after those of the run."""
    plain = to_jsonable_python({} if config is None else config, fallback=_plain)
    if not isinstance(plain, dict):
        raise ConfigError(
            f"config: expected a dict, a dataclass or a pydantic model, found "
            f"{type(config).__name__}. For argparse, pass vars(args)."
        )
    return {"seed": seed, "run": settings.model_dump(mode="json")} | plain


def _name(setting: bool | str) -> str | None:
    return setting if isinstance(setting, str) else None


def _plain(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    return list(value) if isinstance(value, Sequence) else str(value)


def _users_logger(given: object) -> Logger:
    logger = given
    if isinstance(given, str) and ":" in given:
        module, _, name = given.partition(":")
        try:
            make = getattr(import_users_module(module, []), name, None)
        except MissingModule as error:
            raise ConfigError(f"loggers: {error}") from None
        logger = make() if callable(make) else None
    if not isinstance(logger, Logger):
        raise ConfigError(
            f"loggers: expected a stoker.Logger, or package.module:Class for one, found {given!r}."
        )
    return logger
