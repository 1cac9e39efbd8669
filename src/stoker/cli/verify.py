import os
import sys
import tempfile
import textwrap
from collections.abc import Iterator
from json import dumps
from pathlib import Path

import click

from stoker import limits
from stoker.cli.overrides import bundled_configs_help, is_override
from stoker.cli.signals import exit_on_signals
from stoker.errors import ConfigError, SetupError
from stoker.run.verify.scratch import Scratch
from stoker.run.verify.trials import Report, Verification
from stoker.terminal import format_table, printable


@click.command(
    "verify", context_settings={"allow_interspersed_args": False}, epilog=bundled_configs_help()
)
@click.argument("target", metavar="SCRIPT.py|CONFIG")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[ARGS|KEY=VALUE]...")
@click.option(
    "--steps",
    type=click.IntRange(2),
    metavar="N",
    help="Steps in each trial. By default 12 to 200: past a short epoch's end, or for 5 seconds.",
)
@click.option(
    "--nproc",
    type=click.IntRange(1, limits.PROCESSES),
    default=2,
    metavar="N",
    help="Also try N processes; by default 2. With 1, those trials are left out.",
)
def command(target: str, arguments: tuple[str, ...], steps: int | None, nproc: int) -> None:
    """Check that a script or a config resumes exactly, before a long run.

    SCRIPT.py is a script that uses stoker.Run, and CONFIG is what `stoker train` takes. It trains
    for a few steps in a scratch folder: unbroken, unbroken again, stopped and resumed, and on two
    processes. The exit status is 0 if batches, losses and tracked state agree, and 1 if not.
    Options go before the script, since what follows it is the script's own.

    \b
    stoker verify train.py --lr 3e-4
    stoker verify --steps 500 mine.yaml model.hidden=64
    """
    if "RANK" in os.environ:
        raise ConfigError("RANK is set, but verify starts its own processes. Use no launcher.")
    try:
        with exit_on_signals(), tempfile.TemporaryDirectory(prefix="stoker-verify-") as folder:
            scratch = Scratch(Path(folder).resolve())
            python_arguments = _python_arguments(target, arguments, scratch)
            report = Verification(target, python_arguments, scratch).run(steps, nproc)
    except OSError as error:
        raise SetupError(
            f"Could not use a scratch folder in {tempfile.gettempdir()}: {error}. Set TMPDIR to "
            "a folder with room for a few checkpoints."
        ) from error
    print(printable("\n\n".join(_paragraphs(report))))
    sys.exit(1 if report.failures else 0)


def _python_arguments(target: str, arguments: tuple[str, ...], scratch: Scratch) -> list[str]:
    if Path(target).suffix.lower() == ".py":
        if not (script := Path(target)).is_file():
            raise ConfigError(f"{target}: expected a Python script, found no such file.")
        # The copy, so that paths which the script builds from __file__ stay in the scratch folder.
        is_copied = script.is_absolute() and script.is_relative_to(Path.cwd())
        return [str(scratch.inside(script)) if is_copied else target, *arguments]
    for argument in arguments:
        if argument.startswith("-") and not is_override(argument, click.get_current_context()):
            raise ConfigError(f"Expected KEY=VALUE, found {argument}. Options go before {target}.")
    folder = dumps(str(scratch.inside(Path.cwd() / "stoker-verify-run")), ensure_ascii=False)
    return ["-m", "stoker", "train", "--", target, *arguments, f"run.dir={folder}"]


def _paragraphs(report: Report) -> Iterator[str]:
    yield format_table([("Trial", "Result"), *((row.trial, row.result) for row in report.rows)])
    shown = set()
    for row in report.rows:
        if row.difference and row.difference.cause not in shown:
            where, what, cause = row.difference
            lines = [f"{row.trial.partition(' after')[0].capitalize()}: {where}", f"  {what}"]
            if cause:
                shown.add(cause)
                lines.append(_indented(f"Likely cause: {cause}"))
            yield "\n".join(lines)
    for title, notes in {"Warnings:": report.warnings, "Not checked:": report.not_checked}.items():
        if notes:
            yield "\n".join([title, *(_indented(note, "- ") for note in notes)])
    passed = "It resumes exactly" + (", but see the warnings." if report.warnings else ".")
    yield "Not verified." if report.failures else passed


def _indented(text: str, bullet: str = "  ") -> str:
    return textwrap.fill(
        text, 100, initial_indent=bullet, subsequent_indent="  ", break_on_hyphens=False
    )
