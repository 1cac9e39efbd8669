"""The classes from which a recipe builds its config schema."""

from stoker.config.schema import (
    Adjustable,
    InputPath,
    LaunchSettings,
    OptimSettings,
    RecipeConfig,
    RunSettings,
    Section,
    TrainSettings,
)

__all__ = [
    "Adjustable",
    "InputPath",
    "LaunchSettings",
    "OptimSettings",
    "RecipeConfig",
    "RunSettings",
    "Section",
    "TrainSettings",
]
