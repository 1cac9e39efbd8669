import glob
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import pytest
from pydantic import BaseModel, ConfigDict, Field
from typing_extensions import TypedDict

from stoker import load_config
from stoker.errors import ConfigError, StokerWarning
from stoker.run.schema import InputPath, RecipeConfig, Section


class Ramp(Section):
    start: float = Field(ge=0, le=1)
    end: float = Field(ge=0, le=1)


class Data(Section):
    train: list[InputPath]
    column: str = "label"
    wdl: Annotated[float, Field(ge=0, le=1)] | Ramp = 0.5
    hidden: int = Field(256, ge=8, le=4096, multiple_of=8)


class Config(RecipeConfig):
    data: Data


GOOD = "recipe: x\ntrain: {steps: 10}\ndata:\n  train: [a]\n"


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("  hiden: 8", "line 5: unknown key data.hiden. Did you mean data.hidden?"),
        ("Seed: 1", "line 5: unknown key Seed. Did you mean seed?"),
        ("lr: 1", "line 5: unknown key lr. Did you mean optim.lr?"),
        ("  zzz: 1", "line 5: unknown key data.zzz. The keys here are train, column, wdl, hidden."),
        ("optim.lr: 1", "line 5: unknown key optim.lr. In a file, write each part"),
        (
            "  hidden: 12",
            "line 5: data.hidden: expected a whole number "
            "(at least 8, at most 4096, a multiple of 8), found 12.",
        ),
        ("optim:\n  lr: fast", "line 6: optim.lr: expected a number (above 0), found 'fast'."),
        ("optim: {lr: .inf}", "line 5: optim.lr: expected a number (above 0), found .inf."),
        ("optim: {lr: yes}", "line 5: optim.lr: expected a number (above 0), found yes."),
        ("optim: {name: sgd}", "line 5: optim.name: expected adamw or adamw8bit, found 'sgd'."),
        ("optim: {final_lr: 1}", "line 5: optim: final_lr (1) must be at most lr (0.001)."),
        ("optim: {betas: [0.5]}", "line 5: optim.betas: expected a list of 2, each a number"),
        ("optim:\n  betas:\n  - 0.9\n  - 1", "line 8: optim.betas.1: expected a number (at least"),
        ("optim: 3", "line 5: optim: expected a section, found 3. Set its keys: optim."),
        ("run: {dir: ''}", "line 5: run.dir: expected a path or null, found ''."),
        (r'run: {dir: "D:\new"}', "line 5: run.dir: found a control character in a path. Put"),
        ("  wdl: 2", "line 5: data.wdl: expected a number (at least 0, at most 1) or a section"),
        ("  wdl:\n    start: 0\n    end: 2", "line 7: data.wdl.end: expected a number (at least"),
        ("  wdl: {start: 0}", "line 5: data.wdl.end is missing. Set it to a number (at least 0"),
    ],
)
def test_a_mistake_gets_its_file_line_key_and_range(write, more, message):
    with pytest.raises(ConfigError) as caught:
        load_config(write(GOOD + more), schema=Config)
    assert str(caught.value).startswith(f"config.yaml, {message}")
    assert "\n" not in str(caught.value)


def test_each_mistake_is_shown_in_the_layer_that_made_it(write):
    write("seed: -1\nrun: {keep: 0}\n", "base.yaml")
    name = write(GOOD + "run: {keep: 2}\ndefaults: [base.yaml]\n")
    with pytest.raises(ConfigError) as caught:
        load_config(name, "optim.gamma=2", schema=Config)
    assert [line.split(": expected")[0] for line in str(caught.value).split("\n")] == [
        "base.yaml, line 1: seed",
        "override optim.gamma=2: optim.gamma",
    ]


def test_what_is_required_is_named_in_full(write):
    with pytest.raises(ConfigError) as caught:
        load_config(write("recipe: x\n"), schema=Config)
    assert str(caught.value).split("\n") == [
        "config.yaml: train: the run needs a length: set train.steps or train.epochs.",
        "config.yaml: data.train is missing. Set it to a list, each a path.",
    ]


