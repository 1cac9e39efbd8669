import io
import sys
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, cast, get_args

import click

from stoker.errors import ConfigError, DataError, WeightsError
from stoker.messages import warn
from stoker.nnue.export.choice import Constants, name_or_path, stated_layout
from stoker.nnue.export.file import (
    FLOAT_SUFFIXES,
    Description,
    assume_layout,
    describe_net,
    read_net,
)
from stoker.nnue.model.architecture import Activation, Architecture, read_numbers
from stoker.nnue.model.features import features_of
from stoker.reading import lines_of
from stoker.run.folder import RunFolder


@click.command("eval")
@click.argument("net", type=click.Path(path_type=Path))
@click.argument("fens", nargs=-1, metavar="[FEN]...")
@click.option(
    "--activation",
    type=click.Choice(get_args(Activation), case_sensitive=False),
    help="[default: screlu]",
)
@click.option("--output-buckets", type=int, help="Heads, chosen by piece count.  [default: 1]")
@click.option(
    "--king-buckets",
    type=read_numbers,
    metavar="TABLE",
    help="A bucket for each king square from a1: 64 numbers, or 32 (files a to d) to mirror.",
)
@click.option("--mirror", is_flag=True, default=None, help="Mirror when the king is on e to h.")
@click.option("--pairwise", is_flag=True, default=None, help="Multiply each accumulator's halves.")
@click.option(
    "--layers", type=read_numbers, metavar="WIDTHS", help="Further layers, such as 16,32."
)
@click.option("--qa", type=int, help=f"1.0 in the accumulators.  [default: {Constants.qa}]")
@click.option("--qb", type=int, help=f"1.0 in the output layer.  [default: {Constants.qb}]")
@click.option("--qc", type=int, help=f"1.0 in further layers.  [default: {Constants.qc}]")
@click.option("--scale", type=int, help=f"Centipawns for 1.0.  [default: {Constants.scale}]")
@click.option(
    "--layout",
    metavar="NAME|FILE.yaml",
    type=name_or_path,
    help="The layout of a net with no JSON file.  [default: bullet]",
)
@click.option(
    "--custom-features",
    multiple=True,
    metavar="MODULE:NAME",
    help="Import a feature set of your own that the net has. Repeat it for more.",
)
def command(net: Path, fens: tuple[str, ...], **options: Any) -> None:
    """Evaluate each FEN, or each line of standard input, in an engine's integer arithmetic.

    Prints centipawns for the side to move, one a line. NET is a quantised net or a run's folder.
    Its layout comes from the options, then from NET.json, and its hidden size from its length.
    A net of Stockfish 15.1 is recognised, and gives that engine's internal units.
    """
    path = _find_net(net)
    evaluate = read_net(path, _describe(path, options)).evaluator()
    for place, fen in _positions(fens):
        try:
            stm, nstm = features_of(fen)
        except DataError as error:
            remedy = "Put each FEN in quotes" if fens else "Give one FEN a line"
            raise DataError(f"{place}: {error}. {remedy}.") from error
        click.echo(evaluate(stm, nstm))


def _find_net(given: Path) -> Path:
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


def _describe(path: Path, options: dict[str, Any]) -> Description:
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


def _positions(fens: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    """Each FEN, after the name by which a message points to it."""
    if fens:
        yield from ((f"FEN {number}", fen) for number, fen in enumerate(fens, 1))
        return
    stdin = sys.stdin.buffer
    if not isinstance(stdin, io.BufferedReader):  # a second buffer would hold typed lines back
        stdin = io.BufferedReader(cast(io.RawIOBase, stdin))
    for number, line in lines_of(stdin, "Standard input"):
        if line.strip() and not line.lstrip().startswith("#"):
            yield f"Standard input, line {number}", line
