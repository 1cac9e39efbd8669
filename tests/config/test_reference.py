import re

import pytest

from docs.config_reference import PAGE, RECIPES, render
from stoker.run.recipe.recipe import flatten, load_recipe

ROW = re.compile(r"^\| `([\w.]+)`( ↻)? \| (.+?) \| (.*?) \| (.*) \|$", re.MULTILINE)


def test_the_page_is_up_to_date():
    assert PAGE.read_text("utf-8") == render(), "Run: python -m docs.config_reference"


@pytest.mark.parametrize("name", RECIPES)
def test_it_agrees_with_what_a_config_resolves_to(write, name):
    _, shared, *own = render().split("\n## ")
    text = shared + next(part for part in own if part.startswith(f"`recipe: {name}`"))
    rows = {key: rest for key, *rest in ROW.findall(text)}
    least = write(f"recipe: {name}\ndata: {{train: x}}\ntrain: {{steps: 1}}\n")
    recipe, defaults = load_recipe(least), []
    settings = dict(flatten(recipe.settings))
    assert rows.keys() == settings.keys()
    for key, (mark, default, takes, meaning) in rows.items():
        assert takes and meaning, key
        assert bool(mark) == recipe.is_adjustable(key), key
        if key not in ("recipe", "data.train", "train.steps"):
            defaults.append(f"{key}={default.strip('`')}")
    assert load_recipe(least, *defaults).settings == recipe.settings