def test_values_read_as_meant(write):
    name = write(GOOD + "  column: no\nrun:\noptim: {name: AdamW8bit}\n")
    config = load_config(name, "run.dir=007", "run.device=CPU", "train.steps=1e3", schema=Config)
    assert (config.data.column, config.optim.name, config.run.device) == ("no", "adamw8bit", "cpu")
    assert (config.run.dir, config.train.steps) == (Path.cwd() / "007", 1000)


def test_the_later_length_wins(write):
    write(GOOD, "base.yaml")
    name = write("defaults: [base.yaml]\ntrain: {epochs: 2}\n")
    assert dict(load_config(name, schema=Config).train) == {"steps": None, "epochs": 2}
    train = load_config(name, "train.steps=5", schema=Config).train
    assert dict(train) == {"steps": 5, "epochs": None}
    with pytest.raises(ConfigError, match="not both"):
        load_config(name, "train={steps: 1, epochs: 1}", schema=Config)


def test_paths_start_from_the_file_that_set_them(write, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("USERPROFILE", str(tmp_path / "home"))
    write(GOOD.replace("[a]", "[a, ../b, ~/c, '*.bin', 'd[1]']"), "base [v2]/base.yaml")
    write("", "base [v2]/x.bin")
    write("", "base [v2]/d[1]")
    name = write("defaults: ['../base [v2]/base.yaml']\nrun: {dir: out}\n", "conf/main.yaml")
    config = load_config(name, schema=Config)
    *plain, pattern, literal = config.data.train
    assert plain == [tmp_path / "base [v2]/a", tmp_path / "b", tmp_path / "home/c"]
    assert glob.glob(str(pattern)) == [str(tmp_path / "base [v2]/x.bin")]  # noqa: PTH207
    assert literal == tmp_path / "base [v2]/d[1]"
    assert config.run.dir == tmp_path / "conf/out"
    assert load_config(name, "run.dir=out", schema=Config).run.dir == tmp_path / "out"


def test_any_pydantic_model_is_a_schema(write):
    class Opaque:
        pass

    class Inner(BaseModel):
        size: int = Field(1, gt=0)

    class Open(BaseModel, extra="ignore"):
        pass

    class Plain(BaseModel):
        model_config = ConfigDict(arbitrary_types_allowed=True)
        mode: Literal["a", "b"]
        inner: Inner = Inner()
        open: Open = Open()
        weight: int = Field(1, alias="lambda")
        anything: Any = None
        opaque: Opaque | None = None

    name = write("mode: a\nanything: [text]\n")
    assert load_config(name, schema=Plain) == Plain(mode="a", anything=["text"])
    with pytest.raises(ConfigError, match=r"inner\.size: .*0, found 0"):
        load_config(name, "inner.size=0", schema=Plain)
    with pytest.raises(ConfigError, match=r"unknown key inner\.sise"):
        load_config(name, "inner.sise=2", schema=Plain)
    assert load_config(name, "lambda=2", "open.more=1", schema=Plain).weight == 2
    with pytest.raises(ConfigError, match="expected a pydantic model's class"):
        load_config(name, schema=dict)


@dataclass
class Size:
    width: int = 1


class Shape(TypedDict, total=False):
    width: int


class Mixed(BaseModel):
    learning_rate: float = Field(1, alias="lr")
    size: Size = Size()
    shape: Shape = Shape()
    weights: dict[int, float] = {}


@pytest.mark.parametrize(
    ("key", "meant"),
    [("learning_rate", "lr"), ("size.widht", "size.width"), ("shape.widht", "shape.width")],
)
def test_other_keys_that_pydantic_drops_are_warned_of(write, key, meant):
    with pytest.warns(StokerWarning, match=f"unknown key {key}. .*{meant}.* It is ignored"):
        load_config(write("{}"), f"{key}=2", schema=Mixed)


def test_keys_that_pydantic_reads_are_not(write, recwarn):
    class ByName(Mixed):
        model_config = ConfigDict(populate_by_name=True)

    overrides = "learning_rate=2", "size.width=2", "shape.width=2", "weights.3=2"
    assert load_config(write("{}"), *overrides, schema=ByName).learning_rate == 2
    assert not recwarn
