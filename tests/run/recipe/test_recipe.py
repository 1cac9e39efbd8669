import sys

import pytest
import yaml
from click.testing import CliRunner

from stoker.cli import main
from stoker.config.merge import bundled_configs
from stoker.errors import ConfigError
from stoker.run.recipe.recipe import flatten, load_recipe

SCRIPT = """\
from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

from pydantic import BaseModel, Field

from stoker.run.schema import Adjustable, OptimSettings, RecipeConfig

if TYPE_CHECKING:
    from stoker import Run

class Optim(OptimSettings):
    lr: float = 0.5

class Full(RecipeConfig):
    optim: Optim = Optim()
    width: int = 4
    note: Annotated[str, Adjustable] = ""

class Plain(BaseModel):
    width: int = 4
    lr: float = 0.1

def free(run, config):
    run.append(config)

def full(run: Run, config: Full):
    run.append(config)

def plain(run: Run, config: Plain):
    run.append(config)

def lonely(config): ...
"""


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "my_recipes.py").write_text(SCRIPT)
    (tmp_path / "my_broken.py").write_text("import not_installed_anywhere")
    (tmp_path / "job.yaml").write_text("recipe: my_recipes:free\nseed: 3\nwidth: 8\nrun: {dir: o}")
    yield tmp_path / "job.yaml"
    sys.modules.pop("my_recipes", None)


@pytest.mark.parametrize(
    ("overrides", "kind", "adjustable"),
    [
        (["lr=1", "train.steps=1"], "FreeForm", {"lr", "train.steps"}),
        (["recipe=my_recipes:plain"], "Plain", {"lr"}),
        (
            ["recipe=my_recipes:full", "train.steps=1"],
            "Full",
            {"note", "train.steps", "train.epochs"}
            | {
                f"optim.{key}"
                for key in ["lr", "schedule", "warmup", "final_lr", "step_size", "gamma"]
            },
        ),
    ],
)
def test_a_users_function_gets_the_config_that_it_asks_for(config, overrides, kind, adjustable):
    recipe = load_recipe(config, *overrides)
    recipe.train(calls := [])
    assert [(type(given).__name__, given.width) for given in calls] == [(kind, 8)]
    assert (recipe.seed, recipe.run.dir) == (3, config.parent / "o")

    keys = {key for key, _ in flatten(recipe.settings)}
    under_run = {key for key in keys if key.startswith("run.")}
    assert set(filter(recipe.is_adjustable, keys)) == adjustable | under_run

    config.write_text(recipe.to_yaml())
    assert load_recipe(config) == recipe


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("recipe=nune", "expected nnue, esm or package.module:function, found 'nune'"),
        ("recipe=", "recipe: expected .* found nothing"),
        ("recipe=my_missing.part:train", "no module my_missing.part is installed"),
        ("recipe=my_recipes:absent", "my_recipes.py has no function absent"),
        ("recipe=my_recipes.py:train", "found the file .* Write my_recipes:train,"),
        ("recipe=code/my_recipes.py", "Write my_recipes:FUNCTION"),
        ("recipe=my_recipes:lonely", "must take two arguments"),
        ("run.kep=1", r"Did you mean run\.keep"),
    ],
)
def test_bad_recipes(config, override, message):
    with pytest.raises(ConfigError, match=message):
        load_recipe(config, override)


def test_a_script_is_not_taken_for_a_config():
    with pytest.raises(ConfigError, match=r"found a script.*recipe: train:FUNCTION"):
        load_recipe("train.py")


def test_an_error_inside_the_users_module_keeps_its_traceback(config):
    with pytest.raises(ModuleNotFoundError, match="not_installed_anywhere"):
        load_recipe(config, "recipe=my_broken:train")


@pytest.mark.parametrize("name", bundled_configs())
def test_a_printed_config_works_from_another_folder(name, tmp_path):
    overrides = ["optim.lr=1e-5", "data.train=[elsewhere]"]
    printed = CliRunner().invoke(main, ["config", name, *overrides])
    assert yaml.safe_load(printed.stdout)["optim"]["lr"] == 1e-5
    (tmp_path / "mine.yaml").write_bytes(printed.stdout_bytes)
    assert load_recipe(tmp_path / "mine.yaml") == load_recipe(name, *overrides)


def test_the_command_reports_a_mistake_plainly(config):
    result = CliRunner().invoke(main, ["config", str(config), "seed=\x1b[31m"])
    assert (result.exit_code, result.stdout) == (1, "")
    assert "seed: expected a whole number" in result.stderr
    assert "\x1b" not in result.stderr


def test_a_built_in_recipe_in_any_letter_case():
    assert load_recipe("nnue-demo", "recipe=NNUE") == load_recipe("nnue-demo")


def test_what_a_bundled_config_lacks_is_asked_for_as_an_override():
    with pytest.raises(ConfigError, match=r"Add data\.train=\.\.\. to the command"):
        load_recipe("esm-finetune")
