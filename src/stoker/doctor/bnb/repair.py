"""`--fix` and `--undo`: plan, ask, back up, change, check, and roll back if the check fails."""

import subprocess
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from stoker.doctor.bnb import patch
from stoker.doctor.bnb.backups import Backup
from stoker.doctor.bnb.faults import find_fault
from stoker.doctor.bnb.install import Install
from stoker.doctor.environment import Environment
from stoker.doctor.findings import Finding, shell_line
from stoker.errors import SetupError
from stoker.terminal import say

Ask = Callable[[list[str]], None]
"""Shows the steps of a plan, and raises unless the user agrees."""


@dataclass(frozen=True)
class _Plan:
    site: Path
    steps: list[str]
    apply: Callable[[], None]


def fix(environment: Environment, dll: Path | None, ask: Ask) -> Install:
    """Repair the install if a repair is known, and return it as it is afterwards."""
    install = Install.examine(environment)
    plan = _plan_patch(install, dll) if dll else _plan_install(install)
    if plan is None:
        return install
    check = "Try an optimizer step in a child process, and restore the backup if it fails."
    ask([f"Back up bitsandbytes {install.version} in {plan.site}.", *plan.steps, check])
    backup = Backup.take(plan.site, install.version)
    try:
        plan.apply()
        repaired = Install.examine(environment)
        if fault := find_fault(repaired):
            raise SetupError(f"That didn't help: {fault.cause} ({repaired.step.error}).")
    except BaseException:
        backup.restore()
        say("Rolled back: bitsandbytes is as it was.")
        raise
    backup.confirm()
    say(f"Repaired. To go back: {environment.doctor_command('--undo')}")
    return repaired


def undo(environment: Environment) -> None:
    """Restore the install from before the last repair."""
    backup = _latest_backup(environment)
    if backup is None:
        say(f"Nothing to undo: {environment.site} has no backup from --fix.")
        return
    if changed := backup.changed_since():
        raise SetupError(
            f"bitsandbytes has changed since the repair ({changed[0]}), and undoing would discard "
            f"that. To go back anyway, install {backup.manifest.release} with pip."
        )
    backup.restore()
    say(f"Restored bitsandbytes {backup.manifest.release}, byte for byte.")


def check_last_repair(environment: Environment) -> Iterator[Finding]:
    """Warn of a repair that was killed. It may have left bitsandbytes missing or incomplete."""
    try:
        backup = _latest_backup(environment)
    except SetupError:
        return  # a damaged backup matters only to --fix and --undo, which report it
    if backup and backup.manifest.after is None:
        detail = f"a repair of {backup.manifest.release} began, and has not finished"
        fix = environment.doctor_command("--undo")
        yield Finding("bitsandbytes", "warn", detail, "repair-unfinished", fix)


def _latest_backup(environment: Environment) -> Backup | None:
    sites = filter(None, (environment.site, environment.user_site))
    return next(filter(None, (Backup.latest(Path(site)) for site in sites)), None)


def _plan_install(install: Install) -> _Plan | None:
    fault, release = find_fault(install), install.replacement
    if fault is None:
        say(f"bitsandbytes {install.version} works. No fix or patch is needed.")
        return None
    if fault.fix or install.shadow or release is None:
        say("Installing another release would not fix this, so nothing was changed.")
        return None
    say(f"bitsandbytes {install.version}: {fault.cause}.")
    command = install.install_command(release)
    step = f"Install {release}, and leave torch as it is: {shell_line(*command)}"
    return _Plan(install.site, [step], partial(_run_installer, command))


def _run_installer(command: list[str]) -> None:
    say("Installing...")
    done = subprocess.run(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    if done.returncode:
        ending = "\n".join(done.stdout.strip().splitlines()[-10:])
        raise SetupError(f"The installer failed:\n{ending}")


def _plan_patch(install: Install, dll: Path) -> _Plan | None:
    if not patch.applies_to(install):
        say(
            f"No patch is needed: it is for {patch.RELEASE} on Windows, and this is "
            f"{install.version} on {install.environment.system}. Nothing was changed."
        )
        return None
    site, digest = Path(install.files["site"]), patch.sha256(dll)
    if patch.is_applied(site) and patch.sha256(site / patch.DLL) == digest:
        say("It is already patched, with this DLL. Nothing was changed.")
        return None
    if install.step.error is None and not patch.is_applied(site):
        say(f"bitsandbytes {install.version} works as it is. No patch is needed.")
        return None
    if site != install.site:
        raise SetupError(f"{site} belongs to another environment. Give that one to --python.")
    if unknown := patch.unknown_files(site):
        raise SetupError(
            f"{unknown[0]} is not as {patch.RELEASE} released it, so it is not safe to patch. "
            f"Restore it first: {shell_line(*install.install_command(patch.RELEASE))}"
        )
    steps = [
        f"Copy {dll} to {patch.DLL}. It will run as you, so trust its source. SHA-256: {digest}",
        "Edit cuda_setup/main.py to choose that DLL, and cextension.py to load it.",
    ]
    return _Plan(site, steps, partial(patch.apply, site, dll))
