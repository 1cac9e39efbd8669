"""The options and process launch that `embed`, `predict` and `score` share."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

import click

from stoker.cli.processes import as_rank, nproc_option, run_in_processes
from stoker.esm.data.sequences import InputFile
from stoker.esm.model.architecture import DEFAULT_MODEL
from stoker.terminal import say

_Command = TypeVar("_Command", bound=Callable[..., None])

model_option = click.option(
    "--model",
    default=DEFAULT_MODEL,
    show_default=True,
    metavar="NAME",
    help="A size of ESM-2 (8M, 35M, 150M, 650M, 3B or 15B), which is downloaded on first use, a "
    "Hugging Face id, or a folder. On a CPU, start with 8M or 35M.",
)

_OPTIONS = [
    click.option(
        "--device",
        default="auto",
        show_default=True,
        metavar="NAME",
        help="auto, cpu, cuda, cuda:N or mps.",
    ),
    click.option("--bf16", is_flag=True, help="Compute in bfloat16. Results are still float32."),
    click.option(
        "--batch-tokens",
        type=click.IntRange(1),
        metavar="N",
        help="The most tokens (residues, and two for each sequence) in a batch. Lower it if memory "
        "is short.  [default: 2048 on a CPU, 16384 on a GPU]",
    ),
    nproc_option("Share the work among N processes, one to a GPU."),
]


def output_option(suffixes: Sequence[str]) -> Callable[[_Command], _Command]:
    text = f"A file ending in {', '.join(suffixes[:-1])} or {suffixes[-1]}."
    return click.option("-o", "--output", required=True, type=click.Path(path_type=Path), help=text)


def hardware_options(command: _Command) -> _Command:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def run_job(work: Callable[[], None], files: Iterable[InputFile], summary: str, nproc: int) -> None:
    """Call `work` here, or else run the current command in `nproc` new processes."""
    if nproc > 1:
        run_in_processes(_arguments(click.get_current_context()), nproc)
    with as_rank() as ranks:
        if ranks.rank == 0:
            for file in files:
                file.warn()
            say(summary)
        work()


def _arguments(context: click.Context) -> list[str]:
    options, positional = ["esm", str(context.command.name)], []
    for parameter in context.command.params:
        value = context.params[str(parameter.name)]
        if isinstance(parameter, click.Argument):
            positional += [] if value is None else [str(value)]
        elif parameter.multiple:
            options += [f"{parameter.opts[-1]}={each}" for each in value]
        elif parameter.name != "nproc" and value is not None and value is not False:
            options.append(parameter.opts[-1] + ("" if value is True else f"={value}"))
    return [*options, "--", *positional]
