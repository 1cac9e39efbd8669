"""Finding a net, and the options that describe one that has no JSON file."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, get_args

import click

from stoker.cli.group import together
from stoker.errors import ConfigError, WeightsError
from stoker.messages import warn
from stoker.nnue.export.choice import BUNDLED, Constants, name_or_path, stated_layout
from stoker.nnue.export.file import (
    FLOAT_SUFFIXES,
    Description,
    assume_layout,
    describe_net,
)
from stoker.nnue.model.architecture import Activation, Architecture, read_numbers
from stoker.run.folder import RunFolder

net_options = together(
    click.option(
        "--activation",
        type=click.Choice(get_args(Activation), case_sensitive=False),
        help="The accumulators' activation.  [default: screlu]",
    ),
    click.option("--output-buckets", type=int, help="Heads, chosen by piece count.  [default: 1]"),
    click.option(
        "--king-buckets",
        type=read_numbers,
        metavar="TABLE",
        help="A bucket for each king square from a1: 64 numbers, or 32 (files a to d) to mirror.",
    ),
    click.option("--mirror", is_flag=True, default=None, help="Mirror when the king is on e to h."),
    click.option(
        "--pairwise", is_flag=True, default=None, help="Multiply each accumulator's halves."
    ),
    click.option(
        "--layers", type=read_numbers, metavar="WIDTHS", help="Further layers, such as 16,32."
    ),
    click.option(
        "--qa",
        type=int,
        help=f"The integer for 1.0 in the accumulators.  [default: {Constants.qa}]",
    ),
    click.option(
        "--qb", type=int, help=f"The same in the output layer.  [default: {Constants.qb}]"
    ),
    click.option("--qc", type=int, help=f"The same in further layers.  [default: {Constants.qc}]"),
    click.option(
        "--scale", type=int, help=f"Centipawns for an output of 1.0.  [default: {Constants.scale}]"
    ),
    click.option(
        "--layout",
        metavar="NAME|FILE.yaml",
        type=name_or_path,
        help=f"For a net with no JSON file: {', '.join(BUNDLED)}, or your own.  [default: bullet]",
    ),
    click.option(
        "--custom-features",
        multiple=True,
        metavar="MODULE:NAME",
        help="Import a feature set of your own that the net has. Repeat it for more.",
    ),
)


def find_net(given: Path) -> Path:
    path = RunFolder(given).net if given.is_dir() else given
    if path.suffix.lower() in FLOAT_SUFFIXES or (given.is_dir() and not path.exists()):
        raise WeightsError(
            f"{given}: expected a quantised net, or a finished run. Make a net from a run or a "
            "checkpoint with: stoker nnue export RUN -o NET"
        )
    folder = RunFolder(path.parent)
    if path == folder.net and (latest := folder.latest_weights()) not in (None, folder.weights):
        warn(
            f"{path} is from an earlier end of the run, which has since gone on to {latest}. For "
            f"those weights: stoker nnue export {folder} -o NET"
        )
    return path


def describe(path: Path, options: dict[str, Any]) -> Description:
    given = {name: value for name, value in options.items() if value not in (None, ())}
    if "king_buckets" in given:
        given.setdefault("mirror", len(given["king_buckets"]) == 32)
    stored = describe_net(path, options["custom_features"])
    stored = stored or Description(Architecture(), Constants())
    if "layout" in given:
        stored = assume_layout(given.pop("layout"), stored)
    if stored.layout != "bullet" and (stated := given.keys() & {"qa", "qb", "qc"}):
        raise ConfigError(
            f"--{min(stated)} is for the layout bullet. Another layout states its own factors."
        )
    if "scale" in given and (layout := stated_layout(stored.layout)):
        stored = replace(stored, layout=layout.model_copy(update={"scale": given["scale"]}))
    constants = {name: given.pop(name, value) for name, value in asdict(stored.constants).items()}
    architecture = replace(stored.architecture, **given)
    return replace(stored, architecture=architecture, constants=Constants(**constants))
