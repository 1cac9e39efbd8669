import pytest

from stoker import StokerWarning, load_config
from stoker.errors import ConfigError
from stoker.run.schema import Section


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("override /data: mnist", "Hydra's `override`"),
        ("override hydra/launcher: joblib", "Hydra's `override`"),
        ("optional local: default", "Hydra's `optional`"),
        ("hydra/job_logging: colorlog", "Hydra's own configuration"),
        ("data@train.data: mnist", "Hydra's `@package`"),
        ("data/mnist@_here_", "Hydra's `@package`"),
        ("/data: mnist", "Hydra's `/group`"),
        ("data: ???", r"Hydra's `\?\?\?`"),
        ("data: ${model}", r"Hydra's `\$\{...\}` in defaults"),
        ("data: [mnist, cifar]", r"Hydra's `group: \[a, b\]`"),
        ("_self_", "_self_ is listed twice"),
    ],
)
def test_in_defaults(write, entry, message):
    write("x: 1\n", "data/mnist.yaml")
    with pytest.raises(ConfigError, match=f"^config.yaml, line 3: defaults: .*{message}"):
        load_config(write(f"defaults:\n  - _self_\n  - {entry}\n"))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("~lr", "Hydra's ~KEY"),
        ("~lr=1", "Hydra's ~KEY"),
        ("--multirun", "Hydra's sweeps"),
        ("--lr", "expected KEY=VALUE"),
        ("-lr=1", "expected KEY=VALUE"),
        ("+++lr=1", "expected KEY=VALUE"),
        ("--defaults=a", "only a file can have defaults"),
    ],
)
def test_refused_overrides(write, override, message):
    with pytest.raises(ConfigError, match=message):
        load_config(write("lr: 1\n"), override)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("lr=0.1,0.01", "Hydra's sweeps"),
        ("lr=range(1,4)", "Hydra's sweeps"),
        ("data=cifar", "Hydra's config groups"),
        ("+model/head=wide", "Hydra's config groups"),
        ("data@other=cifar", "Hydra's config groups"),
        ("lr=???", "lr is .* Hydra's mark"),
    ],
)
def test_overrides_that_mean_something_else_here(write, override, message):
    write("data: {size: 28}\n", "data/mnist.yaml")
    write("data: {size: 32}\n", "data/cifar.yaml")
    with pytest.warns(StokerWarning, match=message):
        load_config(write("defaults: [data: mnist]\nlr: 1\n"), override)


@pytest.mark.filterwarnings("error")
def test_what_only_looks_like_it_is_read_in_silence(write):
    name = write("# @package _global_\nnames: a\nmetric: {val/loss: 1}\nlr: ???\n_target_: a.B\n")
    assert load_config(name, "names=a,b", "metric.val/loss=2", "lr=1").names == "a,b"


def test_a_package_line(write):
    with pytest.warns(StokerWarning, match=r"^config.yaml: stoker lacks Hydra's `# @package`"):
        load_config(write("\n# @package model\nwidth: 1\n"))


def test_its_own_keys_under_a_schema(write):
    with pytest.raises(ConfigError, match=r"line 1: unknown key hydra\. It is Hydra's"):
        load_config(write("hydra: {run: {dir: x}}\n"), schema=Section)
