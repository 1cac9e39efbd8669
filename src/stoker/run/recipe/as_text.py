"""Resume a run that was started when `${...}` in a config was plain text."""

import warnings
from pathlib import Path

from stoker.errors import ConfigError, StokerWarning
from stoker.messages import warn
from stoker.run.folder import RunFolder
from stoker.run.recipe.recipe import Recipe, flatten, load_recipe
from stoker.run.recipe.record import RunRecord


def as_started(recipe: Recipe, path: str, *overrides: str) -> Recipe:
    """`recipe`, or the same config read as text if a stored run has those settings.

    With the references resolved, that run would be refused, or begun again in another folder.
    """
    with warnings.catch_warnings(action="ignore", category=StokerWarning):
        try:
            as_text = load_recipe(path, *overrides, as_text=True)
        except ConfigError:
            return recipe
        resolved = dict(flatten(recipe.settings))
        texts = {
            key
            for key, value in flatten(as_text.settings)
            if "${" in str(value) and value != resolved.get(key)
        }
        paths = [as_text.run.dir] if as_text.run.dir else sorted(Path("runs").glob("*"))
        found = [each for each in paths if texts and _holds(RunFolder(each), as_text, texts)]
    if not found:
        return recipe
    warn(
        f"{found[0]} was started with ${{...}} as plain text in {', '.join(sorted(texts))}, so it "
        "carries on with that text. Pass --restart for a new run with the values."
    )
    return as_text


def _holds(folder: RunFolder, recipe: Recipe, texts: set[str]) -> bool:
    record = RunRecord(folder)
    try:
        if not (record.exists and texts <= record.settings.keys()):
            return False
    except ConfigError:
        return False
    changed = {change.key for change in record.changes(recipe)}
    return not changed & texts and all(map(recipe.is_adjustable, changed))
