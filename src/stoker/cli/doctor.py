import sys
from functools import partial
from pathlib import Path

import click

from stoker.doctor import examine
from stoker.doctor.bnb import repair
from stoker.doctor.bnb.advice import check_bitsandbytes
from stoker.doctor.environment import Environment
from stoker.doctor.findings import Finding, passed, to_json, to_table
from stoker.doctor.interpreter import Interpreter
from stoker.errors import SetupError
from stoker.terminal import say


@click.command("doctor")
@click.option("--json", "as_json", is_flag=True, help="Print the findings as JSON.")
@click.option("--python", metavar="PATH", help="Examine this Python or venv. It needs no stoker.")
@click.option("--fix", is_flag=True, help="Repair bitsandbytes, after showing the plan.")
@click.option("--yes", "-y", is_flag=True, help="With --fix: carry out the plan without asking.")
@click.option(
    "--dll",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="With --fix: stay on bitsandbytes 0.35.0 on Windows, and patch it to load this DLL.",
)
@click.option("--undo", is_flag=True, help="Restore the files from before the last --fix.")
@click.option(
    "--timeout",
    type=click.FloatRange(0, 86_400, min_open=True),
    default=120,
    show_default=True,
    metavar="SECONDS",
    help="The time limit of each check.",
)
def command(
    as_json: bool,
    python: str | None,
    fix: bool,
    yes: bool,
    dll: Path | None,
    undo: bool,
    timeout: float,
) -> None:
    """Find what is wrong with this environment, and say how to fix it.

    It checks Python, torch, the GPUs, stoker's kernels, connecting two processes, free space and,
    if it is installed, bitsandbytes. Without --fix or --undo, nothing is changed or downloaded. The
    exit status is 1 if a check fails.
    """
    if fix and undo:
        raise click.UsageError("Give --fix or --undo, not both.")
    if dll and not fix:
        raise click.UsageError("--dll goes with --fix.")
    interpreter = Interpreter.find(python, timeout)
    if undo:
        repair.undo(Environment.of(interpreter))
        return
    say(f"Examining {interpreter.path}...")
    findings = _fix(Environment.of(interpreter), dll, yes) if fix else examine(interpreter)
    click.echo(to_json(findings) if as_json else to_table(findings))
    sys.exit(0 if passed(findings) else 1)


def _fix(environment: Environment, dll: Path | None, yes: bool) -> list[Finding]:
    if "bitsandbytes" not in environment.modules:
        findings = [Finding("bitsandbytes", "ok", "not installed, and --fix repairs nothing else")]
    else:
        findings = list(check_bitsandbytes(repair.fix(environment, dll, partial(_ask, yes=yes))))
    return [*findings, *repair.check_last_repair(environment)]


def _ask(steps: list[str], yes: bool) -> None:
    say("Plan:\n" + "\n".join(f"  {number}. {step}" for number, step in enumerate(steps, 1)))
    if yes:
        return
    if not (sys.stdin and sys.stdin.isatty()):
        raise SetupError("Nothing was changed, as there is no terminal to ask on. Add --yes.")
    click.confirm("Go ahead?", abort=True, err=True)
